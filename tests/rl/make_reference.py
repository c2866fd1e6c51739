"""Stores TRL's loss and gradients on a fixed batch. Needs the `compare` extra.

python -m tests.rl.make_reference
"""

import tempfile

import datasets
import numpy as np
import torch
import transformers
import trl

from tests.models.tiny import SMOL
from tests.rl.fixed_batch import ADVANTAGES, CASES, COMPLETIONS, PROMPTS, SHARED, STORED, summary


def padded(rows, side):
    tensors = [torch.tensor(row) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(
        tensors, batch_first=True, padding_side=side, padding_value=-1
    )
    return ids.clamp(min=0), (ids >= 0).long()


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    # Or the lookup gives the padding id no gradient, and in this model that id ends every turn.
    model.model.embed_tokens.padding_idx = None
    prompt_ids, prompt_mask = padded([prompt for prompt in PROMPTS for _ in range(2)], "left")
    ids, mask = padded(COMPLETIONS, "right")
    stored, rng = {}, np.random.default_rng(0)
    for name, options in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            args = trl.GRPOConfig(
                folder, use_cpu=True, bf16=False, report_to=[], **SHARED | options
            )
            rows = datasets.Dataset.from_list([{"prompt": "unused"}])
            trainer = trl.GRPOTrainer(model, len, args, rows)
        trainer.use_vllm = True  # Which turns on the correction for the sampler.
        trainer.current_gradient_accumulation_steps = 1
        if not stored:
            both = torch.cat([prompt_ids, ids], 1), torch.cat([prompt_mask, mask], 1)
            current = (
                trainer._get_per_token_logps_and_entropies(model, *both, ids.shape[1])[0]
                .detach()
                .numpy()
            )
            stored["old"] = np.float32(current + rng.normal(0, 0.3, current.shape))
            stored["sampled"] = np.float32(stored["old"] + rng.normal(0, 0.3, current.shape))
            stored["reference"] = np.float32(current + rng.normal(0, 0.5, current.shape))
        live = mask * (ids == 2).any(1, keepdim=True) if args.mask_truncated_completions else mask
        inputs = {
            "prompt_ids": prompt_ids,
            "prompt_mask": prompt_mask,
            "completion_ids": ids,
            "completion_mask": live,
            "advantages": torch.tensor(ADVANTAGES),
            "num_items_in_batch": live.sum(),
            "old_per_token_logps": torch.tensor(stored["old"]),
            "sampling_per_token_logps": torch.tensor(stored["sampled"]),
            "ref_per_token_logps": torch.tensor(stored["reference"]),
        }
        model.train().zero_grad()
        (loss := trainer._compute_loss(model, inputs)).backward()
        metrics = trainer._metrics["train"]
        names = "entropy", "kl", "clip_ratio/low_mean", "clip_ratio/high_mean"
        stored[f"{name}/scalars"] = [loss.item(), *(metrics[key][-1] for key in names)]
        stored[f"{name}/gradients"] = summary(
            {n: p.grad.numpy() for n, p in model.named_parameters()}
        )
        print(name, stored[f"{name}/scalars"], metrics["sampling/importance_sampling_ratio/mean"])
    np.savez_compressed(STORED, **stored)


if __name__ == "__main__":
    main()
