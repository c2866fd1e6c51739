"""Llama, whose config keys and layer most other families start from."""

from collections.abc import Mapping
from typing import Any

from jdelta.errors import UsageError
from jdelta.models.config import LayerKind, ModelConfig
from jdelta.models.registry import register
from jdelta.models.rope import Rope


def llama_config(
    hf: Mapping[str, Any], *, options: Mapping[str, Any] | None = None, **fields: Any
) -> ModelConfig:
    """Reads the keys of a `config.json` that Llama has.

    Args:
        hf: The file's contents.
        options: Hashable settings for a family's own layer, which reads them with `config.option`.
        **fields: Those of `ModelConfig` that are to differ from Llama's, such as `logit_scale`.

    Returns:
        The config, for a family's `read_config` to return.
    """
    known = ModelConfig.__annotations__.keys() - {"layer_class", "names"}  # `register` sets those.
    unknown = sorted(fields.keys() - known)
    if unknown:
        raise UsageError(f"llama_config takes no {unknown[0]!r}; put your own settings in options")
    heads, rope = hf["num_attention_heads"], fields.get("rope") or Rope.from_hf(hf)
    llama = {
        "vocab_size": hf["vocab_size"],
        "hidden_size": hf["hidden_size"],
        "intermediate_size": fields.get("intermediate_size") or hf["intermediate_size"],
        "num_layers": hf["num_hidden_layers"],
        "num_heads": heads,
        "num_kv_heads": hf.get("num_key_value_heads") or heads,
        "head_dim": hf.get("head_dim") or hf["hidden_size"] // heads,
        "max_position_embeddings": max(hf["max_position_embeddings"], rope.reach),
        "norm_eps": hf.get("rms_norm_eps", 1e-6),
        "rope": rope,
        "tied": bool(hf.get("tie_word_embeddings")),
        "qkv_bias": bool(hf.get("attention_bias")),
        "out_bias": bool(hf.get("attention_bias")),
        "mlp_bias": bool(hf.get("mlp_bias")),
        "qk_norm": False,
        "options": tuple(sorted((options or {}).items())),
    }
    return ModelConfig(**llama | fields)


def layer_kinds(
    hf: Mapping[str, Any], kinds: Mapping[str, LayerKind], period: int
) -> tuple[LayerKind, ...]:
    """Reads `layer_types`, given the kind for each of a family's two types.

    Without that key, the last layer of each `period` has the second type, and the others the first.
    """
    (usual, last), count = kinds, hf["num_hidden_layers"]
    types = hf.get("layer_types") or [usual if (i + 1) % period else last for i in range(count)]
    if len(types) != count or not all(name in list(kinds) for name in types):
        raise UsageError(
            f"config.json has layer_types={types!r:.200}, which is not {usual!r} or {last!r} for "
            f"each of {count} layers"
        )
    return tuple(kinds[name] for name in types)


def llama_keys(config: ModelConfig) -> dict[str, Any]:
    """Returns the keys of a `config.json` from which `llama_config` would read this shape."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_position_embeddings,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": config.rope.to_hf(),
        "tie_word_embeddings": config.tied,
        "attention_bias": config.out_bias,
        "mlp_bias": config.mlp_bias,
        "hidden_act": "silu",
    }


# Transformers has long ignored the keys that fine-tunes of this family add, such as SmolLM2's.
register("llama", llama_config, strict=False)
