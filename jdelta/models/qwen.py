"""Qwen2 and Qwen3: Llama's layer, with biases on Q, K and V, or with a norm on each head."""

from collections.abc import Mapping
from typing import Any

from jdelta.models.config import ModelConfig
from jdelta.models.llama import llama_config
from jdelta.models.registry import WINDOWS, register

# Their configs name a window, which counts only with `use_sliding_window`, and that is refused.
_UNUSED = dict.fromkeys(WINDOWS)


def qwen2_config(hf: Mapping[str, Any]) -> ModelConfig:
    return llama_config(hf, qkv_bias=True, out_bias=False, mlp_bias=False)


def qwen3_config(hf: Mapping[str, Any]) -> ModelConfig:
    return llama_config(hf, head_dim=hf.get("head_dim") or 128, qk_norm=True, mlp_bias=False)


register("qwen2", qwen2_config, accepts=_UNUSED, strict=False)
register("qwen3", qwen3_config, accepts=_UNUSED, strict=False)
