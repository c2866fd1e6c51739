"""The placement of a model's copies, beside those that the other hosts have."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from jdelta.format.affine import Axis, Piece
from jdelta.format.tensor import WORDS, Tensor
from jdelta.layout.hosts import Hosts
from jdelta.layout.placement import GlobalPieces, HeldPiece, Placement, first_copy
from jdelta.torch.copies import Copy

# Most tensors are cut like many others, so each list of pieces goes with the names that have it.
_Cuts = list[tuple[tuple[Piece, ...], list[str]]]


class CopyPlacement(NamedTuple):
    """The places of the stream's tensors in a model. Each copy is a slot, numbered in order."""

    placement: Placement
    constants: list[np.ndarray]
    unused: list[str]  # The tensors of which no host holds any part.


def place(
    tensors: Sequence[Tensor], copies: Sequence[Copy], tied: Collection[str], hosts: Hosts
) -> CopyPlacement:
    """Returns the placement of this host's copies, beside all other hosts'. It is a collective."""
    held = []
    constants: list[np.ndarray] = []
    slots: dict[str, list[int]] = {}
    for slot, copy in enumerate(copies):
        if isinstance(copy.source, str):
            slots.setdefault(copy.source, []).append(slot)
        else:
            held.append(HeldPiece(len(constants), slot, copy.piece, is_first=False))
            constants.append(np.frombuffer(copy.source, WORDS[copy.words.element_size()]))
    ours = {name: tuple(_source_only(copies[slot].piece) for slot in slots[name]) for name in slots}
    by_host = _exchange(ours, hosts)
    everywhere = {}
    for tensor in tensors:
        rows = [theirs.get(tensor.name, ()) for theirs in by_host]
        pieces = tuple(piece for row in rows for piece in row)
        first = first_copy(pieces, tensor.words)
        everywhere[tensor.name] = GlobalPieces(pieces, tuple(pieces[index] for index in first))
        before_ours = sum(map(len, rows[: hosts.index]))
        for index, slot in enumerate(slots.get(tensor.name, ()), before_ours):
            held.append(HeldPiece(tensor.name, slot, copies[slot].piece, is_first=index in first))
    unused = [t.name for t in tensors if t.size and not everywhere[t.name].pieces]
    return CopyPlacement(Placement(tensors, held, everywhere, tied), constants, unused)


@functools.lru_cache(1 << 12)
def _source_only(piece: Piece) -> Piece:
    """Returns the piece with a row-major destination. Other hosts need only know what it reads."""
    axes = []
    step = 1
    for extent, src, _ in reversed(piece.axes):
        axes.append(Axis(extent, src, step))
        step *= extent
    return Piece(piece.src, 0, tuple(reversed(axes)))


def _exchange(
    ours: dict[str, tuple[Piece, ...]], hosts: Hosts
) -> list[dict[str, tuple[Piece, ...]]]:
    """Returns every host's pieces of each tensor. It is a collective."""
    alike: dict[tuple[Piece, ...], list[str]] = {}
    for name, pieces in ours.items():
        alike.setdefault(pieces, []).append(name)
    data = msgspec.msgpack.encode(list(alike.items()))
    sizes = hosts.gather(np.array([len(data)]))[:, 0]
    rows = hosts.gather(np.frombuffer(data.ljust(sizes.max()), np.uint8))
    messages = (row[:size].tobytes() for row, size in zip(rows, sizes, strict=True))
    decoded = (msgspec.msgpack.decode(message, type=_Cuts) for message in messages)
    return [{name: pieces for pieces, names in cuts for name in names} for cuts in decoded]
