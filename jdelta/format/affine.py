"""Affine maps between two flat arrays, and the algebra that cuts and moves them.

A `Piece` says that, for every index `i` within its extents,

    destination[dst + sum(i * axis.dst)]  is  source[src + sum(i * axis.src)].

Both sides are flat and row-major, so a reshape changes nothing. The functions here work on the
destination side; `flip` turns them on the source. No stride is negative, and a source stride of 0
repeats an element.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.format.grid import Box, extents
from jdelta.format.tensor import Shape

# Where `copies` evaluates its polynomials, and modulo what.
_POINT = 0x9E3779B97F4A7C15F39CC0605CEDC835 >> 2
_PRIME = 2**127 - 1

# A model has many tensors and few shapes, so most calls repeat one that was made for another layer
# or expert. Sharing the results also leaves Python's cycle collector fewer objects to visit.
_cached = functools.lru_cache(1 << 14)


class Axis(NamedTuple):
    """One axis of a piece: its length, and its strides in the source and the destination."""

    extent: int
    src: int
    dst: int


class Piece(NamedTuple):
    """An affine map from a flat source array to a flat destination: two offsets, and axes."""

    src: int
    dst: int
    axes: tuple[Axis, ...]

    @property
    def extents(self) -> Shape:
        return tuple([axis.extent for axis in self.axes])

    @property
    def size(self) -> int:
        return math.prod([axis.extent for axis in self.axes])

    @property
    def dst_end(self) -> int:
        """The position just past the last one in the destination."""
        return self.dst + sum((axis.extent - 1) * axis.dst for axis in self.axes) + 1

    @property
    def src_end(self) -> int:
        return self.src + sum((axis.extent - 1) * axis.src for axis in self.axes) + 1

    def flip(self) -> "Piece":
        """Returns the piece with its source and destination swapped."""
        return Piece(self.dst, self.src, tuple(Axis(n, dst, src) for n, src, dst in self.axes))

    def in_source(self) -> "Piece":
        """Returns the piece that reads the same positions, from the source itself."""
        axes = tuple(Axis(n, src, src) for n, src, _ in self.axes)
        return Piece(self.src, self.src, axes).tidy()

    def take(self, k: int, start: int, stop: int) -> "Piece":
        """Returns the part whose index along axis `k` is in `range(start, stop)`."""
        axis = self.axes[k]
        axes = (*self.axes[:k], axis._replace(extent=stop - start), *self.axes[k + 1 :])
        return Piece(self.src + start * axis.src, self.dst + start * axis.dst, axes)

    def tidy(self) -> "Piece":
        """Returns the same map with the fewest axes, ordered by falling destination stride."""
        axes: list[Axis] = []
        for n, src, dst in sorted(self.axes, key=lambda axis: -axis.dst):
            if axes and n > 1 and axes[-1][1:] == (n * src, n * dst):
                axes[-1] = Axis(axes[-1].extent * n, src, dst)
            elif n > 1:
                axes.append(Axis(n, src, dst))
        return Piece(self.src, self.dst, tuple(axes))

    def widen(self, words: int) -> "Piece":
        """Returns the map of words, when each element is `words` of them."""
        axes = (Axis(n, src * words, dst * words) for n, src, dst in self.axes)
        return Piece(self.src * words, self.dst * words, (*axes, Axis(words, 1, 1))).tidy()

    def view(self, destination: np.ndarray) -> np.ndarray:
        """Returns a view of the piece's elements in a flat destination, with shape `extents`."""
        size = destination.itemsize
        steps = [axis.dst * size for axis in self.axes]
        return np.ndarray(self.extents, destination.dtype, destination.data, self.dst * size, steps)


