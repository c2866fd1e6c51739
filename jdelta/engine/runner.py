"""The model runner: it holds the KV cache, and compiles and queues the programs."""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.engine.compiler import abstract
from jdelta.engine.decode import (
    LOOKBACK,
    Recorded,
    compile_decode,
    compile_prefill,
    decode,
    decode_with_fused_sums,
    prefill,
)
from jdelta.engine.forward import ProgramSpec, Weights
from jdelta.engine.inputs import (
    NO_SLOT,
    Segment,
    column,
    cut_segments,
    decode_inputs,
    empty_slots,
    prefill_inputs,
)
from jdelta.engine.kv_cache import SPARE_PAGE, CacheSpec, copy_entries
from jdelta.engine.platform import platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.recurrent import has_step_kernel
from jdelta.engine.request import Recording, Request
from jdelta.engine.scheduler import Admission, Slot
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import Program
from jdelta.models import sampling, sharding
from jdelta.models.attention import PagedAttention
from jdelta.models.decoder import Decoder
from jdelta.models.spec import Params

_COPIES = 16  # Pages or states that one launch copies.
_SEEN_ROWS = 16  # Slots whose seen tokens one launch sets.
_SCORED = 8  # Segments whose logits exist at once: as many as in a step of 256 rows.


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
_Routes = tuple[jax.Array, Sequence[Segment]]  # Those of one prefill, and its segments.


def _deliver_values(values: jax.Array, targets: list[tuple[list[np.ndarray], int, slice]]) -> None:
    """Adds a part of a segment's hidden states or scores to each target's list, but only once."""
    on_host = np.asarray(values)
    for runs, segment, part in targets:
        runs.append(on_host[segment, part].copy())
    targets.clear()


def _deliveries(
    values: jax.Array, segments: Sequence[Segment], state_lists: Mapping[Request, list[np.ndarray]]
) -> list[Delivery]:
    """Returns the delivery of a prefill's hidden states or scores, if any request wants them."""
    targets = []
    for index, (request, start, count, _) in enumerate(segments):
        first_scored = max(len(request.prompt) - 1 - start, 0)
        if request in state_lists:
            targets.append((state_lists[request], index, slice(count)))
        elif request.scores is not None and first_scored < count:
            targets.append((request.scores, index, slice(first_scored, count)))
    if not targets:
        return []
    values.copy_to_host_async()
    return [functools.partial(_deliver_values, values, targets)]


def _deliver_routes(admissions: Sequence[Admission], outputs: Sequence[_Routes]) -> None:
    """Gives each request its routes. It begins with those of one that entered before it."""
    own = collections.defaultdict(list)
    for routes, segments in outputs:
        for (request, start, count, _), row in zip(segments, np.asarray(routes), strict=False):
            own[request].append((start, row[:count]))
    for admission in admissions:
        log = admission.request.routes
        if admission.routes:
            log.add(0, admission.routes.array()[: admission.start])
        for start, run in own[admission.request]:
            log.add(start, run)


@dataclasses.dataclass
class Launch:
    """Steps that have been queued, and their results on the way to the host."""

    program: Program
    version: int | None  # The weights' version.
    slots: Mapping[Request, Slot]  # The rows' requests, in order.
    output: jax.Array
    recorded: Recorded
    prefilled: list[Delivery]  # The outputs of the prefills just before it.
    started: float | None  # None if its time would include a compilation or a prefill.


