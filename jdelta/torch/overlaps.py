"""Copies that write to the same memory. XOR through both would cancel, so only one may patch it."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.errors import UsageError
from jdelta.format.affine import Axis, Piece
from jdelta.torch.copies import Copy


class ResolvedCopies(NamedTuple):
    """Copies that do not overlap, apart from those of tied tensors."""

    copies: list[Copy]
    ties: dict[str, str]  # Each tensor that is only checked, and the one that patches its memory.


def resolve(copies: Sequence[Copy]) -> ResolvedCopies:
    """Finds the ties among copies, drops redundant ones, and raises for any other overlap.

    The copies must be in the loader's order.
    """
    dropped = set()
    partners: dict[int, Copy] = {}
    for earlier, later in _overlapping(copies):
        first = copies[earlier]
        second = copies[later]
        is_same_memory = _bytes(first) == _bytes(second)
        if isinstance(first.source, bytes):  # Memory that is cleared, and then partly loaded.
            dropped.add(earlier)
        elif is_same_memory and (first.source, first.piece) == (second.source, second.piece):
            dropped.add(later)
        elif is_same_memory and isinstance(second.source, str) and first.source != second.source:
            partners.setdefault(later, first)
        else:
            raise _refusal(first, second)
    tied = {
        copies[index].source: first for index, first in partners.items() if index not in dropped
    }
    for index, copy in enumerate(copies):
        if copy.source in tied and index not in partners and index not in dropped:
            raise _refusal(tied[copy.source], copy)
    return ResolvedCopies(
        copies=[copy for index, copy in enumerate(copies) if index not in dropped],
        ties={str(name): str(first.source) for name, first in tied.items()},
    )


def _refusal(first: Copy, second: Copy) -> UsageError:
    other = repr(second.source) if isinstance(second.source, str) else "a constant"
    return UsageError(
        f"{first.source!r} and {other} overlap in part of the memory of the model's "
        f"{first.target!r}, so neither can be patched in place"
    )


def _overlapping(copies: Sequence[Copy]) -> Iterator[tuple[int, int]]:
    """Yields the indices of every two copies that share a byte, the lower first."""
    starts = [(str(copy.words.device), copy.words.data_ptr()) for copy in copies]
    ends = [(device, at + c.words.nbytes) for (device, at), c in zip(starts, copies, strict=True)]
    reaching: list[int] = []  # The copies that end beyond where the sweep is.
    for index in sorted(range(len(copies)), key=starts.__getitem__):
        reaching = [other for other in reaching if ends[other] > starts[index]]
        for other in reaching:
            if _share_a_byte(_bytes(copies[other]), _bytes(copies[index])):
                yield min(other, index), max(other, index)
        reaching.append(index)


def _bytes(copy: Copy) -> Piece:
    """Returns a piece whose destinations are the addresses that a copy writes to."""
    axes = tuple(Axis(axis.extent, axis.dst, axis.dst) for axis in copy.piece.axes)
    piece = Piece(0, 0, axes).widen(copy.words.element_size())
    return piece._replace(dst=copy.words.data_ptr())


def _share_a_byte(lower: Piece, higher: Piece) -> bool:
    """Returns whether two pieces write to a common address.

    Ranges that cross may still be apart, as columns that interleave are.
    """
    distance = higher.dst - lower.dst
    return not distance or _overlap(lower._replace(dst=0), higher._replace(dst=distance))


@functools.lru_cache(256)  # Every expert's gate and up projections interleave in the same way.
def _overlap(first: Piece, second: Piece) -> bool:
    written = np.zeros(max(first.dst_end, second.dst_end), bool)
    first.view(written)[...] = True
    return bool(second.view(written).any())