@_cached
def strides(shape: Shape) -> Shape:
    """Returns the row-major strides of a shape, in elements."""
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def transposed_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Returns the stride of each axis of `shape`, once the axes lie in `order`."""
    steps = strides(tuple(shape[axis] for axis in order))
    return tuple(steps[list(order).index(axis)] for axis in range(len(order)))


def dot(a: Iterable[int], b: Iterable[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


@_cached
def from_box(shape: Shape, box: Box) -> Piece:
    """Returns the piece from a box in an array of `shape` to a contiguous copy of that box."""
    axes = map(Axis, extents(box), strides(shape), strides(extents(box)))
    return Piece(dot((span.start for span in box), strides(shape)), 0, tuple(axes)).tidy()


@_cached
def identity(size: int) -> Piece:
    return Piece(0, 0, (Axis(size, 1, 1),)).tidy()


def move(piece: Piece, shape: Shape, offset: int, steps: Sequence[int]) -> Iterator[Piece]:
    """Sends the destination's element at coordinates `c` in `shape` to `offset + c . steps`."""
    for part in _aligned(piece, shape):
        yield _moved(part, shape, offset, steps)


@_cached
def crop(piece: Piece, shape: Shape, box: Box) -> tuple[Piece, ...]:
    """Keeps what lands in a box of a destination of `shape`. The box is the new destination."""
    if 0 in extents(box):
        return ()
    if extents(box) == shape and piece == identity(math.prod(shape)):
        return (piece,)
    outer, inner = strides(shape), strides(extents(box))
    starts = [span.start for span in box]
    if piece.dst > dot((span[-1] for span in box), outer) or piece.dst_end <= dot(starts, outer):
        return ()
    parts = list(_aligned(piece, shape))
    for stride, size, span in zip(outer, shape, box, strict=True):
        parts = [kept for part in parts for kept in _clip(part, stride, size, span)]
    return tuple(_moved(part, shape, -dot(starts, inner), inner) for part in parts)


