"""GraniteMoE: Llama's attention and stacked experts, with four multipliers."""

from collections.abc import Mapping
from typing import Any

import jax

from jdelta.models.attention import KV
from jdelta.models.config import ExpertNames, Experts, LayerKind, ModelConfig
from jdelta.models.layers import Attend, Layer, scores_times
from jdelta.models.llama import llama_config
from jdelta.models.registry import register
from jdelta.models.rope import Rotation

_NAMES = ExpertNames(
    "block_sparse_moe.router.layer.weight",
    ("block_sparse_moe.input_linear.weight",),
    "block_sparse_moe.output_linear.weight",
)
_MULTIPLIERS = (
    "attention_multiplier embedding_multiplier logits_scaling residual_multiplier".split()
)


def granite_moe_config(hf: Mapping[str, Any]) -> ModelConfig:
    sizes = hf["num_local_experts"], hf["num_experts_per_tok"], hf["intermediate_size"]
    return llama_config(
        hf,
        layer_kinds=(LayerKind(experts=Experts(*sizes, names=_NAMES)),),
        embedding_scale=hf["embedding_multiplier"],
        logit_scale=1 / hf["logits_scaling"],
        options={"attention": hf["attention_multiplier"], "residual": hf["residual_multiplier"]},
    )


class GraniteLayer(Layer):
    """Scales attention's scores, and what each block adds to the residual stream."""

    def attention(self, x: jax.Array, rotation: Rotation, attend: Attend) -> tuple[jax.Array, KV]:
        attend = scores_times(attend, self.config.option("attention"), self.config.head_dim)
        y, new = super().attention(x, rotation, attend)
        return self.config.option("residual") * y, new

    def mlp(self, x: jax.Array) -> jax.Array:
        return self.config.option("residual") * super().mlp(x)


register(
    "granitemoe",
    granite_moe_config,
    layer=GraniteLayer,
    accepts={"mlp_bias": [False, None]},
    defaults=dict.fromkeys(_MULTIPLIERS, 1.0),
)
