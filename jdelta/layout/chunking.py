"""The sending side's chunks, and their assignment to the devices that scan them."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jdelta.backends.base import ChunkView, Device, Group, Inline
from jdelta.errors import UsageError
from jdelta.format import grid
from jdelta.format.catalog import Catalog, Grid
from jdelta.format.grid import Box, Chunk, Cuts
from jdelta.format.tensor import Tensor
from jdelta.layout.processes import Processes
from jdelta.layout.shards import PlacedTensor


class ChunkLocation(NamedTuple):
    """The place where this host reads a chunk: a box of the shard on a device."""

    device: Device
    box: Box


class _Cell(NamedTuple):
    """A chunk of any tensor of one shape and sharding."""

    box: Box
    holders: list[Device]
    in_shard: Box


class _Assignment(NamedTuple):
    """A tensor's grid, with the host that sends each chunk, and the chunks that this host sends."""

    grid: Grid
    ours: list[tuple[Box, ChunkLocation]]


class Chunking:
    """The chunks of some tensors, each assigned to a device that holds it.

    Every host works out the same assignment. A replicated chunk goes to the holder that has had the
    least of those, so it is sent once and the work is spread. Tensors that are sharded alike and
    not replicated share one assignment, so for them a host visits only its own chunks.
    """

    def __init__(self, leaves: Sequence[PlacedTensor], hosts: Processes) -> None:
        self.homes: dict[Chunk, ChunkLocation] = {}  # Of this host's chunks only.
        self._hosts = hosts
        self._load: collections.Counter[Device] = collections.Counter()
        self._ours: dict[Tensor, list[Chunk]] = {}
        cut = functools.cache(_cut)
        assign_once = functools.lru_cache(None, typed=True)(
            lambda kind: self._assign(kind, *cut(kind))
        )
        grids = {}
        for leaf in leaves:
            kind = leaf._replace(tensor=leaf.tensor._replace(name=""))
            is_replicated = len(next(iter(leaf.boxes.values()))) > 1
            assignment = self._assign(kind, *cut(kind)) if is_replicated else assign_once(kind)
            homes = {Chunk(leaf.tensor, box): home for box, home in assignment.ours}
            grids[leaf.tensor] = assignment.grid
            self._ours[leaf.tensor] = list(homes)
            self.homes |= homes
        try:
            self.catalog = Catalog.of(grids)
        except ValueError as error:
            raise UsageError(f"the tree is past a limit of the format: {error}") from None

    def groups(
        self,
        leaves: Sequence[PlacedTensor],
        inline: Inline | None = None,
        is_temporary: bool = False,
    ) -> list[Group]:
        """Groups this host's chunks of `leaves` by device. A view's shard indexes `leaves`."""
        views: dict[Device, dict[Chunk, ChunkView]] = {}
        for index, leaf in enumerate(leaves):
            for chunk in self._ours[leaf.tensor]:
                device, box = self.homes[chunk]
                views.setdefault(device, {})[chunk] = ChunkView(index, box)
        return [Group(device, ours, inline, is_temporary) for device, ours in views.items()]

    def _assign(self, leaf: PlacedTensor, cuts: Cuts, cells: Sequence[_Cell]) -> _Assignment:
        """Assigns each of a leaf's chunks to the least loaded of the devices that hold it."""
        hosts = self._hosts
        is_agreed = leaf.is_global or hosts.count == 1  # Hosts cannot agree on local devices.
        speakers = []
        ours = []
        for box, holders, in_shard in cells:
            device = min(holders, key=self._load.__getitem__)
            if is_agreed and len(holders) > 1:
                self._load[device] += grid.volume(box) * leaf.tensor.word.itemsize
            speakers.append(hosts.speaker(leaf, device))
            if speakers[-1] == hosts.index:
                ours.append((box, ChunkLocation(device, in_shard)))
        return _Assignment(Grid(cuts, tuple(speakers)), ours)


def _cut(leaf: PlacedTensor) -> tuple[Cuts, list[_Cell]]:
    """Cuts a leaf into chunks that cross no shard, and returns the cuts and the chunks."""
    shards = leaf.boxes
    cuts = grid.cut(leaf.tensor, shards)
    cells = []
    for box in grid.boxes(leaf.tensor.word_shape, cuts):
        shard = next(shard for shard in shards if grid.contains(shard, box))
        cells.append(_Cell(box, shards[shard], grid.relative(box, shard)))
    return cuts, cells
