"""Sparse changes of many slots, packed so that they cross to a device together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from jdelta.backends.base import Points
from jdelta.torch import live

BATCH_POINTS = 1 << 24


class PointBatch(NamedTuple):
    """XOR masks for some slots of one word size. Each slot has a run of the places and masks."""

    words: list[torch.Tensor]  # Of each slot.
    counts: list[int]  # The length of each slot's run.
    runs: torch.Tensor  # int64[slots, 3]: the slot's address, and where its run starts and stops.
    places: torch.Tensor  # In their slot's words.
    masks: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.runs.nbytes + self.places.nbytes + self.masks.nbytes

    def to(self, device: torch.device) -> "PointBatch":
        return self._replace(
            runs=self.runs.to(device), places=self.places.to(device), masks=self.masks.to(device)
        )

    def pinned(self) -> "PointBatch":
        """Returns a copy in page-locked host memory, from which a GPU reads at its link's speed."""
        return self._replace(places=self.places.pin_memory(), masks=self.masks.pin_memory())


def pack(
    points: Mapping[int, Sequence[Points]], words: Mapping[int, torch.Tensor]
) -> Iterator[PointBatch]:
    """Yields the changes as batches in host memory, each of one word size.

    A batch ends with the first chunk that takes it to `BATCH_POINTS`.
    """
    for dtype in {words[slot].dtype for slot in points}:
        waiting: dict[int, list[Points]] = {}
        count = 0
        for slot in (slot for slot in points if words[slot].dtype == dtype):
            for part in points[slot]:
                waiting.setdefault(slot, []).append(part)
                count += part.places.size
                if count >= BATCH_POINTS:
                    yield _batch(waiting, words)
                    waiting = {}
                    count = 0
        if waiting:
            yield _batch(waiting, words)


def _batch(points: Mapping[int, Sequence[Points]], words: Mapping[int, torch.Tensor]) -> PointBatch:
    slots = [words[slot] for slot in points]
    counts = [sum(part.places.size for part in run) for run in points.values()]
    stops = np.cumsum(counts)
    runs = np.stack([[flat.data_ptr() for flat in slots], stops - counts, stops], axis=1)
    index = np.int32 if max(flat.numel() for flat in slots) <= 2**31 else np.int64
    every = [part for run in points.values() for part in run]
    places = np.concatenate([part.places for part in every], dtype=index, casting="unsafe")
    masks = np.concatenate([part.masks for part in every])
    return PointBatch(
        words=slots,
        counts=counts,
        runs=torch.from_numpy(runs),
        places=torch.from_numpy(places),
        masks=live.from_numpy(masks),
    )
