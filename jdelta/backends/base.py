"""The interface that every backend implements. It takes many shards or chunks at once.

A `Scanner` holds a sender's words, and `Buffers` hold a receiver's.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from msgspec import Struct

from jdelta.format.affine import Piece
from jdelta.format.changes import Xor
from jdelta.format.digest import Segment
from jdelta.format.grid import Box, Chunk
from jdelta.format.tensor import Tensor

if TYPE_CHECKING:
    import jax

    Array: TypeAlias = jax.Array | np.ndarray
else:  # A reader needs this module, and no JAX.
    Array = Any

Device: TypeAlias = Any  # A `jax.Device`, or None for host memory.
Layout: TypeAlias = Any  # A `jax.experimental.layout.Layout`, or None for row-major.


class ChunkView(NamedTuple):
    """The location of a chunk's words: a box, in words, of one of a group's shards."""

    shard: int
    box: Box


class Inline(NamedTuple):
    """Moves and casts that a scan does in its own program, so that their result is never stored.

    `compute(inputs, starts)` gives a group's shards. Equal ones share a compilation.
    """

    compute: Callable[[Sequence[Any], Any], Sequence[Any]]
    starts: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Chunks that are scanned together on one device, from a list of arrays that are there.

    Those inputs are the shards themselves, unless there is an `inline` computation.
    """

    device: Device
    views: Mapping[Chunk, ChunkView]
    inline: Inline | None = None
    is_temporary: bool = False  # Whether the inputs are made for the scan, and so take room too.

    @functools.cached_property
    def words(self) -> int:
        """The number of words in all of its chunks."""
        return sum(chunk.size for chunk in self.views)


class Scan(Struct, frozen=True, gc=False):
    """The result of comparing two versions of a chunk."""

    sum: np.ndarray  # Of the new words, from a full pass.
    base: np.ndarray  # Of the old words, if `change` is everything that changed.
    change: Xor | None


class Scanner(Protocol):
    """The last version of some groups' chunks, which a scan compares with the next and replaces."""

    def scan(self, inputs: Mapping[Group, Sequence[Array]], *, compare: bool) -> None:
        """Takes the next version of some groups. Without `compare` it finds only their sums."""

    def finish(self) -> Callable[[], dict[Chunk, Scan]]:
        """Ends a round of scans. Their inputs may now be donated.

        Returns:
            A function that fetches and accounts for what they found. It may be called once, on
            any thread, before the scanner is next changed.
        """

    def load(self, words: dict[Chunk, np.ndarray]) -> None:
        """Takes the flat words of all its chunks out of `words`."""

    def read(self, chunk: Chunk, *, lasting: bool) -> Callable[[], dict[Chunk, np.ndarray]]:
        """Takes a reference to the array that holds `chunk`, as it is now.

        Args:
            chunk: Any one of the array's chunks.
            lasting: Whether the words must stay as they are when the scanner next changes.

        Returns:
            A function that gives the flat words of each of the array's chunks, which must not be
            written to. It launches nothing, so it never waits for what a device has queued.
        """

    def xor(self, changes: Mapping[Chunk, Xor]) -> None:
        """XORs each change into its chunk's stored words."""


class Shard(NamedTuple):
    """The part of an array that is on one device."""

    tensor: Tensor  # With the shard's shape, and no name.
    device: Device
    layout: Layout = None


class Points(NamedTuple):
    """A sparse patch: `masks` to XOR into a shard's flat words at distinct `places`."""

    places: np.ndarray
    masks: np.ndarray


# A `Step` of a patch happens whole or not at all, and undoes itself if it is run again. The steps
# of one list run in order, and different lists may run side by side.
Step: TypeAlias = Callable[[], None]
StepSequence: TypeAlias = list[Step]


class Buffers(Protocol):
    """Shards that are patched in place, by slot. A shard's flat words are a piece's destination.

    Different slots may be read and written at once, on several threads.
    """

    def hold(self, slot: int, array: Array, *, donated: bool) -> None:
        """Takes a slot's array. Unless it is donated, a write copies it first."""

    def arrays(self, *, donated: bool) -> dict[int, Array]:
        """Returns every slot's array, with its changes. `donated` is for the writes to come."""

    def stage(self, points: Mapping[int, Sequence[Points]], *, upload: bool) -> list[StepSequence]:
        """Returns the steps of a sparse patch, without touching any shard.

        With `upload` the changes move to the device now.
        """

    def read(self, slot: int, piece: Piece) -> np.ndarray:
        """Returns a copy of a piece's words, in the shape of its extents."""

    def on_host(self, slot: int) -> np.ndarray:
        """Returns a slot's flat words, to read until its next write. It launches nothing."""

    def write(self, slot: int, piece: Piece, values: np.ndarray) -> None:
        """Overwrites a piece's words with `values`, which has the shape of its extents."""

    def xor(self, slot: int, piece: Piece, masks: np.ndarray) -> None:
        """XORs `masks`, which has the shape of a piece's extents, into that piece's words."""

    def sums(self) -> Callable[[], np.ndarray]:
        """Starts to sum every segment. Returns a function that waits for uint32[segments, 2]."""


class Backend(Protocol):
    """A way to scan, patch and sum words: the host's loops, XLA or the Pallas kernels."""

    on_device: bool  # Whether it runs XLA programs, so that work may be left `Inline`.

    def scanner(self, groups: Sequence[Group]) -> Scanner:
        """Returns an empty scanner for the chunks of `groups`."""

    def compare(
        self, group: Group, old: Sequence[Array], new: Sequence[Array]
    ) -> dict[Chunk, Scan]:
        """Finds what changed between two lists of inputs, and keeps no copy of either."""

    def buffers(
        self, shards: Mapping[int, Shard], segments: Sequence[tuple[int, Segment]]
    ) -> Buffers:
        """Returns empty buffers for the shards of one device, and the segments to sum."""
