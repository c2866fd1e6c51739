"""The model runner: it holds the KV cache, makes the programs' inputs, and queues the programs."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.drafter.proposers import NGRAM_CONTEXT, NO_TOKEN
from jdelta.engine.decode import (
    EOS_IDS,
    LOOKBACK,
    SEGMENT,
    DecodeBatch,
    Recorded,
    RowState,
    Segments,
    decode,
    decode_with_fused_sums,
    prefill,
)
from jdelta.engine.forward import ProgramSpec, Weights
from jdelta.engine.kv_cache import SPARE_PAGE, CacheSpec, bucket, copy_entries
from jdelta.engine.platform import platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.recurrent import has_step_kernel
from jdelta.engine.request import Recording, Request
from jdelta.engine.scheduler import Admission, Slot
from jdelta.engine.speculation import Speculator, Strategy
from jdelta.models import sampling, sharding
from jdelta.models.attention import PagedAttention
from jdelta.models.decoder import Decoder
from jdelta.models.layers import NO_EXPERT
from jdelta.models.spec import Params
from jdelta.pallas.paged_reference import MOST_NEW

_NO_SLOT = np.iinfo(np.int32).max
_COPIES = 16  # Pages or states that one launch copies.
_SEEN_ROWS = 16  # Slots whose seen tokens one launch sets.
_SCORED = 8  # Segments whose logits exist at once: as many as in a step of 256 rows.
_LEAST_SLOTS = 256  # So that engines of different batch sizes share their programs.


class Segment(NamedTuple):
    """Up to `SEGMENT` tokens of one request: a row of a prefill."""

    request: Request
    start: int
    size: int  # Its real tokens.
    tokens: list[int]  # See `Segments.tokens`.


def _cut_segments(admissions: Iterable[Admission]) -> Iterator[Segment]:
    """Yields all that is still to be prefilled, each segment after those that it attends to."""
    for request, first, *_ in admissions:
        tokens = [NO_TOKEN] * LOOKBACK + request.tokens()
        for start in range(first, request.cached, SEGMENT):
            count = min(request.cached - start, SEGMENT)
            yield Segment(request, start, count, tokens[start : start + LOOKBACK + count + 1])


def table_width(cache_spec: CacheSpec) -> int:
    """Returns the columns of a page table: a whole context's, so no length changes a program."""
    return -(-(cache_spec.policy.max_position_embeddings + MOST_NEW) // cache_spec.page_size)


def empty_slots(max_batch: int) -> RowState:
    """Returns the state of slots that hold no request."""
    count = bucket(max_batch, _LEAST_SLOTS)
    recent, lengths = np.zeros((count, NGRAM_CONTEXT), np.int32), np.zeros(count, np.int32)
    return RowState(recent, lengths, has_ended=np.ones(count, bool))


def prefill_inputs(segments: Sequence[Segment], size: int, cache_spec: CacheSpec) -> Segments:
    """Returns the arrays for a prefill of `size` segments, padded with empty ones."""
    routes = None
    if (blank := cache_spec.policy.blank_routes(SEGMENT)).size:
        routes = np.full((size, *blank.shape), NO_EXPERT, np.int16)
        for row, (request, start, count, _) in zip(routes, segments, strict=False):
            if start < request.routed:
                known = request.routes()[start : start + count]
                row[: len(known)] = known
    return Segments(
        table=_page_tables([s.request for s in segments], size, cache_spec),
        states=_column([s.request.state for s in segments], size),
        routes=routes,
        starts=_column([s.start for s in segments], size),
        counts=_column([s.size for s in segments], size),
        is_last=_column([s.start + s.size == s.request.cached for s in segments], size) == 1,
        tokens=_table([s.tokens for s in segments], size, LOOKBACK + SEGMENT + 1, NO_TOKEN),
    )


def decode_inputs(slots: Mapping[Request, Slot], size: int, cache_spec: CacheSpec) -> DecodeBatch:
    """Returns a batch of `size` rows. Those beyond the requests are new, and have ended."""
    requests = list(slots)
    padded = requests + requests[:1] * (size - len(requests))
    recent = [
        ([NO_TOKEN] * NGRAM_CONTEXT + request.tokens())[-NGRAM_CONTEXT:] if slot.is_new else []
        for request, slot in slots.items()
    ]
    return DecodeBatch(
        slots=_column([slot.index for slot in slots.values()], size, _NO_SLOT),
        is_new=_column([slot.is_new for slot in slots.values()], size, 1) == 1,
        start=RowState(
            recent=_table(recent, size, NGRAM_CONTEXT, NO_TOKEN),
            lengths=_column([request.cached for request in requests], size),
            has_ended=np.arange(size) >= len(requests),
        ),
        table=_page_tables(requests, size, cache_spec),
        states=_column([request.state for request in requests], size),
        capacities=_column([len(r.pages[0]) * cache_spec.page_size for r in requests], size),
        limits=_column([request.limit for request in requests], size),
        keys=np.stack([request.key for request in padded]),
        eos=_table([device_eos(r) for r in requests], size, EOS_IDS, NO_TOKEN),
        sampling=sampling.stack([request.params.sampling for request in padded]),
    )


def device_eos(request: Request) -> list[int]:
    """Returns the tokens at which the device itself stops a request."""
    return list(request.params.eos)[:EOS_IDS]


def _page_tables(requests: Sequence[Request], size: int, cache_spec: CacheSpec) -> np.ndarray:
    groups, tables = len(cache_spec.groups.windows), [x for r in requests for x in r.pages]
    return _table(tables, size * groups, table_width(cache_spec), SPARE_PAGE).reshape(
        size, groups, -1
    )


def _column(values: Sequence[int], size: int, fill: int = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


def _table(rows: Sequence[Sequence[int]], size: int, width: int, fill: int) -> np.ndarray:
    table = np.full((size, width), fill, np.int32)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table


@functools.partial(jax.jit, static_argnames="spec", donate_argnames="seen")
def _set_seen(spec: ProgramSpec, seen: jax.Array, slots: jax.Array, packed: jax.Array) -> jax.Array:
    """Replaces some rows of bool[slots, vocab] with the bits of uint8[rows, vocab / 8]."""
    rows = jnp.unpackbits(packed, axis=1, count=seen.shape[1]).astype(bool)
    return spec.replicated(seen.at[slots].set(rows, mode="drop"))


@functools.partial(jax.jit, static_argnames="spec")
def score(
    spec: ProgramSpec, params: Params, states: jax.Array, tokens: jax.Array, temperatures: jax.Array
) -> jax.Array:
    """Returns the log-probabilities of a prefill's next tokens: float32[segments, SEGMENT].

    Args:
        states: [segments, SEGMENT, width], after the final norm.
        tokens: int32[segments, SEGMENT]: the token that follows each.
        temperatures: float32[segments]
    """

    def score_part(part: tuple[jax.Array, ...]) -> jax.Array:
        logits = Decoder(spec.cache.policy, params).logits(part[0])
        return sampling.token_logprobs(logits, *part[1:])

    inputs = states, jnp.maximum(tokens, 0), temperatures[:, None, None]
    parts = tuple(x.reshape(-1, min(len(x), _SCORED), *x.shape[1:]) for x in inputs)
    return spec.replicated(jax.lax.map(score_part, parts).reshape(tokens.shape))


# Waits for some of a prefill's outputs, and gives them to their requests. They are called in order.
Delivery = Callable[[], None]


def _deliver_values(values: jax.Array, targets: list[tuple[list[np.ndarray], int, slice]]) -> None:
    """Adds a part of a segment's hidden states or scores to each target's list, but only once."""
    on_host = np.asarray(values)
    for runs, segment, part in targets:
        runs.append(on_host[segment, part].copy())
    targets.clear()


def _deliver_routes(routes: jax.Array, segments: Sequence[Segment]) -> None:
    for (request, start, count, _), row in zip(segments, np.asarray(routes), strict=False):
        request.note_routes(start, row[:count])


def _inherit_routes(request: Request, donor: Request, count: int) -> None:
    if donor.routed:
        request.note_routes(0, donor.routes()[:count])


@dataclasses.dataclass
class Launch:
    """Steps that have been queued, and their results on the way to the host."""

    strategy: Strategy
    version: int | None  # The weights' version.
    program: object  # Equal for launches of one compilation.
    slots: Mapping[Request, Slot]  # The rows' requests, in order.
    output: jax.Array
    recorded: Recorded
    prefilled: list[Delivery]  # The outputs of the prefills just before it.
    started: float | None  # None if its time would include a compilation or a prefill.


class Runner:
    """Holds the engine's state on the device, and queues programs on it without waiting."""

    def __init__(
        self, policy: Policy, speculator: Speculator, cache_spec: CacheSpec, max_batch: int
    ) -> None:
        self._policy = policy
        self._speculator = speculator
        self._max_batch = max_batch
        attention = PagedAttention.on(policy.mesh, policy.config, policy.dtype)
        self._spec = ProgramSpec(
            cache_spec,
            attention,
            policy.matmuls,
            platform_of(policy.mesh),
            recording=None,
            has_step_kernel=has_step_kernel(policy.mesh, policy.config),
        )
        self._has_run: set[object] = set()
        self._cache: Any = None
        self._slot_states: Any = None
        self._seen: Any = None  # See `DecodeState`. The first repetition penalty makes it.

    @property
    def has_cache(self) -> bool:
        return self._cache is not None

    def allocate(self, pages: int, states: int) -> None:
        """Makes the cache, or makes it larger."""
        if self._cache is None:
            everywhere = sharding.replicated_on(self._policy.mesh)
            self._slot_states = jax.device_put(empty_slots(self._max_batch), everywhere)
        self._cache = self._spec.cache.allocate(pages, states, self._cache)

    def free(self) -> None:
        self._cache = self._seen = None

    def prefill(
        self,
        admissions: Sequence[Admission],
        recording: Recording | None,
        before_each: Callable[[], None],
    ) -> list[Delivery]:
        """Queues what fills the admitted requests' pages, and returns the outputs they ask for."""
        small, large = self._spec.platform.prefill_sizes
        final_states = Recording((self._policy.config.num_layers,), self._max_batch)
        state_lists = {x.request: x.states for x in admissions if x.states is not None}
        matmuls = dataclasses.replace(self._spec.matmuls, fuses_sums=False)  # It has many tokens.
        outputs = []
        for is_scored, run in itertools.groupby(admissions, lambda x: x.request.scores is not None):
            spec = self._spec._replace(
                matmuls=matmuls, recording=final_states if is_scored else recording
            )
            segments = _cut_segments(run)
            while taken := list(itertools.islice(segments, large)):
                size = large if len(taken) > large // 2 else small
                for first in range(0, len(taken), size):
                    before_each()
                    outputs += self._prefill(spec, taken[first : first + size], size, state_lists)
        followers = [(x.request, x.donor, x.start) for x in admissions if x.donor]
        self._copy([pair for admission in admissions for pair in admission.copies], False)
        self._copy([(donor.state, own.state) for own, donor, _ in followers if own.state], True)
        if not self._policy.config.routed_layers:
            return outputs
        # A follower's own routes go on from its donor's, which may be among these very outputs.
        # So they are delivered again after it has those, which changes nothing for the others.
        inherited = [functools.partial(_inherit_routes, *follower) for follower in followers]
        return [*outputs, *inherited, *outputs]

    def launch(
        self,
        slots: Mapping[Request, Slot],
        rows: int,
        strategy: Strategy,
        recording: Recording | None,
        prefilled: list[Delivery] | None,
    ) -> Launch:
        """Queues steps for all that have slots. `prefilled` is None if none has just entered."""
        spec = self._spec._replace(recording=recording)
        weights = Weights(self._policy.params, self._speculator.eagle)
        started = time.perf_counter()
        slots = dict(sorted(slots.items(), key=lambda item: not item[0].is_recording))
        batch = decode_inputs(slots, rows, self._spec.cache)
        held = self._cache, self._slot_states, self._speculator.ngrams
        seen = None if batch.sampling.repetition_penalty is None else self._seen_tokens(slots)
        steps = decode_with_fused_sums if spec.matmuls.compiler_options else decode
        state, output, recorded = steps(spec, strategy, weights, *held, batch, seen)
        self._cache, self._slot_states, self._speculator.ngrams, seen = state
        if seen is not None:
            self._seen = seen
        for slot in slots.values():
            slot.is_new = False
        if not any(request.is_recording for request in slots):
            recorded = recorded._replace(states=None)
        jax.copy_to_host_async((output, recorded))

        sizes = tuple(map(len, jax.tree.leaves((self._cache.layers[0], self._cache.recurrent[:1]))))
        program = strategy, rows, recording, jax.tree.structure(batch.sampling), sizes
        is_timed = program in self._has_run and prefilled is None
        self._has_run.add(program)
        return Launch(
            strategy=strategy,
            version=self._policy.version,
            program=program,
            slots=slots,
            output=output,
            recorded=recorded,
            prefilled=prefilled or [],
            started=started if is_timed else None,
        )

    def _prefill(
        self,
        spec: ProgramSpec,
        segments: list[Segment],
        size: int,
        state_lists: Mapping[Request, list[np.ndarray]],
    ) -> list[Delivery]:
        """Queues one prefill, of segments that are all scored or all not. Returns any output."""
        weights = Weights(self._policy.params, self._speculator.eagle)
        inputs = prefill_inputs(segments, size, self._spec.cache)
        outputs = prefill(spec, weights, self._cache, self._speculator.ngrams, inputs)
        self._cache, self._speculator.ngrams, (values, routes) = outputs
        self._policy.progress += 1
        deliveries: list[Delivery] = []
        if routes is not None:
            routes.copy_to_host_async()
            deliveries.append(functools.partial(_deliver_routes, routes, segments))
        targets = []
        for index, (request, start, count, _) in enumerate(segments):
            first_scored = max(len(request.prompt) - 1 - start, 0)
            if request in state_lists:
                targets.append((state_lists[request], index, slice(count)))
            elif request.scores is not None and first_scored < count:
                targets.append((request.scores, index, slice(first_scored, count)))
        if not targets:
            return deliveries
        if segments[0].request.scores is not None:
            temperatures = np.ones(size, np.float32)
            temperatures[: len(segments)] = [
                x.request.params.sampling.temperature for x in segments
            ]
            following = inputs.tokens[:, LOOKBACK + 1 :]
            values = score(spec, weights.policy, values, following, temperatures)
        values.copy_to_host_async()
        return [*deliveries, functools.partial(_deliver_values, values, targets)]

    def _seen_tokens(self, slots: Mapping[Request, Slot]) -> jax.Array:
        """Returns each slot's seen tokens. The host sends a request's only when it enters."""
        vocab = self._policy.config.vocab_size
        if self._seen is None:
            everywhere = sharding.replicated_on(self._policy.mesh)
            self._seen = jnp.zeros((len(self._slot_states.lengths), vocab), bool, device=everywhere)
        new = [r for r in slots if slots[r].is_new and r.params.sampling.repetition_penalty]
        for first in range(0, len(new), _SEEN_ROWS):
            some = new[first : first + _SEEN_ROWS]
            rows = np.zeros((_SEEN_ROWS, vocab), bool)
            for row, request in zip(rows, some, strict=False):
                row[request.tokens()] = True
            indices = _column([slots[request].index for request in some], _SEEN_ROWS, _NO_SLOT)
            self._seen = _set_seen(self._spec, self._seen, indices, np.packbits(rows, axis=1))
        return self._seen

    def _copy(self, pairs: Sequence[tuple[int, int]], are_states: bool) -> None:
        for first in range(0, len(pairs), _COPIES):
            some = pairs[first : first + _COPIES]
            padding = [(SPARE_PAGE, SPARE_PAGE)] * (_COPIES - len(some))
            sources, targets = np.array([*some, *padding], np.int32).T
            self._cache = copy_entries(self._spec.cache, self._cache, sources, targets, are_states)
