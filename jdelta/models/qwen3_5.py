"""Qwen3.5's text model, dense or with experts: Gated DeltaNet, and some gated attention."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jdelta.errors import UsageError
from jdelta.models import spec
from jdelta.models.config import STACKED_EXPERTS, DeltaNet, Experts, LayerKind, ModelConfig
from jdelta.models.layers import ZeroCenteredLayer
from jdelta.models.llama import layer_kinds, llama_config
from jdelta.models.registry import register
from jdelta.models.rope import Rope

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
_ACCEPTS: dict[str, Any] = {
    "attn_output_gate": [True],
    "output_gate_type": ["silu", "swish"],
    "mamba_ssm_dtype": None,  # The state is float32 here, whatever a server may round it to.
    "mlp_bias": [False, None],
    "mtp_num_hidden_layers": None,
    "intermediate_size": None,  # With experts, no layer has this size.
    "layer_types": None,
    "partial_rotary_factor": None,
}


def qwen3_5_config(hf: Mapping[str, Any], has_experts: bool) -> ModelConfig:
    net = DeltaNet(
        key_heads=hf["linear_num_key_heads"],
        value_heads=hf["linear_num_value_heads"],
        key_dim=hf["linear_key_head_dim"],
        value_dim=hf["linear_value_head_dim"],
        conv_width=hf["linear_conv_kernel_dim"],
    )
    experts = None
    if has_experts:
        sizes = hf["num_experts"], hf["num_experts_per_tok"], hf["moe_intermediate_size"]
        experts = Experts(*sizes, has_shared=True, names=STACKED_EXPERTS)
    kinds = {
        "linear_attention": LayerKind(experts=experts, delta_net=net),
        "full_attention": LayerKind(experts=experts),
    }
    return llama_config(
        hf,
        intermediate_size=hf["shared_expert_intermediate_size" if experts else "intermediate_size"],
        rope=_rope(hf),
        qk_norm=True,
        output_gate=True,
        layer_kinds=layer_kinds(hf, kinds, period=hf["full_attention_interval"]),
        frozen_modules=("visual", "mtp"),
    )


def _rope(hf: Mapping[str, Any]) -> Rope:
    """Reads the rotary settings. Those for images do not matter, as text has one position."""
    given = dict(hf.get("rope_scaling") or hf.get("rope_parameters") or {})
    share = given.pop("partial_rotary_factor", hf["partial_rotary_factor"])
    if not (isinstance(share, int | float) and 0 < share <= 1):
        raise UsageError(f"config.json has partial_rotary_factor={share!r}, which is not in (0, 1]")
    keys = {key: hf[key] for key in ("max_position_embeddings", "rope_theta") if key in hf}
    return dataclasses.replace(Rope.from_hf(keys | {"rope_parameters": given}), share=share)


for model_type in ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"):
    register(
        model_type,
        functools.partial(qwen3_5_config, has_experts="moe" in model_type),
        layer=ZeroCenteredLayer,
        names=spec.text_names("model" if model_type.endswith("text") else "model.language_model"),
        accepts=_ACCEPTS,
        defaults=_DEFAULTS,
    )
