"""A stream's head and manifests: reading them, finding the newest version, and waiting for one."""

import math
import time
from collections.abc import Callable, Iterator

from jdelta import threads
from jdelta.errors import ConflictError, FormatError, StoreError, UsageError, WaitError
from jdelta.format import envelope, manifest, parts
from jdelta.format.head import HEAD_BYTES, Head
from jdelta.format.manifest import Commit, Kind
from jdelta.notices import Wait
from jdelta.store import keys
from jdelta.store.kv import Store

_NEWS_SECONDS = 5.0


class Stream:
    def __init__(self, store: Store) -> None:
        self.store = store

    def head(self) -> Head | None:
        """As stored: its `newest` is only a hint."""
        return self._stamped_head()[0]

    def latest(self) -> Head | None:
        """The head, with `newest` exact."""
        head = self.head()
        if head is None:
            return None
        low, step = head.newest, 1
        while self._exists(head.id, low + step):
            low, step = low + step, 2 * step
        while step := step // 2:
            low += step * self._exists(head.id, low + step)
        return head._replace(newest=low)

    def is_still(self, known: Head) -> bool:
        """Whether the stream has been neither deleted nor replaced."""
        head = self.head()
        return head is not None and head.id == known.id

    def existing(self) -> Head:
        head = self.latest()
        if head is None:
            raise UsageError(f"there is no stream in {self.store}")
        return head

    def open(self) -> Head:
        """Like `latest`, but begins a stream if there is none."""
        if self.head() is None:
            self.store.create(keys.HEAD, Head(keys.new_id(), -1, 0).to_bytes())
        return self.existing()

    def raise_head(self, least: Head) -> Head:
        """Raises `newest` and `oldest` to at least those given. Neither ever falls."""
        for _ in range(100):
            head, generation = self._stamped_head()
            if head is None or head.id != least.id:
                raise ConflictError(f"the stream in {self.store} was deleted or replaced")
            new = Head(head.id, max(head.newest, least.newest), max(head.oldest, least.oldest))
            if new == head or self.store.write(keys.HEAD, new.to_bytes(), generation):
                return new
        raise StoreError(f"cannot update {keys.HEAD} in {self.store}")

    def wait(
        self,
        version: int,
        timeout: float | None,
        give_up: Callable[[], bool] = lambda: False,
        within: Wait | None = None,
    ) -> Head:
        """Like `latest`, once `version` has been committed.

        `give_up` ends it as a timeout does. `within` is a longer wait that this is a part of.
        """
        started, delay, wait = time.monotonic(), 0.005, within or Wait()
        while (head := self.latest()) is None or head.newest < version:
            now = time.monotonic()
            left = math.inf if timeout is None else started + timeout - now
            state = f"its newest is {head.newest}" if head and head.newest >= 0 else "it is empty"
            state = state if head else "it is empty, or is not a stream's folder"
            if left <= 0 or give_up():
                raise WaitError(f"version {version} did not appear in {self.store}: {state}")
            if head is None:
                wait.mention(f"there is no stream in {self.store} yet; waiting for one")
            else:
                message = f"waiting for version {version} in {self.store}: {state}"
                wait.mention(message, is_usual=True)
            news = keys.news(version, min(left, _NEWS_SECONDS, self.store.timeout / 2))
            if not (self.store.is_relay and self.store.read(news) is not None):
                time.sleep(max(min(delay, left) - (time.monotonic() - now), 0))
                delay = min(1.5 * delay, 0.1)
        return head

    def reach(self, head: Head, version: int) -> Head:
        """The head to read `version` under. What a pin needs is kept below the oldest."""
        if version >= head.oldest:
            return head
        if self.store.read(keys.pin(head.id, version)) is None:
            raise FormatError(f"version {version} is no longer kept; the oldest is {head.oldest}")
        return head._replace(oldest=0)

    def find(self, stream: str, kind: Kind, version: int) -> Commit | None:
        key = keys.manifest(stream, kind, version)
        what = f"the manifest of {manifest.describe(kind, version)} ({key})"
        with self.store.checking(key):
            data = self.read_record(key, what)
            if data is None:
                return None
            commit = envelope.load(data, Commit, what)
            if (commit.kind, commit.version) != (kind, version):
                raise FormatError(f"{what} is that of {commit}")
        return commit

    def version(self, stream: str, version: int) -> Commit:
        commit = self.find(stream, "version", version)
        if commit is None:
            raise FormatError(f"version {version} is missing from {self.store}")
        return commit

    def snapshot(self, stream: str, commit: Commit) -> Commit | None:
        """What holds all of a version's values, if anything does."""
        if commit.parent is None:
            return commit
        if commit.snapshot != commit.version:
            return None
        snapshot = self.find(stream, "snapshot", commit.version)
        if snapshot and snapshot.digest != commit.digest:
            raise FormatError(f"{snapshot} does not hold {commit}")
        return snapshot

    def history(self, head: Head, commit: Commit, floor: int) -> Iterator[Commit]:
        """`commit` and its ancestors, as far as they are kept.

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

    def read_record(self, key: str, what: str) -> bytes | None:
        """An envelope. Its length is checked before its body is fetched."""
        start = self.store.read(key, range(envelope.HEADER_BYTES))
        if start is None:
            return None
        span = range(len(start), len(start) + envelope.body_bytes(start, what))
        return start + (self.store.read(key, span) or b"") if span else start

    def _exists(self, stream: str, version: int) -> bool:
        try:
            return self.store.read(keys.manifest(stream, "version", version), range(1)) is not None
        except FormatError:  # It is empty. Whoever needs it will say so.
            return True

    def _stamped_head(self) -> tuple[Head | None, bytes]:
        data, generation = self.store.read_stamped(keys.HEAD, range(HEAD_BYTES))
        return None if data is None else Head.from_bytes(data, f"head in {self.store}"), generation


def stored_bytes(commit: Commit) -> int:
    """The size of a commit's manifest and parts."""
    ends: dict[tuple[int, int], int] = {}
    for payload in commit.payloads.values():
        part = payload.host, payload.part
        ends[part] = max(ends.get(part, 0), parts.DATA_START + payload.offset + payload.size)
    return len(envelope.dump(commit)) + sum(ends.values())
