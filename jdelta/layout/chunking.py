"""The sending side's chunks, and which device scans which."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jdelta.backends.base import Device, Group, Inline, View
from jdelta.format import grid
from jdelta.format.grid import Box, Chunk
from jdelta.layout.processes import Processes
from jdelta.layout.shards import Placed


class Home(NamedTuple):
    """Where this host reads a chunk: a box of the shard on a device."""

    device: Device
    box: Box


class Chunking:
    """The chunks of some tensors, dealt out to the devices that hold them.

    Every host works out the same deal. A replicated chunk goes to the least busy of its holders,
    so it is sent once and the work is spread.
    """

    def __init__(self, leaves: Sequence[Placed], hosts: Processes) -> None:
        self.cuts = {leaf.tensor: grid.cut(leaf.tensor, leaf.boxes) for leaf in leaves}
        self.homes: dict[Chunk, Home] = {}  # Of this host's chunks only.
        load: collections.Counter[Device] = collections.Counter()
        for leaf in leaves:
            for chunk in grid.chunks(leaf.tensor, self.cuts[leaf.tensor]):
                shard = next(box for box in leaf.boxes if grid.contains(box, chunk.box))
                device = min(leaf.boxes[shard], key=load.__getitem__)
                if leaf.is_global or hosts.count == 1:  # Hosts cannot agree on local devices.
                    load[device] += chunk.size * chunk.tensor.word.itemsize
                if hosts.answers_for(leaf, device):
                    self.homes[chunk] = Home(device, grid.relative(chunk.box, shard))

    def groups(
        self, leaves: Sequence[Placed], inline: Inline | None = None, is_temporary: bool = False
    ) -> list[Group]:
        """This host's chunks of some of the tensors, by device. A view's shard indexes `leaves`."""
        views: dict[Device, dict[Chunk, View]] = {}
        for index, leaf in enumerate(leaves):
            for chunk in grid.chunks(leaf.tensor, self.cuts[leaf.tensor]):
                if home := self.homes.get(chunk):
                    views.setdefault(home.device, {})[chunk] = View(index, home.box)
        return [Group(device, found, inline, is_temporary) for device, found in views.items()]
