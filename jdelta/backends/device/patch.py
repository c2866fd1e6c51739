"""The programs of a sync. One patches many shards in place, and one sums many.

Shapes alone decide what is compiled: places, corners and keys are run-time values, and changes
come in batches of a fixed capacity.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Format

from jdelta.backends import words
from jdelta.backends.base import Shard
from jdelta.backends.device.kernels import Kernels
from jdelta.pallas import reference
from jdelta.pallas.window import Window

Order = tuple[int, ...] | None  # A shard's axes as they lie in memory. None is row-major.


class WindowTables(NamedTuple):
    """The corners and sources of one shard's windows of one shape; see `reference.digest`."""

    corners: Any
    sources: Any


def capacity(size: int) -> int:
    """Returns how many changes a batch holds, for a shard of `size` words.

    A usual step fits in one batch.
    """
    return max(size // 64, min(size, 8192))


@functools.lru_cache(256)
def patch_program(shard: Shard) -> Any:
    """Returns a jitted function that XORs a row of masks into each of some donated shards.

    A place past a shard's end is ignored.
    """
    order = words.memory_order(shard)

    @jax.named_scope("patch")
    def patch_one(array: jax.Array, places: jax.Array, masks: jax.Array) -> jax.Array:
        held = _to_words(array, order)
        chosen = held.reshape(-1).at[places]
        # Without the barrier XLA fuses the gather into the scatter, and then copies the shard.
        patched = lax.optimization_barrier(
            chosen.get(mode="clip", wrap_negative_indices=False) ^ masks
        )
        flat = chosen.set(patched, mode="drop", unique_indices=True, wrap_negative_indices=False)
        return _from_words(flat.reshape(held.shape), array, order)

    def patch_shards(arrays: Sequence[Any], places: jax.Array, masks: jax.Array) -> Any:
        return [patch_one(array, places[row], masks[row]) for row, array in enumerate(arrays)]

    return _in_place(patch_shards, shard)


@functools.lru_cache(256)
def digest_program(kernels: Kernels, order: Order, windows: tuple[Window, ...]) -> Any:
    """Returns a jitted function that sums every window of some shards, given their tables."""

    @jax.named_scope("digest")
    def digest_shards(
        arrays: Sequence[jax.Array], tables: Sequence[Sequence[WindowTables]]
    ) -> jax.Array:
        sums = [
            kernels.digest(_to_words(array, order), window, corners, sources)
            for array, ours in zip(arrays, tables, strict=True)
            for window, (corners, sources) in zip(windows, ours, strict=True)
        ]
        return jnp.concatenate(sums)

    return jax.jit(digest_shards)


@functools.lru_cache(1024)
def update_program(update: Callable[..., jax.Array], shard: Shard, window: Window) -> Any:
    """Returns `update`, a write or an XOR of a window, jitted for a donated shard of any dtype."""
    order = words.memory_order(shard)

    def update_window(array: jax.Array, corner: jax.Array, values: jax.Array) -> jax.Array:
        return _from_words(update(_to_words(array, order), window, corner, values), array, order)

    return _in_place(update_window, shard)


@functools.partial(jax.jit, static_argnames=("order", "window"))
def read(array: jax.Array, order: Order, window: Window, corner: jax.Array) -> jax.Array:
    """Returns the words of the window of a shard that is at `corner`."""
    return reference.read(_to_words(array, order), window, corner)


join_sums = jax.jit(jnp.concatenate)


def _in_place(fn: Callable[..., Any], shard: Shard) -> Any:
    """Jits `fn` so that its first argument is donated, and its results keep the shard's layout."""
    if words.memory_order(shard) is None:
        return jax.jit(fn, donate_argnums=0)
    sharding = jax.sharding.make_single_device_sharding(shard.device)
    return jax.jit(fn, donate_argnums=0, out_shardings=Format(shard.layout, sharding))


def _to_words(array: jax.Array, order: Order) -> jax.Array:
    """Returns an array's words with their axes in memory order, so that nothing moves."""
    held = words.to_words(array)
    return held if order is None else held.transpose(order)


def _from_words(held: jax.Array, like: jax.Array, order: Order) -> jax.Array:
    if order is not None:
        held = held.transpose([order.index(axis) for axis in range(len(order))])
    return words.from_words(held, str(like.dtype))
