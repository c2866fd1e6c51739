"""Mistral and Mixtral: Llama's layer with a sliding window, and for Mixtral with experts."""

from collections.abc import Mapping
from typing import Any

from jdelta.models.config import ExpertNames, Experts, LayerKind, ModelConfig
from jdelta.models.llama import llama_config
from jdelta.models.registry import register

_EXPERT = "block_sparse_moe.experts.{}."
_NAMES = ExpertNames(
    "block_sparse_moe.gate.weight",
    (_EXPERT + "w1.weight", _EXPERT + "w3.weight"),
    _EXPERT + "w2.weight",
)
# Transformers ignores these keys here, so a config that has one set is not what it seems.
_UNUSED = {"attention_bias": [False, None], "mlp_bias": [False, None], "layer_types": [None]}
_ACCEPTS: dict[str, Any] = _UNUSED | {"sliding_window": None}


def mistral_config(hf: Mapping[str, Any]) -> ModelConfig:
    return llama_config(hf, layer_kinds=(LayerKind(window=hf["sliding_window"]),))


def mixtral_config(hf: Mapping[str, Any]) -> ModelConfig:
    sizes = hf["num_local_experts"], hf["num_experts_per_tok"], hf["intermediate_size"]
    kind = LayerKind(window=hf.get("sliding_window"), experts=Experts(*sizes, names=_NAMES))
    return llama_config(hf, layer_kinds=(kind,))


register(
    "mistral",
    mistral_config,
    accepts=_ACCEPTS,
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
)
register(
    "mixtral",
    mixtral_config,
    accepts=_ACCEPTS,
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
)
