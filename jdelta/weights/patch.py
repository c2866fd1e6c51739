"""Patches: changes that have been given their places in a receiver's slots, and their undoing."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from jdelta import threads
from jdelta.backends.base import Buffers, Points, Step, StepSequence
from jdelta.backends.host import sums
from jdelta.backends.host.buffers import FlatBuffers
from jdelta.format import affine, changes, codecs
from jdelta.format.affine import Piece
from jdelta.format.changes import Change, Dense, Sparse, Update, Values
from jdelta.layout.placement import Placement

_LISTED_WORDS = 8192  # A dense change of no more is listed, to share a launch with the sparse ones.
_SMALL_WORDS = 1 << 16  # Writing fewer is mostly Python, which threads would only slow down.


class Block(Struct, gc=False):
    """A change of every word of a piece. The piece's source is the change's flat words."""

    piece: Piece
    change: Dense | Values


class Patch(NamedTuple):
    """Changes that do not overlap, ready to be applied."""

    points: list[StepSequence]
    blocks: Mapping[int, Sequence[Block]]  # By slot.
    is_kept: bool = False  # Whether it is in memory anyway, so that its masks can be the undo log.


class _Landed(Struct, gc=False):
    """A sparse change, and the piece that takes some of its chunk to a slot."""

    slot: int
    piece: Piece
    change: Sparse


def stage(
    updates: Sequence[Update], placement: Placement, buffers: Mapping[int, Buffers], ahead: bool
) -> Patch:
    """Works out each change's place. It touches no weights.

    Args:
        updates: Changes of chunks that do not overlap.
        placement: Where they land.
        buffers: What holds each slot.
        ahead: Whether this is before the pause, so that the patch should move to the devices now.
    """
    blocks: dict[int, list[Block]] = {}
    sparse: list[_Landed] = []  # Those whose positions are not their places already.
    by_buffers: dict[Buffers, dict[int, list[Points]]] = collections.defaultdict(dict)
    for chunk, change in updates:
        change = _listed(change)
        for slot, piece in placement.landings(chunk):
            if isinstance(change, Sparse) and piece == affine.identity(chunk.size):
                by_buffers[buffers[slot]].setdefault(slot, []).append(Points(*change))
            elif isinstance(change, Sparse):
                sparse.append(_Landed(slot, piece, change))
            else:
                blocks.setdefault(slot, []).append(Block(piece, change))
    words = threads.CHANGE_WORDS * sum(landed.change.masks.size for landed in sparse)
    for landed, points in zip(sparse, threads.compute_all(_place, sparse, words), strict=True):
        if points.places.size:
            by_buffers[buffers[landed.slot]].setdefault(landed.slot, []).append(points)
    staged = [owner.stage(points, upload=ahead) for owner, points in by_buffers.items()]
    return Patch([steps for sequences in staged for steps in sequences], blocks, is_kept=ahead)


class UndoLog:
    """The steps that would undo all that `apply` has done since the log began.

    Every step runs on a pool's thread, so an interrupt cannot come between it and its record.
    """

    def __init__(self) -> None:
        self._rounds: list[list[StepSequence]] = []

    def begin_round(self, count: int) -> list[StepSequence]:
        """Returns an empty list of undo steps for each of `count` threads that run side by side."""
        self._rounds.append([[] for _ in range(count)])
        return self._rounds[-1]

    def undo(self) -> None:
        def unwind(steps: StepSequence) -> None:
            while steps:
                steps.pop()()

        for sequences in reversed(self._rounds):
            threads.compute_all(unwind, sequences)


def apply(patch: Patch, buffers: Mapping[int, Buffers], log: UndoLog | None) -> None:
    """Writes a patch to its slots, and the steps that would undo it to `log`.

    Without a `log`, the slots hold nothing that is worth going back to.
    """
    records = log or UndoLog()

    def run_points(item: tuple[StepSequence, StepSequence]) -> None:
        steps, undo = item
        for step in steps:
            step()
            undo.append(step)

    def run_blocks(item: tuple[list[int], StepSequence]) -> None:
        slots, undo = item
        if isinstance(owner := buffers[slots[0]], FlatBuffers):
            owner.prepare(slots)
        for slot in slots:
            write_blocks(slot, undo)

    def write_blocks(slot: int, undo: StepSequence) -> None:
        for block in patch.blocks[slot]:
            piece, change = block.piece, block.change
            bits = piece.flip().view(change[0])
            if isinstance(change, Values) and log is None:
                buffers[slot].write(slot, piece, bits)
                continue
            is_dense = isinstance(change, Dense)
            masks = bits if is_dense else bits ^ buffers[slot].read(slot, piece)
            step: Step = functools.partial(buffers[slot].xor, slot, piece, masks)
            inverse = step
            if log is not None and not (is_dense and patch.is_kept):
                inverse = _compressed_xor(buffers[slot], slot, piece, masks)
            step()
            undo.append(inverse)

    undo_lists = records.begin_round(len(patch.points))
    threads.compute_all(run_points, zip(patch.points, undo_lists, strict=True))
    groups = _group_slots(patch.blocks, buffers)
    undo_lists = records.begin_round(len(groups))
    threads.compute_all(run_blocks, zip(groups, undo_lists, strict=True))


def _group_slots(
    blocks: Mapping[int, Sequence[Block]], buffers: Mapping[int, Buffers]
) -> list[list[int]]:
    """Groups the slots that one thread writes in turn: each alone, or one owner's small ones."""
    large = []
    small: dict[Buffers, list[int]] = {}
    for slot, ours in blocks.items():
        if sum(block.change[0].size for block in ours) < _SMALL_WORDS:
            small.setdefault(buffers[slot], []).append(slot)
        else:
            large.append([slot])
    return [*small.values(), *large]


def _listed(change: Change) -> Change:
    """Returns a small dense change as a sparse one, and any other as it is."""
    if isinstance(change, Dense) and change.masks.size <= _LISTED_WORDS:
        return changes.to_sparse(change)
    return change


def _place(landed: _Landed) -> Points:
    """Returns the places in its slot, and the masks, of the changes that a piece holds."""
    held, places = sums.route(landed.piece, landed.change.positions)
    return Points(places, landed.change.masks[held])


def _compressed_xor(owner: Buffers, slot: int, piece: Piece, masks: np.ndarray) -> Step:
    """Returns an XOR step that keeps its masks compressed: recent weights differ in few bits."""
    data = codecs.compress_words(masks)
    word = masks.dtype

    def step() -> None:
        owner.xor(
            slot, piece, codecs.decompress_words(data, piece.size, word).reshape(piece.extents)
        )

    return step
