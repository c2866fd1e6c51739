"""The three kernels: the XOR scan, the digest of live weights, and dense XOR in place.

Each walks tiles of 32 columns with 128-bit loads. They use only what both the CUDA lowering and
the interpreter support, so that every line can be checked without a GPU. `backends/xla.py` has
the reference for each.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas.hashing import BLOCK, mix, mix_block

Ref = Any
COLUMNS = 32


def tile_rows(word: np.dtype) -> int:
    return 4 * _vector(word)


def scan(
    old: jax.Array,  # word[blocks * BLOCK]
    new: jax.Array,  # word[blocks * BLOCK]
    table: jax.Array,  # uint32[blocks, fields]: see `mix_block`
) -> tuple[jax.Array, jax.Array]:
    """Reads both slabs once.

    Returns a bitmap, uint32[size / 32], with a bit set for each word that changed; and for each
    block its number of changes and the sum of its new words, uint32[blocks, 3].
    """
    blocks, fields = table.shape
    rows = tile_rows(old.dtype)
    steps = BLOCK // COLUMNS // rows

    def kernel(old_ref: Ref, new_ref: Ref, table_ref: Ref, bitmap_ref: Ref, stats_ref: Ref) -> None:
        block = lax.axis_index("block")
        descriptor = [table_ref[block, field] for field in range(fields)]

        def step(i: jax.Array) -> list[jax.Array]:
            tile = pl.ds((block * steps + i) * rows, rows)
            before, after = (_load(ref.at[tile]).astype(jnp.uint32) for ref in (old_ref, new_ref))
            row, column = _coordinates(old.dtype)
            changed = (before != after).astype(jnp.uint32)
            bitmap_ref[tile] = (changed << column).sum(axis=1, dtype=jnp.uint32)
            offsets = (row + _unsigned(i * rows)) * np.uint32(COLUMNS) + column
            return [changed, *mix_block(after, offsets, descriptor)]

        for k, total in enumerate(_accumulate(step, steps, 3, old.dtype)):
            stats_ref[block, k] = total

    out = (_uint32(old.size // COLUMNS), _uint32(blocks, 3))
    return _launch(kernel, blocks, out)(old.reshape(-1, COLUMNS), new.reshape(-1, COLUMNS), table)


def digest(
    words: jax.Array,  # word[height, width]
    corner: jax.Array,  # int32[2]: the window's first row, and its first column over COLUMNS
    source: jax.Array,  # uint32[5]: the key; the corner's position; the row and column strides
    shape: Sequence[int],  # Of the window, in whole tiles.
) -> jax.Array:
    """The sum of a window of `words`, uint32[2]."""
    blocks, steps, locate = _walk(shape, words.dtype)

    def kernel(words_ref: Ref, corner_ref: Ref, source_ref: Ref, sums_ref: Ref) -> None:
        block = lax.axis_index("block")
        *key, first, down, across = (source_ref[k] for k in range(5))

        def step(i: jax.Array) -> list[jax.Array]:
            y, x = locate(block, i)
            tile = _load(_tile(words_ref, corner_ref[0] + y, corner_ref[1] + x))
            row, column = _coordinates(words.dtype)
            row, column = row + _unsigned(y), column + _unsigned(x * COLUMNS)
            return mix(tile.astype(jnp.uint32), first + row * down + column * across, key)

        for k, total in enumerate(_accumulate(step, steps, 2, words.dtype)):
            sums_ref[block, k] = total

    sums = _launch(kernel, blocks, _uint32(blocks, 2))(words, corner, source)
    return sums.sum(axis=0, dtype=jnp.uint32)


def xor(
    words: jax.Array,  # word[height, width]
    corner: jax.Array,  # int32[2]: as for `digest`
    masks: jax.Array,  # word[rows, columns], in whole tiles
) -> jax.Array:
    """XORs `masks` into a window of `words`, in place if that is donated."""
    blocks, steps, locate = _walk(masks.shape, words.dtype)

    def kernel(words_ref: Ref, corner_ref: Ref, masks_ref: Ref) -> None:
        block = lax.axis_index("block")

        @pl.loop(0, steps)
        def _(i: jax.Array) -> None:
            y, x = locate(block, i)
            tile = _tile(words_ref, corner_ref[0] + y, corner_ref[1] + x)
            tile[...] = _load(tile) ^ _load(_tile(masks_ref, y, x))

    ref = jax.new_ref(words)  # A kernel cannot alias an output to an input, but it can take a ref.
    _launch(kernel, blocks, ())(ref, corner, masks)
    return jax.freeze(ref)


def _launch(kernel: Callable[..., None], blocks: int, out: object) -> Callable[..., Any]:
    return plgpu.kernel(kernel, out_type=out, grid=(blocks,), grid_names=("block",))


def _walk(shape: Sequence[int], word: np.dtype) -> tuple[int, int, Callable[..., Any]]:
    """Deals a window's tiles out to blocks, a few neighbours in a row to each."""
    rows, across = tile_rows(word), shape[1] // COLUMNS
    steps = max(n for n in range(1, 17) if across % n == 0)

    def locate(block: jax.Array, i: jax.Array) -> tuple[jax.Array, jax.Array]:
        per_row = np.int32(across // steps)
        return lax.div(block, per_row) * rows, lax.rem(block, per_row) * steps + i

    return math.prod(shape) // (rows * COLUMNS * steps), steps, locate


def _accumulate(
    step: Callable[[jax.Array], list[jax.Array]], steps: int, count: int, word: np.dtype
) -> list[jax.Array]:
    """Sums each of the `count` tiles that `step` returns, over all steps and all elements."""

    def add(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        return [total + term for total, term in zip(totals, step(i), strict=True)]

    zero = plgpu.layout_cast(jnp.zeros((tile_rows(word), COLUMNS), jnp.uint32), _layout(word))
    # A loop, since unrolling takes all the registers.
    totals = lax.fori_loop(np.int32(0), np.int32(steps), add, [zero] * count)
    return [x.sum(axis=1, dtype=jnp.uint32).sum(axis=0, dtype=jnp.uint32) for x in totals]


def _vector(word: np.dtype) -> int:
    """Words that a thread holds of a tile. Mosaic cannot store the bitmap with fewer than 8."""
    return max(16 // word.itemsize, 8)


@functools.cache
def _layout(word: np.dtype) -> Any:
    """Neighbouring words go to one thread. Without a stated layout, loads are word by word."""
    vector = _vector(word)
    tiling = plgpu.Tiling(((tile_rows(word), COLUMNS), (vector, COLUMNS), (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _tile(ref: Ref, row: jax.Array, column: jax.Array) -> Ref:
    # The column counts tiles, which is how the compiler learns that it is aligned.
    return ref.at[pl.ds(row, tile_rows(ref.dtype)), pl.ds(column * COLUMNS, COLUMNS)]


def _load(tile: Ref) -> jax.Array:
    return plgpu.load(tile, layout=_layout(tile.dtype), optimized=False)


def _coordinates(word: np.dtype) -> list[jax.Array]:
    shape, layout = (tile_rows(word), COLUMNS), _layout(word)
    return [_unsigned(plgpu.broadcasted_iota(jnp.int32, shape, d, layout=layout)) for d in (0, 1)]


def _unsigned(x: jax.Array) -> jax.Array:
    return lax.convert_element_type(x, jnp.uint32)


def _uint32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.uint32)
