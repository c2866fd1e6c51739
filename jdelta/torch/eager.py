"""The patch and the sums in PyTorch's own operations, for a device that has no Triton.

They give what `kernels.py` gives, with a few launches for each slot and many passes over it.
"""

from collections.abc import Callable, Sequence

import torch

from jdelta.format import affine, digest
from jdelta.format.affine import Piece
from jdelta.format.digest import Segment
from jdelta.torch.batches import PointBatch

TILE_WORDS = 1 << 23  # Summed at once, in a few int32 temporaries of this size.


def view(words: torch.Tensor, piece: Piece) -> torch.Tensor:
    """Returns a view of a piece's destination in flat `words`, in the shape of its extents."""
    steps = [axis.dst for axis in piece.axes]
    return words.as_strided(piece.extents, steps, words.storage_offset() + piece.dst)


def patch(batch: PointBatch) -> None:
    """XORs a batch into its slots' words, one slot at a time."""
    runs = batch.places.split(batch.counts), batch.masks.split(batch.counts)
    for words, places, masks in zip(batch.words, *runs, strict=True):
        words[places] ^= masks


def plan_sums(segments: Sequence[tuple[torch.Tensor, Segment]]) -> Callable[[], torch.Tensor]:
    """Returns a function that sums every segment, a tile at a time, as int32[segments, 2]."""
    tiles = [
        (row, words, Segment(key, part))
        for row, (words, (key, piece)) in enumerate(segments)
        for part in affine.split(piece, TILE_WORDS)
    ]

    def run() -> torch.Tensor:
        totals = torch.zeros(len(segments), 2, dtype=torch.int32, device=segments[0][0].device)
        for row, words, tile in tiles:
            totals[row] += _sum(words, tile)
        return totals

    return run


def _sum(words: torch.Tensor, segment: Segment) -> torch.Tensor:
    """Returns a segment's sum, by the hash of `docs/format.md`.

    int32 wraps as uint32 does, but its shifts need a mask.
    """
    (key0, key1), piece = segment
    word = view(words, piece).int() & _signed((1 << 8 * words.element_size()) - 1)
    position = torch.full((), _signed(piece.src), dtype=torch.int32, device=words.device)
    for extent, stride, _ in piece.axes:
        index = torch.arange(extent, dtype=torch.int32, device=words.device)
        position = position[..., None] + index * _signed(stride)
    a = (word ^ (position * _signed(digest.STEP) + _signed(key0))) * _signed(digest.FIRST)
    a ^= (a >> 16) & 0xFFFF
    b = (a ^ (position + _signed(key1))) * _signed(digest.SECOND)
    b ^= (b >> 15) & 0x1FFFF
    return torch.stack([b.sum(dtype=torch.int32), (a * b).sum(dtype=torch.int32)])


def _signed(value: int) -> int:
    """Returns the int32 that has the low 32 bits of `value`."""
    return (value + 2**31) % 2**32 - 2**31
