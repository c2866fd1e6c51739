"""The host backend, for NumPy arrays and JAX's arrays on a CPU."""

import ctypes
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jdelta import threads
from jdelta.backends import words
from jdelta.backends.base import Array, Group, Scan, Shard
from jdelta.backends.host import loops, scan, sums
from jdelta.backends.host.buffers import FlatBuffers
from jdelta.backends.host.scan import Region
from jdelta.format.changes import Sparse, Xor
from jdelta.format.digest import Segment
from jdelta.format.grid import Chunk

# Donation waits for the array's readers and invalidates it. If anything else still holds the
# memory, such as a NumPy view, XLA copies. Either way nobody else can see the result's buffer.
_take_over = jax.jit(lambda x: x, donate_argnums=0)


class HostBuffers(FlatBuffers):
    """`Buffers` of arrays of any dtype, which are patched in their own memory where possible."""

    def __init__(
        self, shards: Mapping[int, Shard], segments: Sequence[tuple[int, Segment]]
    ) -> None:
        super().__init__(segments)
        self._shards = shards
        self._donated: dict[int, bool] = {}
        self._written: dict[int, np.ndarray] = {}  # The flat words of the slots being patched.
        self._detached: set[int] = set()  # Of those, the ones that are not the array's memory.

    def hold(self, slot: int, array: Array, *, donated: bool) -> None:
        self._written.pop(slot, None)
        self._detached.discard(slot)
        self._arrays[slot] = array
        self._donated[slot] = donated

    def arrays(self, *, donated: bool) -> dict[int, Array]:
        for slot, array in list(self._arrays.items()):
            if slot in self._detached:
                array = words.restore(self._written[slot], *self._shards[slot])
            self.hold(slot, array, donated=donated)
        return dict(self._arrays)

    def _readable(self, slot: int) -> np.ndarray:
        if slot in self._written:
            return self._written[slot]
        # Not kept: a view that is alive would turn a later donation into a copy.
        return words.on_host(self._arrays[slot]).reshape(-1)

    def _writable(self, slot: int) -> np.ndarray:
        if slot not in self._written:
            self._prepare([slot])
        return self._written[slot]

    def _prepare(self, slots: Sequence[int]) -> None:
        with words.local():
            for slot in slots:
                if slot not in self._written:
                    self._claim(slot)

    def _claim(self, slot: int) -> None:
        array = self._arrays[slot]
        tensor, device, _ = self._shards[slot]
        if isinstance(array, np.ndarray):
            if not (self._donated[slot] and array.flags.writeable and array.flags.c_contiguous):
                self._arrays[slot] = np.array(array, order="C")
            self._written[slot] = self._readable(slot)
        elif device.platform == "cpu" and words.is_plain(tensor.dtype):
            array = array if self._donated[slot] else jax.device_put(array, may_alias=False)
            self._arrays[slot] = array = _take_over(array).block_until_ready()
            memory = (ctypes.c_char * tensor.nbytes).from_address(array.unsafe_buffer_pointer())
            self._written[slot] = np.frombuffer(memory, tensor.word)
        else:
            self._written[slot] = self._readable(slot).copy()
            self._detached.add(slot)


class HostScanner:
    """A `Scanner` that keeps each chunk's flat words, and accounts for changes as it finds them."""

    def __init__(self) -> None:
        self._words: dict[Chunk, np.ndarray] = {}
        self._scans: dict[Chunk, Scan] = {}

    def scan(self, inputs: Mapping[Group, Sequence[Array]], *, compare: bool) -> None:
        regions: dict[Chunk, Region] = {}
        for group, shards in inputs.items():
            regions |= _regions(group, shards)
        work = sum(group.words for group in inputs)
        take = self._advance if compare else self._fill
        scans = threads.compute_all(lambda chunk: take(chunk, regions[chunk]), regions, work)
        self._scans.update(zip(regions, scans, strict=True))

    def finish(self) -> Callable[[], dict[Chunk, Scan]]:
        scans = self._scans
        self._scans = {}
        return lambda: scans

    def load(self, words: dict[Chunk, np.ndarray]) -> None:
        self._words = dict(words)
        words.clear()

    def read(self, chunk: Chunk) -> np.ndarray:
        return self._words[chunk].copy()

    def xor(self, changes: Mapping[Chunk, Xor]) -> None:
        threads.compute_all(lambda chunk: self._xor(chunk, changes[chunk]), changes)

    def _fill(self, chunk: Chunk, new: Region) -> Scan:
        self._words[chunk] = new.flat_copy()
        total = sums.of_chunk(self._words[chunk], chunk)
        return Scan(total, total, None)

    def _advance(self, chunk: Chunk, new: Region) -> Scan:
        found = scan.compare(chunk, Region.of_flat(self._words[chunk], chunk), new)
        if found.change:
            self._xor(chunk, found.change)
        return found

    def _xor(self, chunk: Chunk, change: Xor) -> None:
        if isinstance(change, Sparse):
            loops.patch(self._words[chunk], change.positions, change.masks)
        else:
            self._words[chunk] ^= change.masks


class HostBackend:
    on_device = False

    def scanner(self, groups: Sequence[Group]) -> HostScanner:
        return HostScanner()

    def compare(
        self, group: Group, old: Sequence[Array], new: Sequence[Array]
    ) -> dict[Chunk, Scan]:
        before = _regions(group, old)
        after = _regions(group, new)
        scans = threads.compute_all(
            lambda c: scan.compare(c, before[c], after[c]), group.views, group.words
        )
        return dict(zip(group.views, scans, strict=True))

    def buffers(
        self, shards: Mapping[int, Shard], segments: Sequence[tuple[int, Segment]]
    ) -> HostBuffers:
        return HostBuffers(shards, segments)


def _regions(group: Group, shards: Sequence[Array]) -> dict[Chunk, Region]:
    """A shard is fetched once for all its chunks."""
    used = {view.shard for view in group.views.values()}
    fetched = {index: words.on_host(shards[index]) for index in used}
    return {chunk: Region(fetched[view.shard], view.box) for chunk, view in group.views.items()}
