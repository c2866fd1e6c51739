"""The engine's side on the device: it holds the cache, and queues programs without waiting."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jdelta.drafter import ngram
from jdelta.drafter.ngram import CONTEXT, NO_TOKEN
from jdelta.engine.decode import (
    BEFORE,
    EOS_IDS,
    SEGMENT,
    DecodeBatch,
    ProgramSpec,
    RowState,
    Segments,
    Weights,
    decode,
    prefill,
)
from jdelta.engine.kv_cache import SPARE_PAGE, CacheSpec, bucket, copy_pages
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, Request
from jdelta.engine.scheduler import Admission, Slot
from jdelta.engine.speculation import Speculator, Strategy
from jdelta.models import sampling, sharding
from jdelta.models.attention import PagedAttention
from jdelta.pallas.paged_reference import MOST_NEW

_NO_SLOT = np.iinfo(np.int32).max

_COPIES = 16  # Pages in one launch.
_LEAST_SLOTS = 256  # So that engines of different batch sizes share their programs.
# The two sizes of a prefill, in segments.
_PREFILLS_ON_CPU = (2, 16)
_PREFILLS = (8, 32)


class Segment(NamedTuple):
    request: Request
    start: int
    size: int  # Its real tokens.
    tokens: list[int]  # See `Segments.tokens`.


def _cut_segments(entries: Iterable[Admission]) -> Iterator[Segment]:
    """All that is still to be prefilled, in an order in which it can be."""
    for request, first, *_ in entries:
        tokens = [NO_TOKEN] * BEFORE + request.tokens()
        for start in range(first, request.cached, SEGMENT):
            count = min(request.cached - start, SEGMENT)
            yield Segment(request, start, count, tokens[start : start + BEFORE + count + 1])


def prefill_inputs(segments: Sequence[Segment], size: int, table_width: int) -> Segments:
    return Segments(
        table=_table([s.request.pages for s in segments], size, table_width, SPARE_PAGE),
        starts=_column([s.start for s in segments], size),
        counts=_column([s.size for s in segments], size),
        is_last=_column([s.start + s.size == s.request.cached for s in segments], size) == 1,
        tokens=_table([s.tokens for s in segments], size, BEFORE + SEGMENT + 1, NO_TOKEN),
    )


def decode_inputs(
    seats: Mapping[Request, Slot], size: int, table_width: int, page_size: int
) -> DecodeBatch:
    """The rows beyond the requests are new, and have ended."""
    requests = list(seats)
    padded = requests + requests[:1] * (size - len(requests))
    recent = [
        ([NO_TOKEN] * CONTEXT + request.tokens())[-CONTEXT:] if seat.is_new else []
        for request, seat in seats.items()
    ]
    return DecodeBatch(
        slots=_column([seat.slot for seat in seats.values()], size, _NO_SLOT),
        is_new=_column([seat.is_new for seat in seats.values()], size, 1) == 1,
        start=RowState(
            recent=_table(recent, size, CONTEXT, NO_TOKEN),
            lengths=_column([request.cached for request in requests], size),
            has_ended=np.arange(size) >= len(requests),
        ),
        table=_table([request.pages for request in requests], size, table_width, SPARE_PAGE),
        rooms=_column([len(request.pages) * page_size for request in requests], size),
        limits=_column([request.limit for request in requests], size),
        keys=np.stack([request.key for request in padded]),
        eos=_table([list(r.rules.eos)[:EOS_IDS] for r in requests], size, EOS_IDS, NO_TOKEN),
        how=sampling.stack([request.rules.sampling for request in padded]),
    )


def _column(values: Sequence[int], size: int, fill: int = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


def _table(rows: Sequence[Sequence[int]], size: int, width: int, fill: int) -> np.ndarray:
    table = np.full((size, width), fill, np.int32)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table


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
    seats: Mapping[Request, Slot]  # In the order of the rows.
    emitted: jax.Array
    states: jax.Array | None
    prompt_states: list[PromptStates]  # Of the prefills just before it.
    started: float | None  # None if its time would include a compilation or a prefill.


class Runner:
    def __init__(
        self, policy: Policy, speculation: Speculator, geometry: CacheSpec, max_batch: int
    ) -> None:
        self._policy = policy
        self._speculation = speculation
        self._geometry = geometry
        self._max_batch = max_batch
        self._attention = PagedAttention.on(policy.mesh, policy.config, policy.dtype)
        self._table_width = table_width(geometry)
        self._has_run: set[object] = set()
        self._pool: Any = None
        self._slots: RowState | None = None

    @property
    def has_pool(self) -> bool:
        return self._pool is not None

    def allocate(self, pages: int) -> None:
        """Makes the pool, or makes it larger."""
        if self._pool is None:
            everywhere = sharding.replicated_on(self._geometry.mesh)
            self._slots = jax.device_put(empty_slots(self._max_batch), everywhere)
        self._pool = self._geometry.allocate(pages, self._pool)

    def free(self) -> None:
        self._pool = None

    def launch(
        self,
        entries: Sequence[Admission],
        seats: Mapping[Request, Slot],
        rows: int,
        strategy: Strategy,
        recording: Recording | None,
    ) -> Launch:
        """Fills the pages of the requests that enter, and then decodes all that have seats."""
        setup = ProgramSpec(self._geometry, self._attention, recording)
        weights = Weights(self._policy.params, self._speculation.eagle)
        prompt_states = self._prefill(setup, weights, entries)
        self._copy([entry.copy for entry in entries if entry.copy])

        started = time.perf_counter()
        seats = dict(sorted(seats.items(), key=lambda item: not item[0].is_recording))
        batch = decode_inputs(seats, rows, self._table_width, self._geometry.page_size)
        found = decode(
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
        self, setup: ProgramSpec, weights: Weights, entries: Sequence[Admission]
    ) -> list[PromptStates]:
        small, large = _PREFILLS_ON_CPU if sharding.is_on_cpu(self._geometry.mesh) else _PREFILLS
        places = {entry.request: entry.states for entry in entries if entry.states is not None}
        segments = list(_cut_segments(entries))
        recorded = []
        while segments:
            size = large if len(segments) > large // 2 else small
            taken, segments = segments[:size], segments[size:]
            inputs = prefill_inputs(taken, size, self._table_width)
            self._pool, self._speculation.ngrams, states = prefill(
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
            padding = [(SPARE_PAGE, SPARE_PAGE)] * (_COPIES - len(some))
            sources, targets = np.array([*some, *padding], np.int32).T
            self._pool = copy_pages(self._geometry, self._pool, sources, targets)


def table_width(geometry: CacheSpec) -> int:
    """Enough for a whole context, so that no length changes a program."""
    return -(-(geometry.policy.max_position_embeddings + MOST_NEW) // geometry.page_size)


def empty_slots(max_batch: int) -> RowState:
    count = bucket(max_batch, _LEAST_SLOTS)
    return RowState(
        recent=np.zeros((count, ngram.CONTEXT), np.int32),
        lengths=np.zeros(count, np.int32),
        has_ended=np.ones(count, bool),
    )
