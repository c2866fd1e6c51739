"""One end of the talk between a trainer and a worker. Neither waits for the store."""

import itertools
import queue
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
    """Messages arrive once each, and in order. A thread writes, and another reads.

    Args:
        sends: The shelf that this end writes to.
        receives: The one that it reads.
        deliver: Gets each record's messages, or the error that ended a thread, on that thread.

    Attributes:
        is_listening: The store is polled only while this is set.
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
        self.is_listening = threading.Event()
        self._board = board
        self._worker = worker
        self._sends = sends
        self._receives = receives
        self._deliver = deliver
        self._unsent: queue.SimpleQueue[Sequence[Any]] = queue.SimpleQueue()
        self._is_closed = False
        self._last_active = time.monotonic()
        self._threads = [
            threading.Thread(target=self._reporting, args=[work], name="jdelta-line", daemon=True)
            for work in (self._write, self._read)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, messages: Sequence[Any]) -> None:
        """They arrive together, unless they are more than a record holds."""
        self._unsent.put(messages)

    def close(self) -> None:
        """Drops what is unsent. It waits a moment, so that no record lands after a clean-up."""
        self._is_closed = True
        self._unsent.put([])
        self.is_listening.set()
        for thread in self._threads:
            thread.join(_CLOSING_SECONDS)

    def _reporting(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not self._is_closed:
                self._deliver(error)

    def _write(self) -> None:
        numbers = itertools.count()
        while True:
            messages = list(self._unsent.get())
            while not self._unsent.empty():
                messages += self._unsent.get()
            if self._is_closed:
                return
            for record in _records(messages):
                self._board.post(self._sends, self._worker, next(numbers), record)
                self._last_active = time.monotonic()

    def _read(self) -> None:
        number = 0
        while self.is_listening.wait() and not self._is_closed:
            messages = self._board.look(self._receives, self._worker, number)
            if messages is None:
                delay = _POLL_SHARE * (time.monotonic() - self._last_active)
                time.sleep(min(max(delay, _LEAST_POLL_SECONDS), _MOST_POLL_SECONDS))
                continue
            self._deliver(messages)
            self._last_active = time.monotonic()
            number += 1
            if not number % _DISCARDED_AT_ONCE:
                self._board.discard(self._receives, self._worker, before=number)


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
