"""The three kernels: the XOR scan, the digest of live weights, and dense XOR in place.

They use only what both the CUDA lowering and the interpreter support, so that every line can be
checked without a GPU. `backends/xla.py` has the reference for each.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas.hashing import BLOCK, mix, mix_block
from jdelta.pallas.tiles import Ref, Tile, unsigned


def scan(
    old: jax.Array,  # word[blocks * BLOCK]
    new: jax.Array,  # word[blocks * BLOCK]
    table: jax.Array,  # uint32[blocks, fields]: see `mix_block`
) -> tuple[jax.Array, jax.Array]:
    """Reads both slabs once.

    Returns a bitmap, uint32[size / 32], with a bit set for each word that changed; and for each
    block its number of changes and the sum of its new words, uint32[blocks, 3].
    """
    (blocks, fields), tile = table.shape, Tile.of_bitmap_words(old.dtype)
    steps = BLOCK // 32 // tile.rows

    def kernel(old_ref: Ref, new_ref: Ref, table_ref: Ref, bitmap_ref: Ref, stats_ref: Ref) -> None:
        block = lax.axis_index("block")
        descriptor = [table_ref[block, field] for field in range(fields)]

        def step(i: jax.Array) -> list[jax.Array]:
            first = (block * steps + i) * tile.rows
            before, after = (unsigned(tile.load(tile.at(ref, first))) for ref in (old_ref, new_ref))
            row, column = tile.coordinates()
            changed = unsigned(before != after)
            bitmap_ref[pl.ds(first, tile.rows)] = (changed << column).sum(axis=1, dtype=jnp.uint32)
            offsets = (row + unsigned(i * tile.rows)) * np.uint32(32) + column
            return [changed, *mix_block(after, offsets, descriptor)]

        for k, total in enumerate(tile.totals(step, steps, 3)):
            stats_ref[block, k] = total

    out = (_uint32(old.size // 32), _uint32(blocks, 3))
    return _launch(kernel, blocks, out)(old.reshape(-1, 32), new.reshape(-1, 32), table)


def digest(
    words: jax.Array,  # word[height, width]
    corner: jax.Array,  # int32[2]: the window's first row, and its first column in tiles
    source: jax.Array,  # uint32[5]: the key; the corner's position; the row and column strides
    shape: Sequence[int],  # Of the window, a whole number of tiles.
) -> jax.Array:
    """The sum of a window of `words`, uint32[2]."""
    tile = Tile.of_cache_lines(words.dtype)
    blocks, steps, locate = _walk(shape, tile)

    def kernel(words_ref: Ref, corner_ref: Ref, source_ref: Ref, sums_ref: Ref) -> None:
        block = lax.axis_index("block")
        top, left = corner_ref[0], corner_ref[1]
        *key, first, down, across = (source_ref[k] for k in range(5))

        def step(i: jax.Array) -> list[jax.Array]:
            (y, x), (row, column) = locate(block, i), tile.coordinates()
            row, column = row + unsigned(y), column + unsigned(x * tile.columns)
            loaded = tile.load(tile.at(words_ref, top + y, left + x))
            return mix(unsigned(loaded), first + row * down + column * across, key)

        for k, total in enumerate(tile.totals(step, steps, 2)):
            sums_ref[block, k] = total

    sums = _launch(kernel, blocks, _uint32(blocks, 2))(words, corner, source)
    return sums.sum(axis=0, dtype=jnp.uint32)


def xor(
    words: jax.Array,  # word[height, width]
    corner: jax.Array,  # int32[2]: as for `digest`
    masks: jax.Array,  # word[rows, columns], a whole number of tiles
) -> jax.Array:
    """XORs `masks` into a window of `words`, in place if that is donated."""
    tile = Tile.of_cache_lines(words.dtype)
    blocks, steps, locate = _walk(masks.shape, tile)

    def kernel(words_ref: Ref, corner_ref: Ref, masks_ref: Ref) -> None:
        block = lax.axis_index("block")
        top, left = corner_ref[0], corner_ref[1]

        @pl.loop(0, steps)
        def _(i: jax.Array) -> None:
            y, x = locate(block, i)
            target = tile.at(words_ref, top + y, left + x)
            target[...] = tile.load(target) ^ tile.load(tile.at(masks_ref, y, x))

    ref = jax.new_ref(words)  # A kernel cannot alias an output to an input, but it can take a ref.
    _launch(kernel, blocks, ())(ref, corner, masks)
    return jax.freeze(ref)


def _launch(kernel: Callable[..., None], blocks: int, out: object) -> Callable[..., Any]:
    return plgpu.kernel(kernel, out_type=out, grid=(blocks,), grid_names=("block",))


def _walk(shape: Sequence[int], tile: Tile) -> tuple[int, int, Callable[..., Any]]:
    """Deals out a window's tiles: the blocks, the tiles for each, and where a block's i-th is."""
    across = shape[1] // tile.columns
    tiles = shape[0] // tile.rows * across
    steps = max(n for n in range(1, 17) if tiles % n == 0)

    def locate(block: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        index = block * steps + i
        return lax.div(index, np.int32(across)) * tile.rows, lax.rem(index, np.int32(across))

    return tiles // steps, steps, locate


def _uint32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.uint32)
