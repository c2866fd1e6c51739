"""The scheduler: a request runs when there is a slot and there are pages, and otherwise waits."""

import bisect
import collections
import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.engine.kv_cache import SPARE_PAGE, PageAllocator, first_column
from jdelta.engine.prefix_cache import Prefix, PrefixCache
from jdelta.engine.recurrent import SPARE_STATE
from jdelta.engine.request import Request, RouteLog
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
    donor: Request | None  # Whose prompt it shares. After the prefill it copies any state of that.
    copies: list[tuple[int, int]]  # The sources and targets of pages that are only part prompt.
    states: list[np.ndarray] | None  # Where the prefill's hidden states go, if they are needed.
    cached: int  # How many of its tokens came from other requests.
    routes: RouteLog | None = None  # Another request's, which cover the positions before `start`.
    restored: int = SPARE_STATE  # A cached state, which it copies before the prefill.
    saved: tuple[int, int] | None = None  # A position, and the state that gets its own from there.


class Scheduler:
    """Decides which requests run and which pages they hold, without touching a device.

    A waiting or paused request may lose its pages. It is then prefilled again, and goes on with the
    same tokens. The oldest come first, since theirs is the step that a trainer is waiting for.

    Args:
        windows: The window of each group of layers that has a page table.
        has_states: Whether a request needs a recurrent state too.
        reach: The most tokens of one request that a launch may write.
    """

    def __init__(
        self,
        max_batch: int,
        page_size: int,
        windows: Sequence[int | None] = (None,),
        has_states: bool = False,
        reach: int = 0,
    ) -> None:
        self.pages = PageAllocator()
        self.states = PageAllocator()
        self.prefixes = PrefixCache(
            self.pages, self.states if has_states else None, windows, page_size
        )
        self._weights: Hashable = None
        self._branches: dict[bytes, int] = {}  # By name, the states that this round will save.
        self._windows = windows
        self._has_states = has_states
        self._reach = reach
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, Slot] = {}  # In the order in which they entered.
        self.paused: list[Request] = []
        self._page_size = page_size
        self._free_slots = list(reversed(range(max_batch)))

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain(self.running, self.waiting, self.paused)

    def pages_for(self, request: Request, lookahead: int) -> int:
        """Returns the most pages that it holds for `lookahead` more tokens, and a draft after."""
        columns = self._columns(request, lookahead)
        return sum(self._distinct(columns, window) for window in self._windows)

    def schedule(self, lookahead: int, weights: Hashable = None) -> list[Admission]:
        """Gives each running request room for `lookahead` more tokens, and admits waiting ones.

        Those are returned. They share only pages that were filled under an equal `weights`.
        """
        if weights != self._weights:
            self._weights = weights
            self.prefixes.clear()
        for request in self.running:
            self._trim(request)
        for request in list(self.running):
            while request in self.running and not self._extend(request, lookahead):
                self._preempt()
        if not (self.waiting and self._free_slots):
            return []
        admissions = self._admit_waiting(lookahead)
        for name, state in self._branches.items():
            self.states.name(state, name)
        self.states.release(self._branches.values())
        self._branches = {}
        return admissions

    def pause(self, request: Request, has_stopped: bool = False) -> None:
        """Takes a request out of the batch.

        Args:
            has_stopped: Whether the device stopped at its last token. Otherwise a recurrent state
                may have gone on, which cannot be undone, so the request will be prefilled again.
        """
        self._withdraw(request)
        self.paused.append(request)
        if self._has_states and not has_stopped:
            self._release(request)
        self._trim(request)

    def resume(self, request: Request) -> None:
        self.paused.remove(request)
        bisect.insort(self.waiting, request, key=_arrival)

    def remove(self, request: Request) -> None:
        self._withdraw(request)
        self._release(request)

    def _admit_waiting(self, lookahead: int) -> list[Admission]:
        admissions: list[Admission] = []
        # By prompt, the running request that entered first, and the first that has its states.
        current = [r for r in reversed(self.running) if r.filled_by == self._weights]
        donors = {request.prompt: request for request in current}
        recorders = {request.prompt: request for request in current if request.recorded}
        while self.waiting and self._free_slots:
            request = self.waiting[0]
            donor = (recorders if request.recorded else donors).get(request.prompt)
            if request.pages:
                admission = self._admit(request, request.pages, lookahead)
            elif donor and self._can_share(donor, request, admissions):
                admission = self._admit_beside(donor, request, lookahead)
            else:
                prefix = self.prefixes.find(request, _reusable(request))
                if prefix.branch and prefix.branch[1] in self._branches:
                    break  # In the next round it will find that state.
                admission = self._admit_after(prefix, request, lookahead)
            if admission is None:
                holder = self._youngest_idle_holder()
                if self.running and not (holder and holder.arrival > request.arrival):
                    break
                if holder is None:  # In a window, a prefix may take more pages than it saves.
                    self.prefixes.clear()
                    admission = self._admit_after(
                        self.prefixes.find(request, 0), request, lookahead
                    )
                    assert admission is not None
                else:
                    self._preempt()
                    continue
            admissions.append(admission)
            if request.filled_by == self._weights and not admission.donor:
                for known in (donors, recorders) if request.recorded else (donors,):
                    if request.prompt not in known or not request.completion:
                        known[request.prompt] = request
        return admissions

    def _can_share(self, donor: Request, request: Request, entered: list[Admission]) -> bool:
        """Whether a donor still holds all that a request needs of their prompt."""
        if self._has_states:  # Its state is the prompt's only until its first launch.
            is_new = any(admission.request is donor for admission in entered)
            if donor.completion or request.completion or not is_new:
                return False
        start, windows = self._first_query(request), self._windows
        return all(self._first(donor.cached, x) <= self._first(start, x) for x in windows)

    def _admit_beside(self, donor: Request, request: Request, lookahead: int) -> Admission | None:
        """Admits a request that shares the pages of a running one's prompt."""
        column, query = self._shared(request), self._first_query(request)
        firsts = [self._first(query, window) for window in self._windows]
        tables = [
            [SPARE_PAGE] * first + table[first:column]
            for first, table in zip(firsts, donor.pages, strict=True)
        ]
        admission = self._admit(request, tables, lookahead, donor)
        if admission is None:
            return None
        if not request.completion and admission.start < request.cached:
            pairs = zip(donor.pages, request.pages, strict=True)
            copies = [(source[column], target[column]) for source, target in pairs]
            admission = admission._replace(
                start=request.cached, cached=request.cached, copies=copies
            )
        return admission._replace(routes=donor.routes)

    def _admit_after(self, prefix: Prefix, request: Request, lookahead: int) -> Admission | None:
        """Admits a request that goes on from a cached prefix, which may be empty."""
        self.states.release(self.states.share([prefix.state]))  # It is then the last to be taken.
        admission = self._admit(request, prefix.tables, lookahead)
        if admission is None:
            return None
        admission = admission._replace(routes=prefix.routes, restored=prefix.state)
        if request.filled_by != self._weights:
            return admission
        if not (prefix.branch and self.states.free):
            self.prefixes.add(request)
            return admission
        # Its last tokens are prefilled after all others', so nobody may find its pages yet.
        position, name = prefix.branch
        [self._branches[name]] = self.states.allocate(1)
        return admission._replace(saved=(position, self._branches[name]))

    def _admit(
        self,
        request: Request,
        tables: list[list[int]],
        lookahead: int,
        donor: Request | None = None,
    ) -> Admission | None:
        """Admits the first waiting request, if that leaves each running one a page for a group.

        `tables` are its own, or else the pages with which it is to begin.
        """
        shared = [] if request.pages else self.pages.share(list(itertools.chain(*tables)))
        needed = sum(self._lacking(request, tables, lookahead)) + len(self.running) * len(tables)
        needs_state = self._has_states and not request.state
        if needed > self.pages.free or needs_state > self.states.free:
            self.pages.release(reversed(shared))
            return None
        start, cached = request.cached - request.unfilled, 0
        if not request.pages:
            start = cached = len(tables[0]) * self._page_size
            # With the routes that older weights chose, its pages would suit no other request.
            is_replayed = len(request.routes) and request.filled_by != self._weights
            request.filled_by = object() if is_replayed else self._weights
        states = _place_for_states(request, donor, start)
        request.pages = tables
        self._extend(request, lookahead)
        if needs_state:
            [request.state] = self.states.allocate(1)
        request.unfilled = 0
        self.running[self.waiting.popleft()] = Slot(self._free_slots.pop())
        return Admission(request, start, donor, [], states, cached)

    def _extend(self, request: Request, lookahead: int) -> bool:
        """Lengthens its tables. In a window, a long prefill goes round a few pages."""
        lacking = self._lacking(request, request.pages, lookahead)
        if sum(lacking) > self.pages.free:
            return False
        columns = self._columns(request, lookahead)
        for table, count in zip(request.pages, lacking, strict=True):
            fresh = self.pages.allocate(count)
            again = itertools.islice(itertools.cycle(fresh), max(columns - len(table) - count, 0))
            table.extend(fresh + self.pages.share(list(again)))
        return True

    def _trim(self, request: Request) -> None:
        """Frees the pages that have left their windows."""
        for table, window in zip(request.pages, self._windows, strict=False):
            for column in reversed(range(self._first(request.cached - request.unfilled, window))):
                if table[column] == SPARE_PAGE:
                    break
                self.pages.release([table[column]])
                table[column] = SPARE_PAGE

    def _lacking(self, request: Request, tables: list[list[int]], lookahead: int) -> list[int]:
        """Returns the free pages that each table needs, for `lookahead` more tokens."""
        columns, pairs = self._columns(request, lookahead), zip(tables, self._windows, strict=True)
        return [self._distinct(max(columns - len(table), 0), window) for table, window in pairs]

    def _columns(self, request: Request, lookahead: int) -> int:
        tokens = request.cached + min(lookahead, request.remaining) + MOST_NEW
        return -(-tokens // self._page_size)

    def _distinct(self, columns: int, window: int | None) -> int:
        """Returns the pages for so many columns: no more than one launch reads and writes."""
        if window is None:
            return columns
        return min(columns, (window + self._reach + MOST_NEW) // self._page_size + 3)

    def _first(self, position: int, window: int | None) -> int:
        return first_column(position, window, self._page_size)

    def _first_query(self, request: Request) -> int:
        """Returns the first position that a request computes itself, if it has a donor."""
        return self._shared(request) * self._page_size if request.completion else request.cached

    def _shared(self, request: Request) -> int:
        """Returns the columns that hold only its prompt."""
        return (len(request.prompt) - 1) // self._page_size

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
        if request.pages and request.filled_by == self._weights:
            self.prefixes.add(request)
        for table in request.pages:  # Its end goes first, as fewer sequences share that.
            self.pages.release(reversed(table))
        self.states.release([request.state])
        request.pages, request.state = [], SPARE_STATE


def _reusable(request: Request) -> int:
    """Returns how many of a request's tokens may come from the prefix cache."""
    if request.recorded and request.records_cached and request.prompt_states is None:
        return 0
    if request.scores is not None:
        return len(request.prompt) - 1
    return request.cached - 1  # The prefill of the last gives the drafter its feature.


def _place_for_states(
    request: Request, donor: Request | None, start: int
) -> list[np.ndarray] | None:
    """Returns the list that gets the hidden states of a request's next prefill, if any does."""
    if not request.recorded:
        return None
    if request.prompt_states is None:
        request.prompt_states = donor.prompt_states if donor else []
        request.first_recorded = donor.first_recorded if donor else start
        return None if donor else request.prompt_states
    known = len(request.completion) - request.unfilled
    if not request.unfilled or known >= request.recorded:
        return None
    if request.pages:
        return request.later_states
    request.recorded = known  # This prefill starts further back, so its states would not follow on.
    return None
