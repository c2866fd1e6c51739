"""The chunk grid: how a tensor is cut into boxes."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jdelta.format.tensor import Shape, Tensor

Box = tuple[range, ...]
Cuts = tuple[tuple[int, ...], ...]  # For each axis, where its chunks start, 0 left out.

MAX_CHUNK_WORDS = 1 << 22  # What readers accept.
TARGET_CHUNK_WORDS = MAX_CHUNK_WORDS  # What writers aim for.
_ALIGN = 128  # Cuts fall on multiples of this within a shard, which suits the kernels' tiles.


class Chunk(NamedTuple):
    """A box of a tensor's words."""

    tensor: Tensor
    box: Box

    @property
    def size(self) -> int:
        return volume(self.box)

    def __str__(self) -> str:
        box = ", ".join(f"{span.start}:{span.stop}" for span in self.box)
        return f"tensor {self.tensor.name!r}[{box}]"


def whole(shape: Shape) -> Box:
    return tuple(range(size) for size in shape)


def extents(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def relative(box: Box, outer: Box) -> Box:
    """Returns `box` in the coordinates of a box that contains it."""
    pairs = zip(box, outer, strict=True)
    return tuple(range(a.start - b.start, a.stop - b.start) for a, b in pairs)


def contains(outer: Box, box: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, box, strict=True))


def spans(size: int, cuts: Iterable[int]) -> list[range]:
    """Returns the non-empty ranges into which `cuts` divide `range(size)`."""
    return [range(a, b) for a, b in itertools.pairwise((0, *cuts, size)) if a < b]


@functools.lru_cache(1 << 12)
def boxes(shape: Shape, cuts: Cuts) -> tuple[Box, ...]:
    """Returns the boxes between the cuts, in row-major order of the grid."""
    return tuple(itertools.product(*(spans(n, at) for n, at in zip(shape, cuts, strict=True))))


def chunks(tensor: Tensor, cuts: Cuts) -> list[Chunk]:
    return [Chunk(tensor, box) for box in boxes(tensor.word_shape, cuts)]


def cut(tensor: Tensor, shards: Iterable[Box]) -> Cuts:
    """Returns the cuts of a grid whose chunks are small enough and never cross one of `shards`."""
    shape, shards = tensor.word_shape, list(shards)
    if not tensor.size:
        return ((),) * len(shape)
    edges = [sorted({box[axis].start for box in shards}) for axis in range(len(shape))]
    axes = [spans(size, at) for size, at in zip(shape, edges, strict=True)]
    steps = [max(map(len, axis)) for axis in axes]
    stack = range(len(tensor.shape) - 2)
    matrix = range(len(stack), len(tensor.shape))
    while math.prod(steps) > TARGET_CHUNK_WORDS:
        # Take a stack of matrices apart first; then head for squares.
        axis = next((i for i in stack if steps[i] > 1), max(matrix, key=steps.__getitem__))
        unit = _ALIGN if steps[axis] > 4 * _ALIGN else 1
        steps[axis] = -(-steps[axis] // (2 * unit)) * unit
    return tuple(
        tuple(start for span in axis for start in span[::step] if start)
        for axis, step in zip(axes, steps, strict=True)
    )
