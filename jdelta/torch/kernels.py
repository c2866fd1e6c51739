"""The patch and the sums as Triton kernels. `eager.py` is their reference.

Each takes a table of addresses, so that one launch reaches all of a model's tensors.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from jdelta.format import affine, digest
from jdelta.format.affine import Axis, Piece
from jdelta.format.digest import Segment
from jdelta.torch.batches import PointBatch

TILE_WORDS = 1 << 19  # Summed by one program.
PATCH_PROGRAMS = 64  # For each slot.
WORDS = {1: tl.uint8, 2: tl.uint16, 4: tl.uint32}

_BLOCK_WORDS = tl.constexpr(2048)  # A program loads this many at a time, in whole rows,
_WIDTHS = (16, 64, 128, 256)  # of the least of these widths that holds a row of its tile.
_POINTS = tl.constexpr(1024)  # It patches this many words at a time.
_VECTOR_BYTES = tl.constexpr(16)
_STEP = tl.constexpr(digest.STEP)
_FIRST = tl.constexpr(digest.FIRST)
_SECOND = tl.constexpr(digest.SECOND)


class _TileHeader(NamedTuple):
    """The start of a row of the table that `sum_tiles` reads. The tile's row axes follow it.

    A tile is rows of contiguous words. A kernel's layout shuffles the rows of a matrix, so a row's
    index has a digit for each of several axes. Each is an `Axis`, and the fastest is first.
    """

    address: int
    rows: int
    columns: int
    position: int  # Of the first word, in the stream's tensor,
    column_stride: int  # and how that moves along a row.
    key0: int
    key1: int
    segment: int


class _Variant(NamedTuple):
    """The compile-time arguments of `sum_tiles`."""

    word: tl.dtype
    is_aligned: bool
    row_axes: int
    width: int


_TILE_FIELDS = tl.constexpr(len(_TileHeader._fields))


def patch(batch: PointBatch) -> None:
    """XORs a batch into its slots' words, with one launch."""
    word = WORDS[batch.masks.element_size()]
    xor_points[len(batch.words), PATCH_PROGRAMS](batch.runs, batch.places, batch.masks, word)


def plan_sums(segments: Sequence[tuple[torch.Tensor, Segment]]) -> Callable[[], torch.Tensor]:
    """Returns a function that sums every segment, with one launch for each of their `tables`."""
    device = segments[0][0].device
    planned = tables(segments)

    def run() -> torch.Tensor:
        totals = torch.zeros(len(segments), 2, dtype=torch.int32, device=device)
        for variant, table in planned.items():
            sum_tiles[(len(table),)](table, totals, *variant)
        return totals

    return run


def tables(segments: Sequence[tuple[torch.Tensor, Segment]]) -> dict[_Variant, torch.Tensor]:
    """Cuts segments into tiles, and returns those of each variant as a table on their device."""
    groups: dict[_Variant, list[tuple[int, ...]]] = {}
    for index, (words, (key, piece)) in enumerate(segments):
        size = words.element_size()
        for position, offset, (*outer, columns) in _tiles(piece):
            tile = _TileHeader(
                address=words.data_ptr() + offset * size,
                rows=math.prod(axis.extent for axis in outer),
                columns=columns.extent,
                position=position,
                column_stride=columns.src,
                key0=key[0],
                key1=key[1],
                segment=index,
            )
            spans = tile.address, tile.columns * size, *(axis.dst * size for axis in outer)
            variant = _Variant(
                word=WORDS[size],
                is_aligned=all(span % _VECTOR_BYTES.value == 0 for span in spans),
                row_axes=len(outer),
                width=next((width for width in _WIDTHS if width >= tile.columns), _WIDTHS[-1]),
            )
            groups.setdefault(variant, []).append((*tile, *itertools.chain(*reversed(outer))))
    device = segments[0][0].device
    return {variant: torch.tensor(rows, device=device) for variant, rows in groups.items()}


