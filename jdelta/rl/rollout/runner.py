"""The engine's side on the device: it holds the pool, and queues programs without waiting."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jdelta.drafter import ngram
from jdelta.models import layout, paged
from jdelta.pallas.paged_reference import MOST_NEW
from jdelta.rl.rollout import batches, cache, prefill, steps
from jdelta.rl.rollout.cache import Geometry
from jdelta.rl.rollout.pages import SPARE
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.programs import Setup, Weights
from jdelta.rl.rollout.requests import Recording, Request
from jdelta.rl.rollout.scheduler import Entry, Seat
from jdelta.rl.rollout.speculation import Speculation
from jdelta.rl.rollout.steps import Progress
from jdelta.rl.rollout.strategies import Strategy

_COPIES = 16  # Pages in one launch.
_LEAST_SLOTS = 256  # So that engines of different batch sizes share their programs.
# The two sizes of a prefill, in segments.
_PREFILLS_ON_CPU = (2, 16)
_PREFILLS = (8, 32)


class PromptStates(NamedTuple):
    """A prefill's recorded states, on their way to the host."""

    states: jax.Array
    takers: list[tuple[list[np.ndarray], int, int]]  # A list to add to, a segment, and a count.

    def deliver(self) -> None:
        states = np.asarray(self.states)
        for runs, segment, count in self.takers:
            runs.append(states[segment, :count].copy())


@dataclasses.dataclass
class Launch:
    """Steps that have been queued, and their results on the way to the host."""

    strategy: Strategy
    version: int | None  # Of the weights.
    program: object  # Equal for launches of one compilation.
    seats: Mapping[Request, Seat]  # In the order of the rows.
    emitted: jax.Array
    states: jax.Array | None
    prompt_states: list[PromptStates]  # Of the prefills just before it.
    started: float | None  # None if its time would include a compilation or a prefill.


class Runner:
    def __init__(
        self, policy: Policy, speculation: Speculation, geometry: Geometry, max_batch: int
    ) -> None:
        self._policy = policy
        self._speculation = speculation
        self._geometry = geometry
        self._max_batch = max_batch
        self._attention = paged.Attention.on(policy.mesh, policy.config, policy.dtype)
        self._table_width = table_width(geometry)
        self._has_run: set[object] = set()
        self._pool: Any = None
        self._slots: Progress | None = None

    @property
    def has_pool(self) -> bool:
        return self._pool is not None

    def allocate(self, pages: int) -> None:
        """Makes the pool, or makes it larger."""
        if self._pool is None:
            everywhere = layout.everywhere(self._geometry.mesh)
            self._slots = jax.device_put(empty_slots(self._max_batch), everywhere)
        self._pool = self._geometry.allocate(pages, self._pool)

    def free(self) -> None:
        self._pool = None

    def launch(
        self,
        entries: Sequence[Entry],
        seats: Mapping[Request, Seat],
        rows: int,
        strategy: Strategy,
        recording: Recording | None,
    ) -> Launch:
        """Fills the pages of the requests that enter, and then decodes all that have seats."""
        setup = Setup(self._geometry, self._attention, recording)
        weights = Weights(self._policy.params, self._speculation.eagle)
        prompt_states = self._prefill(setup, weights, entries)
        self._copy([entry.copy for entry in entries if entry.copy])

        started = time.perf_counter()
        seats = dict(sorted(seats.items(), key=lambda item: not item[0].is_recording))
        batch = batches.for_decode(seats, rows, self._table_width, self._geometry.page_size)
        found = steps.decode(
            setup, strategy, weights, self._pool, self._slots, self._speculation.ngrams, batch
        )
        self._pool, self._slots, self._speculation.ngrams, emitted, states = found
        for seat in seats.values():
            seat.is_new = False
        emitted.copy_to_host_async()
        is_wanted = any(request.is_recording for request in seats)
        if is_wanted:
            states.copy_to_host_async()

        how, pages = batch.how, len(self._pool.layers[0].keys)
        program = strategy, rows, recording, how.has_top_k, how.has_top_p, pages
        is_timed = program in self._has_run and not entries
        self._has_run.add(program)
        return Launch(
            strategy=strategy,
            version=self._policy.version,
            program=program,
            seats=seats,
            emitted=emitted,
            states=states if is_wanted else None,
            prompt_states=prompt_states,
            started=started if is_timed else None,
        )

    def _prefill(
        self, setup: Setup, weights: Weights, entries: Sequence[Entry]
    ) -> list[PromptStates]:
        small, large = _PREFILLS_ON_CPU if layout.is_on_cpu(self._geometry.mesh) else _PREFILLS
        places = {entry.request: entry.states for entry in entries if entry.states is not None}
        segments = list(batches.cut(entries))
        recorded = []
        while segments:
            size = large if len(segments) > large // 2 else small
            taken, segments = segments[:size], segments[size:]
            inputs = batches.for_prefill(taken, size, self._table_width)
            self._pool, self._speculation.ngrams, states = prefill.prefill(
                setup, weights, self._pool, self._speculation.ngrams, inputs
            )
            self._policy.pulse += 1
            takers = [
                (places[segment.request], index, segment.size)
                for index, segment in enumerate(taken)
                if segment.request in places
            ]
            if takers:
                states.copy_to_host_async()
                recorded.append(PromptStates(states, takers))
        return recorded

    def _copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        for first in range(0, len(pairs), _COPIES):
            some = pairs[first : first + _COPIES]
            padding = [(SPARE, SPARE)] * (_COPIES - len(some))
            sources, targets = np.array([*some, *padding], np.int32).T
            self._pool = cache.copy_pages(self._geometry, self._pool, sources, targets)


def table_width(geometry: Geometry) -> int:
    """Enough for a whole context, so that no length changes a program."""
    return -(-(geometry.policy.context + MOST_NEW) // geometry.page_size)


def empty_slots(max_batch: int) -> Progress:
    count = batches.bucket(max_batch, _LEAST_SLOTS)
    return Progress(
        recent=np.zeros((count, ngram.CONTEXT), np.int32),
        lengths=np.zeros(count, np.int32),
        has_ended=np.ones(count, bool),
    )
