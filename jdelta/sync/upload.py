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
from jdelta.format import codecs, digest, envelope, manifest, parts
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit, Kind, Payload
from jdelta.format.parts import Encoded
from jdelta.layout.chunking import Chunking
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


class _Record(NamedTuple):
    """What a host reports of one chunk."""

    name: str
    chunk: int
    sum: str
    payload: Payload | None


@dataclasses.dataclass(frozen=True)
class Upload:
    stream: Stream
    stream_id: str
    hosts: Hosts
    chunking: Chunking
    label: Label

    @property
    def _prefix(self) -> str:
        return keys.attempt(self.stream_id, self.label.kind, self.label.version, self.label.id)

    def run(
        self, sums: Mapping[Chunk, np.ndarray], encoded: Iterable[tuple[Chunk, Encoded]]
    ) -> Commit:
        """`sums` has all of this host's chunks, and `encoded` those that changed."""
        store, note = self.stream.store, f"{self._prefix}{self.hosts.index}"
        try:
            payloads = self._write_parts(encoded)
            if self.hosts.index == 0:
                return self._commit(dict(sums), payloads)
            records = [
                _Record(name, index, digest.to_hex([sums[chunk]]), payloads.get(chunk))
                for name, chunks in self.chunking.chunks.items()
                for index, chunk in enumerate(chunks)
                if chunk in sums
            ]
            store.write(f"{note}.done", envelope.dump(records))
            return self._await_commit()
        except Exception as error:
            if self.hosts.count > 1:
                with contextlib.suppress(JdeltaError):
                    store.write(f"{note}.failed", envelope.dump((type(error).__name__, str(error))))
            raise

    def _write_parts(self, encoded: Iterable[tuple[Chunk, Encoded]]) -> dict[Chunk, Payload]:
        packer, payloads = parts.Packer(self.hosts.index), {}

        def finished() -> Iterator[tuple[str, bytes]]:
            for chunk, item in encoded:
                payloads[chunk] = packer.add(item)
                if packer.size >= PART_BYTES:
                    yield keys.part(self._prefix, self.hosts.index, packer.part), packer.finish()
            if packer.size:
                yield keys.part(self._prefix, self.hosts.index, packer.part), packer.finish()

        write = self.stream.store.write
        for _ in threads.transfer(lambda part: write(*part), finished(), lambda part: len(part[1])):
            pass
        return payloads

    def _commit(self, sums: dict[Chunk, np.ndarray], payloads: dict[Chunk, Payload]) -> Commit:
        label, store = self.label, self.stream.store
        notes = [f"{self._prefix}{host}.done" for host in range(1, self.hosts.count)]
        if notes:
            for present in self._watch("every host to finish its upload"):
                if present.issuperset(notes):
                    break
        for records in threads.transfer(self._read_records, notes):
            for name, index, text, payload in records:
                chunk = self.chunking.chunks[name][index]
                sums[chunk] = digest.from_hex(text)[0]
                if payload:
                    payloads[chunk] = payload
        commit = Commit(self.chunking.entries(sums, payloads), *label)
        key = keys.manifest(self.stream_id, label.kind, label.version)
        if not store.create(key, envelope.dump(commit)):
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
