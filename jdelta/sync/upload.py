"""One attempt to commit: every host writes its parts, and then the first creates the manifest.

Hosts agree through the store, since a collective on this background thread could deadlock with
the training step. Each leaves a note beside its parts when it is done or has failed.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jdelta import threads
from jdelta.errors import ConflictError, JdeltaError, StoreError
from jdelta.format import codecs, digest, envelope, grid, manifest, parts
from jdelta.format.grid import Chunk, Cuts
from jdelta.format.head import Head
from jdelta.format.manifest import Commit, Kind, Payload
from jdelta.format.parts import Outgoing
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import Hosts
from jdelta.store import keys
from jdelta.store.stream import Stream

PART_BYTES = 8 << 20  # A part is closed by the payload that takes it past this.


class Label(NamedTuple):
    """The fields of a `Commit` beside its tensors."""

    kind: Kind
    id: str
    version: int
    parent: str | None
    snapshot: int
    step: int | None
    metadata_json: str
    codec: codecs.Name
    files: str | None
    outline: str | None


class _Record(NamedTuple):
    """What a host reports of one chunk."""

    name: str
    chunk: int
    sum: str
    payload: Payload | None


@dataclasses.dataclass(frozen=True)
class Upload:
    """One attempt at a version or a snapshot, as one of `hosts` sees it."""

    stream: Stream
    stream_id: str
    hosts: Hosts
    cuts: Mapping[Tensor, Cuts]
    label: Label

    @property
    def _prefix(self) -> str:
        return keys.attempt(self.stream_id, self.label.kind, self.label.version, self.label.id)

    def run(self, chunks: Iterable[Outgoing]) -> Commit:
        """Uploads this host's chunks, and returns once the commit is there."""
        store = self.stream.store
        note = f"{self._prefix}{self.hosts.index}"
        try:
            sums, payloads = self._write_parts(chunks)
            if self.hosts.index == 0:
                return self._commit(sums, payloads)
            records = [
                _Record(tensor.name, index, digest.to_hex([sums[chunk]]), payloads.get(chunk))
                for tensor, cuts in self.cuts.items()
                for index, chunk in enumerate(grid.chunks(tensor, cuts))
                if chunk in sums
            ]
            store.write(f"{note}.done", envelope.dump(records))
            return self._await_commit()
        except Exception as error:
            if self.hosts.count > 1:
                with contextlib.suppress(JdeltaError):
                    store.write(f"{note}.failed", envelope.dump((type(error).__name__, str(error))))
            raise

    def _write_parts(
        self, chunks: Iterable[Outgoing]
    ) -> tuple[dict[Chunk, np.ndarray], dict[Chunk, Payload]]:
        """Returns the sum of each chunk, and the payload of each that changed."""
        packer = parts.Packer(self.hosts.index)
        sums = {}
        payloads = {}

        def finished() -> Iterator[tuple[str, bytes]]:
            for chunk, total, encoded in chunks:
                sums[chunk] = total
                if encoded:
                    payloads[chunk] = packer.add(encoded)
                if packer.size >= PART_BYTES:
                    yield keys.part(self._prefix, self.hosts.index, packer.part), packer.finish()
            if packer.size:
                yield keys.part(self._prefix, self.hosts.index, packer.part), packer.finish()

        write = self.stream.store.write
        for _ in threads.transfer(lambda part: write(*part), finished(), lambda part: len(part[1])):
            pass
        return sums, payloads

    def _commit(self, sums: dict[Chunk, np.ndarray], payloads: dict[Chunk, Payload]) -> Commit:
        notes = [f"{self._prefix}{host}.done" for host in range(1, self.hosts.count)]
        if notes:
            for present in self._watch("every host to finish its upload"):
                if present.issuperset(notes):
                    break
        chunks = {tensor.name: grid.chunks(tensor, cuts) for tensor, cuts in self.cuts.items()}
        for records in threads.transfer(self._read_records, notes):
            for name, index, text, payload in records:
                sums[chunks[name][index]] = digest.from_hex(text)[0]
                if payload:
                    payloads[chunks[name][index]] = payload
        commit = Commit(entries=manifest.entries(self.cuts, sums, payloads), **self.label._asdict())
        key = keys.manifest(self.stream_id, commit.kind, commit.version)
        if not self.stream.store.create(key, envelope.dump(commit)):
            raise self._lost()
        return self._confirm(commit)

    def _await_commit(self) -> Commit:
        polls = self._watch("the first host to commit")
        while not (commit := self.stream.find(self.stream_id, self.label.kind, self.label.version)):
            next(polls)
        if commit.id != self.label.id:
            raise self._lost()
        return self._confirm(commit)

    def _confirm(self, commit: Commit) -> Commit:
        """A number that retention has deleted can be created again, but it must not count."""
        if commit.kind == "version":
            newest = commit.version if self.hosts.index == 0 else -1
            if commit.version < self.stream.raise_head(Head(self.stream_id, newest, 0)).oldest:
                raise self._lost()
        return commit

    def _watch(self, goal: str) -> Iterator[set[str]]:
        """Keeps listing the attempt, until a host fails or none has written for too long."""
        store, seen, delay = self.stream.store, -1, 0.005
        while True:
            present = set(store.list(self._prefix))
            for key in sorted(key for key in present if key.endswith(".failed")):
                kind, message = envelope.load(self._read(key), tuple[str, str], key)
                host = key.removeprefix(self._prefix).removesuffix(".failed")
                error = ConflictError if kind == ConflictError.__name__ else StoreError
                raise error(f"host {host} failed: {message}")
            yield present
            if len(present) != seen:
                seen, deadline = len(present), time.monotonic() + store.timeout
            if time.monotonic() > deadline:
                raise StoreError(f"gave up after {store.timeout:g} s of waiting for {goal}")
            time.sleep(delay := min(1.5 * delay, 0.25))

    def _read_records(self, key: str) -> list[_Record]:
        return envelope.load(self._read(key), list[_Record], key)

    def _read(self, key: str) -> bytes:
        return self.stream.read_record(key, key) or b""

    def _lost(self) -> ConflictError:
        what = manifest.describe(self.label.kind, self.label.version)
        return ConflictError(
            f"another publisher wrote {what} of {self.stream.store} "
            "first; stop one of them, or publish again to continue after it"
        )
