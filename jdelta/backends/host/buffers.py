"""Buffers of flat words in host memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jdelta import threads
from jdelta.backends.base import Array, Lane, Points
from jdelta.backends.host import loops, sums
from jdelta.format import affine
from jdelta.format.affine import Piece
from jdelta.format.digest import Segment

_TASK_WORDS = 1 << 25  # A larger segment is summed on several cores.


class FlatBuffers:
    """`Buffers` whose arrays are flat NumPy words, and are always patched in place."""

    def __init__(self, segments: Sequence[tuple[int, Segment]]) -> None:
        self._segments = segments
        self._arrays: dict[int, Any] = {}

    def hold(self, slot: int, array: Array, *, donated: bool) -> None:
        self._arrays[slot] = array

    def arrays(self, *, donated: bool) -> dict[int, Array]:
        return dict(self._arrays)

    def stage(self, points: Mapping[int, Sequence[Points]], *, upload: bool) -> list[Lane]:
        return [[functools.partial(self._patch, slot, found)] for slot, found in points.items()]

    def read(self, slot: int, piece: Piece) -> np.ndarray:
        return piece.view(self._readable(slot)).copy()

    def write(self, slot: int, piece: Piece, values: np.ndarray) -> None:
        piece.view(self._writable(slot))[...] = values

    def xor(self, slot: int, piece: Piece, masks: np.ndarray) -> None:
        piece.view(self._writable(slot))[...] ^= masks

    def sums(self) -> Callable[[], np.ndarray]:
        tasks = [
            (index, slot, Segment(key, part))
            for index, (slot, (key, piece)) in enumerate(self._segments)
            for part in affine.split(piece, _TASK_WORDS)
        ]
        found = threads.compute_all(lambda t: sums.of_segment(self._readable(t[1]), t[2]), tasks)
        totals = np.zeros((len(self._segments), 2), np.uint32)
        np.add.at(totals, [task[0] for task in tasks], np.array(found, np.uint32).reshape(-1, 2))
        return lambda: totals

    def _patch(self, slot: int, points: Sequence[Points]) -> None:
        words = self._writable(slot)
        for places, masks in points:
            loops.patch(words, places, masks)

    def _readable(self, slot: int) -> np.ndarray:
        return self._arrays[slot]

    def _writable(self, slot: int) -> np.ndarray:
        return self._arrays[slot]
