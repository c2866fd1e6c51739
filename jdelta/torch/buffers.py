"""Buffers over PyTorch's memory, which patch it and sum it on the device where it is."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from jdelta.backends.base import Array, Buffers, Points, StepSequence
from jdelta.backends.host.buffers import FlatBuffers
from jdelta.format.affine import Piece
from jdelta.format.digest import Segment
from jdelta.torch import batches, eager, live
from jdelta.torch.batches import PointBatch

AHEAD_BYTES = 1 << 30  # Of changes that `prefetch` uploads or pins. The rest wait as they are.


class Programs(Protocol):
    """The two operations that a device runs. The modules `eager` and `kernels` each have them."""

    def patch(self, batch: PointBatch) -> None:
        """XORs a batch, which is on the device, into its slots' words."""

    def plan_sums(
        self, segments: Sequence[tuple[torch.Tensor, Segment]]
    ) -> Callable[[], torch.Tensor]:
        """Returns a function that sums each segment of its flat words, as int32[segments, 2]."""


def programs_for(device: torch.device) -> Programs | None:
    """Returns the Triton or the eager programs for a device, or None for the host's own loops."""
    if device.type == "cpu":
        return None
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from jdelta.torch import kernels

        return kernels
    return eager


def over(
    words: Mapping[int, torch.Tensor],
    segments: Sequence[tuple[int, Segment]],
    *,
    stages_on_device: bool = True,
) -> Buffers:
    """Returns buffers that hold the flat words of some slots, which are all on one device.

    Without `stages_on_device`, changes that are staged ahead wait in host memory.
    """
    device = next(iter(words.values())).device
    programs = programs_for(device)
    opened: Buffers = FlatBuffers(segments)
    if programs:
        opened = TorchBuffers(device, programs, segments, stages_on_device)
    for slot, flat in words.items():
        opened.hold(slot, flat if programs else live.to_numpy(flat), donated=True)
    return opened


class TorchBuffers:
    """`Buffers` whose arrays are flat tensors of words on one device, always patched in place.

    jdelta calls these from many threads, and each thread has a current CUDA stream of its own. So
    all work goes to one private stream, where a prefetch does not hold up the model. A write or a
    sum first waits for the whole device, on which the model may still be running, and a write has
    finished when it returns.
    """

    def __init__(
        self,
        device: torch.device,
        programs: Programs,
        segments: Sequence[tuple[int, Segment]],
        stages_on_device: bool,
    ) -> None:
        self._stages_on_device = stages_on_device
        self._device = device
        self._programs = programs
        self._segments = segments
        self._words: dict[int, torch.Tensor] = {}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def hold(self, slot: int, array: Array, *, donated: bool) -> None:
        self._words[slot] = array

    def arrays(self, *, donated: bool) -> dict[int, Array]:
        return dict(self._words)

    def stage(self, points: Mapping[int, Sequence[Points]], *, upload: bool) -> list[StepSequence]:
        room = AHEAD_BYTES if upload else 0
        steps: StepSequence = []
        for batch in batches.pack(points, self._words):
            room -= batch.nbytes
            if room >= 0 and self._stages_on_device:
                with self._on_stream(), contextlib.suppress(torch.OutOfMemoryError):
                    batch = batch.to(self._device)
            elif room >= 0 and self._stream is not None:
                with self._on_stream():
                    batch = batch.pinned()
            steps.append(functools.partial(self._patch, batch))
        return [steps]

    def read(self, slot: int, piece: Piece) -> np.ndarray:
        with self._on_stream():
            words = eager.view(self._words[slot], piece)
            return live.to_numpy(words.to("cpu", copy=True, memory_format=torch.contiguous_format))

    def on_host(self, slot: int) -> np.ndarray:
        with self._on_stream():
            return live.to_numpy(self._words[slot].cpu())

    def write(self, slot: int, piece: Piece, values: np.ndarray) -> None:
        with self._writing():
            eager.view(self._words[slot], piece).copy_(live.from_numpy(values))

    def xor(self, slot: int, piece: Piece, masks: np.ndarray) -> None:
        with self._writing():
            uploaded = live.from_numpy(masks).to(self._device)
            eager.view(self._words[slot], piece).bitwise_xor_(uploaded)

    def sums(self) -> Callable[[], np.ndarray]:
        self._wait_for_device()
        with self._on_stream():
            totals = self._sum()

        def wait() -> np.ndarray:
            with self._on_stream():
                return live.to_numpy(totals.cpu())

        return wait

    @functools.cached_property
    def _sum(self) -> Callable[[], torch.Tensor]:
        return self._programs.plan_sums([(self._words[slot], s) for slot, s in self._segments])

    def _patch(self, batch: PointBatch) -> None:
        with self._writing():
            self._programs.patch(batch.to(self._device))

    def _wait_for_device(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Runs a write on the private stream, and waits for the device before and after it."""
        self._wait_for_device()
        with self._on_stream():
            yield
        self._wait_for_device()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
