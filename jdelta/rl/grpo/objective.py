"""From the weights that are trained to the loss of a micro-batch, as pure functions."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jdelta.models import layout, lora, packed
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.models.lora import Lora
from jdelta.rl.grpo import loss, master
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.loss import Sums
from jdelta.rl.grpo.scoring import Scorer


@dataclasses.dataclass(frozen=True)
class Objective:
    """Its functions take two trees.

    `trained` is in float32: a whole model with stacked layers, or with `adapter` only adapters.
    `frozen` is the starting model as the stream has it, in the dtype of the products. It is both
    the adapters' base and the reference, and may be None if there is need of neither.
    """

    args: GRPOConfig
    scorer: Scorer
    adapter: Lora | None

    @classmethod
    def on(cls, mesh: Mesh, config: Config, args: GRPOConfig, adapter: Lora | None) -> Self:
        is_narrow = args.bf16
        if is_narrow is None:
            is_narrow = args.dtype == "bfloat16" and not layout.is_on_cpu(mesh)
        attention = packed.Attention.on(mesh, config, np.dtype(jnp.bfloat16 if is_narrow else "f4"))
        scorer = Scorer(config, attention, args.temperature, args.gradient_checkpointing)
        return cls(args, scorer, adapter)

    @property
    def dtype(self) -> np.dtype:
        """Of the products."""
        return self.scorer.attention.dtype

    def gradient(
        self, trained: Params, frozen: Params | None, batch: Batch, key: jax.Array
    ) -> tuple[Params, Sums, jax.Array]:
        """With the batch's sums, and its `old`. The key is for dropout."""

        def total(trained: Params) -> tuple[jax.Array, Any]:
            scores = self.scorer(self._policy(trained, frozen, key), batch)
            return loss.loss(scores, batch, self.args)

        gradients, (sums, old) = jax.grad(total, has_aux=True)(trained)
        return gradients, sums, old

    def reference(self, frozen: Params, batch: Batch) -> jax.Array:
        return self.scorer(frozen, batch).logprobs

    def _policy(self, trained: Params, frozen: Params | None, key: jax.Array) -> Params:
        """The very values that the sampler has."""
        values = master.published(trained, self.args.dtype)
        if self.adapter is None:
            # The tables stay wide, or a common token's gradients would be summed in bf16.
            return {**values, "layers": self._narrowed(values["layers"])}
        assert frozen is not None
        config = self.scorer.config
        extra = lora.layer_params(config, self.adapter, values)
        extra = self._narrowed(master.published(extra, self.args.dtype))
        if self.adapter.dropout and not self.args.disable_dropout:
            extra["dropout"] = jnp.full(config.layers, self.adapter.dropout, jnp.float32)
            extra["dropout_key"] = jax.random.split(key, config.layers)
        return lora.attach(frozen, extra)

    def _narrowed(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(self.dtype), tree)
