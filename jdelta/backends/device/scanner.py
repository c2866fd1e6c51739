"""Scanning on a device: the host launches one program for each slab, and reads one number.

That number, the count of changes, is read one launch late, so the device always has work. What
the scans found stays on the device until `finish`'s result is called, which is after the pause.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jdelta import threads
from jdelta.backends import words
from jdelta.backends.base import Array, Device, Group, Points, Scan, Shard
from jdelta.backends.device import scan, slabs
from jdelta.backends.device.buffers import DeviceBuffers
from jdelta.backends.device.kernels import Kernels
from jdelta.backends.device.scan import ChangeBatch, SlabScan
from jdelta.backends.device.slabs import Slab
from jdelta.backends.host import scan as host_scan
from jdelta.backends.host import sums
from jdelta.backends.host.scan import Region
from jdelta.format import changes
from jdelta.format.changes import Xor
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from jdelta.pallas.hashing import BLOCK

WAITING_BYTES = 2 << 30  # Of results on one device. Any more cross to the host during the pause.


class SlabCopy:
    """One slab of the last version, and the program that scans the next."""

    def __init__(self, slab: Slab, kernels: Kernels) -> None:
        inline = slab.group.inline
        self.slab = slab
        self.device = slab.group.device or jax.local_devices()[0]
        self.program = scan.program(kernels, inline.compute if inline else None, slab.packing)
        self.words: Any = None  # Until a version is taken.
        self._kernels = kernels

    def advance(self, inputs: Sequence[Array], compare: bool) -> "_PendingScan":
        """Launches the scan of the next version, whose slab replaces the one that is held."""
        if self.slab.inputs is not None:
            chosen = [inputs[index] for index in self.slab.inputs]
            inputs = [words.on_device(x, self.device) for x in chosen]
        old = self.words
        if old is None:
            old = jax.device_put(words.blank(self._shard.tensor, self.device), self.device)
        table, starts = self._constants
        scanned = self._kernels.launch(self.program, old, table, list(inputs), starts)
        scanned.changes.copy_to_host_async()
        self.words = scanned.words
        return _PendingScan(self, old if compare else None, scanned)

    def load(self, chunks: dict[Chunk, np.ndarray]) -> None:
        """Builds the slab from the flat words of its chunks, which it pops from `chunks`."""
        flat = np.zeros(self.slab.size, self.slab.word)
        for chunk, start in self.slab.starts.items():
            flat[start : start + chunk.size] = chunks.pop(chunk)
        self.words = jax.device_put(flat, self.device).block_until_ready()

    def read(self) -> Callable[[], dict[Chunk, np.ndarray]]:
        """Does `Scanner.read`. No slab is written to or donated, so holding it keeps its words."""
        held = self.words
        return lambda: self.slab.split(words.download(held))

    def xor(self, xors: Mapping[Chunk, Xor]) -> None:
        """Replaces the slab with a copy that has its chunks' changes XORed in."""
        points = []
        for chunk, start in self.slab.starts.items():
            if chunk in xors:
                positions, masks = changes.to_sparse(xors[chunk])
                points.append(Points(positions + np.int64(start), masks))
        buffers = DeviceBuffers({0: self._shard}, (), self._kernels)
        buffers.hold(0, self.words, donated=False)
        for step in itertools.chain(*buffers.stage({0: points}, upload=False)):
            step()
        self.words = buffers.arrays(donated=True)[0]

    @property
    def _shard(self) -> Shard:
        return Shard(Tensor("", self.slab.word.name, (self.slab.size,)), self.device)

    @functools.cached_property
    def _constants(self) -> tuple[jax.Array, jax.Array | None]:
        """The slab's table and its inline computation's starts, on the device."""
        inline = self.slab.group.inline
        return jax.device_put((self.slab.table, inline.starts if inline else None), self.device)


