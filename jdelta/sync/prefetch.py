"""The thread that waits for a version and stages it, ahead of the sync that patches it in."""

import contextlib
import threading
import weakref
from collections.abc import Callable

from jdelta import threads
from jdelta.errors import WaitError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.notices import Wait
from jdelta.store.polling import Poll
from jdelta.store.stream import Stream
from jdelta.sync.jobs import Job

Fetch = Callable[["Prefetch", Head, Commit | None], int | None]

_HOLD_SECONDS = 1.0  # The longest that a relay is asked to hold a request.


class Prefetch:
    """A thread that waits for `version`, or takes the newest, and calls a subscriber's `fetch`.

    It holds the subscriber weakly while it waits, so one that is dropped takes its thread along.
    `future` gives the version that was fetched, or None if there was none.
    """

    def __init__(self, stream: Stream, known: Head, version: int | None, fetch: Fetch) -> None:
        self.version = version
        self.future: Job[int | None] = Job()
        self.is_stopped = False  # Set to end the wait. A download that has begun goes on.
        self._stream = stream
        self._known = known
        self._fetch = weakref.WeakMethod(fetch)
        thread = threading.Thread(
            target=self.future.run, args=[self._run], name="jdelta-prefetch", daemon=False
        )
        threads.uninterrupted(thread.start)

    def serves(self, version: int | None) -> bool:
        """Returns whether asking for `version` now would only repeat this work."""
        if version != self.version or self.is_stopped:
            return False
        if not self.future.ended.is_open:
            return True
        return version is not None and not self.future.failed() and self.future.result() == version

    def _run(self) -> int | None:
        head, commit = self._wait()
        fetch = self._fetch()
        return fetch(self, head, commit) if head and fetch else None

    def _wait(self) -> tuple[Head | None, Commit | None]:
        if self.version is None:
            return self._stream.look(self._known, self._known.newest + 1)
        poll = Poll(
            self._stream.store,
            f"version {self.version}",
            timeout=None,
            give_up=self._is_unwanted,
            within=Wait(is_quiet=True),
            hold=_HOLD_SECONDS,
        )
        with contextlib.suppress(WaitError):
            return self._stream.look_until(self._known, self.version, poll)
        return None, None

    def _is_unwanted(self) -> bool:
        return self.is_stopped or not self._fetch() or not threading.main_thread().is_alive()
