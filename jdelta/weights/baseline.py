"""The baseline: a sender's copy of the last version, with which the next one is compared."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdelta import threads
from jdelta.backends import choice
from jdelta.backends.base import Array, Backend, Device, Group, Scan, Scanner
from jdelta.backends.host import sums as host_sums
from jdelta.errors import DigestError, JdeltaError
from jdelta.format import changes, codecs, parts
from jdelta.format.changes import Sparse, Xor
from jdelta.format.grid import Chunk
from jdelta.format.parts import OutgoingChunk
from jdelta.layout import shards
from jdelta.layout.chunking import Chunking
from jdelta.layout.exporter import ExportBatch, Exporter
from jdelta.layout.processes import Processes

Sums = Mapping[Chunk, np.ndarray]

_REORDER_BYTES = 256 << 20  # Of payloads that wait for their turn. Any more go out of order.
_LEAST_MASK_BYTES = 256 << 20  # That a snapshot reader may hold, however small the model.


class LostError(JdeltaError):
    """An error for a version that can no longer be read, since a scan after it did not finish."""


class ScanResult:
    """One version's sums, and its changes from the version before.

    A device's results are fetched and accounted for when they are first asked for, which is in
    the background. Asking raises a `DigestError` unless the changes account for the sums.
    """

    def __init__(
        self, collect: Sequence[Callable[[], dict[Chunk, Scan]]], before: Sums | None
    ) -> None:
        self._collect = collect
        self._before = before
        self._scans: dict[Chunk, Scan] | Exception | None = None
        self._lock = threading.Lock()

    @property
    def sums(self) -> Sums:
        return {chunk: scan.sum for chunk, scan in self.scans().items()}

    @property
    def changes(self) -> dict[Chunk, Xor]:
        return {chunk: scan.change for chunk, scan in self.scans().items() if scan.change}

    @functools.cached_property
    def nbytes(self) -> int:
        """The host memory that the changes take."""
        return sum(x.nbytes for change in self.changes.values() for x in change)

    def scans(self) -> dict[Chunk, Scan]:
        """Returns each chunk's scan. The first call fetches and checks them."""
        with self._lock:
            if self._scans is None:
                try:
                    self._scans = self._account()
                except Exception as error:
                    self._scans = error
                self._collect = ()
        if isinstance(self._scans, Exception):
            raise self._scans
        return self._scans

    def _account(self) -> dict[Chunk, Scan]:
        """Collects the scans, and raises unless each starts from its chunk's previous sum."""
        scans = dict(itertools.chain(*(collect().items() for collect in self._collect)))
        for chunk, scan in scans.items():
            if self._before is not None and scan.base.tobytes() != self._before[chunk].tobytes():
                raise DigestError(
                    f"the changes found in {chunk} do not account for its new digest, so "
                    "nothing was published; suspect the device, or try another backend"
                )
        return scans


@dataclasses.dataclass(eq=False)
class SnapshotReader:
    """A read of a whole version, and the later scans whose masks keep that version readable."""

    since: list[ScanResult] = dataclasses.field(default_factory=list)


class _Fetched(NamedTuple):
    """A chunk's flat words on the host, and the scans that have changed them since a version."""

    chunk: Chunk
    words: np.ndarray
    since: Sequence[Mapping[Chunk, Scan]] = ()


class _Committed(NamedTuple):
    """The state of a baseline that holds a version that is in the stream."""

    id: str
    sums: Sums


class _Ahead(NamedTuple):
    """The state of a baseline that holds a version whose commit is under way, or has failed."""

    id: str
    scanned: ScanResult
    before: _Committed | None


