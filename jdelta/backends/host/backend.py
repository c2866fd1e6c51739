"""The host backend, for NumPy arrays and JAX's arrays on a CPU."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jdelta import threads
from jdelta.backends import words
from jdelta.backends.base import Array, Group, Scan, Shard
from jdelta.backends.host import loops, packs, scan, sums
from jdelta.backends.host.buffers import FlatBuffers
from jdelta.backends.host.packs import Pack
from jdelta.backends.host.scan import Region
from jdelta.format import grid
from jdelta.format.changes import Sparse, Xor
from jdelta.format.digest import Segment
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor

# Donation waits for the array's readers and invalidates it. If anything else still holds the
# memory, such as a NumPy view, XLA copies. Either way nobody else can see the result's buffer.
_donate = jax.jit(lambda arrays: arrays, donate_argnums=0)
_DONATED_AT_ONCE = 32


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
        for slot in list(self._detached):
            self.hold(
                slot, words.restore(self._written[slot], *self._shards[slot]), donated=donated
            )
        self._written.clear()
        self._donated = dict.fromkeys(self._arrays, donated)
        return dict(self._arrays)

    def _readable(self, slot: int) -> np.ndarray:
        if slot in self._written:
            return self._written[slot]
        # Not kept: a view that is alive would turn a later donation into a copy.
        return words.on_host(self._arrays[slot]).reshape(-1)

    def _writable(self, slot: int) -> np.ndarray:
        if slot not in self._written:
            self.prepare([slot])
        return self._written[slot]

    def prepare(self, slots: Sequence[int]) -> None:
        alike: dict[Shard, list[int]] = {}
        for slot in slots:
            if slot not in self._written:
                alike.setdefault(self._shards[slot], []).append(slot)
        with words.local():
            for (tensor, device, _), ours in alike.items():
                is_plain = device and device.platform == "cpu" and words.is_plain(tensor.dtype)
                in_place = [
                    s for s in ours if is_plain and not isinstance(self._arrays[s], np.ndarray)
                ]
                self._donate_and_map(in_place, tensor)
                for slot in set(ours).difference(in_place):
                    self._make_writable(slot)

    def _donate_and_map(self, slots: Sequence[int], tensor: Tensor) -> None:
        """Donates JAX arrays of one shape and dtype, and maps the results' memory for writing.

        It compiles for two counts of arrays at most.
        """
        memory = ctypes.c_char * tensor.nbytes
        for ours in _donation_groups(slots):
            arrays = [
                self._arrays[slot] if self._donated[slot] else self._copy(slot) for slot in ours
            ]
            self._arrays.update(zip(ours, _donate(arrays), strict=True))
            for slot in ours:
                address = self._arrays[slot].block_until_ready().unsafe_buffer_pointer()
                self._written[slot] = np.frombuffer(
                    memoryview(memory.from_address(address)), tensor.word
                )

    def _copy(self, slot: int) -> jax.Array:
        return jax.device_put(self._arrays[slot], may_alias=False)

    def _make_writable(self, slot: int) -> None:
        """Makes a slot writable without donation: as NumPy's own memory, or else as a copy."""
        array = self._arrays[slot]
        if isinstance(array, np.ndarray):
            if not (self._donated[slot] and array.flags.writeable and array.flags.c_contiguous):
                self._arrays[slot] = np.array(array, order="C")
            self._written[slot] = self._readable(slot)
        else:
            self._written[slot] = self._readable(slot).copy()
            self._detached.add(slot)


class _PackJob(NamedTuple):
    """A pack to scan, and where its chunks' new words are."""

    pack: Pack
    sources: list[tuple[int, tuple[slice, ...]]]  # For each chunk, its shard and its place there.


_Job = _PackJob | Chunk