class _Kind(NamedTuple):
    """What sets one engine's programs apart, beside a decoding `Program` or a prefill's size."""

    recording: Recording | None
    cache_sizes: tuple[int, ...]
    has_ngrams: bool
    precision: object
    filters: tuple[bool, ...] = ()  # Whether a batch has top-k, top-p and min-p. Not for a prefill.
    has_penalty: bool = False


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
        self._compiler = speculator.compiler
        self._last_key: object = None  # The latest launch's.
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
        state_lists = {x.request: x.states for x in admissions if x.states is not None}
        outputs: list[Delivery] = []
        routes: list[_Routes] = []

        def run(parts: Iterable[tuple[Request, int, int]]) -> None:
            segments = itertools.chain.from_iterable(itertools.starmap(cut_segments, parts))
            for spec, batch, size in self._batches(segments, recording):
                before_each()
                values, own_routes = self._prefill(spec, batch, size)
                outputs.extend(_deliveries(values, batch, state_lists))
                if own_routes is not None:
                    own_routes.copy_to_host_async()
                    routes.append((own_routes, batch))

        savers = [(x.request, *x.saved) for x in admissions if x.saved]
        self._copy([(x.restored, x.request.state) for x in admissions if x.restored], True)
        run((x.request, x.start, x.saved[0] if x.saved else x.request.cached) for x in admissions)
        self._copy([(request.state, state) for request, _, state in savers], True)
        run((request, position, request.cached) for request, position, _ in savers)
        self._copy([pair for admission in admissions for pair in admission.copies], False)
        followers = [(x.donor.state, x.request.state) for x in admissions if x.donor]
        self._copy([pair for pair in followers if all(pair)], True)
        if self._policy.config.routed_layers:
            outputs.append(functools.partial(_deliver_routes, admissions, routes))
        return outputs

    def ready(self, requests: Iterable[Request], recording: Recording | None) -> set[Program]:
        """Returns the programs that could decode these requests without compiling."""
        kind = self._decoding_kind(requests, recording)
        return {program for of, program in self._compiler.ready if of == kind}

    def compile_ahead(
        self, slots: Mapping[Request, Slot], program: Program, recording: Recording | None
    ) -> None:
        """Begins to compile a program for such requests, unless another is being compiled."""
        key = self._decoding_kind(slots, recording), program
        if not (self._compiler.is_busy or key in self._compiler.ready):
            arguments = self._decode_arguments(slots, program, recording, abstract)
            self._compiler.start(
                key, functools.partial(compile_decode, *arguments), bool(program.strategy.drafter)
            )

    def launch(
        self,
        slots: Mapping[Request, Slot],
        program: Program,
        recording: Recording | None,
        prefilled: list[Delivery] | None,
    ) -> Launch:
        """Queues steps for as many as fit. `prefilled` is None if none has just entered."""
        started = time.perf_counter()
        slots = dict(sorted(slots.items(), key=lambda item: not item[0].is_recording))
        key = self._decoding_kind(slots, recording), program
        is_slowed = self._compiler.is_busy and self._spec.platform.computes_on_host
        is_timed = key == self._last_key and prefilled is None and not is_slowed
        self._last_key = key
        if key[0].has_penalty:
            self._update_seen(slots)
        steps = decode_with_fused_sums if self._spec.matmuls.compiler_options else decode
        with self._compiler.calling(key):
            state, output, recorded = steps(*self._decode_arguments(slots, program, recording))
        self._cache, self._slot_states, self._speculator.ngrams, seen = state
        if seen is not None:
            self._seen = seen
        slots = dict(itertools.islice(slots.items(), program.rows))
        for slot in slots.values():
            slot.is_new = False
        if not any(request.is_recording for request in slots):
            recorded = recorded._replace(states=None)
        jax.copy_to_host_async((output, recorded))
        return Launch(
            program=program,
            version=self._policy.version,
            slots=slots,
            output=output,
            recorded=recorded,
            prefilled=prefilled or [],
            started=started if is_timed else None,
        )

    def _decode_arguments(
        self,
        slots: Mapping[Request, Slot],
        program: Program,
        recording: Recording | None,
        convert: Callable[[Any], Any] = lambda arrays: arrays,
    ) -> tuple[Any, ...]:
        spec = self._spec._replace(recording=recording)
        weights = Weights(self._policy.params, self._speculator.eagle)
        batch = decode_inputs(slots, program.rows, spec.cache)
        seen = None if batch.sampling.repetition_penalty is None else self._seen_tokens()
        arrays = weights, self._cache, self._slot_states, self._speculator.ngrams, batch, seen
        return spec, program.strategy, *convert(arrays)

    def _decoding_kind(self, requests: Iterable[Request], recording: Recording | None) -> _Kind:
        settings = list({id(x.params): x.params.sampling for x in requests}.values())
        stacked = sampling.stack(settings)
        filters = stacked.has_top_k, stacked.has_top_p, stacked.min_p is not None
        has_penalty = stacked.repetition_penalty is not None
        return self._kind(recording)._replace(filters=filters, has_penalty=has_penalty)

    def _kind(self, recording: Recording | None) -> _Kind:
        sizes = tuple(map(len, jax.tree.leaves((self._cache.layers[0], self._cache.recurrent[:1]))))
        has_ngrams = self._speculator.ngrams is not None
        return _Kind(recording, sizes, has_ngrams, jax.default_matmul_precision.value)

    def _batches(
        self, segments: Iterable[Segment], recording: Recording | None
    ) -> Iterator[tuple[ProgramSpec, list[Segment], int]]:
        """Yields each prefill's program, segments and size. All of one are scored, or none are."""
        small, large = self._spec.platform.prefill_sizes
        final_states = Recording((self._policy.config.num_layers,), self._max_batch)
        matmuls = dataclasses.replace(self._spec.matmuls, fuses_sums=False)  # It has many tokens.
        for is_scored, run in itertools.groupby(segments, lambda x: x.request.scores is not None):
            spec = self._spec._replace(
                matmuls=matmuls, recording=final_states if is_scored else recording
            )
            while taken := list(itertools.islice(run, large)):
                size = self._prefill_size(spec, large if len(taken) > large // 2 else small)
                for first in range(0, len(taken), size):
                    yield spec, taken[first : first + size], size

    def _prefill_size(self, spec: ProgramSpec, best: int) -> int:
        """Returns `best`, or while that compiles the other size, if timing may decide shapes."""
        kind = self._kind(spec.recording)
        ready = [x for x in spec.platform.prefill_sizes if (kind, x) in self._compiler.ready]
        if best in ready or not (ready and kind.has_ngrams):
            return best
        if not self._compiler.is_busy:
            weights = Weights(self._policy.params, self._speculator.eagle)
            inputs = prefill_inputs([], best, spec.cache)
            arrays = abstract((weights, self._cache, self._speculator.ngrams, inputs))
            self._compiler.start((kind, best), functools.partial(compile_prefill, spec, *arrays))
        return ready[0]

    def _prefill(self, spec: ProgramSpec, segments: list[Segment], size: int) -> Recorded:
        """Queues one prefill. For scored segments, log-probabilities take the states' place."""
        weights = Weights(self._policy.params, self._speculator.eagle)
        inputs = prefill_inputs(segments, size, self._spec.cache)
        with self._compiler.calling((self._kind(spec.recording), size)):
            outputs = prefill(spec, weights, self._cache, self._speculator.ngrams, inputs)
        self._cache, self._speculator.ngrams, (values, routes) = outputs
        self._policy.progress += 1
        is_scored = segments[0].request.scores is not None
        if is_scored and any(x.start + x.size >= len(x.request.prompt) for x in segments):
            temperatures = np.ones(size, np.float32)
            temperatures[: len(segments)] = [
                x.request.params.sampling.temperature for x in segments
            ]
            following = inputs.tokens[:, LOOKBACK + 1 :]
            values = score(spec, weights.policy, values, following, temperatures)
        return Recorded(values, routes)

    def _seen_tokens(self) -> jax.Array:
        if self._seen is None:
            shape = len(self._slot_states.lengths), self._policy.config.vocab_size
            self._seen = jnp.zeros(shape, bool, device=sharding.replicated_on(self._policy.mesh))
        return self._seen

    def _update_seen(self, slots: Mapping[Request, Slot]) -> None:
        """Sends the seen tokens of requests that have just entered."""
        vocab = self._policy.config.vocab_size
        new = [r for r in slots if slots[r].is_new and r.params.sampling.repetition_penalty]
        for first in range(0, len(new), _SEEN_ROWS):
            some = new[first : first + _SEEN_ROWS]
            rows = np.zeros((_SEEN_ROWS, vocab), bool)
            for row, request in zip(rows, some, strict=False):
                row[request.tokens()] = True
            indices = column([slots[request].index for request in some], _SEEN_ROWS, NO_SLOT)
            self._seen = _set_seen(self._spec, self._seen_tokens(), indices, np.packbits(rows, 1))

    def _copy(self, pairs: Sequence[tuple[int, int]], are_states: bool) -> None:
        for first in range(0, len(pairs), _COPIES):
            some = pairs[first : first + _COPIES]
            padding = [(SPARE_PAGE, SPARE_PAGE)] * (_COPIES - len(some))
            sources, targets = np.array([*some, *padding], np.int32).T
            self._cache = copy_entries(self._spec.cache, self._cache, sources, targets, are_states)
