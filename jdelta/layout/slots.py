"""Affine leaves cut into shards: the slots that this host holds, and their placement."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from jdelta.backends import words
from jdelta.backends.base import Shard
from jdelta.format import affine, grid
from jdelta.format.affine import Axis, Piece
from jdelta.format.grid import Box
from jdelta.format.tensor import Tensor
from jdelta.layout import placement
from jdelta.layout.placement import GlobalPieces, HeldPiece, Placement, Source
from jdelta.layout.plan import Affine
from jdelta.layout.processes import Processes
from jdelta.layout.shards import PlacedTensor


class Slot(NamedTuple):
    """One shard on this host, and the index of its leaf."""

    leaf: int
    shard: Shard


class Slots(NamedTuple):
    """Some leaves, this host's shards of them, and where the stream's words are in those."""

    leaves: list[PlacedTensor]
    slots: list[Slot]
    placement: Placement


class _Part(Struct, gc=False):
    """A piece of one distinct shard, on whichever host."""

    source: Source
    piece: Piece
    slots: range  # Those that this host has of the shard.
    holders: int  # On all hosts.
    first_is_ours: bool


def cut(
    leaves: Sequence[Affine], tensors: Iterable[Tensor], hosts: Processes, *, replicas: bool = True
) -> Slots:
    """Gives a slot to each of this host's shards; without `replicas`, only to each first copy."""
    slots: list[Slot] = []
    parts: dict[Source, list[_Part]] = {}
    shared = functools.cache(Shard)  # Equal shards are one object.
    for index, (leaf, pieces) in enumerate(leaves):
        for box, devices in leaf.boxes.items():
            first_is_ours = hosts.answers_for(leaf, devices[0])
            holders = len(devices) * (1 if leaf.is_global else hosts.count)
            if not replicas:
                devices = devices[:1] if first_is_ours else []
                holders = 1
            shards = [shared(leaf.shard(box), d, leaf.layout) for d in devices if hosts.holds(d)]
            ours = range(len(slots), len(slots) + len(shards))
            slots += [Slot(index, shard) for shard in shards]
            for source, whole in pieces:
                parts.setdefault(source, []).extend(
                    _Part(source, piece, ours, holders, first_is_ours)
                    for piece in _in_shard(whole, leaf, box)
                )
    return Slots([leaf for leaf, _ in leaves], slots, _place(list(tensors), parts))


def _place(tensors: list[Tensor], parts: dict[Source, list[_Part]]) -> Placement:
    """Returns the placement of `tensors`, given the parts of each source on all hosts."""
    firsts: dict[Source, tuple[int, ...]] = {}
    everywhere = {}
    for tensor in tensors:
        source_parts = parts.get(tensor.name, [])
        pieces = tuple(part.piece for part in source_parts)
        first = placement.first_copy(pieces, tensor.words)
        firsts[tensor.name] = tuple(index for index in first if source_parts[index].first_is_ours)
        everywhere[tensor.name] = _everywhere(
            pieces, tuple(part.holders for part in source_parts), first
        )
    held = [
        HeldPiece(
            source, slot, part.piece, slot == part.slots[0] and index in firsts.get(source, ())
        )
        for source, source_parts in parts.items()
        for index, part in enumerate(source_parts)
        for slot in part.slots
    ]
    return Placement(tensors, held, everywhere)


@functools.lru_cache(1 << 12)
def _everywhere(
    pieces: tuple[Piece, ...], holders: tuple[int, ...], first: tuple[int, ...]
) -> GlobalPieces:
    """Returns what all hosts hold of a tensor, given each piece's holders and the first copy."""
    repeated = [
        piece._replace(axes=(Axis(count, 0, 0), *piece.axes))
        for piece, count in zip(pieces, holders, strict=True)
    ]
    return GlobalPieces(repeated, [pieces[index] for index in first])


def _in_shard(piece: Piece, leaf: PlacedTensor, box: Box) -> Iterator[Piece]:
    """Yields the parts of a leaf's piece that are in one shard, mapped to its memory order."""
    order = words.memory_order(Shard(leaf.tensor, None, leaf.layout))
    shape = grid.extents(box)
    for part in affine.crop(piece, leaf.tensor.word_shape, box):
        if order is None:
            yield part
        else:
            yield from affine.move(part, shape, 0, affine.transposed_strides(shape, order))