class Baseline:
    """This host's chunks of one version, on the devices that scan them.

    Its state is None while its words are being changed. So whatever stops that, an error or an
    interrupt, the baseline does not claim to hold a version that it does not.
    """

    def __init__(self, exporter: Exporter, backend: str | None) -> None:
        self.exporter = exporter
        self.hosts = Processes([*exporter.signature, *exporter.tensors])
        self.chunking = Chunking(exporter.tensors, self.hosts)
        self._groups = [batch.groups(self.chunking) for batch in exporter.batches]
        by_backend: dict[Backend, list[Group]] = {}
        for group in itertools.chain(*self._groups):
            by_backend.setdefault(choice.select(group.device, backend), []).append(group)
        self._on_device = any(chosen.on_device for chosen in by_backend)
        self.scanners = {chosen.scanner(groups): groups for chosen, groups in by_backend.items()}
        self._homes = {
            chunk: scanner
            for scanner, groups in self.scanners.items()
            for group in groups
            for chunk in group.views
        }
        # The order in which subscribers read, so that their requests run together.
        self._order = self.chunking.catalog.written_by(self.hosts.index).chunks
        self._nbytes = sum(chunk.size * chunk.tensor.word.itemsize for chunk in self._order)
        self._state: _Committed | _Ahead | None = None
        self._snapshot_reader: SnapshotReader | None = None
        self._lock = threading.Lock()

    def advance(self, params: Mapping[str, Array], commit_id: str, *, compare: bool) -> ScanResult:
        """Scans `params`, holds them as the next version, and returns the result of the scan.

        With `compare`, it must hold the committed version before, and finds the changes from that.
        """
        with self._lock:
            before = self._state if compare else None
            assert isinstance(before, _Committed | None)
            reader = self._unsettle()
            try:
                for batch, groups in zip(self.exporter.batches, self._groups, strict=True):
                    self._scan(batch, groups, params, compare)
            finally:  # The results of a round that failed must not leak into the next.
                collect = [scanner.finish() for scanner in self.scanners]
            scanned = ScanResult(collect, before.sums if before else None)
            if not self._on_device:
                scanned.scans()  # The host's loops have done the work, so a fault shows at once.
            self._settle(_Ahead(commit_id, scanned, before), reader if compare else None, scanned)
        return scanned

    def confirm(self) -> None:
        """Forgets how to undo the last `advance`, which was committed."""
        state = self._state
        if isinstance(state, _Ahead):
            self._state = _Committed(state.id, state.scanned.sums)

    def return_to(self, commit_id: str) -> bool:
        """Returns whether it holds that version, if need be after undoing a failed `advance`."""
        state = self._state
        if not isinstance(state, _Ahead):
            return state is not None and state.id == commit_id
        if state.id == commit_id:
            self.confirm()
            return True
        if state.before is None or state.before.id != commit_id:
            return False
        try:
            to_undo = state.scanned.changes
        except Exception:  # That is why its commit failed.
            return False
        with self._lock:
            reader = self._unsettle()
            for scanner in self.scanners:
                scanner.xor(
                    {c: change for c, change in to_undo.items() if self._homes[c] is scanner}
                )
            self._settle(state.before, reader, state.scanned)
        return True

    def load(self, words: dict[Chunk, np.ndarray], commit_id: str) -> None:
        """Takes a committed version out of `words`, the flat words of this host's chunks."""
        totals = threads.compute_all(lambda chunk: host_sums.of_chunk(words[chunk], chunk), words)
        sums = dict(zip(words, totals, strict=True))
        with self._lock:
            self._unsettle()
            for scanner in self.scanners:
                scanner.load(
                    {c: words.pop(c) for c, home in self._homes.items() if home is scanner}
                )
            self._state = _Committed(commit_id, sums)

    def copy(self) -> dict[Chunk, np.ndarray]:
        """Copies the flat words of all its chunks to the host, as `load` takes them."""
        return {chunk: words.copy() for chunk, words, _ in self._fetch(self._homes)}

    def delta(self, scanned: ScanResult, codec: codecs.Name) -> Iterator[OutgoingChunk]:
        """Encodes the last `advance`. It must be consumed before the next."""
        scans = scanned.scans()
        needed = {
            chunk
            for chunk, scan in scans.items()
            if scan.change and parts.needs_values(chunk, scan.change, codec)
        }

        def encode(item: _Fetched) -> OutgoingChunk:
            scan = scans[item.chunk]
            change = scan.change
            encoded = change and parts.encode(item.chunk, change, lambda: item.words, codec)
            return OutgoingChunk(item.chunk, scan.sum, encoded)

        def work(item: _Fetched) -> int:
            change = scans[item.chunk].change
            if isinstance(change, Sparse) and codec == "fast":
                return threads.CHANGE_WORDS * change.masks.size
            return item.words.size

        yield from _in_order(threads.compute(encode, self._fetch(needed), work), self._order)

    def begin_snapshot(self) -> SnapshotReader:
        """Keeps the version of the last `advance` readable, until `end_snapshot`."""
        self._snapshot_reader = SnapshotReader()
        return self._snapshot_reader

    def end_snapshot(self) -> None:
        with self._lock:
            self._snapshot_reader = None

    @property
    def is_snapshot_backlogged(self) -> bool:
        """Whether a snapshot reader's masks take as much memory as this host's weights.

        That is 33 steps that each change 1% of bf16 weights. Ask only between commits.
        """
        reader = self._snapshot_reader
        held = sum(scanned.nbytes for scanned in reader.since) if reader else 0
        return held >= max(self._nbytes, _LEAST_MASK_BYTES)

    def values(
        self, scanned: ScanResult, reader: SnapshotReader | None = None
    ) -> Iterator[OutgoingChunk]:
        """Encodes all of a version. With no `reader`, it must end before the next `advance`."""
        sums = scanned.sums

        def encode(item: _Fetched) -> OutgoingChunk:
            chunk, words, since = item
            if later := [change for scans in since if (change := scans[chunk].change)]:
                words = words.copy()
                for change in later:
                    changes.xor_into(words, change)
            if not np.array_equal(host_sums.of_chunk(words, chunk), sums[chunk]):
                raise DigestError(f"the publisher's copy of {chunk} does not have its digest")
            return OutgoingChunk(chunk, sums[chunk], parts.encode_values(chunk, words))

        fetched = self._fetch(self._homes, reader)
        yield from _in_order(threads.compute(encode, fetched, lambda x: x.words.size), self._order)

    def _fetch(
        self, needed: Container[Chunk], reader: SnapshotReader | None = None
    ) -> Iterator[_Fetched]:
        """Yields each chunk once, with its words if it is `needed` and otherwise with none.

        A device's array is copied whole, when the first of its chunks is due, and they all follow.
        """
        no_words = np.empty(0)
        ahead: set[Chunk] = set()
        for chunk in self._order:
            if chunk not in needed:
                yield _Fetched(chunk, no_words)
            elif chunk not in ahead:
                for item in self._fetch_array(chunk, reader):
                    if item.chunk in needed:
                        ahead.add(item.chunk)
                        yield item

    def _fetch_array(self, chunk: Chunk, reader: SnapshotReader | None) -> list[_Fetched]:
        """Copies the array that has `chunk`. That is outside the lock, so `advance` never waits."""
        with self._lock:  # Not in the pool, which `advance` needs while it holds the lock.
            if reader and self._snapshot_reader is not reader:
                raise LostError("the publisher's copy of it was lost with an unfinished scan")
            fetch = self._homes[chunk].read(chunk, lasting=reader is not None)
            later = list(reader.since) if reader else []
        fetched = fetch()
        del fetch  # It holds the array on its device.
        since = [scanned.scans() for scanned in later]
        return [_Fetched(chunk, words, since) for chunk, words in fetched.items()]

    def _scan(
        self, batch: ExportBatch, groups: list[Group], params: Mapping[str, Array], compare: bool
    ) -> None:
        """Converts one batch of params, and gives each scanner its shards of the result."""
        arrays = batch.run(*(params[name] for name in batch.inputs))
        on: dict[Device, list[Any]] = {group.device: [None] * len(arrays) for group in groups}
        for place, array in enumerate(arrays):
            for device, shard in shards.split(array).items():
                if device in on:
                    on[device][place] = shard
        inputs: dict[Scanner, dict[Group, list[Array]]] = {}
        for group in groups:
            scanner = self._homes[next(iter(group.views))]
            inputs.setdefault(scanner, {})[group] = on[group.device]
        for scanner, ours in inputs.items():
            scanner.scan(ours, compare=compare)

    def _unsettle(self) -> SnapshotReader | None:
        """Clears the state before the words change, and returns the snapshot reader that it had."""
        reader = self._snapshot_reader
        self._snapshot_reader = None
        self._state = None
        return reader

    def _settle(
        self, state: _Committed | _Ahead, reader: SnapshotReader | None, moved: ScanResult
    ) -> None:
        """Sets the state after the words have changed, and gives `reader` the masks of that."""
        if reader:
            reader.since.append(moved)
        self._snapshot_reader = reader
        self._state = state


def _in_order(chunks: Iterable[OutgoingChunk], order: Sequence[Chunk]) -> Iterator[OutgoingChunk]:
    """Puts encoded chunks back in `order`, as far as `_REORDER_BYTES` of them can wait."""
    due = collections.deque(order)
    waiting: dict[Chunk, OutgoingChunk] = {}
    held = 0
    for item in chunks:
        if not waiting and item.chunk is due[0]:  # As a rule it is, and hashing a chunk takes long.
            due.popleft()
            yield item
            continue
        waiting[item.chunk] = item
        held += _payload_bytes(item)
        while due and (ready := waiting.pop(due[0], None)):
            due.popleft()
            held -= _payload_bytes(ready)
            yield ready
        if held > _REORDER_BYTES:
            yield from (waiting[chunk] for chunk in due if chunk in waiting)
            due = collections.deque(chunk for chunk in due if chunk not in waiting)
            waiting = {}
            held = 0


def _payload_bytes(item: OutgoingChunk) -> int:
    return len(item.encoded.data) if item.encoded else 0
