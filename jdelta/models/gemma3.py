"""Gemma 3's text model: sliding windows in most layers, and a norm on both sides of each block."""

from collections.abc import Mapping
from typing import Any

import jax

from jdelta.errors import UsageError
from jdelta.models import spec
from jdelta.models.attention import KV
from jdelta.models.config import LayerKind, ModelConfig
from jdelta.models.layers import Attend, ZeroCenteredLayer, scores_times
from jdelta.models.llama import layer_kinds, llama_config
from jdelta.models.registry import register
from jdelta.models.rope import Rope, Rotation
from jdelta.models.spec import WeightSpec

# The published multimodal configs leave out whatever has Transformers' default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_ACCEPTS: dict[str, Any] = {
    "hidden_activation": ["gelu_pytorch_tanh"],
    "hidden_act": ["gelu_pytorch_tanh"],
    "mlp_bias": [False, None],
    "layer_types": None,
    "sliding_window": None,
}


def gemma3_config(hf: Mapping[str, Any]) -> ModelConfig:
    by_type, context = hf.get("rope_parameters") or {}, hf["max_position_embeddings"]
    if by_type.keys() - {"full_attention", "sliding_attention"}:
        raise UsageError(
            f"config.json has rope_parameters={by_type!r}, which are not by layer type"
        )

    if not hf["sliding_window"]:
        raise UsageError("config.json has no sliding_window, which Gemma 3 needs")

    def rope(theta: float, settings: Mapping[str, Any]) -> Rope:
        keys = {"rope_theta": theta, "rope_parameters": settings}
        return Rope.from_hf(keys | {"max_position_embeddings": context})

    local = rope(hf["rope_local_base_freq"], by_type.get("sliding_attention") or {})
    scaling = (by_type.get("full_attention") or {}) | (hf.get("rope_scaling") or {})
    kinds = {
        "sliding_attention": LayerKind(hf["sliding_window"], local),
        "full_attention": LayerKind(),
    }
    return llama_config(
        hf,
        rope=rope(hf["rope_theta"], scaling),
        max_position_embeddings=context,  # It is the scaled length already.
        qk_norm=True,
        embedding_scale=hf["hidden_size"] ** 0.5,
        layer_kinds=layer_kinds(hf, kinds, period=hf["sliding_window_pattern"]),
        frozen_modules=("vision_tower", "multi_modal_projector"),
        options={"attention": hf["query_pre_attn_scalar"] ** -0.5},
    )


class GemmaLayer(ZeroCenteredLayer):
    """Has GELU, and normalises each block's output too."""

    @classmethod
    def weights(cls, config: ModelConfig) -> dict[str, WeightSpec]:
        modules = {
            "attended_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
        norms = {name: spec.vector_weight(x, config.hidden_size) for name, x in modules.items()}
        return super().weights(config) | norms

    def attention(self, x: jax.Array, rotation: Rotation, attend: Attend) -> tuple[jax.Array, KV]:
        attend = scores_times(attend, self.config.option("attention"), self.config.head_dim)
        y, new = super().attention(x, rotation, attend)
        return self.norm("attended_norm", y), new

    def mlp(self, x: jax.Array) -> jax.Array:
        return self.norm("mlp_output_norm", super().mlp(x))

    def activation(self, gate: jax.Array) -> jax.Array:
        return jax.nn.gelu(gate)


for model_type, root in {"gemma3_text": "model", "gemma3": "language_model.model"}.items():
    register(
        model_type,
        gemma3_config,
        layer=GemmaLayer,
        names=spec.text_names(root),
        accepts=_ACCEPTS,
        defaults=_DEFAULTS,
    )
