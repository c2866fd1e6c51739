"""One attempt to commit: every host writes its parts, and then the first creates the manifest.

Hosts agree through the store, since a collective on this background thread could deadlock with
the training step. They form a tree. Each adds the tallies of those below it to its own and leaves
that in a note, so none reads more than a few, however many there are.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator

from jdelta import threads
from jdelta.errors import ConflictError, FormatError, JdeltaError, StoreError
from jdelta.format import envelope, manifest
from jdelta.format.catalog import Catalog
from jdelta.format.manifest import Commit, Label
from jdelta.format.packing import HostPacker, Tally
from jdelta.format.parts import OutgoingChunk
from jdelta.layout.hosts import Hosts
from jdelta.store import heads, keys
from jdelta.store.stream import Stream

FANOUT = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Upload:
    """One attempt at a version or a snapshot, as one of `hosts` sees it."""

    stream: Stream
    stream_id: str
    hosts: Hosts
    catalog: Catalog
    catalog_checksum: str
    is_inline: bool  # Whether the index goes in the manifest, and not in each host's first parts.
    label: Label

    @property
    def _prefix(self) -> str:
        return keys.attempt(self.stream_id, self.label.kind, self.label.version, self.label.id)

    def run(self, chunks: Iterable[OutgoingChunk]) -> Commit:
        """Uploads this host's chunks, and returns once the commit is there."""
        store = self.stream.store
        host = self.hosts.index
        try:
            tally = sum(self._tallies_below(), start=self._write_parts(chunks))
            if host == 0:
                return self._confirm(self._commit(tally))
            store.write(f"{keys.notes(self._prefix, 'done')}{host}", envelope.dump(tally))
            return self._confirm(self._await_commit())
        except Exception as error:
            if self.hosts.count > 1:
                note = envelope.dump((type(error).__name__, str(error)))
                with contextlib.suppress(JdeltaError):
                    store.write(f"{keys.notes(self._prefix, 'failed')}{host}", note)
            raise

    def _write_parts(self, chunks: Iterable[OutgoingChunk]) -> Tally:
        def write(part: tuple[int, bytes]) -> None:
            number, data = part
            self.stream.store.write(keys.part(self._prefix, self.hosts.index, number), data)

        packing = HostPacker(self.catalog, self.hosts.index, is_inline=self.is_inline)
        for _ in threads.transfer(write, packing.parts(chunks), lambda part: len(part[1])):
            pass
        return packing.tally

    def _tallies_below(self) -> Iterator[Tally]:
        """Yields the tally of each of this host's children in the tree, as its note appears."""
        first = FANOUT * self.hosts.index + 1
        below = range(first, min(first + FANOUT, self.hosts.count))
        waiting = [f"{keys.notes(self._prefix, 'done')}{host}" for host in below]
        pauses = self._pauses("every host to finish its upload")
        while waiting:
            notes = dict(
                zip(waiting, threads.transfer(self.stream.store.read, waiting), strict=True)
            )
            yield from (envelope.load(x, Tally, key) for key, x in notes.items() if x is not None)
            waiting = [key for key, data in notes.items() if data is None]
            if waiting:
                next(pauses)

    def _commit(self, tally: Tally) -> Commit:
        """Creates the manifest, or raises a `ConflictError` if another publisher was first."""
        stored = tally.manifest(self.label, self.catalog, self.catalog_checksum)
        data = envelope.dump(stored, version=manifest.FORMAT_VERSION)
        key = keys.manifest(self.stream_id, stored.kind, stored.version)
        if not self.stream.store.create(key, data):
            raise self._lost()
        return self.stream.resolve(self.stream_id, stored, len(data))

    def _await_commit(self) -> Commit:
        pauses = self._pauses("the first host to commit")
        while not (commit := self.stream.find(self.stream_id, self.label.kind, self.label.version)):
            next(pauses)
        if commit.id != self.label.id:
            raise self._lost()
        return commit

    def _confirm(self, commit: Commit) -> Commit:
        """Returns `commit`, or raises if it only took a number that retention had deleted."""
        if commit.kind == "version" and commit.version < self._oldest():
            raise self._lost()
        return commit

    def _oldest(self) -> int:
        """Reads the oldest version that is kept, from a head that it rebuilds if need be."""
        try:
            return self.stream.current(self.stream_id).oldest
        except FormatError:
            heads.open_head(self.stream)
            return self.stream.current(self.stream_id).oldest

    def _pauses(self, goal: str) -> Iterator[None]:
        """Sleeps between looks, until a host fails or none has written for too long."""
        store = self.stream.store
        delay = 0.005
        objects = -1
        grown = counted = time.monotonic()
        while True:
            self._raise_failure()
            now = time.monotonic()
            if now - counted > store.timeout / 4:  # Seldom, as a snapshot has very many parts.
                counted = now
                if (count := len(store.list(self._prefix))) != objects:
                    objects = count
                    grown = now
                elif now - grown > store.timeout:
                    raise StoreError(f"gave up after {store.timeout:g} s of waiting for {goal}")
            delay = min(1.5 * delay, 0.25)
            time.sleep(delay)
            yield

    def _raise_failure(self) -> None:
        """Raises the error of any host that has left a note of its failure."""
        store = self.stream.store
        failed = keys.notes(self._prefix, "failed")
        for key in filter(keys.OBJECT.fullmatch, store.list(failed)):
            kind, message = envelope.load(store.read(key) or b"", tuple[str, str], key)
            error = ConflictError if kind == ConflictError.__name__ else StoreError
            raise error(f"host {key.removeprefix(failed)} failed: {message}")

    def _lost(self) -> ConflictError:
        """Returns the error for a commit that another publisher won."""
        return ConflictError(
            f"another publisher wrote {self.label} of {self.stream.store} "
            "first; stop one of them, or publish again to continue after it"
        )
