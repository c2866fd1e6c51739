"""One end of the talk between a trainer and a worker. Neither waits for the store."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from jdelta.format import envelope
from jdelta.rl.workers.board import Board, Shelf

_RECORD_BYTES = envelope.MAX_BYTES // 2
# A poll waits for this share of the silence so far, within the bounds below.
_POLL_SHARE = 0.1
_LEAST_POLL_SECONDS = 0.002
_MOST_POLL_SECONDS = 0.05
_CLOSING_SECONDS = 1.0
_DISCARDED_AT_ONCE = 16  # A request for each would make reading slower than writing.


class Line:
    """Carries messages, which arrive once each, and in order.

    A thread writes while any are unsent, and another reads while this end listens. So the line to a
    worker that has gone holds none.

    Args:
        sends: The shelf that this end writes to.
        receives: The one that it reads.
        deliver: Gets each record's messages, or the error that ended a thread, on that thread.
    """

    def __init__(
        self,
        board: Board,
        worker: str,
        *,
        sends: Shelf,
        receives: Shelf,
        deliver: Callable[[list[Any] | Exception], object],
    ) -> None:
        self._board = board
        self._worker = worker
        self._sends = sends
        self._receives = receives
        self._deliver = deliver
        self._written = 0  # Records.
        self._read = 0
        self._last_active = time.monotonic()
        self._lock = threading.Lock()  # Over the rest.
        self._unsent: list[Any] = []
        self._is_listening = False
        self._is_closed = False
        self._threads: dict[str, threading.Thread] = {}

    def send(self, messages: Sequence[Any]) -> None:
        """Queues messages. They arrive together, unless they are more than a record holds."""
        with self._lock:
            self._unsent += messages
            self._start("write", self._write_unsent, lambda: bool(self._unsent))

    def listen(self, is_wanted: bool) -> None:
        """Starts or stops polling the store."""
        with self._lock:
            self._is_listening = is_wanted
            self._start("read", self._poll, lambda: self._is_listening)

    def close(self) -> None:
        """Drops what is unsent. It waits a moment, so that no record lands after a clean-up."""
        with self._lock:
            self._is_closed = True
            running = list(self._threads.values())
        for thread in running:
            thread.join(_CLOSING_SECONDS)

    def _start(self, name: str, work: Callable[[], None], is_due: Callable[[], bool]) -> None:
        """Has one thread repeat `work` for as long as it is due. The caller holds the lock."""

        def goes_on() -> bool:
            with self._lock:
                if self._is_closed or not is_due():
                    del self._threads[name]
                    return False
                return True

        def repeat() -> None:
            try:
                while goes_on():
                    work()
            except Exception as error:  # It stays among the threads, so no other follows it.
                if not self._is_closed:
                    self._deliver(error)

        if name not in self._threads and is_due():
            self._threads[name] = threading.Thread(target=repeat, name="jdelta-line", daemon=True)
            self._threads[name].start()

    def _write_unsent(self) -> None:
        with self._lock:
            messages, self._unsent = self._unsent, []
        for record in _records(messages):
            self._board.post(self._sends, self._worker, self._written, record)
            self._written += 1
            self._last_active = time.monotonic()

    def _poll(self) -> None:
        messages = self._board.look(self._receives, self._worker, self._read)
        if messages is None:
            delay = _POLL_SHARE * (time.monotonic() - self._last_active)
            time.sleep(min(max(delay, _LEAST_POLL_SECONDS), _MOST_POLL_SECONDS))
            return
        self._deliver(messages)
        self._last_active = time.monotonic()
        self._read += 1
        if not self._read % _DISCARDED_AT_ONCE:
            self._board.discard(self._receives, self._worker, before=self._read)


def _records(messages: Sequence[Any]) -> Iterator[list[msgspec.Raw]]:
    record: list[msgspec.Raw] = []
    size = 0
    for encoded in map(msgspec.json.encode, messages):
        if record and size + len(encoded) > _RECORD_BYTES:
            yield record
            record = []
            size = 0
        record.append(msgspec.Raw(encoded))
        size += len(encoded)
    if record:
        yield record
