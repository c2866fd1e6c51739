"""The interface that every backend implements: scan, patch and digest."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import numpy as np

from jdelta.format.affine import Piece
from jdelta.format.changes import Sparse, Xor
from jdelta.format.digest import Segment
from jdelta.format.grid import Box, Chunk
from jdelta.format.tensor import Tensor

Array = jax.Array | np.ndarray
Device: TypeAlias = Any  # A `jax.Device`, or None for host memory.


class View(NamedTuple):
    """Where a chunk's words are: a box, in words, of an array that is on one device."""

    array: Array
    box: Box


class Scan(NamedTuple):
    """What comparing two versions of a chunk found."""

    sum: np.ndarray  # Of the new words, from a full pass.
    base: np.ndarray  # Of the old words, if `change` is everything that changed.
    change: Xor | None


class Buffer(Protocol):
    """One shard, open for reading and patching. Its flat words are each piece's destination.

    Reads may run at once on several threads. Nothing may run beside a write.
    """

    def digest(self, segment: Segment) -> np.ndarray: ...

    def read(self, piece: Piece) -> np.ndarray:
        """The piece's words, in the shape of its extents."""

    def write(self, piece: Piece, words: np.ndarray) -> None: ...

    def xor(self, piece: Piece, masks: np.ndarray) -> None: ...

    def patch(self, positions: np.ndarray, masks: np.ndarray) -> None:
        """XORs `masks` into the words at distinct `positions`."""

    def result(self) -> Array:
        """The shard with its changes so far: the same kind of array, in the same place."""


class Baseline(Protocol):
    """A copy of the last version of some chunks, to compare the next one with."""

    def fill(self, views: Mapping[Chunk, View]) -> dict[Chunk, np.ndarray]:
        """Takes new words for some chunks, and returns sums.

        A round of calls gives every chunk once, in the order that the baseline was made with. A
        result may be held back until a later call of the round, but no view is.
        """

    def advance(self, views: Mapping[Chunk, View]) -> dict[Chunk, Scan]:
        """Like `fill`, and also finds what changed."""

    def read(self, chunk: Chunk) -> np.ndarray:
        """A copy of the chunk's flat words."""

    def patch(self, chunk: Chunk, change: Sparse) -> None: ...


class Backend(Protocol):
    def open(self, shard: Array, tensor: Tensor, *, donate: bool) -> Buffer:
        """`tensor` describes the shard. A write leaves `shard` as it is, unless it is donated."""

    def compare(self, old: Mapping[Chunk, View], new: Mapping[Chunk, View]) -> dict[Chunk, Scan]:
        """Finds what changed between two views of each chunk."""

    def baseline(self, chunks: Mapping[Chunk, Device]) -> Baseline:
        """An empty baseline for chunks whose views will be on these devices."""


def device_of(shard: Array) -> Device:
    return next(iter(shard.devices())) if isinstance(shard, jax.Array) else None


def by_device(devices: Mapping[Chunk, Device]) -> Sequence[tuple[Device, list[Chunk]]]:
    """Groups chunks that can share a slab: those on one device, with one word size."""
    groups: dict[tuple[Device, np.dtype], list[Chunk]] = {}
    for chunk, device in devices.items():
        groups.setdefault((device, chunk.tensor.word), []).append(chunk)
    return [(device, chunks) for (device, _), chunks in groups.items()]