def compose(first: Piece, second: Piece) -> list[Piece] | None:
    """Maps `first`'s source to `second`'s destination, through the array between them.

    Returns None unless `second` reads a box of that array, seen in some shape.
    """
    if second == identity(second.size) and first.dst_end <= second.size:
        return [first]
    axes = sorted(second.axes, key=lambda axis: -axis.src)
    if not axes or axes[-1].src != 1:
        axes.append(Axis(1, 1, 0))
    steps = [axis.src for axis in axes]
    if any(inner == 0 or outer % inner for outer, inner in itertools.pairwise(steps)):
        return None
    rows = max(first.dst_end, second.src_end) // steps[0] + 1
    shape = (rows, *(outer // inner for outer, inner in itertools.pairwise(steps)))
    corner = [second.src // step % size for step, size in zip(steps, shape, strict=True)]
    box = tuple(range(at, at + axis.extent) for at, axis in zip(corner, axes, strict=True))
    if any(span.stop > size for span, size in zip(box, shape, strict=True)):
        return None
    return [
        moved
        for part in crop(first, shape, box)
        for moved in move(part, extents(box), second.dst, [axis.dst for axis in axes])
    ]


@_cached
def crop_source(piece: Piece, shape: Shape, box: Box) -> tuple[Piece, ...]:
    """Keeps what comes from a box of a source of `shape`. The box is the new source."""
    return tuple(part.flip().tidy() for part in crop(piece.flip(), shape, box))


def clip_source(piece: Piece, span: range) -> list[Piece]:
    """Keeps what comes from a range of flat source positions, which stay as they are."""
    flipped = piece.flip()
    return [part.flip().tidy() for part in _clip(flipped, 1, flipped.dst_end, span)]


def split(piece: Piece, limit: int) -> Iterator[Piece]:
    """Cuts a tidy piece into parts of at most `limit` elements."""
    if piece.size <= limit:
        yield piece
        return
    extent = piece.axes[0].extent
    step = 1 << max(limit * extent // piece.size, 1).bit_length() - 1
    for start in range(0, extent, step):
        yield from split(piece.take(0, start, min(start + step, extent)).tidy(), limit)


def copies(pieces: Sequence[Piece], size: int) -> int | None:
    """Returns how often `pieces` read each element of their source, or None if that varies.

    Write the positions read as a polynomial, the sum of x**position. For one piece that is a
    product of geometric series, so comparing values at one point costs nothing per element.
    """
    return _copies(tuple(pieces), size)


@_cached
def _copies(pieces: tuple[Piece, ...], size: int) -> int | None:
    times, rest = divmod(sum(piece.size for piece in pieces), size)
    total = sum(
        _power(piece.src) * math.prod(_series(n, src) for n, src, _ in piece.axes)
        for piece in pieces
    )
    return None if rest or (total - times * _series(size, 1)) % _PRIME else times


@_cached
def _power(exponent: int) -> int:
    return pow(_POINT, exponent, _PRIME)


@_cached
def _series(count: int, stride: int) -> int:
    """Returns the sum of `_POINT ** (i * stride)` for `i < count`, up to a multiple of `_PRIME`."""
    if not stride:
        return count
    return (_power(count * stride) - 1) * pow(_power(stride) - 1, -1, _PRIME)


def _aligned(piece: Piece, shape: Shape) -> Iterator[Piece]:
    """Splits a piece until each coordinate in `shape` is an affine function of its indices."""
    moduli = strides(shape)[:-1]
    stack = [piece]
    while stack:
        part = stack.pop()
        carried = next((m for m in moduli if _reach(part, m) >= m), None)
        if carried is None:
            yield part
        else:
            stack.extend(reversed(_split_carry(part, carried)))


def _reach(piece: Piece, modulus: int) -> int:
    """Returns the largest position within a run of `modulus`, if nothing wraps around."""
    return piece.dst % modulus + sum((n - 1) * (dst % modulus) for n, _, dst in piece.axes)


def _split_carry(piece: Piece, modulus: int) -> list[Piece]:
    """Splits a piece whose positions wrap around `modulus` into simpler ones."""
    moving = (k for k, axis in enumerate(piece.axes) if axis.extent > 1)
    k = max(moving, key=lambda k: piece.axes[k].dst % modulus)
    extent, src, dst = piece.axes[k]
    period = modulus // math.gcd(dst, modulus)
    if extent >= 2 * period:  # The pattern repeats: give the repetition an axis of its own.
        repeats = extent // period
        first = piece.take(k, 0, period)
        body = first._replace(axes=(Axis(repeats, src * period, dst * period), *first.axes))
        return [body, piece.take(k, repeats * period, extent)] if extent % period else [body]
    excess = _reach(piece, modulus) - modulus
    middle = max(extent - 1 - excess // (dst % modulus), 1)
    return [piece.take(k, 0, middle), piece.take(k, middle, extent)]


def _clip(piece: Piece, stride: int, size: int, span: range) -> Iterator[Piece]:
    """Keeps the part of an aligned piece whose coordinate along one axis is in `span`."""
    steps = [dst // stride % size if n > 1 else 0 for n, _, dst in piece.axes]
    first = piece.dst // stride % size
    last = first + dot((n - 1 for n in piece.extents), steps)
    if span.start <= first and last < span.stop:
        yield piece
    elif span.start <= last and first < span.stop:
        step = max(steps)
        k = steps.index(step)
        extent = piece.axes[k].extent
        width = last - first - (extent - 1) * step  # How far the other axes move the coordinate.

        def count_below(bound: int) -> int:
            return min(max(-((first - bound) // step), 0), extent)

        start = count_below(span.start)
        stop = max(count_below(span.stop - width), start)
        if start < stop:
            yield piece.take(k, start, stop)
        before, after = count_below(span.start - width), count_below(span.stop)
        for i in (*range(before, start), *range(stop, after)):  # These straddle an end of `span`.
            yield from _clip(piece.take(k, i, i + 1), stride, size, span)


def _moved(piece: Piece, shape: Shape, offset: int, steps: Sequence[int]) -> Piece:
    """Returns an aligned piece with its destination mapped as in `move`."""
    axes = list(zip(strides(shape), shape, strict=True))

    def position(flat: int) -> int:
        return dot((flat // stride % size for stride, size in axes), steps)

    moved = tuple(Axis(n, src, position(dst)) for n, src, dst in piece.axes)
    return Piece(piece.src, offset + position(piece.dst), moved).tidy()
