"""The sending side: which device scans which chunk, and the baseline that it scans against."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jdelta.backends import choice as backends
from jdelta.backends.base import Array, Backend, Baseline, Device, Scan, View
from jdelta.format import changes, digest, grid
from jdelta.format.changes import Xor
from jdelta.format.grid import Box, Chunk
from jdelta.format.manifest import Entry, Payload
from jdelta.format.tensor import Tensor
from jdelta.layout import shards
from jdelta.layout.hosts import Hosts
from jdelta.layout.shards import Placed

T = TypeVar("T")


class Home(NamedTuple):
    """Where this host reads a chunk: a box of the shard on a device."""

    device: Device
    box: Box
    backend: Backend


class Chunking:
    """The chunks of some tensors, dealt out to the devices that hold them.

    Every host works out the same deal. A replicated chunk goes to the least busy of its holders,
    so it is sent once and the work is spread.
    """

    def __init__(self, leaves: Sequence[Placed], hosts: Hosts, backend: str | None) -> None:
        self.cuts = {leaf.tensor: grid.cut(leaf.tensor, leaf.boxes) for leaf in leaves}
        self.chunks = {tensor.name: grid.chunks(tensor, cuts) for tensor, cuts in self.cuts.items()}
        self.homes: dict[Chunk, Home] = {}  # Of this host's chunks only.
        load: collections.Counter[Device] = collections.Counter()
        for leaf in leaves:
            for chunk in self.chunks[leaf.tensor.name]:
                shard = next(box for box in leaf.boxes if grid.contains(box, chunk.box))
                device = min(leaf.boxes[shard], key=load.__getitem__)
                if leaf.is_global or hosts.count == 1:  # Hosts cannot agree on local devices.
                    load[device] += chunk.size * chunk.tensor.word.itemsize
                if hosts.owner(leaf, device) == hosts.index:
                    box = grid.relative(chunk.box, shard)
                    self.homes[chunk] = Home(device, box, backends.select(device, backend))

    def same_as(self, other: "Chunking") -> bool:
        """Whether a baseline that was made for one serves the other."""
        return self.cuts == other.cuts and list(self.homes.items()) == list(other.homes.items())

    def views(self, arrays: Mapping[str, Array]) -> dict[Chunk, View]:
        """This host's chunks of some of the tensors."""
        found = {}
        for name, array in arrays.items():
            parts = shards.split(array)
            for chunk in self.chunks[name]:
                if home := self.homes.get(chunk):
                    found[chunk] = View(parts[home.device], home.box)
        return found

    def by_backend(self, items: Mapping[Chunk, T]) -> dict[Backend, dict[Chunk, T]]:
        groups: dict[Backend, dict[Chunk, T]] = {}
        for chunk, item in items.items():
            groups.setdefault(self.homes[chunk].backend, {})[chunk] = item
        return groups

    def entries(
        self,
        sums: Mapping[Chunk, np.ndarray],
        payloads: Mapping[Chunk, Payload],
        bases: Mapping[Chunk, np.ndarray] | None = None,
    ) -> tuple[Entry, ...]:
        def entry(tensor: Tensor) -> Entry:
            chunks = self.chunks[tensor.name]
            new = digest.to_hex(sums[chunk] for chunk in chunks)
            old = "" if bases is None else digest.to_hex([digest.total(bases[c] for c in chunks)])
            return Entry(*tensor, self.cuts[tensor], new, tuple(map(payloads.get, chunks)), old)

        return tuple(map(entry, sorted(self.cuts)))


class Scanner:
    """This host's baseline, across backends. A round gives every chunk's view once, in order."""

    def __init__(self, chunking: Chunking) -> None:
        self.chunking = chunking
        devices = {chunk: home.device for chunk, home in chunking.homes.items()}
        groups = chunking.by_backend(devices)
        self._baselines = {backend: backend.baseline(group) for backend, group in groups.items()}

    def fill(self, batches: Iterable[Mapping[Chunk, View]]) -> dict[Chunk, np.ndarray]:
        return self._round(batches, lambda baseline, views: baseline.fill(views))

    def advance(self, batches: Iterable[Mapping[Chunk, View]]) -> dict[Chunk, Scan]:
        return self._round(batches, lambda baseline, views: baseline.advance(views))

    def read(self, chunk: Chunk) -> np.ndarray:
        return self._baselines[self.chunking.homes[chunk].backend].read(chunk)

    def xor(self, chunk: Chunk, change: Xor) -> None:
        self._baselines[self.chunking.homes[chunk].backend].patch(chunk, changes.to_sparse(change))

    def _round(
        self,
        batches: Iterable[Mapping[Chunk, View]],
        step: Callable[[Baseline, Mapping[Chunk, View]], dict[Chunk, T]],
    ) -> dict[Chunk, T]:
        found: dict[Chunk, T] = {}
        for views in batches:
            for backend, group in self.chunking.by_backend(views).items():
                found |= step(self._baselines[backend], group)
            views = group = {}  # Let go of one batch before the next is computed.
        return {chunk: found[chunk] for chunk in self.chunking.homes}