@triton.jit
def xor_points(runs: tl.tensor, places: tl.tensor, masks: tl.tensor, word: tl.constexpr) -> None:
    """XORs masks into words. The grid is a batch's slots, by the programs that share each."""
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
    tiles: tl.tensor,
    totals: tl.tensor,
    word: tl.constexpr,
    is_aligned: tl.constexpr,
    row_axes: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Adds the sum of one tile, for each program, to its segment's row of `totals`."""
    tile = tiles + (_TILE_FIELDS + 3 * row_axes) * tl.program_id(0)
    words = tl.load(tile).to(tl.pointer_type(word))
    rows = tl.load(tile + 1).to(tl.int32)
    columns = tl.load(tile + 2).to(tl.int32)
    origin = tl.load(tile + 3).to(tl.uint32)
    column_stride = tl.load(tile + 4).to(tl.uint32)
    key0 = tl.load(tile + 5).to(tl.uint32)
    key1 = tl.load(tile + 6).to(tl.uint32)
    total = totals + 2 * tl.load(tile + 7)
    height: tl.constexpr = _BLOCK_WORDS // width
    vector: tl.constexpr = 8 * _VECTOR_BYTES // word.primitive_bitwidth
    if is_aligned:  # Then a thread loads 16 bytes at once.
        words = tl.multiple_of(words, _VECTOR_BYTES)
        columns = tl.multiple_of(columns, vector)
    sums0 = tl.zeros((height, width), tl.uint32)
    sums1 = tl.zeros((height, width), tl.uint32)
    for top in range(0, rows, height):
        row = top + tl.arange(0, height)[:, None]
        rest = row.to(tl.uint32)
        row_position = tl.zeros((height, 1), tl.uint32) + origin
        row_start = tl.zeros((height, 1), tl.int64)
        for k in tl.static_range(row_axes):
            axis = tile + _TILE_FIELDS + 3 * k
            digit = rest
            if k < row_axes - 1:  # So a plain matrix takes no division.
                extent = tl.load(axis).to(tl.uint32)
                rest = rest // extent
                digit -= rest * extent
            step = tl.load(axis + 2)
            if is_aligned:
                step = tl.multiple_of(step, vector)
            row_position += digit * tl.load(axis + 1).to(tl.uint32)
            row_start += digit.to(tl.int64) * step
        for left in range(0, columns, width):
            column = left + tl.arange(0, width)[None, :]
            inside = (row < rows) & (column < columns)
            bits = tl.load(words + row_start + column, inside).to(tl.uint32)
            position = row_position + column.to(tl.uint32) * column_stride
            a = (bits ^ (position * _STEP + key0)) * _FIRST
            a ^= a >> 16
            b = (a ^ (position + key1)) * _SECOND
            b = tl.where(inside, b ^ (b >> 15), 0)
            sums0 += b
            sums1 += a * b
    tl.atomic_add(total, tl.sum(sums0).to(tl.int32, bitcast=True))
    tl.atomic_add(total + 1, tl.sum(sums1).to(tl.int32, bitcast=True))


def _tiles(piece: Piece) -> Iterator[Piece]:
    """Cuts a tidy piece into pieces of two axes or more, the last of which is contiguous."""
    for part in affine.split(piece, TILE_WORDS):
        axes = part.axes
        if not axes or axes[-1].dst != 1:
            axes = (*axes, Axis(1, 1, 1))
        if len(axes) > 1:
            yield part._replace(axes=axes)
            continue
        (run,) = axes  # One long run is folded, to fill whole blocks.
        width = _WIDTHS[-1]
        count, rest = divmod(run.extent, width)
        rows = Axis(count, width * run.src, width)
        if count:
            yield part._replace(axes=(rows, run._replace(extent=width)))
        if rest:
            tail = Axis(1, 0, 0), run._replace(extent=rest)
            yield Piece(part.src + count * rows.src, part.dst + count * width, tail)
