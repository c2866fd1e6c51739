"""The sending side's chunks, and which device scans which."""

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
from jdelta.layout.shards import Placed


class Home(NamedTuple):
    """Where this host reads a chunk: a box of the shard on a device."""

    device: Device
    box: Box


class _Cell(NamedTuple):
    """A chunk of any tensor of one shape and sharding."""

    box: Box
    holders: list[Device]
    in_shard: Box


class _Deal(NamedTuple):
    grid: Grid
    ours: list[tuple[Box, Home]]


class Chunking:
    """The chunks of some tensors, dealt out to the devices that hold them.

    Every host works out the same deal. A replicated chunk goes to the holder that has had the least
    of those, so it is sent once and the work is spread. Tensors that are sharded alike and not
    replicated share one deal, so for them a host visits only its own chunks.
    """

    def __init__(self, leaves: Sequence[Placed], hosts: Processes) -> None:
        self.homes: dict[Chunk, Home] = {}  # Of this host's chunks only.
        self._hosts = hosts
        self._load: collections.Counter[Device] = collections.Counter()
        self._ours: dict[Tensor, list[Chunk]] = {}
        cut = functools.cache(_cut)
        deal_once = functools.lru_cache(None, typed=True)(lambda kind: self._deal(kind, *cut(kind)))
        grids = {}
        for leaf in leaves:
            kind = leaf._replace(tensor=leaf.tensor._replace(name=""))
            is_replicated = len(next(iter(leaf.boxes.values()))) > 1
            deal = self._deal(kind, *cut(kind)) if is_replicated else deal_once(kind)
            homes = {Chunk(leaf.tensor, box): home for box, home in deal.ours}
            grids[leaf.tensor] = deal.grid
            self._ours[leaf.tensor] = list(homes)
            self.homes |= homes
        try:
            self.catalog = Catalog.of(grids)
        except ValueError as error:
            raise UsageError(f"the tree is past a limit of the format: {error}") from None

    def groups(
        self, leaves: Sequence[Placed], inline: Inline | None = None, is_temporary: bool = False
    ) -> list[Group]:
        """This host's chunks of some of the tensors, by device. A view's shard indexes `leaves`."""
        views: dict[Device, dict[Chunk, ChunkView]] = {}
        for index, leaf in enumerate(leaves):
            for chunk in self._ours[leaf.tensor]:
                device, box = self.homes[chunk]
                views.setdefault(device, {})[chunk] = ChunkView(index, box)
        return [Group(device, found, inline, is_temporary) for device, found in views.items()]

    def _deal(self, leaf: Placed, cuts: Cuts, cells: Sequence[_Cell]) -> _Deal:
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
                ours.append((box, Home(device, in_shard)))
        return _Deal(Grid(cuts, tuple(speakers)), ours)


def _cut(leaf: Placed) -> tuple[Cuts, list[_Cell]]:
    shards = leaf.boxes
    cuts = grid.cut(leaf.tensor, shards)
    cells = []
    for box in grid.boxes(leaf.tensor.word_shape, cuts):
        shard = next(shard for shard in shards if grid.contains(shard, box))
        cells.append(_Cell(box, shards[shard], grid.relative(box, shard)))
    return cuts, cells
