"""Finding a version by its step. Steps need not grow, but each manifest says how long they have."""

import bisect
from typing import NamedTuple

from jdelta.errors import FormatError
from jdelta.format.head import Head
from jdelta.format.manifest import Label, step_order
from jdelta.store.stream import Stream


class _StepLabel(NamedTuple):
    """A version's step as a sort key, and for how many versions back steps have not fallen."""

    order: float
    rising: int


class StepFinder:
    """A search for steps in one store's stream, which remembers the labels that it has read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._stream_id = ""
        self._marks: dict[int, _StepLabel] = {}

    def note(self, head: Head, label: Label) -> None:
        """Remembers a version's step, so that its manifest need not be read again."""
        self._enter(head)
        self._marks[label.version] = _StepLabel(step_order(label.step), label.rising)

    def newest(self, head: Head, step: int) -> int | None:
        """Finds the newest kept version with that step, or None if it may be yet to come.

        A later version with a lower step has abandoned it: the trainer went back to a checkpoint.
        """
        self._enter(head)
        while True:
            try:
                return self._search(head, step)
            except FormatError:
                now = self._stream.head()
                if not (now and now.id == head.id and head.oldest < now.oldest <= head.newest):
                    raise
                head = head._replace(oldest=now.oldest)  # Retention overtook the search.

    def describe(self, head: Head) -> str:
        """Returns the end of a sentence that gives the newest version's step."""
        order = self._mark(head, head.newest).order
        return ", with no step" if order == step_order(None) else f", with step {order}"

    def _search(self, head: Head, step: int) -> int | None:
        def order(version: int) -> float:
            return self._mark(head, version).order

        top = head.newest
        starts = []  # Of the runs of versions whose steps do not fall.
        while top >= head.oldest:
            first = max(top - self._mark(head, top).rising, head.oldest)
            candidate = top  # The run's last version whose step is no higher.
            if order(top) > step:
                back = 1  # It is most likely a recent one.
                while top - back > first and order(top - back) > step:
                    back *= 2
                low = max(top - back, first)
                candidate = bisect.bisect_right(range(top), step_order(step), lo=low, key=order) - 1
            if candidate >= first and order(candidate) != step_order(None):
                return candidate if order(candidate) == step else None
            top = first - 1
            starts.append(first)
        if head.oldest and all(order(first) > step for first in starts):
            pinned = [v for v in self._stream.pinned(head) if order(v) == step]
            if pinned:
                return max(pinned)
            raise FormatError(
                f"step {step} is no longer kept, if it was published; the oldest version is "
                f"{head.oldest}, with step {order(head.oldest)}"
            )
        return None

    def _enter(self, head: Head) -> None:
        """Forgets all labels if `head` is another stream's."""
        if head.id != self._stream_id:
            self._marks = {}
            self._stream_id = head.id

    def _mark(self, head: Head, version: int) -> _StepLabel:
        if version not in self._marks:
            self.note(head, self._stream.version(head.id, version))
        return self._marks[version]
