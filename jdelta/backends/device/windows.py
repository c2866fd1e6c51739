"""Pieces as boxes of a reshaped shard, which is the form that a device reads at full speed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jdelta.format.affine import Axis, Piece
from jdelta.format.tensor import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """The box of `shape` at `corner`, in a shard reshaped to `view`."""

    corner: np.ndarray
    view: Shape = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})


def index_dtype(size: int) -> np.dtype:
    """A type for positions in `size` words, with room for a batch's padding after them."""
    return np.dtype(np.int32 if size < 2**31 - 2**21 else np.int64)


def windows(piece: Piece, size: int) -> Iterator[tuple[Any, Piece, Window]]:
    """Cuts a tidy piece of a shard of `size` words into windows; nearly always there is one.

    With each comes its NumPy index into an array of the piece's extents, and its part of the
    piece, which has an axis for each of the window's.
    """
    if not piece.axes or piece.axes[-1].dst != 1:
        piece = piece._replace(axes=(*piece.axes, Axis(1, 0, 1)))
    strides = [axis.dst for axis in piece.axes]
    levels = list(zip((size, *strides), strides, strict=False))
    view = tuple(outer // stride for outer, stride in levels)
    corner = [piece.dst % outer // stride for outer, stride in levels]
    fits = all(at + n <= end for at, n, end in zip(corner, piece.extents, view, strict=True))
    if fits and all(outer % stride == 0 for outer, stride in levels):
        yield (...,), piece, Window(np.array(corner, index_dtype(size)), view, piece.extents)
        return
    for i in range(piece.axes[0].extent):
        row = piece.take(0, i, i + 1)
        for index, part, window in windows(row._replace(axes=row.axes[1:]), size):
            yield (i, *index), part, window
