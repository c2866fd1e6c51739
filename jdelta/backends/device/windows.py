"""Pieces as windows of a reshaped shard, which is the form that a device reads at full speed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jdelta.format.affine import Axis, Piece
from jdelta.pallas import window as tiles
from jdelta.pallas.window import Window


class WindowedPiece(NamedTuple):
    """A part of a piece that is one window."""

    window: Window
    corner: tuple[int, ...]
    piece: Piece  # With an axis for each of the window's.
    within: tuple[Any, ...]  # The index of the part, in a NumPy array of the whole piece's extents.


def frame(piece: Piece, size: int, word_bytes: int) -> Iterator[WindowedPiece]:
    """Cuts a tidy piece of a shard of `size` words into windows. Nearly always there is one."""
    if not piece.axes or piece.axes[-1].dst != 1:
        piece = piece._replace(axes=(*piece.axes, Axis(1, 0, 1)))
    options = [_fit(x, size, word_bytes) for x in (_folded(piece, word_bytes), piece) if x]
    fitting = [option for option in options if option]
    if fitting:
        yield min(fitting, key=lambda option: _waste(option.window, word_bytes))
        return
    for position in range(piece.axes[0].extent):
        row = piece.take(0, position, position + 1)
        for part in frame(row._replace(axes=row.axes[1:]), size, word_bytes):
            yield part._replace(within=(position, *part.within))


def _folded(piece: Piece, word_bytes: int) -> Piece | None:
    """Folds a piece's last axis into cache lines, so that a tile is contiguous.

    It returns None unless that axis is whole lines, and enough of them for a tile.
    """
    line = tiles.LINE_BYTES // word_bytes
    *outer, (extent, stride, _) = piece.axes
    if extent % line or extent < tiles.TILE_ROWS * line:
        return None
    lines = Axis(extent // line, line * stride, line)
    return piece._replace(axes=(*outer, lines, Axis(line, stride, 1)))


def _fit(piece: Piece, size: int, word_bytes: int) -> WindowedPiece | None:
    """Returns the piece as one window, or None if it is not a box of any reshape of the shard."""
    strides = [axis.dst for axis in piece.axes]
    levels = list(zip((size, *strides), strides, strict=False))
    if any(outer % stride for outer, stride in levels):
        return None
    view = tuple(outer // stride for outer, stride in levels)
    corner = tuple(piece.dst % outer // stride for outer, stride in levels)
    if any(at + n > end for at, n, end in zip(corner, piece.extents, view, strict=True)):
        return None
    aligned = corner[-1] * word_bytes % tiles.VECTOR_BYTES == 0
    return WindowedPiece(Window(view, piece.extents, aligned), corner, piece, within=(...,))


def _waste(window: Window, word_bytes: int) -> float:
    """Returns the share of a window that its tiles read twice, or 1 if tiles do not fit it."""
    axis = window.row_axis(word_bytes)
    return 1.0 if axis is None else tiles.overlap(window.shape[axis])
