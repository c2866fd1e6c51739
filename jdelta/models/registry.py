"""The model families that jdelta loads, by their `model_type`."""

from collections.abc import Mapping
from typing import Any

from jdelta.errors import UsageError
from jdelta.models.spec import ModelConfig, Rope

ARCHITECTURES = ("llama", "qwen2", "qwen3")
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")
_WINDOWS = ("sliding_window", "attention_chunk_size")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim"
).split()


def read_config(hf: Mapping[str, Any]) -> ModelConfig:
    """Reads a `config.json`, and refuses what jdelta does not implement."""
    kind = hf.get("model_type")
    if kind not in ARCHITECTURES:
        name = (hf.get("architectures") or [kind])[0]
        raise UsageError(
            f"the architecture {name} (model_type {kind!r}) is not supported; jdelta loads "
            "Llama, Qwen2 and Qwen3"
        )
    _check_supported(hf)
    for key in _SIZES:
        check_size(hf, key)
    try:
        heads, bias = hf["num_attention_heads"], kind != "qwen2" and hf.get("attention_bias")
        default_width = 128 if kind == "qwen3" else hf["hidden_size"] // heads
        rope = Rope.from_hf(hf)
        return ModelConfig(
            vocab_size=hf["vocab_size"],
            hidden_size=hf["hidden_size"],
            intermediate_size=hf["intermediate_size"],
            num_layers=hf["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=hf.get("num_key_value_heads") or heads,
            head_dim=hf.get("head_dim") or default_width,
            max_position_embeddings=max(hf["max_position_embeddings"], rope.reach),
            norm_eps=hf.get("rms_norm_eps", 1e-6),
            rope=rope,
            tied=bool(hf.get("tie_word_embeddings")),
            qkv_bias=kind == "qwen2" or bool(bias),
            out_bias=bool(bias),
            mlp_bias=kind == "llama" and bool(hf.get("mlp_bias")),
            qk_norm=kind == "qwen3",
        )
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}") from None


def check_size(hf: Mapping[str, Any], key: str) -> None:
    """Raises unless a key of `config.json` is absent, or is a positive whole number."""
    if hf.get(key) is not None and not (type(hf[key]) is int and hf[key] > 0):
        raise UsageError(f"config.json has {key}={hf[key]!r}, which is not a positive whole number")


def _check_supported(hf: Mapping[str, Any]) -> None:
    """Raises for a key that changes Transformers' logits, and that jdelta does not implement."""
    # Where no layer has a type, Transformers' cache keeps only a window of this many tokens.
    is_untyped = hf["model_type"] == "llama" and not hf.get("layer_types")
    context = hf.get("max_position_embeddings") or 0
    unsupported = {
        "hidden_act": hf.get("hidden_act", "silu") != "silu",
        "is_causal": not hf.get("is_causal", True),
        "layer_types": set(hf.get("layer_types") or ()) - {"full_attention"},
        "partial_rotary_factor": hf.get("partial_rotary_factor") not in (None, 1),
        "transformers_weights": hf.get("transformers_weights") not in (None, *_WEIGHTS),
        **{key: is_untyped and (hf.get(key) or context) < context for key in _WINDOWS},
        **{key: hf.get(key) for key in ("use_sliding_window", "per_layer_config", *_QUANTIZATION)},
    }
    for key in filter(unsupported.get, unsupported):
        raise UsageError(f"config.json has {key}={hf[key]!r}, which is not supported")
