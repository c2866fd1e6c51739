"""Windows: the boxes of a shard that the digest and XOR kernels work on."""

import math
from typing import NamedTuple

from jdelta.format import affine
from jdelta.format.tensor import Shape

VECTOR_BYTES = 16  # What one thread loads at once.
LINE_BYTES = 128  # A row of a tile. Mosaic refuses to store less than a cache line.
TILE_ROWS = 16


class Window(NamedTuple):
    """A box of `shape` in a shard that is reshaped to `view`.

    Its corner is known only at run time, so that windows which are alike share a compilation.
    `aligned` says whether that corner, along the last axis, is at a whole number of vectors.
    """

    view: Shape
    shape: Shape
    aligned: bool

    def row_axis(self, word_bytes: int) -> int | None:
        """Returns the axis along which a tile's rows lie, or None if tiles do not fit.

        The shard is then read as a matrix whose width is that axis's stride.
        """
        vector = VECTOR_BYTES // word_bytes
        if not self.aligned or self.view[-1] % vector or self.shape[-1] % vector:
            return None
        if self.shape[-1] < LINE_BYTES // word_bytes:
            return None
        size = math.prod(self.view)
        fitting = [
            axis
            for axis, width in enumerate(affine.strides(self.view)[:-1])
            if self.shape[axis] >= TILE_ROWS and max(width, size // width) < 2**31
        ]
        return min(fitting, key=lambda axis: overlap(self.shape[axis]), default=None)

    def is_whole_tiles(self, word_bytes: int) -> bool:
        """Returns whether the window is a matrix that tiles cover with no overlap."""
        if len(self.shape) != 2 or self.row_axis(word_bytes) is None:
            return False
        rows, columns = self.shape
        return rows % TILE_ROWS == 0 and columns * word_bytes % LINE_BYTES == 0


def overlap(rows: int) -> float:
    """Returns the share of `rows` that is read twice, when the last tile is moved back to fit."""
    return -rows % TILE_ROWS / rows
