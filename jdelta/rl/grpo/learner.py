"""The weights being trained, their optimiser, and one step of it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.errors import UsageError
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.decoder import Decoder, Params
from jdelta.rl.grpo import loss, master
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.loss import Sums


class State(NamedTuple):
    params: Params  # fp32, with stacked layers.
    optimizer: Any


class Update(NamedTuple):
    sums: Sums
    grad_norm: float


class Learner:
    def __init__(self, checkpoint: Checkpoint, args: GRPOConfig, mesh: Mesh) -> None:
        config, self._args = checkpoint.config, args
        params = checkpoint.params("float32", mesh, stacked=True)
        if args.dtype == "bfloat16":
            params = master.dither(params, args.seed)
        self._reference = jax.tree.map(jnp.copy, params) if args.beta else None
        optimizer = optax.chain(
            optax.clip_by_global_norm(args.max_grad_norm),
            optax.adamw(args.learning_rate, weight_decay=args.weight_decay, mask=_decayed),
        )
        everywhere = layout.everywhere(mesh)
        self._by_row = NamedSharding(mesh, PartitionSpec("fsdp"))
        state = State(params, optimizer.init(params))
        shardings = jax.tree.map(lambda x: x.sharding if x.ndim else everywhere, state)
        self.state: State = jax.device_put(state, shardings)

        @functools.partial(jax.jit, out_shardings=self._by_row)
        def score(params: Params, batch: Batch) -> jax.Array:
            return loss.logprobs(Decoder(config, params), batch, args)[0]

        outputs = shardings.params, everywhere, self._by_row

        @functools.partial(jax.jit, out_shardings=outputs, donate_argnums=1)
        def accumulate(params: Params, total: Params | None, batch: Batch) -> tuple[Any, ...]:
            objective = jax.grad(lambda p: loss.loss(Decoder(config, p), batch, args), has_aux=True)
            gradients, (sums, old) = objective(params)
            return gradients if total is None else optax.tree.add(total, gradients), sums, old

        @functools.partial(jax.jit, out_shardings=shardings, donate_argnums=0)
        def apply(state: State, gradients: Params) -> State:
            updates, moments = optimizer.update(gradients, state.optimizer, state.params)
            return State(optax.apply_updates(state.params, updates), moments)

        self._score, self._accumulate, self._apply = score, accumulate, apply
        self._norm = jax.jit(optax.tree.norm, out_shardings=everywhere)

    def prepare(self, micro_batches: Sequence[Batch]) -> list[Batch]:
        """Puts a round's rollouts on the devices, with the starting model's log-probabilities."""
        batches: list[Batch] = jax.device_put(list(micro_batches), self._by_row)
        if self._reference:
            batches = [b._replace(reference=self._score(self._reference, b)) for b in batches]
        return batches

    def gradients(self, batches: Sequence[Batch]) -> tuple[Params, Update, list[Batch]]:
        """All of a step that leaves the state as it is.

        Returns:
            The gradient, which is finite; its metrics; and the batches for a further iteration.
        """
        params, found, scored = self.state.params, [], []
        total = jax.tree.map(jnp.zeros_like, params) if len(batches) > 1 else None
        for batch in batches:
            total, sums, old = self._accumulate(params, total, batch)
            scored.append(batch._replace(old=old))
            found.append(sums)
        norm = float(self._norm(total))
        if not np.isfinite(norm):
            raise UsageError("the gradient is not finite; resume with a lower learning rate")
        assert total is not None
        return (
            total,
            Update(Sums(*np.array(jax.device_get(found), np.float64).sum(0)), norm),
            scored,
        )

    def apply(self, gradients: Params) -> None:
        """The old state is donated, so nothing may interrupt this."""
        self.state = self._apply(self.state, gradients)


def _decayed(params: Params) -> Any:
    return jax.tree.map_with_path(
        lambda path, _: not path[-1].key.endswith(("norm", "bias")), params
    )
