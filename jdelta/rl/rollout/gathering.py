"""Waiting a moment for quick tools, so that their results enter the very next launch together."""

import contextlib
import queue
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_SKIPPED = 32


class ResultGatherer(Generic[T]):
    """Decides how long a sampler waits for the episodes whose turns have just ended.

    One that misses a launch leaves its row empty for all of that. So a wait is worth up to those
    rows' share of a launch. After one in vain, it lets twice as many chances go by as before.

    Args:
        answered: Returns the tickets for which a record of the inbox has orders.
    """

    def __init__(self, answered: Callable[[T], Iterable[int]]) -> None:
        self._answered = answered
        self._tickets: set[int] = set()
        self._deadline = 0.0
        self._backoff = self._to_skip = 0

    def expect(self, tickets: Iterable[int], rows: int, seconds: float) -> None:
        """Notes the turns that ended in a launch of so many live rows and seconds."""
        self._tickets = set(tickets)
        if self._tickets and self._to_skip:
            self._tickets, self._to_skip = set(), self._to_skip - 1
        self._deadline = time.monotonic() + seconds * len(self._tickets) / max(rows, 1) / 2

    def gather(self, inbox: queue.SimpleQueue[T]) -> list[T]:
        """Returns what comes until all those have their orders, or the wait is not worth more."""
        records, missing, expected = [], self._tickets, len(self._tickets)
        with contextlib.suppress(queue.Empty):
            while missing:
                records.append(inbox.get(timeout=max(self._deadline - time.monotonic(), 0)))
                missing.difference_update(self._answered(records[-1]))
        if expected:
            was_in_vain = 2 * len(missing) > expected
            self._backoff = min(2 * self._backoff + 1, _MOST_SKIPPED) if was_in_vain else 0
            self._tickets, self._to_skip = set(), self._backoff // 2
        return records
