"""Gated DeltaNet over cached states. A request holds one state, as it holds pages.

A pass reads the states without writing, and keeps its tokens' writes. The accepted token is then
committed with one product. A rejected draft needs no undoing, and a tree costs what a chain does.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jdelta.models import kernels
from jdelta.models.config import DeltaNet, ModelConfig
from jdelta.models.delta_rule import Chunk, DeltaInputs, convolve, lineage

SPARE_STATE = 0  # The state that nobody holds. Padding and rows that have ended write to it.


class RecurrentStates(NamedTuple):
    """What one layer remembers of each sequence, in float32."""

    history: Any  # [states, conv_width - 1, channels]: the convolution's latest inputs.
    matrices: Any  # [states, heads, value_dim, key_dim]


@dataclasses.dataclass
class TreeRecurrence:
    """One layer's `Recurrence` in a decoding step, in which each row is a sequence of its own."""

    pool: RecurrentStates
    states: jax.Array  # int32[rows]: each one's place in the pool.
    lengths: jax.Array  # int32[rows]: the tokens that its state has seen.
    visible: jax.Array  # bool[rows, new, new]: each token's ancestors and itself.

    def convolve(self, x: jax.Array, taps: jax.Array) -> jax.Array:
        history = self._history(x)
        rows, kept, _ = history.shape
        # The history is a chain, from whose end the roots hang.
        places = jnp.arange(x.shape[1], dtype=jnp.int32)
        is_above = self.visible & (places[None] < places[:, None])[None]
        parents = kept + jnp.where(is_above, places[None, None], -1).max(-1)
        chain = jnp.broadcast_to(jnp.arange(kept, dtype=jnp.int32) - 1, (rows, kept))
        self._inputs = jnp.concatenate([history, x], 1)
        self._parents = jnp.concatenate([chain, parents], 1)
        return jax.vmap(convolve, (0, 0, None))(self._inputs, self._parents, taps)[:, kept:]

    def delta_rule(self, inputs: DeltaInputs) -> jax.Array:
        self._chunks = jax.vmap(Chunk.of)(self.visible, inputs)
        outputs, self._writes = jax.vmap(Chunk.read)(
            self._chunks, self._held(self.pool.matrices)[:, None]
        )
        return outputs

    def commit(self, tokens: jax.Array) -> RecurrentStates:
        """Returns the pool with each row's state after one of its new tokens, int32[rows]."""
        history = _put(self.pool.history, self._history_targets(), self._history_after(tokens))
        return RecurrentStates(history, self._matrices_after(tokens))

    def _matrices_after(self, tokens: jax.Array) -> jax.Array:
        # Without the barrier, XLA would keep every layer's gathered states until now.
        matrices, writes, tokens = lax.optimization_barrier(
            (self.pool.matrices, self._writes, tokens)
        )
        after = jax.vmap(Chunk.state_after)(self._chunks, tokens, self._held(matrices), writes)
        return _put(matrices, self.states, after)

    def _history_targets(self) -> jax.Array:
        return self.states

    def _history(self, x: jax.Array) -> jax.Array:
        return self._held(self.pool.history)

    def _history_after(self, tokens: jax.Array) -> jax.Array:
        kept = self.pool.history.shape[1]

        def of_row(inputs: jax.Array, parents: jax.Array, token: jax.Array) -> jax.Array:
            return inputs[jnp.stack(lineage(parents, kept))[:, kept + token]]

        return jax.vmap(of_row)(self._inputs, self._parents, tokens)

    def _held(self, array: jax.Array) -> jax.Array:
        """Returns the rows' entries. A sequence that has seen nothing starts from zeros."""
        is_new = (self.lengths == 0).reshape(-1, *[1] * (array.ndim - 1))
        return jnp.where(is_new, 0, array[self.states])


