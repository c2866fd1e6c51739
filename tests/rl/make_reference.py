"""Stores what TRL, PEFT and Transformers give on fixed inputs. Needs the `compare` extra.

python -m tests.rl.make_reference
"""

import dataclasses
import json
import tempfile

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

from tests.engine.samplers import MODEL
from tests.models.tiny import SMOL, SMOL_COMMIT
from tests.rl import fixed_batch
from tests.rl.fixed_batch import ADVANTAGES, CASES, COMPLETIONS, PROMPTS, SHARED, STORED, summary


def padded(rows, side):
    tensors = [torch.tensor(row) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(
        tensors, batch_first=True, padding_side=side, padding_value=-1
    )
    return ids.clamp(min=0), (ids >= 0).long()


def trainer_for(model, options):
    with tempfile.TemporaryDirectory() as folder:
        args = trl.GRPOConfig(folder, use_cpu=True, bf16=False, report_to=[], **SHARED | options)
        trainer = trl.GRPOTrainer(model, len, args, datasets.Dataset.from_list([{"prompt": "?"}]))
    trainer.use_vllm = True  # Which turns on the correction for the sampler.
    trainer.current_gradient_accumulation_steps = args.gradient_accumulation_steps
    return trainer


def fixed_inputs(model):
    prompt_ids, prompt_mask = padded([prompt for prompt in PROMPTS for _ in range(2)], "left")
    ids, mask = padded(COMPLETIONS, "right")
    both = torch.cat([prompt_ids, ids], 1), torch.cat([prompt_mask, mask], 1)
    scores = trainer_for(model, {})._get_per_token_logps_and_entropies(model, *both, ids.shape[1])
    current = scores[0].detach().numpy()
    rng = np.random.default_rng(1)  # With this seed, every case clips some ratios.
    old = np.float32(current + rng.normal(0, 0.3, current.shape))
    return {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_mask,
        "completion_ids": ids,
        "completion_mask": mask,
        "advantages": torch.tensor(ADVANTAGES),
        "old_per_token_logps": torch.tensor(old),
        "sampling_per_token_logps": torch.tensor(np.float32(old + rng.normal(0, 0.3, old.shape))),
        "ref_per_token_logps": torch.tensor(np.float32(current + rng.normal(0, 0.5, old.shape))),
    }


def step(model, inputs, options):
    """The loss and some metrics. The gradients are left in the model."""
    trainer = trainer_for(model, options)
    args = trainer.args
    if args.mask_truncated_completions:
        has_ended = (inputs["completion_ids"] == 2).any(1, keepdim=True)
        inputs = inputs | {"completion_mask": inputs["completion_mask"] * has_ended}
    model.train().zero_grad()
    total = 0
    for rows in torch.arange(len(ADVANTAGES)).split(args.per_device_train_batch_size):
        part = {name: x[rows] for name, x in inputs.items()}
        part["num_items_in_batch"] = inputs["completion_mask"].sum()
        loss = trainer._compute_loss(model, part)
        loss.backward()
        total += loss.item()
    names = "entropy", "kl", "clip_ratio/low_mean", "clip_ratio/high_mean", "cispo_clip_ratio"
    metrics = trainer._metrics["train"]
    # TRL averages the means of micro-batches, and jdelta the tokens of a step.
    return {"loss": total} | {name: metrics[name][0] for name in names if len(metrics[name]) == 1}


def with_adapters(model, settings):
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    shapes = {name: x.shape for name, x in peft.get_peft_model_state_dict(model).items()}
    tensors = {name: torch.tensor(x) for name, x in fixed_batch.random_adapters(shapes).items()}
    peft.set_peft_model_state_dict(model, tensors)
    return model


def gradients(model):
    found = model.named_parameters()
    return summary({k.replace(".default", ""): x.grad.numpy() for k, x in found if x.requires_grad})


def losses():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, revision=SMOL_COMMIT, dtype=torch.float32
    )
    # Or the lookup gives the padding id no gradient, and in this model that id ends every turn.
    model.model.embed_tokens.padding_idx = None
    inputs = fixed_inputs(model)
    arrays = {
        name: inputs[f"{name}_per_token_logps"].numpy() for name in ("old", "sampling", "ref")
    }
    metrics = {}
    for name, options in (CASES | {"lora": fixed_batch.LORA_CASE}).items():
        if name == "lora":
            model = with_adapters(model, fixed_batch.LORA)
        metrics[name] = step(model, inputs, options)
        arrays[f"{name}/gradients"] = gradients(model)
    return arrays, metrics


def adamw(kind, options, steps=10):
    """The rates, and where a weight of 1 goes with the gradients 1, 1/2, 1/3 and so on."""
    settings = fixed_batch.ADAM | options | {"lr_scheduler_type": kind, "learning_rate": 0.1}
    with tempfile.TemporaryDirectory() as folder:
        model = torch.nn.Linear(1, 1, bias=False)
        args = transformers.TrainingArguments(folder, use_cpu=True, **settings)
        trainer = transformers.Trainer(model, args)
    trainer.create_optimizer_and_scheduler(steps)
    model.weight.data.fill_(1)
    rates = []
    for number in range(1, steps + 1):
        rates += trainer.lr_scheduler.get_last_lr()[:1]
        model.weight.grad = torch.full((1, 1), 1 / number)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
    return {"rates": rates, "weight": model.weight.item()}


def adapter():
    """An adapter of the tiny model as PEFT saves it, and the log-probabilities that it gives."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    settings = {"r": 2, "lora_alpha": 64, "use_rslora": True, "task_type": "CAUSAL_LM"}
    model = with_adapters(model, settings | {"target_modules": "all-linear"})
    folder = STORED.with_name("adapter")
    model.peft_config["default"].base_model_name_or_path = "tests/models/reference/qwen3"
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    return model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1).detach().numpy()


def defaults(kind):
    return {
        field.name: field.default_factory()
        if field.default is dataclasses.MISSING
        else field.default
        for field in dataclasses.fields(kind)
    }


if __name__ == "__main__":
    arrays, metrics = losses()
    np.savez_compressed(STORED, **arrays, adapted=adapter())
    facts = {
        "versions": {
            library.__name__: library.__version__ for library in (trl, peft, transformers)
        },
        "metrics": metrics,
        "adamw": {kind: adamw(kind, options) for kind, options in fixed_batch.SCHEDULES.items()},
        "GRPOConfig": defaults(trl.GRPOConfig),
        "LoraConfig": defaults(peft.LoraConfig),
    }
    STORED.with_suffix(".json").write_text(json.dumps(facts, indent=1, default=str) + "\n")
