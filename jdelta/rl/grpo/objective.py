"""From the weights that are trained to the loss of a micro-batch, as pure functions."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jdelta.models import lora, sharding
from jdelta.models.attention import PackedAttention
from jdelta.models.lora import Lora
from jdelta.models.spec import ModelConfig, Params
from jdelta.rl.grpo import loss, master
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.loss import Sums
from jdelta.rl.grpo.scoring import Scorer


def product_dtype(args: GRPOConfig, mesh: Mesh) -> np.dtype:
    """Returns the dtype that the trainer multiplies in."""
    is_narrow = args.bf16
    if is_narrow is None:
        is_narrow = args.dtype == "bfloat16" and not sharding.is_on_cpu(mesh)
    return np.dtype(jnp.bfloat16 if is_narrow else jnp.float32)


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is trained is a whole model with stacked layers, or with `adapter` only adapters.

    Its functions also take `frozen`: the starting model as the stream has it, in the dtype of the
    products. That is both the adapters' base and the reference, and is None if neither is needed.
    """

    args: GRPOConfig
    scorer: Scorer
    adapter: Lora | None

    @classmethod
    def on(cls, mesh: Mesh, config: ModelConfig, args: GRPOConfig, adapter: Lora | None) -> Self:
        attention = PackedAttention.on(mesh, config, product_dtype(args, mesh))
        scorer = Scorer(config, attention, args.temperature, args.gradient_checkpointing)
        return cls(args, scorer, adapter)

    @property
    def dtype(self) -> np.dtype:
        """Of the products."""
        return self.scorer.attention.dtype

    def published(self, trained: Params) -> Params:
        """The very values that the sampler has, in the dtypes that the forward pass takes."""
        values = master.rounded(trained, self.args.dtype)
        if self.adapter:
            return self._narrowed(values)
        # The tables stay wide, or a common token's gradients would be summed in bf16.
        return {**values, "layers": self._narrowed(values["layers"])}

    def gradient(
        self, published: Params, frozen: Params | None, batch: Batch, key: jax.Array
    ) -> tuple[Params, Sums, jax.Array]:
        """In float32, with the batch's sums and its `old`. The key is for dropout."""

        def total(published: Params) -> tuple[jax.Array, Any]:
            params = self._adapted(frozen, published, key) if self.adapter else published
            return loss.loss(self.scorer(params, batch), batch, self.args)

        gradients, (sums, old) = jax.grad(total, has_aux=True)(published)
        return jax.tree.map(lambda x: x.astype(jnp.float32), gradients), sums, old

    def reference(self, frozen: Params, batch: Batch) -> jax.Array:
        return self.scorer(frozen, batch).logprobs

    def _adapted(self, base: Params | None, adapters: Params, key: jax.Array) -> Params:
        assert base is not None
        assert self.adapter is not None
        config = self.scorer.config
        extra = lora.layer_params(config, self.adapter, adapters)
        if self.adapter.dropout and not self.args.disable_dropout:
            extra["dropout"] = jnp.full(config.num_layers, self.adapter.dropout, jnp.float32)
            extra["dropout_key"] = jax.random.split(key, config.num_layers)
        return lora.attach(base, extra)

    def _narrowed(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(self.dtype), tree)
