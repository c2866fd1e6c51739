"""The scheduler: a request runs when there is a slot and there are pages, and otherwise waits."""

import bisect
import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jdelta.engine.kv_cache import PageAllocator
from jdelta.engine.request import Request
from jdelta.pallas.paged_reference import MOST_NEW

_arrival = operator.attrgetter("arrival")


@dataclasses.dataclass(eq=False)
class Slot:
    """One stay of a request in the batch. Results that were launched for another are dropped."""

    index: int  # Where the device keeps its `RowState`.
    is_new: bool = True  # The device has yet to hear of it.


class Admission(NamedTuple):
    """A request that has just entered, and what its pages still lack."""

    request: Request
    start: int  # The position of the first token to prefill.
    copy: tuple[int, int] | None  # The source and target of a page that is only part prompt.
    states: list[np.ndarray] | None  # Where the prefill's hidden states go, if they are needed.


class Scheduler:
    """Decides which requests run and which pages they hold, without touching a device.

    A waiting or paused request may lose its pages. It is then prefilled again, and goes on with the
    same tokens. The oldest come first, since theirs is the step that a trainer is waiting for.
    """

    def __init__(self, max_batch: int, page_size: int) -> None:
        self.pages = PageAllocator()
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, Slot] = {}  # In the order in which they entered.
        self.paused: list[Request] = []
        self._page_size = page_size
        self._free_slots = list(reversed(range(max_batch)))

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain(self.running, self.waiting, self.paused)

    def pages_for(self, request: Request, lookahead: int) -> int:
        """Returns the pages that it needs for `lookahead` more tokens, and a draft after them."""
        tokens = request.cached + min(lookahead, request.remaining) + MOST_NEW
        return -(-tokens // self._page_size)

    def schedule(self, lookahead: int, version: int | None = None) -> list[Admission]:
        """Gives each running request room for `lookahead` more tokens, and admits waiting ones.

        Those are returned. They share only the pages that this `version` of the weights filled.
        """
        for request in list(self.running):
            while request in self.running and not self._extend(request, lookahead):
                self._preempt()
        if not (self.waiting and self._free_slots):
            return []
        admissions = []
        # By prompt, the running request that entered first, and the first that has its states.
        current = [r for r in reversed(self.running) if r.prompt_version == version]
        donors = {request.prompt: request for request in current}
        recorders = {request.prompt: request for request in current if request.recorded}
        while self.waiting and self._free_slots:
            request = self.waiting[0]
            donor = (recorders if request.recorded else donors).get(request.prompt)
            if not request.pages:
                request.prompt_version = version
            admission = self._admit(request, donor, lookahead)
            if admission is None:
                holder = self._youngest_idle_holder()
                if self.running and not (holder and holder.arrival > request.arrival):
                    break
                self._preempt()
                continue
            admissions.append(admission)
            if request.prompt_version == version:
                donors.setdefault(request.prompt, request)
                if request.recorded:
                    recorders.setdefault(request.prompt, request)
        return admissions

    def pause(self, request: Request) -> None:
        self._withdraw(request)
        self.paused.append(request)

    def resume(self, request: Request) -> None:
        self.paused.remove(request)
        bisect.insort(self.waiting, request, key=_arrival)

    def remove(self, request: Request) -> None:
        self._withdraw(request)
        self._release(request)

    def _admit(self, request: Request, donor: Request | None, lookahead: int) -> Admission | None:
        """Admits the first waiting request, if that leaves a page for each running one."""
        shared = []
        start = request.cached - request.unfilled if request.pages else 0
        if request.pages:
            donor = None
        elif donor:
            shared = donor.pages[: (len(request.prompt) - 1) // self._page_size]
            start = len(shared) * self._page_size
        needed = self.pages_for(request, lookahead) - len(request.pages) - len(shared)
        if needed + len(self.running) > self.pages.free:
            return None
        states = _place_for_states(request, donor)
        request.pages += self.pages.share(shared) + self.pages.allocate(needed)
        request.unfilled = 0
        self.running[self.waiting.popleft()] = Slot(self._free_slots.pop())
        if donor and not request.completion and start < request.cached:
            copy = donor.pages[len(shared)], request.pages[len(shared)]
            return Admission(request, request.cached, copy, states)
        return Admission(request, start, None, states)

    def _extend(self, request: Request, lookahead: int) -> bool:
        needed = self.pages_for(request, lookahead) - len(request.pages)
        if needed > self.pages.free:
            return False
        request.pages += self.pages.allocate(needed)
        return True

    def _preempt(self) -> None:
        """Frees the pages of the youngest idle request, or else of the youngest running one."""
        victim = self._youngest_idle_holder()
        if victim is None:
            victim = max(self.running, key=_arrival)
            self._withdraw(victim)
            bisect.insort(self.waiting, victim, key=_arrival)
        self._release(victim)

    def _youngest_idle_holder(self) -> Request | None:
        idle = itertools.chain(self.paused, self.waiting)
        return max((request for request in idle if request.pages), key=_arrival, default=None)

    def _withdraw(self, request: Request) -> None:
        if request in self.running:
            self._free_slots.append(self.running.pop(request).index)
        elif request in self.paused:
            self.paused.remove(request)
        else:
            self.waiting.remove(request)

    def _release(self, request: Request) -> None:
        self.pages.release(request.pages)
        request.pages = []


def _place_for_states(request: Request, donor: Request | None) -> list[np.ndarray] | None:
    """Returns the list that gets the hidden states of a request's next prefill, if any does."""
    if not request.recorded:
        return None
    if request.prompt_states is None:
        request.prompt_states = donor.prompt_states if donor else []
        return None if donor else request.prompt_states
    known = len(request.completion) - request.unfilled
    if not request.unfilled or known >= request.recorded:
        return None
    if request.pages:
        return request.later_states
    request.recorded = known  # This prefill starts further back, so its states would not follow on.
    return None