@dataclasses.dataclass
class _SlabResult:
    """The sums and changes from a slab's scan, on the device or by now on the host."""

    copy: SlabCopy
    sums: Any
    count: int
    listed: list[ChangeBatch]
    old: Any = None  # The whole old slab, if that is smaller than a list of its changes.

    @property
    def nbytes(self) -> int:
        if self.old is not None:
            return self.old.nbytes
        slab = self.copy.slab
        return len(self.listed) * scan.batch_bytes(slab.size, slab.word)

    def to_host(self) -> None:
        self.sums, self.listed, self.old = jax.device_get((self.sums, self.listed, self.old))

    def account(self) -> dict[Chunk, Scan]:
        """Fetches the results, frees its copy of them, and returns each chunk's `Scan`."""
        self.to_host()
        scans = self._from_list() if self.old is None else self._from_old_slab()
        self.listed, self.old = [], None
        return scans

    def _from_list(self) -> dict[Chunk, Scan]:
        """Returns each chunk's `Scan`, from the listed changes."""
        starts = self.copy.slab.starts
        totals = np.add.reduceat(self.sums, [x // BLOCK for x in starts.values()], dtype=np.uint32)
        columns = zip(*self.listed, strict=True) if self.listed else [[np.zeros(0, int)]] * 3
        places, old, new = (np.concatenate(column)[: self.count] for column in columns)
        fetch = functools.cache(self.copy.read())
        scans = {}
        for (chunk, start), total in zip(starts.items(), totals, strict=True):
            if len(sums.chunk_segments(chunk)) > 1:  # A descriptor has room for one key.
                total = sums.of_chunk(fetch()[chunk], chunk)
            ours = slice(*places.searchsorted(np.array([start, start + chunk.size], places.dtype)))
            positions = (places[ours] - start).astype(np.uint32)
            scans[chunk] = host_scan.account(chunk, total, positions, old[ours], new[ours])
        return scans

    def _from_old_slab(self) -> dict[Chunk, Scan]:
        """Returns each chunk's `Scan`, by comparing both versions of the slab on the host."""
        old = self.copy.slab.split(self.old)
        fetch = self.copy.read()
        return {
            chunk: host_scan.compare(
                chunk, old=Region.of_flat(old[chunk], chunk), new=Region.of_flat(new, chunk)
            )
            for chunk, new in fetch().items()
        }


class _PendingScan(NamedTuple):
    """A scan whose count has not been read. It keeps the old slab alive until then."""

    copy: SlabCopy
    old: jax.Array | None  # None if there was nothing to compare with.
    scanned: SlabScan

    def settle(self) -> _SlabResult:
        """Waits for the count, and launches more if the changes overflowed their first batch."""
        new, block_sums, bitmap, count, first = self.scanned
        total = int(count)
        if self.old is None or not total:
            return _SlabResult(self.copy, block_sums, count=0, listed=[])
        size = first.positions.size
        if total <= size:
            return _SlabResult(self.copy, block_sums, total, listed=[first])
        if total * sum(x.dtype.itemsize for x in first) > self.old.nbytes:
            return _SlabResult(self.copy, block_sums, total, listed=[], old=self.old)
        skips = np.arange(size, total, size, dtype=np.int32)
        more = [scan.compact(self.old, new, bitmap, skip)[1] for skip in skips]
        return _SlabResult(self.copy, block_sums, total, listed=[first, *more])


class DeviceScanner:
    """A `Scanner` that keeps slabs on the groups' devices. Each new slab replaces the old."""

    def __init__(self, groups: Sequence[Group], kernels: Kernels) -> None:
        self.copies = {g: [SlabCopy(slab, kernels) for slab in slabs.plan(g)] for g in groups}
        self._all = list(itertools.chain(*self.copies.values()))
        self._copy_of_chunk = {chunk: copy for copy in self._all for chunk in copy.slab.starts}
        self._queues: dict[Device, _ScanQueue] = collections.defaultdict(_ScanQueue)

    def scan(self, inputs: Mapping[Group, Sequence[Array]], *, compare: bool) -> None:
        turns = itertools.zip_longest(*(self.copies[group] for group in inputs))
        with words.local():
            for copy in filter(None, itertools.chain(*turns)):  # The devices work side by side.
                self._queues[copy.device].add(copy.advance(inputs[copy.slab.group], compare))

    def finish(self) -> Callable[[], dict[Chunk, Scan]]:
        queues = self._queues
        self._queues = collections.defaultdict(_ScanQueue)
        with words.local():
            results = [item for queue in queues.values() for item in queue.drain()]

        def collect() -> dict[Chunk, Scan]:
            scans = threads.compute_all(_SlabResult.account, results)
            return dict(itertools.chain(*map(dict.items, scans)))

        return collect

    def load(self, chunks: dict[Chunk, np.ndarray]) -> None:
        with words.local():
            for copy in self._all:
                copy.load(chunks)

    def read(self, chunk: Chunk, *, lasting: bool) -> Callable[[], dict[Chunk, np.ndarray]]:
        return self._copy_of_chunk[chunk].read()

    def xor(self, xors: Mapping[Chunk, Xor]) -> None:
        for copy in dict.fromkeys(self._copy_of_chunk[chunk] for chunk in xors):
            copy.xor(xors)


class _ScanQueue:
    """One device's scans in a round: the latest, and the results of those before it."""

    def __init__(self) -> None:
        self._latest: _PendingScan | None = None
        self._results: list[_SlabResult] = []
        self._waiting_bytes = 0

    def add(self, launch: _PendingScan | None) -> None:
        """Waits for the previous scan's count, and makes `launch` the latest."""
        if self._latest:
            result = self._latest.settle()
            self._results.append(result)
            nbytes = result.nbytes
            if self._waiting_bytes + nbytes > WAITING_BYTES:
                result.to_host()
            else:
                self._waiting_bytes += nbytes
        self._latest = launch

    def drain(self) -> list[_SlabResult]:
        """Waits for the latest scan's count, and returns the results of all the scans."""
        self.add(None)
        return self._results


def compare(
    group: Group, old: Sequence[Array], new: Sequence[Array], kernels: Kernels
) -> dict[Chunk, Scan]:
    """Does `Backend.compare`, one slab at a time."""
    scans: dict[Chunk, Scan] = {}
    for slab in slabs.plan(group):
        copy = SlabCopy(slab, kernels)
        with words.local():
            copy.advance(old, compare=False)
            result = copy.advance(new, compare=True).settle()
        scans |= result.account()
    return scans
