"""Tiles: what a block's 128 threads load at once, each a run of neighbouring words."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas.hashing import ROW
from jdelta.pallas.window import LINE_BYTES, VECTOR_BYTES

Ref = Any

TILES_PER_BLOCK = 16  # Of a window.


class Tile(NamedTuple):
    """The shape and register layout of a matrix of words that one block loads at once."""

    columns: int
    run: int  # Words that one thread holds.

    @classmethod
    def of_bitmap_words(cls, word: np.dtype) -> Self:
        """Returns the tile whose rows have a word for each bit of a uint32.

        Storing those uint32s needs runs of 8 or more.
        """
        return cls(ROW, max(VECTOR_BYTES // word.itemsize, 8))

    @classmethod
    def of_cache_lines(cls, word: np.dtype) -> Self:
        """Returns the tile whose rows are cache lines, with a 16-byte vector for each thread."""
        return cls(LINE_BYTES // word.itemsize, VECTOR_BYTES // word.itemsize)

    @property
    def rows(self) -> int:
        return 128 * self.run // self.columns

    @property
    def layout(self) -> Any:
        """The tile's layout in registers. Without one, loads are by word and not 128 bits wide."""
        tiles = (self.rows, self.columns), (self.rows // 4, self.columns), (self.run,)
        return plgpu.Layout.TILED(
            plgpu.Tiling(tiles), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
        )

    def at(self, ref: Ref, row: jax.Array, column: jax.Array | int = 0) -> Ref:
        """Returns the tile at a row and a column of a matrix. The column must be whole runs."""
        if not isinstance(column, int):  # The product shows the compiler that it is aligned.
            column = lax.div(column, np.int32(self.run)) * self.run
        return ref.at[pl.ds(row, self.rows), pl.ds(column, self.columns)]

    def load(self, ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)  # type: ignore[call-arg]

    def coordinates(self) -> list[jax.Array]:
        """Returns each word's row and column, as uint32."""
        shape = self.rows, self.columns
        return [
            unsigned(plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=self.layout))
            for axis in (0, 1)
        ]

    def sum_terms(
        self, step: Callable[[jax.Array], list[jax.Array]], start: Any, stop: Any
    ) -> list[jax.Array]:
        """Sums each of the two uint32 tiles that `step` returns, over its steps and their words."""

        def add(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            return [total + terms for total, terms in zip(totals, step(index), strict=True)]

        zero = plgpu.layout_cast(jnp.zeros((self.rows, self.columns), jnp.uint32), self.layout)
        # A loop, since unrolling takes all the registers.
        totals = lax.fori_loop(start, stop, add, [zero, zero])
        return [x.sum(axis=1, dtype=jnp.uint32).sum(axis=0, dtype=jnp.uint32) for x in totals]


def launch(kernel: Callable[..., None], blocks: int, results: object) -> Callable[..., Any]:
    """Returns `kernel` as a function that runs it on a grid of `blocks`, named "block"."""
    return plgpu.kernel(kernel, out_type=results, grid=(blocks,), grid_names=("block",))


def tile_range(block: jax.Array, tiles: int) -> tuple[jax.Array, jax.Array]:
    """Returns the start and the stop of the range of a window's `tiles` that a block takes."""
    start = block * TILES_PER_BLOCK
    return start, lax.min(start + TILES_PER_BLOCK, np.int32(tiles))


def unravel(index: jax.Array, counts: Sequence[int]) -> list[jax.Array]:
    """Does `jnp.unravel_index`, without the checks that Mosaic cannot lower."""
    coordinates = []
    for count in reversed(counts[1:]):
        coordinates.append(lax.rem(index, np.int32(count)))
        index = lax.div(index, np.int32(count))
    return [index, *reversed(coordinates)]


def unsigned(x: jax.Array) -> jax.Array:
    return lax.convert_element_type(x, jnp.uint32)


def uint32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.uint32)


def swizzled(shape: tuple[int, ...], dtype: Any, line: int = 128) -> Any:
    """Returns a scratch type in shared memory, laid out as `wgmma` and the copy engine want."""
    tiling = plgpu.TilingTransform((8, line // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(line)))
