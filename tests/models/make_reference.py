"""Stores Transformers' fp32 logits, and the tiny models that they are for.

Needs the `compare` extra: `python -m tests.models.make_reference`.
"""

import numpy as np
import torch
import transformers

from tests.models.tiny import REFERENCE, SMOL, SMOL_COMMIT

SHAPE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
CONFIGS = {
    "llama3": transformers.LlamaConfig(**SHAPE, head_dim=16, rope_parameters=LLAMA3),
    "llama-biased": transformers.LlamaConfig(
        **SHAPE, attention_bias=True, mlp_bias=True, rope_parameters=LINEAR
    ),
    "qwen2": transformers.Qwen2Config(**SHAPE, tie_word_embeddings=True, rope_parameters=YARN),
    "qwen3": transformers.Qwen3Config(**SHAPE, head_dim=16, rope_theta=1e6),
}


def random_model(config):
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        drawn = torch.randn_like(parameter) * 0.25 + (parameter.ndim == 1) * 0.5
        parameter.data = drawn.bfloat16()
    return model


@torch.no_grad()
def store(name, model, tokens, positions, ids):
    logits = model.float()(torch.tensor([tokens])).logits[0].numpy()[positions][:, ids]
    arrays = {"tokens": np.int32(tokens), "positions": positions, "ids": np.int32(ids)}
    np.savez_compressed(REFERENCE / f"{name}.npz", logits=logits, **arrays)


def store_granite():
    """A family that is not built in, with the gradients of a right-padded batch."""
    torch.manual_seed(1)
    multipliers = {"embedding_multiplier": 3.0, "logits_scaling": 2.5}
    multipliers |= {"attention_multiplier": 0.2, "residual_multiplier": 0.6}
    config = transformers.GraniteConfig(**SHAPE, **multipliers, tie_word_embeddings=True)
    model = random_model(config)
    model.save_pretrained(REFERENCE / "granite")
    tokens = torch.randint(96, (3, 50))
    mask = torch.arange(50) < torch.tensor([[50], [7], [31]])
    logits = model.float()(tokens, attention_mask=mask).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    (logprobs * mask[:, 1:]).sum().backward()
    arrays = {"tokens": tokens.int(), "mask": mask, "logits": logits[0], "logprobs": logprobs}
    arrays |= {name: parameter.grad for name, parameter in model.named_parameters()}
    arrays = {name: x.detach().numpy() for name, x in arrays.items()}
    np.savez_compressed(REFERENCE / "granite.npz", **arrays)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        model = random_model(config)
        model.save_pretrained(
            REFERENCE / name, max_shard_size="30KB" if name == "llama3" else "1GB"
        )
        tokens = torch.randint(96, (1500,)).tolist()
        store(name, model, tokens, np.r_[:4, 500:504, 1492:1500], np.arange(96))
    store_granite()

    chat = [{"role": "user", "content": "What is 17 + 25? Explain it to a child."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, revision=SMOL_COMMIT)
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, revision=SMOL_COMMIT, dtype=torch.float32
    )
    store("smollm2", model, tokens, np.arange(len(tokens)), np.arange(0, 49152, 193))