class HostScanner:
    """A `Scanner` that keeps each chunk's flat words, and accounts for changes as it finds them."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._scans: dict[Chunk, Scan] = {}
        self._words: dict[Chunk, np.ndarray] = {}
        self._packed: set[Chunk] = set()  # Their words are views of their packs'.
        self._jobs: dict[Group, list[_Job]] = {}
        for group in groups:
            jobs: list[_Job] = []
            for pack in packs.of(group.views):
                self._words |= pack.views
                self._packed.update(pack.chunks)
                views = [group.views[chunk] for chunk in pack.chunks]
                jobs.append(_PackJob(pack, [(shard, grid.slices(box)) for shard, box in views]))
            jobs += [chunk for chunk in group.views if chunk not in self._packed]
            self._jobs[group] = jobs

    def scan(self, inputs: Mapping[Group, Sequence[Array]], *, compare: bool) -> None:
        fetched = {group: _fetch(group, shards) for group, shards in inputs.items()}

        def run(item: tuple[Group, _Job]) -> dict[Chunk, Scan]:
            group, job = item
            shards = fetched[group]
            if isinstance(job, _PackJob):
                arrays = [shards[shard][box] for shard, box in job.sources]
                return dict(zip(job.pack.chunks, job.pack.advance(arrays), strict=True))
            shard, box = group.views[job]
            take = self._advance if compare else self._fill
            return {job: take(job, Region(shards[shard], box))}

        jobs = [
            (group, job)
            for group in inputs
            for job in (self._jobs[group] if compare else group.views)
        ]
        for scans in threads.compute_all(run, jobs, sum(group.words for group in inputs)):
            self._scans.update(scans)

    def finish(self) -> Callable[[], dict[Chunk, Scan]]:
        scans = self._scans
        self._scans = {}
        return lambda: scans

    def load(self, words: dict[Chunk, np.ndarray]) -> None:
        while words:
            self._keep(*words.popitem())

    def read(self, chunk: Chunk, *, lasting: bool) -> Callable[[], dict[Chunk, np.ndarray]]:
        flat = self._words[chunk].copy() if lasting else self._words[chunk]
        return lambda: {chunk: flat}

    def xor(self, changes: Mapping[Chunk, Xor]) -> None:
        threads.compute_all(lambda chunk: self._xor(chunk, changes[chunk]), changes)

    def _keep(self, chunk: Chunk, flat: np.ndarray) -> None:
        if chunk in self._packed:
            self._words[chunk][:] = flat
        else:
            self._words[chunk] = flat

    def _fill(self, chunk: Chunk, new: Region) -> Scan:
        """Stores a chunk's words without comparing them, and returns a `Scan` of their sum."""
        self._keep(chunk, new.flat_copy())
        total = sums.of_chunk(self._words[chunk], chunk)
        return Scan(total, total, None)

    def _advance(self, chunk: Chunk, new: Region) -> Scan:
        """Compares a chunk's stored words with `new`, updates them, and returns the `Scan`."""
        result = scan.compare(chunk, Region.of_flat(self._words[chunk], chunk), new)
        if result.change:
            self._xor(chunk, result.change)
        return result

    def _xor(self, chunk: Chunk, change: Xor) -> None:
        if isinstance(change, Sparse):
            loops.patch(self._words[chunk], change.positions, change.masks)
        else:
            self._words[chunk] ^= change.masks


class HostBackend:
    """The `Backend` that runs Numba loops on the host's threads."""

    on_device = False

    def scanner(self, groups: Sequence[Group]) -> HostScanner:
        return HostScanner(groups)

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


def _donation_groups(slots: Sequence[int]) -> list[Sequence[int]]:
    """Splits slots into as many full groups for donation as there are, and the rest one by one."""
    whole = len(slots) - len(slots) % _DONATED_AT_ONCE
    runs = [slots[start : start + _DONATED_AT_ONCE] for start in range(0, whole, _DONATED_AT_ONCE)]
    return runs + [[slot] for slot in slots[whole:]]


def _fetch(group: Group, shards: Sequence[Array]) -> dict[int, np.ndarray]:
    """Returns the words of each shard that has a chunk of the group."""
    used = {view.shard for view in group.views.values()}
    return dict(zip(used, words.all_on_host(shards[index] for index in used), strict=True))


def _regions(group: Group, shards: Sequence[Array]) -> dict[Chunk, Region]:
    fetched = _fetch(group, shards)
    return {chunk: Region(fetched[view.shard], view.box) for chunk, view in group.views.items()}
