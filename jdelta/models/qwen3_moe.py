"""Qwen3-MoE: Qwen3's attention, and experts in all layers or in some."""

from collections.abc import Mapping
from typing import Any

from jdelta.models.config import Experts, LayerKind, ModelConfig
from jdelta.models.llama import llama_config
from jdelta.models.registry import check_size, register


def qwen3_moe_config(hf: Mapping[str, Any]) -> ModelConfig:
    check_size(hf, "decoder_sparse_step")
    experts = Experts(
        count=hf.get("num_local_experts") or hf["num_experts"],  # Transformers 5 saves the first.
        top_k=hf["num_experts_per_tok"],
        intermediate_size=hf["moe_intermediate_size"],
        renormalize=bool(hf.get("norm_topk_prob")),
    )
    window = hf["sliding_window"] if hf.get("use_sliding_window") else None
    dense, step = hf.get("mlp_only_layers") or (), hf.get("decoder_sparse_step") or 1
    kinds = tuple(
        LayerKind(window, experts=None if layer in dense or (layer + 1) % step else experts)
        for layer in range(hf["num_hidden_layers"])
    )
    return llama_config(hf, qk_norm=True, layer_kinds=kinds)


register(
    "qwen3_moe",
    qwen3_moe_config,
    accepts={
        "mlp_bias": [False, None],
        "norm_topk_prob": [False, True, None],
        "use_qk_norm": [True],
        **dict.fromkeys(
            ["max_window_layers", "num_experts", "sliding_window", "use_sliding_window"]
        ),
    },
    defaults={"num_key_value_heads": 4, "sliding_window": 4096},
)
