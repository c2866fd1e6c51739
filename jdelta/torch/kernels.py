"""The patch and the sums as Triton kernels. `eager.py` is their reference.

Each takes a table of addresses, so that one launch reaches all of a model's tensors.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jdelta.format import affine, digest
from jdelta.format.affine import Axis, Piece
from jdelta.format.digest import Segment
from jdelta.torch.batches import Batch

TILE_WORDS = 1 << 19  # Summed by one program.
PATCH_PROGRAMS = 64  # For each slot.
WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}

_ROWS = tl.constexpr(8)  # A program loads a block of this shape at a time.
_COLUMNS = tl.constexpr(256)
_POINTS = tl.constexpr(1024)  # And patches this many words at a time.
_VECTOR_BYTES = tl.constexpr(16)
_STEP = tl.constexpr(digest.STEP)
_FIRST = tl.constexpr(digest.FIRST)
_SECOND = tl.constexpr(digest.SECOND)


class _Tile(NamedTuple):
    """A row of the table that `sum_tiles` reads: a matrix of words, each row contiguous."""

    address: int
    rows: int
    columns: int
    row_words: int  # From one row to the next, in memory.
    position: int  # Of the first word, in the stream's tensor,
    row_stride: int  # and how that moves along each axis.
    column_stride: int
    key0: int
    key1: int
    segment: int


_TILE_FIELDS = tl.constexpr(len(_Tile._fields))


def patch(batch: Batch) -> None:
    word = WORDS[batch.masks.element_size()]
    xor_points[len(batch.words), PATCH_PROGRAMS](batch.runs, batch.places, batch.masks, word)


def plan_sums(segments: Sequence[tuple[torch.Tensor, Segment]]) -> Callable[[], torch.Tensor]:
    """There is a launch for each word size, and another for its tiles that are not aligned."""
    device = segments[0][0].device
    groups: dict[tuple[int, bool], list[_Tile]] = {}
    for index, (words, segment) in enumerate(segments):
        size = words.element_size()
        for tile in _tiles(words, segment, index):
            spans = tile.address, tile.columns * size, tile.row_words * size
            is_aligned = all(span % _VECTOR_BYTES.value == 0 for span in spans)
            groups.setdefault((size, is_aligned), []).append(tile)
    tables = {kind: torch.tensor(tiles, device=device) for kind, tiles in groups.items()}

    def run() -> torch.Tensor:
        totals = torch.zeros(len(segments), 2, dtype=torch.int32, device=device)
        for (size, is_aligned), table in tables.items():
            sum_tiles[(len(table),)](table, totals, WORDS[size], is_aligned)
        return totals

    return run


@triton.jit
def xor_points(runs: tl.tensor, places: tl.tensor, masks: tl.tensor, word: tl.constexpr) -> None:
    """The grid is the slots of a `Batch`, by the programs that share each one's run."""
    run = runs + 3 * tl.program_id(0)
    words = tl.load(run).to(tl.pointer_type(word))
    start = tl.load(run + 1) + tl.program_id(1) * _POINTS
    stop = tl.load(run + 2)
    for first in range(start, stop, tl.num_programs(1) * _POINTS):
        index = first + tl.arange(0, _POINTS)
        inside = index < stop
        at = words + tl.load(places + index, inside, other=0)
        mask = tl.load(masks + index, inside).to(word, bitcast=True)
        tl.store(at, tl.load(at, inside) ^ mask, inside)


@triton.jit
def sum_tiles(
    tiles: tl.tensor, totals: tl.tensor, word: tl.constexpr, is_aligned: tl.constexpr
) -> None:
    """Each program adds the sum of one `_Tile` to its segment's row of `totals`."""
    tile = tiles + _TILE_FIELDS * tl.program_id(0)
    words = tl.load(tile).to(tl.pointer_type(word))
    rows = tl.load(tile + 1).to(tl.int32)
    columns = tl.load(tile + 2).to(tl.int32)
    row_words = tl.load(tile + 3)
    origin = tl.load(tile + 4).to(tl.uint32)
    row_stride = tl.load(tile + 5).to(tl.uint32)
    column_stride = tl.load(tile + 6).to(tl.uint32)
    key0 = tl.load(tile + 7).to(tl.uint32)
    key1 = tl.load(tile + 8).to(tl.uint32)
    total = totals + 2 * tl.load(tile + 9)
    if is_aligned:  # Then a thread loads 16 bytes at once.
        vector: tl.constexpr = 8 * _VECTOR_BYTES // word.primitive_bitwidth
        words = tl.multiple_of(words, _VECTOR_BYTES)
        columns = tl.multiple_of(columns, vector)
        row_words = tl.multiple_of(row_words, vector)
    lane0 = tl.zeros((_ROWS, _COLUMNS), tl.uint32)
    lane1 = tl.zeros((_ROWS, _COLUMNS), tl.uint32)
    for top in range(0, rows, _ROWS):
        row = top + tl.arange(0, _ROWS)[:, None]
        for left in range(0, columns, _COLUMNS):
            column = left + tl.arange(0, _COLUMNS)[None, :]
            inside = (row < rows) & (column < columns)
            bits = tl.load(words + row * row_words + column, inside).to(tl.uint32)
            position = (
                origin + row.to(tl.uint32) * row_stride + column.to(tl.uint32) * column_stride
            )
            a = (bits ^ (position * _STEP + key0)) * _FIRST
            a ^= a >> 16
            b = (a ^ (position + key1)) * _SECOND
            b = tl.where(inside, b ^ (b >> 15), 0)
            lane0 += b
            lane1 += a * b
    tl.atomic_add(total, tl.sum(lane0).to(tl.int32, bitcast=True))
    tl.atomic_add(total + 1, tl.sum(lane1).to(tl.int32, bitcast=True))


def _tiles(words: torch.Tensor, segment: Segment, index: int) -> Iterator[_Tile]:
    for part in affine.split(segment.piece, TILE_WORDS):
        for position, offset, (rows, columns) in _matrices(part):
            yield _Tile(
                address=words.data_ptr() + offset * words.element_size(),
                rows=rows.extent,
                columns=columns.extent,
                row_words=rows.dst,
                position=position,
                row_stride=rows.src,
                column_stride=columns.src,
                key0=segment.key[0],
                key1=segment.key[1],
                segment=index,
            )


def _matrices(piece: Piece) -> Iterator[Piece]:
    """Cuts a tidy piece into pieces of two axes, the second of which is contiguous in memory."""
    axes = list(piece.axes)
    if not axes or axes[-1].dst != 1:
        axes.append(Axis(1, 1, 1))
    *outer, columns = axes
    if not outer:  # One long run is folded, to fill whole blocks.
        width = _COLUMNS.value
        count, rest = divmod(columns.extent, width)
        rows = Axis(count, width * columns.src, width)
        if count:
            yield piece._replace(axes=(rows, columns._replace(extent=width)))
        if rest:
            tail = Axis(1, 0, 0), columns._replace(extent=rest)
            yield Piece(piece.src + count * rows.src, piece.dst + count * width, tail)
        return
    rows = outer.pop()
    for index in itertools.product(*(range(axis.extent) for axis in outer)):
        src = piece.src + affine.dot(index, (axis.src for axis in outer))
        dst = piece.dst + affine.dot(index, (axis.dst for axis in outer))
        yield Piece(src, dst, (rows, columns))
