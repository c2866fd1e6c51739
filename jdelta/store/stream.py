"""A stream's head and manifests: reading them, finding the newest version, and waiting for one."""

import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from jdelta import threads
from jdelta.errors import ConflictError, FormatError, StoreError, UsageError
from jdelta.format import envelope, manifest
from jdelta.format.catalog import Catalog
from jdelta.format.head import HEAD_BYTES, Head
from jdelta.format.listing import ListedCommit
from jdelta.format.manifest import Commit, Kind, StoredCommit
from jdelta.notices import Wait
from jdelta.store import indexes, keys
from jdelta.store.kv import Store
from jdelta.store.polling import Poll

T = TypeVar("T")

HEAD_SECONDS = 1.0  # Between writes of the head. Google Cloud Storage allows no more of one object.
_CATALOGS = 4  # That are kept in memory. A stream gets another when its trainer's sharding changes.


class Lookup(NamedTuple):
    """The result of looking for one version."""

    head: Head | None  # With `newest` exact.
    commit: Commit | None = None  # That version, if it could be read along with the head.


class Stream:
    """The head, manifests and attachments in one store, with a cache of their catalogs."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._catalogs: dict[str, Catalog] = {}
        self._reading_catalog = threading.Lock()
        self._head_written = time.monotonic()  # For all that is known, by another process.
        self._writing_head = threading.Lock()

    def head(self) -> Head | None:
        """Reads the head as stored, or None if there is none. Its `newest` is only a hint."""
        return self._stamped_head()[0]

    def latest(self) -> Head | None:
        """Reads the head, with `newest` exact, or None if there is none."""
        head = self.head()
        return head and self._exact(head, {})

    def look(self, known: Head | None, version: int) -> Lookup:
        """Reads the latest head and, given a `known` one, the commit of `version` if it exists.

        With `known`, one round of requests is enough if `version` is the next or the newest.
        """
        if known is None:
            return Lookup(self.latest())

        def peek() -> Commit | bool:
            try:
                return self.find(known.id, "version", version) or False
            except FormatError:  # It is there. Whoever needs it will say what is wrong.
                return True

        asks: list[Callable[[], Any]] = [
            self.head,
            peek,
            lambda: self._exists(known.id, version + 1),
        ]
        head, peeked, has_next = threads.transfer(lambda ask: ask(), asks)
        if head is None or head.id != known.id:
            return Lookup(head and self._exact(head, {}))
        answers = {version: bool(peeked), version + 1: has_next}
        least = max(head.newest, known.newest, *(v for v, exists in answers.items() if exists))
        commit = peeked if isinstance(peeked, Commit) else None
        return Lookup(self._exact(head._replace(newest=least), answers), commit)

    def is_still(self, known: Head) -> bool:
        """Returns whether the stream has been neither deleted nor replaced."""
        head = self.head()
        return head is not None and head.id == known.id

    def existing(self) -> Head:
        """Reads the head, with `newest` exact, and raises if there is none."""
        head = self.latest()
        if head is None:
            objects = () if self.store.is_relay else self.store.list(keys.ID_PREFIX)
            if any(map(keys.OBJECT.fullmatch, objects)):
                raise FormatError(
                    f"{self.store} has versions, but no head; the next publisher rebuilds it"
                )
            raise UsageError(f"there is no stream in {self.store}")
        return head

    def replace_head(self, head: Head, generation: bytes | None) -> None:
        """Writes a head over that `generation`, or over none, unless another writer is first."""
        if generation is None:
            self.store.create(keys.HEAD, head.to_bytes())
        else:
            self.store.write(keys.HEAD, head.to_bytes(), generation)
        self._head_written = time.monotonic()

    def current(self, stream: str) -> Head:
        """Reads the stored head, and raises a `ConflictError` unless its id is `stream`."""
        return self._ours(self.head(), stream)

    @property
    def is_head_free(self) -> bool:
        """Whether `raise_head` would write without waiting."""
        return time.monotonic() >= self._head_written + HEAD_SECONDS

    def raise_head(self, least: Head) -> Head:
        """Raises `newest` and `oldest` to at least those given. Neither ever falls."""
        with self._writing_head:
            for _ in range(100):
                stored, generation = self._stamped_head()
                head = self._ours(stored, least.id)
                new = Head(head.id, max(head.newest, least.newest), max(head.oldest, least.oldest))
                if new == head:
                    return new
                if not self.store.is_local:
                    time.sleep(max(self._head_written + HEAD_SECONDS - time.monotonic(), 0))
                try:
                    if self.store.write(keys.HEAD, new.to_bytes(), generation):
                        return new
                finally:
                    self._head_written = time.monotonic()
        raise StoreError(f"cannot update {keys.HEAD} in {self.store}")

    def wait(self, version: int, timeout: float | None, within: Wait | None = None) -> None:
        """Returns once `version` has been committed. `within` is a longer wait that has this."""
        poll = Poll(self.store, f"version {version}", timeout, within=within)
        while (head := self.latest()) is None or head.newest < version:
            poll.pause(head, version)

    def look_until(
        self, known: Head | None, version: int, poll: Poll
    ) -> tuple[Head, Commit | None]:
        """Repeats `look` until `version` has been committed, and returns what it saw."""
        while True:
            head, commit = self.look(known, version)
            if head and head.newest >= version:
                return head, commit
            poll.pause(head, version)
            known = known and head

    def pinned(self, head: Head) -> list[int]:
        """Lists the versions that have pins, in order. A relay cannot list, so it shows none."""
        if self.store.is_relay:
            return []
        names = (key.rpartition("/")[2] for key in self.store.list(keys.pins(head.id)))
        return [int(name) for name in names if name.isdecimal()]

    def reach(self, head: Head, version: int) -> Head:
        """Returns the head to read `version` under, or raises if it is no longer kept.

        What a pin needs is kept below the oldest.
        """
        if version >= head.oldest:
            return head
        if self.store.read(keys.pin(head.id, version)) is None:
            pinned = [str(number) for number in self.pinned(head) if number < head.oldest]
            others = f", apart from the pinned {', '.join(pinned[-12:])}" if pinned else ""
            raise FormatError(
                f"version {version} is no longer kept; the oldest is {head.oldest}{others}"
            )
        return head._replace(oldest=0)

    def find(self, stream: str, kind: Kind, version: int) -> Commit | None:
        """Reads the manifest of a version or a snapshot, or returns None if it is missing."""
        key = keys.manifest(stream, kind, version)
        what = f"the manifest of {manifest.describe(kind, version)} ({key})"
        with self.store.checking(key):
            data = self.store.read(key)
            if data is None:
                return None
            stored: ListedCommit | StoredCommit
            if envelope.version_of(data) == 1:
                stored = envelope.load(data, ListedCommit, what)
            else:
                stored = envelope.load(data, StoredCommit, what, newest=manifest.FORMAT_VERSION)
            if (stored.kind, stored.version) != (kind, version):
                raise FormatError(f"{what} is that of {stored}")
        if isinstance(stored, ListedCommit):
            return stored.resolve(len(data))
        return self.resolve(stream, stored, len(data))

    def resolve(self, stream: str, stored: StoredCommit, nbytes: int) -> Commit:
        """Returns the commit that a manifest of `nbytes` stands for."""
        with self._reading_catalog:
            catalog = self._catalogs.get(stored.catalog)
            if catalog is None:
                what = f"the catalog of {stored}"
                catalog = self.attachment(stream, stored.catalog, Catalog, what)
                self.remember(stored.catalog, catalog)
        prefix = keys.attempt(stream, stored.kind, stored.version, stored.id)
        in_parts = functools.partial(indexes.read, self.store, prefix, catalog)
        return stored.resolve(catalog, nbytes, in_parts)

    def remember(self, checksum: str, catalog: Catalog) -> None:
        """Caches a catalog. Its commits then share all that is derived from it."""
        self._catalogs = dict([*self._catalogs.items(), (checksum, catalog)][-_CATALOGS:])

    def attachment(self, stream: str, checksum: str, kind: type[T], what: str) -> T:
        """Reads an attachment as a `kind`, or raises a `FormatError`."""
        key = keys.files(stream, checksum)
        with self.store.checking(key):
            if (data := self.store.read(key)) is None:
                raise FormatError(f"{key}, {what}, is missing")
            return envelope.load(data, kind, key)

    def version(self, stream: str, version: int) -> Commit:
        """Reads a version's manifest, and raises a `FormatError` if it is missing."""
        commit = self.find(stream, "version", version)
        if commit is None:
            raise FormatError(f"version {version} is missing from {self.store}")
        return commit

    def snapshot(self, stream: str, commit: Commit) -> Commit | None:
        """Returns the commit that holds all of a version's values, if any does."""
        if commit.parent is None:
            return commit
        if commit.snapshot != commit.version:
            return None
        snapshot = self.find(stream, "snapshot", commit.version)
        if snapshot and snapshot.digest != commit.digest:
            raise FormatError(f"{snapshot} does not hold {commit}")
        return snapshot

    def history(self, head: Head, commit: Commit, floor: int) -> Iterator[Commit]:
        """Yields `commit` and its ancestors, as far as they are kept.

        Those back to its snapshot, and after `floor`, are likely to be needed, and are read ahead.
        """
        yield commit
        while commit.parent and commit.version > head.oldest:
            low = max(commit.snapshot, floor + 1, head.oldest, commit.version - 16)
            versions = range(commit.version - 1, min(low, commit.version - 1) - 1, -1)
            for older in threads.transfer(lambda v: self.version(head.id, v), versions):
                if not commit.follows(older):
                    raise FormatError(f"{commit} does not follow from the stored {older}")
                yield (commit := older)

    def _exact(self, head: Head, answers: Mapping[int, bool]) -> Head:
        """Returns the head with `newest` exact. `answers` says whether some versions exist."""

        def exists(version: int) -> bool:
            return answers[version] if version in answers else self._exists(head.id, version)

        low = head.newest
        step = 1
        while exists(low + step):
            low += step
            step *= 2
        while step := step // 2:
            low += step * exists(low + step)
        return head._replace(newest=low)

    def _ours(self, head: Head | None, stream: str) -> Head:
        if head is None or head.id != stream:
            raise ConflictError(f"the stream in {self.store} was deleted or replaced")
        return head

    def _exists(self, stream: str, version: int) -> bool:
        try:
            return self.store.read(keys.manifest(stream, "version", version), range(1)) is not None
        except FormatError:  # It is empty. Whoever needs it will say so.
            return True

    def _stamped_head(self) -> tuple[Head | None, bytes]:
        try:
            data, generation = self.store.read_stamped(keys.HEAD, range(HEAD_BYTES))
            head = None if data is None else Head.from_bytes(data, f"head in {self.store}")
        except FormatError as error:
            raise FormatError(
                f"{error}. If it is a stream's, and damaged, a publisher rebuilds it"
            ) from None
        return head, generation
