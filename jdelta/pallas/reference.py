"""The sync kernels' references, in plain XLA. The `xla` backend runs these."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.pallas.hashing import BLOCK, ROW, mix, mix_runs
from jdelta.pallas.window import Window

_WORDS_AT_ONCE = 1 << 22  # Of small windows that are summed together.


def scan(old: jax.Array, new: jax.Array, table: jax.Array, run: int) -> tuple[jax.Array, jax.Array]:
    """Compares two versions of a slab, and sums the new one.

    Args:
        old: word[blocks * BLOCK].
        new: word[blocks * BLOCK].
        table: uint32[blocks, fields], a descriptor for each block; see `mix_runs`.
        run: The length of the slab's runs, as `mix_runs` means it.

    Returns:
        A bitmap, uint32[size / 32], with a bit set for each word that changed; and the sum of
        each block's new words, uint32[blocks, 2].
    """
    changed = (old != new).astype(jnp.uint32).reshape(-1, ROW)
    bits = changed << lax.broadcasted_iota(jnp.uint32, (1, ROW), 1)
    runs = new.reshape(len(table), BLOCK // run, run).astype(jnp.uint32)  # [block, run, word]
    starts = lax.broadcasted_iota(jnp.uint32, (1, BLOCK // run, 1), 1) * jnp.uint32(run)
    within = lax.broadcasted_iota(jnp.uint32, (1, 1, run), 2)
    components = mix_runs(runs, starts, within, [field[:, None, None] for field in table.T])
    sums = [terms.sum(axis=(1, 2), dtype=jnp.uint32) for terms in components]
    return bits.sum(axis=1, dtype=jnp.uint32), jnp.stack(sums, axis=1)


@functools.partial(jax.jit, static_argnames="window")
def digest(words: jax.Array, window: Window, corners: jax.Array, sources: jax.Array) -> jax.Array:
    """Returns the sums of some windows of a shard.

    Args:
        words: The shard.
        window: What the windows have in common.
        corners: int[windows, rank], where each is in the shard.
        sources: uint32[windows, 3 + rank], where each is in its tensor: the key, the position of
            its corner, and a stride for each axis.

    Returns:
        uint32[windows, 2].
    """

    def sum_window(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        corner, (key0, key1, positions, *strides) = rows
        for axis, stride in enumerate(strides):
            positions += lax.broadcasted_iota(jnp.uint32, window.shape, axis) * stride
        components = mix(read(words, window, corner).astype(jnp.uint32), positions, (key0, key1))
        return jnp.stack([terms.sum(dtype=jnp.uint32) for terms in components])

    if len(corners) == 1:
        return sum_window((corners[0], sources[0]))[None]
    together = min(_WORDS_AT_ONCE // math.prod(window.shape), len(corners))
    return lax.map(sum_window, (corners, sources), batch_size=together if together > 1 else None)


def xor(words: jax.Array, window: Window, corner: jax.Array, masks: jax.Array) -> jax.Array:
    """Returns the shard `words` with `masks`, of the window's shape, XORed in at `corner`."""
    return write(words, window, corner, read(words, window, corner) ^ masks)


def read(words: jax.Array, window: Window, corner: jax.Array) -> jax.Array:
    """Returns the window of the shard `words` that is at `corner`."""
    view = words.reshape(window.view)
    return lax.dynamic_slice(view, list(corner), window.shape, allow_negative_indices=False)


def write(words: jax.Array, window: Window, corner: jax.Array, values: jax.Array) -> jax.Array:
    """Returns the shard `words` with the window at `corner` replaced by `values`."""
    view = words.reshape(window.view)
    updated = lax.dynamic_update_slice(view, values, list(corner), allow_negative_indices=False)
    return updated.reshape(words.shape)
