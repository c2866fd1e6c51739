"""The scheduler and the page manager, with no device."""

import collections
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import job
from jdelta.engine.request import Request
from jdelta.engine.scheduler import Scheduler


@given(
    lengths=st.lists(st.integers(1, 120), min_size=1, max_size=20),
    prompt=st.integers(1, 140),
    page_size=st.sampled_from([1, 7, 16]),
    spare=st.integers(0, 30),
    max_batch=st.integers(1, 9),
    windows=st.sampled_from([(None,), (9,), (None, 20, 20)]),
    states=st.integers(0, 4),
    pauses=st.lists(st.integers(0, 19), max_size=30),
)
def test_all_finish_and_no_page_is_lost_or_written_by_two(
    lengths, prompt, page_size, spare, max_batch, windows, states, pauses
):
    scheduler = Scheduler(max_batch, page_size, windows, bool(states), reach=8)
    scheduler.states.grow(states + 1)
    wanted = job.requests(lengths, prompt, 100)
    pages = max(scheduler.pages_for(request, request.limit) for request in wanted) + spare
    scheduler.pages.grow(pages + 1)
    scheduler.waiting.extend(wanted)
    while any(scheduler):
        request = wanted[pauses.pop() % len(wanted)] if pauses else next(iter(scheduler))
        if request in scheduler.paused:
            scheduler.resume(request)
        elif pauses and not request.finish_reason:
            scheduler.pause(request)
        scheduler.schedule(lookahead=8)
        assert scheduler.running or not scheduler.waiting
        held = [{page for table in request.pages for page in table} - {0} for request in scheduler]
        holders = collections.Counter(page for own in held for page in own)
        assert len(holders) + scheduler.pages.free == pages
        assert len({request.state for request in scheduler} - {0}) + scheduler.states.free == states
        slots = {slot.index for slot in scheduler.running.values()}
        assert len(slots) == len(scheduler.running) <= max_batch
        for request in list(scheduler.running):
            assert bool(request.state) == bool(states)
            for table, window in zip(request.pages, windows, strict=True):
                assert len(table) * page_size >= request.cached + min(8, request.remaining) + 32
                assert {holders[page] for page in table[request.cached // page_size :]} == {1}
                live = table[max(request.cached + 1 - (window or 1000), 0) // page_size :]
                assert len(set(live) - {0}) == len(live)
            count = min(8, request.remaining)
            request.extend([0] * count, [0.0] * count, np.arange(count))
            if request.finish_reason:
                scheduler.remove(request)
    assert [len(request.completion) for request in wanted] == lengths
    assert scheduler.pages.free == pages


@given(
    prompts=st.lists(st.tuples(st.integers(1, 90), st.integers(0, 2)), min_size=2, max_size=12),
    page_size=st.sampled_from([1, 7, 16]),
    spare=st.integers(0, 60),
    max_batch=st.integers(1, 5),
    windows=st.sampled_from([(None,), (9,), (None, 20, 20)]),
    states=st.integers(0, 5),
)
def test_every_page_and_state_that_is_read_holds_the_requests_own_tokens(
    prompts, page_size, spare, max_batch, windows, states
):
    """A stand-in for the device writes, at each position, all the tokens that led to it."""
    scheduler = Scheduler(max_batch, page_size, windows, bool(states), reach=8)
    scheduler.states.grow(states + 1)
    params = job.requests([1], 1, 100)[0].params
    wanted = [Request((*[7] * n, *[last] * 5), None, n + 25, params) for n, last in prompts]
    scheduler.pages.grow(max(scheduler.pages_for(x, x.limit) for x in wanted) + spare + 1)
    scheduler.waiting.extend(wanted)
    entries, held = {}, {}

    def run(request, start, end):
        tokens = request.tokens()
        for position in range(start, end):
            assert not (states and position) or held[request.state] == tokens[:position]
            held[request.state] = tokens[: position + 1]
            for group, (table, window) in enumerate(zip(request.pages, windows, strict=True)):
                entries[table[position // page_size], position % page_size] = (
                    group,
                    held[request.state],
                )
                for seen in range(max(position + 1 - (window or 1000), 0), position):
                    found = entries[table[seen // page_size], seen % page_size]
                    assert found == (group, tokens[: seen + 1])

    while any(scheduler):
        entered = scheduler.schedule(lookahead=8)
        savers = [(x.request, *x.saved) for x in entered if x.saved]
        held |= {x.request.state: held[x.restored] for x in entered if x.restored}
        for x in entered:
            run(x.request, x.start, x.saved[0] if x.saved else x.request.cached)
        held |= {state: held[request.state] for request, _, state in savers}
        for request, position, _ in savers:
            run(request, position, request.cached)
        for x in entered:
            for (source, target), place in itertools.product(x.copies, range(page_size)):
                entries[target, place] = entries.get((source, place))
            if x.donor and states:
                held[x.request.state] = held[x.donor.state]
        for request in list(scheduler.running):
            start, count = request.cached, min(8, request.remaining)
            request.extend([7] * count, [0.0] * count, np.arange(count))
            run(request, start, request.cached)
            if request.finish_reason:
                scheduler.remove(request)
    assert scheduler.pages.free == len(scheduler.pages) - 1
    assert scheduler.states.free == states


def test_the_oldest_go_first_and_the_youngest_lose_their_pages():
    scheduler, wanted = Scheduler(4, 64), job.requests([200] * 4, 1, 100)
    oldest, older, younger, youngest = wanted
    scheduler.pages.grow(8)
    scheduler.waiting.extend(wanted)
    scheduler.schedule(lookahead=8)
    for request in (older, youngest, younger):
        scheduler.pause(request)
    for request in (older, younger):
        request.give([0] * 190 if request is older else [0] * 100)
        scheduler.resume(request)
    scheduler.schedule(lookahead=8)
    assert (list(scheduler.running), list(scheduler.waiting)) == ([oldest, older], [younger])
    assert (len(younger.pages[0]), youngest.pages) == (1, [])
