"""The XOR kernel: dense masks into a window, in place."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jdelta.pallas import reference
from jdelta.pallas.tiles import TILES_PER_BLOCK, Ref, Tile, launch, tile_range, unravel
from jdelta.pallas.window import Window


def xor(words: jax.Array, window: Window, corner: jax.Array, masks: jax.Array) -> jax.Array:
    """Computes `reference.xor`, and falls back to it unless the window is whole tiles."""
    if not window.is_whole_tiles(words.dtype.itemsize) or corner.dtype != jnp.int32:
        return reference.xor(words, window, corner, masks)
    tile = Tile.of_cache_lines(words.dtype)
    counts = window.shape[0] // tile.rows, window.shape[1] // tile.columns

    def kernel(matrix_ref: Ref, corner_ref: Ref, masks_ref: Ref) -> None:
        top = corner_ref[0]
        left = corner_ref[1]

        @pl.loop(*tile_range(lax.axis_index("block"), math.prod(counts)))
        def _(index: jax.Array) -> None:
            down, across = unravel(index, counts)
            row = down * tile.rows
            column = across * tile.columns
            target = tile.at(matrix_ref, top + row, left + column)
            target[...] = tile.load(target) ^ tile.load(tile.at(masks_ref, row, column))

    # A kernel cannot alias an output to an input, but it can take a ref.
    ref = jax.new_ref(words.reshape(window.view))
    launch(kernel, pl.cdiv(math.prod(counts), TILES_PER_BLOCK), ())(ref, corner, masks)
    return jax.freeze(ref).reshape(words.shape)
