"""The scan kernel: one pass over two versions of a slab."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jdelta.pallas import reference
from jdelta.pallas.hashing import BLOCK, ROW, mix_runs
from jdelta.pallas.tiles import Ref, Tile, launch, uint32, unsigned


def scan(old: jax.Array, new: jax.Array, table: jax.Array, run: int) -> tuple[jax.Array, jax.Array]:
    """Computes `reference.scan`, and falls back to it if the runs are shorter than a row."""
    if run < ROW:
        return reference.scan(old, new, table, run)
    blocks, fields = table.shape
    tile = Tile.of_bitmap_words(old.dtype)
    steps = BLOCK // ROW // tile.rows

    def kernel(old_ref: Ref, new_ref: Ref, table_ref: Ref, bitmap_ref: Ref, sums_ref: Ref) -> None:
        block = lax.axis_index("block")
        descriptor = [table_ref[block, field] for field in range(fields)]

        def step(index: jax.Array) -> list[jax.Array]:
            top = (block * steps + index) * tile.rows
            before = unsigned(tile.load(tile.at(old_ref, top)))
            after = unsigned(tile.load(tile.at(new_ref, top)))
            row, column = tile.coordinates()
            bits = jnp.where(before != after, np.uint32(1) << column, np.uint32(0))
            bitmap_ref[pl.ds(top, tile.rows)] = bits.sum(axis=1, dtype=jnp.uint32)
            starts = (row + unsigned(index * tile.rows)) * np.uint32(ROW)
            return mix_runs(after, starts, column, descriptor)

        for component, total in enumerate(tile.sum_terms(step, np.int32(0), np.int32(steps))):
            sums_ref[block, component] = total

    results = uint32(old.size // ROW), uint32(blocks, 2)
    return launch(kernel, blocks, results)(old.reshape(-1, ROW), new.reshape(-1, ROW), table)
