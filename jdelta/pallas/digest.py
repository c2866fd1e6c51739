"""The digest kernel: the sums of windows of live weights, in any fused or transposed layout."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jdelta.format import affine
from jdelta.pallas import reference
from jdelta.pallas.hashing import mix
from jdelta.pallas.tiles import (
    TILES_PER_BLOCK,
    Ref,
    Tile,
    launch,
    tile_range,
    uint32,
    unravel,
    unsigned,
)
from jdelta.pallas.window import Window


@functools.partial(jax.jit, static_argnames="window")  # Layers that are alike are lowered once.
def digest(words: jax.Array, window: Window, corners: jax.Array, sources: jax.Array) -> jax.Array:
    """Computes `reference.digest`, and falls back to it for windows that tiles do not fit.

    Tiles lie along the window's last axis and one other, and the remaining axes are walked an
    index at a time. Where an extent is not a whole number of tiles, the last tile is moved back
    to fit, and the words that it shares with the one before are left out.
    """
    row_axis = window.row_axis(words.dtype.itemsize)
    if row_axis is None or corners.dtype != jnp.int32:
        return reference.digest(words, window, corners, sources)
    tile = Tile.of_cache_lines(words.dtype)
    rank = len(window.shape)
    tile_shape = [tile.rows if axis == row_axis else 1 for axis in range(rank - 1)] + [tile.columns]
    counts = [pl.cdiv(extent, size) for extent, size in zip(window.shape, tile_shape, strict=True)]
    blocks_per_window = pl.cdiv(math.prod(counts), TILES_PER_BLOCK)
    strides = affine.strides(window.view)
    width = strides[row_axis]

    def kernel(matrix_ref: Ref, corners_ref: Ref, sources_ref: Ref, sums_ref: Ref) -> None:
        block = lax.axis_index("block")
        which, part = unravel(block, (len(corners), blocks_per_window))
        corner = [corners_ref[which, axis] for axis in range(rank)]
        key0, key1, first, *source_strides = (sources_ref[which, i] for i in range(3 + rank))

        def step(index: jax.Array) -> list[jax.Array]:
            within = dict(zip((row_axis, rank - 1), tile.coordinates(), strict=True))
            top = left = jnp.int32(0)
            position = first
            is_fresh = jnp.uint32(1)
            for axis, count in enumerate(unravel(index, counts)):
                start = count * tile_shape[axis]
                if window.shape[axis] % tile_shape[axis]:
                    moved = lax.min(start, np.int32(window.shape[axis] - tile_shape[axis]))
                    is_fresh *= unsigned(within[axis] >= unsigned(start - moved))
                    start = moved
                position += unsigned(start) * source_strides[axis]
                if axis <= row_axis:
                    top += (corner[axis] + start) * (strides[axis] // width)
                else:
                    left += (corner[axis] + start) * strides[axis]
            for axis, offsets in within.items():
                position += offsets * source_strides[axis]
            loaded = unsigned(tile.load(tile.at(matrix_ref, top, left)))
            return mix(loaded, position, (key0, key1), counts=is_fresh)

        for component, total in enumerate(
            tile.sum_terms(step, *tile_range(part, math.prod(counts)))
        ):
            sums_ref[block, component] = total

    blocks = len(corners) * blocks_per_window
    sums = launch(kernel, blocks, uint32(blocks, 2))(words.reshape(-1, width), corners, sources)
    return sums.reshape(len(corners), blocks_per_window, 2).sum(axis=1, dtype=jnp.uint32)
