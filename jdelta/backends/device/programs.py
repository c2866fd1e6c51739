"""Device programs in plain XLA: the references for the Pallas kernels, and all that moves words.

Shapes alone decide what is compiled. Places and counts are run-time values, and lists of changes
are handled in batches of a fixed capacity, so no number of changes causes a compilation.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jdelta.backends.device.windows import Window
from jdelta.backends.words import from_words, to_words
from jdelta.format import grid
from jdelta.pallas.hashing import BLOCK, mix, mix_block

_in_place = functools.partial(jax.jit, donate_argnums=0)


@jax.jit
def scan(old: jax.Array, new: jax.Array, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """See `jdelta.pallas.kernels.scan`."""
    changed = (old != new).astype(jnp.uint32).reshape(-1, 32)
    bitmap = (changed << lax.broadcasted_iota(jnp.uint32, (1, 32), 1)).sum(1, dtype=jnp.uint32)
    blocks = new.reshape(-1, BLOCK).astype(jnp.uint32)
    offsets = lax.broadcasted_iota(jnp.uint32, (1, BLOCK), 1)
    lanes = mix_block(blocks, offsets, jnp.split(table, table.shape[1], axis=1))
    counts = lax.population_count(bitmap).reshape(-1, BLOCK // 32)
    return bitmap, jnp.stack([x.sum(1, dtype=jnp.uint32) for x in (counts, *lanes)], axis=1)


@jax.jit
def digest(shard: jax.Array, window: Window, source: jax.Array) -> jax.Array:
    """The sum of a window. `source` is its key, its first position and a stride for each axis."""
    key0, key1, positions, *strides = source
    for axis, stride in enumerate(strides):
        positions += lax.broadcasted_iota(jnp.uint32, window.shape, axis) * stride
    lanes = mix(read(shard, window).astype(jnp.uint32), positions, (key0, key1))
    return jnp.stack([lane.sum(dtype=jnp.uint32) for lane in lanes])


@jax.jit
def read(shard: jax.Array, window: Window) -> jax.Array:
    view = to_words(shard).reshape(window.view)
    return lax.dynamic_slice(view, list(window.corner), window.shape, allow_negative_indices=False)


@_in_place
def write(shard: jax.Array, window: Window, words: jax.Array) -> jax.Array:
    view, corner = to_words(shard).reshape(window.view), list(window.corner)
    return like(shard, lax.dynamic_update_slice(view, words, corner, allow_negative_indices=False))


@_in_place
def xor(shard: jax.Array, window: Window, masks: jax.Array) -> jax.Array:
    return write(shard, window, read(shard, window) ^ masks)


@_in_place
def patch(shard: jax.Array, positions: jax.Array, masks: jax.Array) -> jax.Array:
    """XORs `masks` into flat `positions`. A position past the end is ignored."""
    flat = to_words(shard).reshape(-1)
    # Without the barrier XLA fuses the gather into the scatter, and then copies the whole shard.
    patched = lax.optimization_barrier(flat.at[positions].get(mode="clip") ^ masks)
    return like(shard, flat.at[positions].set(patched, mode="drop", unique_indices=True))


@functools.partial(jax.jit, donate_argnums=0, static_argnames="boxes")
def pack(
    slab: jax.Array,
    start: jax.Array,
    shards: Sequence[jax.Array],
    boxes: tuple[tuple[int, grid.Box], ...],  # Each is the index of a shard, and a box in it.
) -> jax.Array:
    """Writes boxes into a slab from `start` on, each padded to whole blocks."""
    flat = [to_words(shards[index])[grid.slices(box)].reshape(-1) for index, box in boxes]
    packed = jnp.concatenate([jnp.pad(words, (0, -words.size % BLOCK)) for words in flat])
    return lax.dynamic_update_slice(slab, packed, [start], allow_negative_indices=False)


@functools.partial(jax.jit, static_argnames="capacity")
def compact(
    old: jax.Array,
    new: jax.Array,
    bitmap: jax.Array,
    wanted: jax.Array,  # bool[blocks]
    skip: jax.Array,
    capacity: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The position, old word and new word of `capacity` changes, after the first `skip`.

    It works from the bitmap, since `jnp.nonzero` on the words needs more scratch than the slab.
    Slots past the last change hold junk.
    """
    bitmap = jnp.where(wanted[:, None], bitmap.reshape(wanted.size, -1), np.uint32(0)).reshape(-1)
    ends = lax.cumsum(lax.population_count(bitmap).astype(jnp.int32))
    ranks = skip + lax.iota(jnp.int32, capacity)
    index = jnp.searchsorted(ends, ranks, side="right", method="scan_unrolled")
    index = jnp.minimum(index, bitmap.size - 1)
    # A change with n later ones in its word is the highest bit that leaves n + 1 from it upwards.
    later = (ends[index] - 1 - ranks).astype(jnp.uint32)
    bits, bit = bitmap[index], jnp.zeros(capacity, jnp.uint32)
    for step in np.array([16, 8, 4, 2, 1], np.uint32):
        bit = jnp.where(lax.population_count(bits >> bit + step) > later, bit + step, bit)
    positions = index * 32 + bit.astype(jnp.int32)
    return positions, old[positions], new[positions]


@jax.jit
def take_blocks(slab: jax.Array, blocks: jax.Array) -> jax.Array:
    return slab.reshape(-1, BLOCK)[blocks]


def like(shard: jax.Array, words: jax.Array) -> jax.Array:
    """`words` in the shape and dtype of `shard`."""
    return from_words(words.reshape(shard.shape), str(shard.dtype))
