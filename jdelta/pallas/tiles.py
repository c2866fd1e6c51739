"""Tiles: what a block's 128 threads load at once, each a run of neighbouring words."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any


class Tile(NamedTuple):
    columns: int
    run: int  # Words that one thread holds.

    @classmethod
    def of_bitmap_words(cls, word: np.dtype) -> Self:
        """A row has a word for each bit of a uint32. Storing those needs runs of 8 or more."""
        return cls(32, max(16 // word.itemsize, 8))

    @classmethod
    def of_cache_lines(cls, word: np.dtype) -> Self:
        """A row is 128 bytes. Mosaic refuses to store less of a line."""
        return cls(128 // word.itemsize, 16 // word.itemsize)

    @property
    def rows(self) -> int:
        return 128 * self.run // self.columns

    @property
    def layout(self) -> Any:
        """Without a stated layout, loads are word by word rather than 128 bits wide."""
        tiles = (self.rows, self.columns), (self.rows // 4, self.columns), (self.run,)
        return plgpu.Layout.TILED(
            plgpu.Tiling(tiles), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
        )

    def at(self, ref: Ref, row: jax.Array, column: jax.Array | int = 0) -> Ref:
        """`column` counts tiles, which is how the compiler learns that it is aligned."""
        return ref.at[pl.ds(row, self.rows), pl.ds(column * self.columns, self.columns)]

    def load(self, ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=self.layout, optimized=False)  # type: ignore[call-arg]

    def coordinates(self) -> list[jax.Array]:
        """Each word's row and column, as uint32."""
        shape = self.rows, self.columns
        return [
            unsigned(plgpu.broadcasted_iota(jnp.int32, shape, d, layout=self.layout))
            for d in (0, 1)
        ]

    def totals(
        self, step: Callable[[jax.Array], list[jax.Array]], steps: int, count: int
    ) -> list[jax.Array]:
        """Sums each of the `count` uint32 tiles that `step` returns, over all steps and words."""

        def add(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            return [total + term for total, term in zip(sums, step(i), strict=True)]

        zero = plgpu.layout_cast(jnp.zeros((self.rows, self.columns), jnp.uint32), self.layout)
        # A loop, since unrolling takes all the registers.
        sums = lax.fori_loop(np.int32(0), np.int32(steps), add, [zero] * count)
        return [x.sum(axis=1, dtype=jnp.uint32).sum(axis=0, dtype=jnp.uint32) for x in sums]


def unsigned(x: jax.Array) -> jax.Array:
    return lax.convert_element_type(x, jnp.uint32)
