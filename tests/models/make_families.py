"""Stores tiny models of the families with experts, windows or Gated DeltaNet, with unusual
settings, and Transformers' float32 log-probabilities and gradients for them.

Needs the `compare` extra: `python -m tests.models.make_families`.
"""

import copy
import pathlib
import tempfile

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.models.make_reference import LINEAR, SHAPE, YARN
from tests.models.tiny import REFERENCE

SHAPE = SHAPE | {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "pad_token_id": None}
NO_MLP = {key: value for key, value in SHAPE.items() if key != "intermediate_size"}
GEMMA = SHAPE | {
    "query_pre_attn_scalar": 5,
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
SLIDING, FULL, DELTA = "sliding_attention", "full_attention", "linear_attention"
QWEN = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN_MOE = (
    NO_MLP
    | QWEN
    | QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 12, "layer_types": [DELTA, FULL]}
)
VISION = {"hidden_size": 8, "intermediate_size": 8}
QWEN_VISION = VISION | {
    "depth": 1,
    "num_heads": 1,
    "patch_size": 2,
    "out_hidden_size": 16,
    "num_position_embeddings": 4,
}
SIGLIP = VISION | {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
CONFIGS = {
    "mistral": transformers.MistralConfig(**SHAPE, sliding_window=5),  # Shorter than a draft.
    "mixtral": transformers.MixtralConfig(**SHAPE, sliding_window=70, num_local_experts=3),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **SHAPE | QWEN_EXPERTS | {"num_hidden_layers": 3},
        mlp_only_layers=[1],
        attention_bias=True,
        rope_parameters=YARN,
    ),
    "granitemoe": transformers.GraniteMoeConfig(
        **SHAPE,
        num_local_experts=4,
        num_experts_per_tok=3,
        embedding_multiplier=3.0,
        logits_scaling=2.5,
        attention_multiplier=0.2,
        residual_multiplier=0.6,
        tie_word_embeddings=True,
    ),
    # Two periods and one more layer.
    "gemma3_text": transformers.Gemma3TextConfig(
        **GEMMA | {"num_hidden_layers": 7},
        sliding_window=40,
        layer_types=[SLIDING, SLIDING, FULL] * 2 + [SLIDING],
    ),
    "gemma3": transformers.Gemma3Config(
        text_config=GEMMA | {"sliding_window": 64, "layer_types": [SLIDING, FULL]},
        vision_config=SIGLIP,
        mm_tokens_per_image=1,
    ),
    "qwen3_5": transformers.Qwen3_5Config(
        text_config=SHAPE | QWEN | {"num_hidden_layers": 4, "layer_types": [DELTA, FULL] * 2},
        vision_config=QWEN_VISION,
    ),
    "qwen3_5_moe": transformers.Qwen3_5MoeConfig(text_config=QWEN_MOE, vision_config=QWEN_VISION),
    "qwen3_5_moe_text": transformers.Qwen3_5MoeTextConfig(
        **QWEN_MOE, linear_conv_kernel_dim=3, partial_rotary_factor=0.5, tie_word_embeddings=True
    ),
}


def randomize(module):
    for name, parameter in module.named_parameters():
        centre = -3 if name.endswith("A_log") else (parameter.ndim == 1) * 0.5  # A long memory.
        parameter.data = (torch.randn_like(parameter) * 0.25 + centre).bfloat16()
    return module


def add_multi_token_head(model, folder, tokens):
    """Adds `mtp.*` to the checkpoint, and returns its outputs as vLLM's predictor computes them."""
    text = model.model.language_model
    width, norms = text.config.hidden_size, ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head = torch.nn.ModuleDict({name: copy.deepcopy(text.norm) for name in norms})
    head["fc"] = torch.nn.Linear(2 * width, width, bias=False)
    head["layers"] = torch.nn.ModuleList([copy.deepcopy(text.layers[-1])])
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors |= {f"mtp.{name}": x for name, x in randomize(head).state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    head.float()
    features = text(tokens[:, :-1]).last_hidden_state
    both = head[norms[0]](text.embed_tokens(tokens[:, 1:])), head[norms[1]](features)
    x = head["fc"](torch.cat(both, -1))
    rotation = text.rotary_emb(x, torch.arange(x.shape[1])[None])
    mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    return head["norm"](head["layers"][0](x, rotation, attention_mask=mask))[0]


def store(name, config):
    torch.manual_seed(0)
    is_multimodal = hasattr(config, "vision_config")
    kind = (
        transformers.AutoModelForImageTextToText
        if is_multimodal
        else transformers.AutoModelForCausalLM
    )
    model = randomize(kind.from_config(config, experts_implementation="eager")).eval()
    model.save_pretrained(REFERENCE / name)
    tokens = torch.randint(4, 96, (2, 150))
    logits = model.float()(tokens, use_cache=False).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    logprobs.sum().backward()
    arrays = {"tokens": tokens.int(), "logprobs": logprobs}
    if name in ("qwen3_5", "qwen3_5_moe"):
        arrays["mtp"] = add_multi_token_head(model, REFERENCE / name, tokens[:1, :20])
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    with tempfile.TemporaryDirectory() as folder:  # Saving gives them the checkpoint's names.
        model.save_pretrained(folder)
        arrays |= safetensors.torch.load_file(pathlib.Path(folder, "model.safetensors"))
        np.savez_compressed(
            REFERENCE / f"{name}.npz", **{k: x.detach().numpy() for k, x in arrays.items()}
        )


if __name__ == "__main__":
    for name, config in CONFIGS.items():
        store(name, config)
