"""Downloading and decoding a version in the background, ahead of the sync that patches it in."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

from jdelta.errors import WaitError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.store.stream import Stream
from jdelta.sync import reader
from jdelta.sync.reader import Receiver, Router
from jdelta.weights.patch import Update


class Fetched(NamedTuple):
    """The decoded way from the version with id `base` to `target`."""

    head: Head
    base: str
    target: Commit
    batches: list[list[Update]]
    afresh: bool  # Whether it begins with a snapshot.

    def leads(self, start: Commit, end: Commit) -> bool:
        """Whether it is on the way between two versions."""
        return self.base == start.id and self.target.version <= end.version


class Prefetch:
    """Waits for a version and fetches it. `future` gives its number, or None if it did not."""

    def __init__(
        self, stream: Stream, version: int | None, stream_id: str, held: Commit, receiver: Receiver
    ) -> None:
        self._version = version
        self.future: Future[int | None] = Future()
        self.future.set_running_or_notify_cancel()
        self._stream, self._stream_id, self._held = stream, stream_id, held
        self._receiver = receiver
        self._fetched: Fetched | None = None
        self._stopped = False
        self._downloading = threading.Lock()
        threading.Thread(target=self._run, name="jdelta-prefetch").start()

    def serves(self, version: int | None) -> bool:
        """Whether asking for `version` now would only repeat this work."""
        if version != self._version:
            return False
        if version is not None and self._fetched:
            return True
        return not (self._stopped or self.future.done())

    def finish(self) -> Fetched | None:
        """Waits for a download that has begun, but not for a version that has yet to appear."""
        if self._version is None:
            self.future.exception()
        with self._downloading:
            self._stopped = True
            return self._fetched

    def _run(self) -> None:
        try:
            head = self._wait()
            with self._downloading:
                if head and head.id == self._stream_id and not self._stopped:
                    self._fetched = self._fetch(head)
            self.future.set_result(self._fetched.target.version if self._fetched else None)
        except Exception as error:
            self.future.set_exception(error)

    def _wait(self) -> Head | None:
        if self._version is None:
            return self._stream.latest()
        while not self._stopped and threading.main_thread().is_alive():
            try:
                return self._stream.wait(self._version, timeout=1.0)
            except WaitError:
                continue
        return None

    def _fetch(self, head: Head) -> Fetched | None:
        version = head.newest if self._version is None else self._version
        if version == self._held.version:
            return None
        target = self._stream.version(head.id, version)
        if target.tensors != self._held.tensors:
            return None
        router = Router(self._stream, head, target, self._receiver.wants)
        route = router.route(self._held)
        if reader.starts_afresh(route) and self._held.version != version - 1:
            return None  # It would be a second copy of the weights, so `sync` streams it.
        batches = list(router.updates(route, self._receiver))
        return Fetched(head, self._held.id, target, batches, reader.starts_afresh(route))