@dataclasses.dataclass
class SegmentRecurrence(TreeRecurrence):
    """One layer's `Recurrence` in a prefill, in which a row may go on from the row before."""

    counts: jax.Array  # int32[rows]: the real tokens. A row that another goes on from is full.

    def delta_rule(self, inputs: DeltaInputs) -> jax.Array:
        def step(matrices: jax.Array, row: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
            chunk, state, length, count = row
            before = jnp.where(length == 0, 0, matrices[state])
            outputs, writes = chunk.read(before[None])
            return _put(matrices, state, chunk.state_after(count - 1, before, writes)), outputs

        rows = jax.vmap(Chunk.of)(self.visible, inputs), self.states, self.lengths, self.counts
        self._matrices, outputs = lax.scan(step, self.pool.matrices, rows)
        return outputs

    def _matrices_after(self, tokens: jax.Array) -> jax.Array:
        return self._matrices

    def _history_targets(self) -> jax.Array:
        return jnp.where(jnp.roll(self._is_continuation(), -1), SPARE_STATE, self.states)

    def _history(self, x: jax.Array) -> jax.Array:
        held = super()._history(x)
        ends = jnp.roll(x[:, -held.shape[1] :], 1, axis=0)
        return jnp.where(self._is_continuation()[:, None, None], ends, held)

    def _is_continuation(self) -> jax.Array:
        return (self.states == jnp.roll(self.states, 1)).at[0].set(False)


@dataclasses.dataclass
class KernelRecurrence(TreeRecurrence):
    """One layer's `Recurrence` in a step with no draft. A kernel updates each state in place."""

    mesh: Mesh

    def delta_rule(self, inputs: DeltaInputs) -> jax.Array:
        from jdelta.pallas import delta_step

        heads = None if inputs.keys.shape[2] % self.mesh.shape["tp"] else "tp"
        by_head, whole = PartitionSpec(None, heads), PartitionSpec()
        outputs, self._matrices = jax.shard_map(
            delta_step.advance,
            mesh=self.mesh,
            in_specs=(by_head, whole, whole, *[by_head] * len(inputs)),
            out_specs=by_head,
            check_vma=False,
        )(self.pool.matrices, self.states, self.lengths, *(x[:, 0] for x in inputs))
        return outputs[:, None]

    def _matrices_after(self, tokens: jax.Array) -> jax.Array:
        return self._matrices


def has_step_kernel(mesh: Mesh, config: ModelConfig) -> bool:
    """Returns whether a model has Gated DeltaNet, and a kernel for it that has passed its check."""
    nets = {kind.delta_net for kind in config.kinds if kind.delta_net}
    return bool(nets) and not any(_step_kernel_obstacle(mesh.devices.flat[0], x) for x in nets)


def check_step_kernel(key_dim: int, value_dim: int) -> None:
    """Raises unless the kernel agrees with XLA on a small input, on the default device."""
    from jdelta.pallas import delta_step

    rng = np.random.default_rng(0)
    states, lengths = jnp.asarray([2, SPARE_STATE, 1]), jnp.asarray([5, 0, 0])
    shapes = (1, key_dim), (1, key_dim), (2, value_dim), (2,), (2,)
    inputs = DeltaInputs(*(jnp.asarray(rng.normal(0, 0.3, (3, 1, *x)), "float32") for x in shapes))
    matrices = jnp.asarray(rng.normal(size=(4, 2, value_dim, key_dim)), "float32")
    plain = TreeRecurrence(
        RecurrentStates(None, matrices), states, lengths, jnp.ones((3, 1, 1), bool)
    )
    expected = plain.delta_rule(inputs)[::2, 0], plain._matrices_after(jnp.zeros(3, "int32"))[1:]
    outputs, after = jax.jit(delta_step.advance)(
        matrices, states, lengths, *(x[:, 0] for x in inputs)
    )
    kernels.compare((outputs[::2], after[1:]), expected)


@functools.cache
def _step_kernel_obstacle(device: jax.Device, net: DeltaNet) -> str | None:
    if obstacle := kernels.obstacle(device):
        return obstacle
    from jdelta.pallas import delta_step

    if not delta_step.takes(net.key_dim, net.value_dim):
        return f"the Pallas kernel does not take {net}"
    check = functools.partial(check_step_kernel, net.key_dim, net.value_dim)
    return kernels.check_failure(check, "delta rule", device)


def _put(array: jax.Array, index: jax.Array, new: jax.Array) -> jax.Array:
    # Without the barrier XLA copies all of `array`, to read it while it is written.
    return array.at[index].set(lax.optimization_barrier(new))
