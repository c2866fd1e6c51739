"""Slabs: chunks packed end to end in one flat array of words, which one program scans.

This module only plans. A table of descriptors says where each block of a slab lies in its tensor,
so slabs of the same shapes share a compilation whichever tensors they hold.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.backends.base import ChunkView, Group
from jdelta.backends.host import sums
from jdelta.format import affine, grid
from jdelta.format.affine import Piece
from jdelta.format.grid import Chunk
from jdelta.pallas.hashing import BLOCK, ROW

# A scan holds two slabs beyond the baseline. Larger ones take fewer launches.
SLAB_BYTES = 400 << 20
SHARDS_PER_PROGRAM = 32  # Compiling takes longer the more there are.


class Packing(NamedTuple):
    """All that a slab's program depends on, beside the shapes of its inputs."""

    views: tuple[ChunkView, ...]  # What is packed, in order. Each is padded to whole blocks.
    run: int  # See `mix_runs`.


@dataclasses.dataclass(frozen=True, eq=False)
class Slab:
    """Some of a group's chunks, with words of one size."""

    group: Group
    inputs: tuple[int, ...] | None  # Which of the group's it reads. None means all.
    packing: Packing
    starts: Mapping[Chunk, int]  # Each chunk's first word in the slab, in ascending order.
    table: np.ndarray
    word: np.dtype

    @property
    def size(self) -> int:
        """The number of words in the slab, with its padding."""
        return len(self.table) * BLOCK

    def split(self, words: np.ndarray) -> dict[Chunk, np.ndarray]:
        """Cuts the slab's words into a view for each chunk."""
        return {chunk: words[start : start + chunk.size] for chunk, start in self.starts.items()}


def plan(group: Group) -> list[Slab]:
    """Divides a group's chunks among slabs. A tensor is split only if it is too large for one."""
    kinds: dict[tuple[np.dtype, int], dict[int, list[Chunk]]] = {}
    for chunk, view in group.views.items():
        kind = kinds.setdefault((chunk.tensor.word, _run_length(chunk)), {})
        kind.setdefault(view.shard, []).append(chunk)
    limit = SLAB_BYTES // 3 if group.is_temporary else SLAB_BYTES
    return [
        _slab(group, chunks, run)
        for (word, run), shards in kinds.items()
        for chunks in _fill_slabs(list(shards.values()), limit // word.itemsize)
    ]


def descriptors(chunks: Sequence[Chunk]) -> np.ndarray:
    """Returns the table of a slab of these chunks: a row for each block, as `mix_runs` takes it."""
    pieces = [_in_tensor(chunk) for chunk in chunks]
    rank = max(2, *(len(piece.axes) for piece in pieces))
    tables = []
    for chunk, piece in zip(chunks, pieces, strict=True):
        axes = [(axis.src, axis.extent) for axis in reversed(piece.axes)]
        axes += [(0, 1)] * (rank - len(axes))
        key = sums.chunk_segments(chunk)[0].key
        fields = [0, chunk.size, *key, piece.src, *itertools.chain(*axes)][:-1]
        table = np.tile(np.array(fields).astype(np.uint32), (padded(chunk.size) // BLOCK, 1))
        table[:, 0] = np.arange(0, chunk.size, BLOCK)
        tables.append(table)
    return np.concatenate(tables)


def padded(size: int) -> int:
    """Rounds a number of words up to whole blocks."""
    return size + -size % BLOCK


def _in_tensor(chunk: Chunk) -> Piece:
    return affine.from_box(chunk.tensor.word_shape, chunk.box)


def _run_length(chunk: Chunk) -> int:
    """Returns `ROW` if each row of the chunk's words is a row of its tensor's too, and else 1."""
    piece = _in_tensor(chunk)
    if not piece.axes or piece.axes[-1].src != 1:
        return 1
    *outer, inner = piece.axes
    common = math.gcd(piece.src, inner.extent, *(axis.src for axis in outer))
    return 1 if common % ROW else ROW


def _fill_slabs(shards: list[list[Chunk]], limit: int) -> Iterator[list[Chunk]]:
    """Yields each slab's chunks, given each shard's.

    Like shards stay together, to share programs.
    """
    shards.sort(key=lambda chunks: chunks[0].tensor.shape)
    parts = [part for chunks in shards for part in _split(chunks, limit)]
    filling: list[Chunk] = []
    count = size = 0
    for part in parts:
        words = _padded_words(part)
        if filling and (size + words > limit or count == SHARDS_PER_PROGRAM):
            yield filling
            filling = []
            count = size = 0
        filling += part
        count += 1
        size += words
    yield filling


def _split(chunks: list[Chunk], limit: int) -> Iterator[list[Chunk]]:
    """Splits a shard's chunks into parts of even size, column by column so that they join up."""
    chunks = sorted(chunks, key=lambda chunk: [span.start for span in reversed(chunk.box)])
    parts = math.ceil(_padded_words(chunks) / limit)
    step = math.ceil(len(chunks) / parts)
    return (chunks[start : start + step] for start in range(0, len(chunks), step))


def _padded_words(chunks: Sequence[Chunk]) -> int:
    return sum(padded(chunk.size) for chunk in chunks)


def _slab(group: Group, chunks: list[Chunk], run: int) -> Slab:
    views = [group.views[chunk] for chunk in chunks]
    inputs = None
    if group.inline is None:
        inputs = tuple(dict.fromkeys(view.shard for view in views))
        views = [view._replace(shard=inputs.index(view.shard)) for view in views]
    starts = itertools.accumulate((padded(chunk.size) for chunk in chunks), initial=0)
    return Slab(
        group=group,
        inputs=inputs,
        packing=Packing(_joined(views), run),
        starts=dict(zip(chunks, starts, strict=False)),
        table=descriptors(chunks),
        word=chunks[0].tensor.word,
    )


def _joined(views: Sequence[ChunkView]) -> tuple[ChunkView, ...]:
    """Merges boxes that follow each other along their first axis, with no padding between."""
    joined = [views[0]]
    for shard, box in views[1:]:
        last = joined[-1].box
        follows = shard == joined[-1].shard and box[1:] == last[1:] and box[0].start == last[0].stop
        if follows and grid.volume(last) % BLOCK == 0:
            joined[-1] = ChunkView(shard, (range(last[0].start, box[0].stop), *box[1:]))
        else:
            joined.append(ChunkView(shard, box))
    return tuple(joined)
