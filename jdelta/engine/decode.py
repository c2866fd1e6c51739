"""The two compiled programs: `prefill` fills pages, and `decode` drafts, verifies and samples."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.drafter import proposers
from jdelta.drafter.ngrams import CONTEXT as NGRAM_CONTEXT
from jdelta.drafter.ngrams import NO_TOKEN, Ngrams
from jdelta.drafter.proposers import Proposer, Tree, TreeShape, take
from jdelta.engine.forward import ForwardPass, ProgramSpec, Weights, concat_taps
from jdelta.engine.kv_cache import SPARE_PAGE, KVCache
from jdelta.engine.recurrent import SPARE_STATE
from jdelta.engine.selection import Selection
from jdelta.engine.strategies import DRAFTERS, Drafter, Strategy
from jdelta.models import attention, sampling
from jdelta.models import spec as model_spec
from jdelta.models.attention import pack_masks
from jdelta.models.decoder import Decoder, Routing
from jdelta.models.matmul import FUSED_SUMS_ON_CPU
from jdelta.models.sampling import SamplingMetadata
from jdelta.pallas.paged_reference import MOST_NEW

SEGMENT = MOST_NEW  # Tokens of one sequence in a row of a prefill.
LOOKBACK = NGRAM_CONTEXT - 1  # Tokens that go with a segment from before its start.
STEPS = 8  # Decoding steps in one launch.
EOS_IDS = 4  # EOS tokens that the device looks for. The host finds any others, a little later.


class Segments(NamedTuple):
    """The input of a prefill: runs of up to `SEGMENT` tokens, from any sequences."""

    table: Any  # int32[segments, groups, most pages]: of the sequence that each is from.
    states: Any  # int32[segments]: its recurrent state.
    starts: Any  # int32[segments]
    counts: Any  # int32[segments]: its real tokens.
    is_last: Any  # bool[segments]
    prompts: Any  # int32[segments]: see `Ngrams`.
    tokens: Any  # int32[segments, LOOKBACK + SEGMENT + 1]: with the one after.
    # int16[segments, SEGMENT, routed layers, top_k]: the experts that its tokens had, if they are
    # being prefilled again. None if the model has no experts.
    routes: Any


class Recorded(NamedTuple):
    """What a program gives for each token beside its results. Either may be None."""

    states: Any  # [..., width]: the hidden states of a `Recording`.
    routes: Any  # uint[..., routed layers, top_k]: the routers' choices.


def _record(spec: ProgramSpec, states: list[jax.Array], routes: jax.Array | None) -> Recorded:
    taps, dtype = spec.recording and spec.recording.taps, spec.cache.policy.blank_routes(0).dtype
    return Recorded(
        states=concat_taps(states, taps).astype(spec.cache.dtype) if taps else None,
        routes=None if routes is None else routes.astype(dtype),
    )


@functools.partial(jax.jit, static_argnames="spec", donate_argnames=("cache", "ngrams"))
def prefill(
    spec: ProgramSpec,
    weights: Weights,
    cache: KVCache,
    ngrams: jax.Array | None,
    segments: Segments,
) -> tuple[KVCache, jax.Array | None, Recorded]:
    """Fills pages. Returns the cache, the n-grams, and records of [segments, SEGMENT, ...]."""
    tokens = jnp.maximum(segments.tokens[:, LOOKBACK:], 0)
    visible = jnp.broadcast_to(attention.causal(SEGMENT), (len(tokens), SEGMENT, SEGMENT))
    forward = ForwardPass(spec, weights, cache, segments.table, segments.states, segments.starts)
    routing = Routing(segments.routes, jnp.arange(SEGMENT)[None] < segments.counts[:, None])
    states, _, routes = forward.run(tokens[:, :-1], visible, routing, segments.counts)
    forward.commit(segments.counts - 1)
    forward.update_drafter(
        states, tokens[:, 1:], ends=jnp.where(segments.is_last, segments.counts, 0)
    )
    if ngrams is not None:
        ngrams = Ngrams(ngrams, segments.prompts).learn(segments.tokens, segments.counts)
    recorded = _record(spec, states, routes)
    return spec.cache.constrain(forward.cache), spec.replicated(ngrams), spec.replicated(recorded)


class RowState(NamedTuple):
    """How far each sequence has got. The device keeps it by slot, between launches."""

    recent: Any  # int32[rows, NGRAM_CONTEXT]: the last tokens. The very last is the next root.
    lengths: Any  # int32[rows]: tokens in the pages, and so the root's position.
    has_ended: Any  # bool[rows]


class DecodeBatch(NamedTuple):
    """The input of a launch, with a row for each sequence."""

    slots: Any  # int32[rows]
    is_new: Any  # bool[rows]: whether its state is `start`, rather than its slot's.
    start: RowState
    table: Any  # int32[rows, groups, most pages]
    states: Any  # int32[rows]: its recurrent state.
    capacities: Any  # int32[rows]: tokens that its pages hold. A row that fills them waits.
    limits: Any  # int32[rows]
    keys: Any  # uint32[rows, 2]
    eos: Any  # int32[rows, EOS_IDS]
    prompts: Any  # int32[rows]: see `Ngrams`.
    sampling: SamplingMetadata
    smaller_batch: Any  # int32: the live rows at which a launch may end early.


class DecodeOutput(NamedTuple):
    """The tokens of a launch. It crosses to the host as one array, in one read."""

    tokens: Any  # int32[rows, STEPS, depth + 1], with NO_TOKEN where a step gave fewer.
    logprobs: Any  # float32, the same.
    guesses: Any  # int32[rows, len(DRAFTERS)]: what each took the first token to be.

    def pack(self) -> jax.Array:
        parts = self.guesses, self.tokens, lax.bitcast_convert_type(self.logprobs, jnp.int32)
        return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)

    @classmethod
    def unpack(cls, packed: Any) -> "DecodeOutput":
        both = packed[:, len(DRAFTERS) :].reshape(len(packed), 2, STEPS, -1)
        return cls(both[:, 0], both[:, 1].view("float32"), packed[:, : len(DRAFTERS)])


class DecodeState(NamedTuple):
    """What the device carries from one step to the next, and from one launch to the next."""

    cache: KVCache
    rows: RowState  # By row within a launch, and by slot between launches.
    ngrams: Any
    seen: Any  # bool[rows or slots, vocab]: each one's tokens. None if no row has a penalty.


def _decode(
    spec: ProgramSpec,
    strategy: Strategy,
    weights: Weights,
    cache: KVCache,
    slots: RowState,
    ngrams: jax.Array | None,
    batch: DecodeBatch,
    seen: jax.Array | None = None,
) -> tuple[DecodeState, jax.Array, Recorded]:
    """Takes `STEPS` steps. Rows whose hidden states are recorded come first in the batch.

    Returns:
        The new state, a packed `DecodeOutput`, and records of the positions at which tokens were
        sampled: [rows, STEPS, depth + 1, ...], with hidden states only for the recorded rows.
    """

    def starting(new: jax.Array, held: jax.Array) -> jax.Array:
        is_new = batch.is_new.reshape(-1, *[1] * (new.ndim - 1))
        return jnp.where(is_new, new, held.at[batch.slots].get(mode="clip"))

    seen_by_row = None if seen is None else seen.at[batch.slots].get(mode="clip")
    state = DecodeState(cache, jax.tree.map(starting, batch.start, slots), ngrams, seen_by_row)
    steps = _Steps(spec, strategy, weights, batch)
    guesses = steps.guesses(state)
    state, (tokens, logprobs, recorded) = steps.repeat(state)
    by_slot, by_row = (slots, seen), (state.rows, state.seen)
    slots, seen = jax.tree.map(lambda x, y: x.at[batch.slots].set(y, mode="drop"), by_slot, by_row)
    cache = spec.cache.constrain(state.cache)
    state = DecodeState(cache, *spec.replicated((slots, state.ngrams, seen)))
    output = DecodeOutput(tokens, logprobs, guesses).pack()
    return state, spec.replicated(output), spec.replicated(recorded)


_jit = functools.partial(
    jax.jit, static_argnames=("spec", "strategy"), donate_argnames=("cache", "ngrams", "seen")
)
decode = _jit(_decode)
decode_with_fused_sums = _jit(_decode, compiler_options=FUSED_SUMS_ON_CPU)


def compile_prefill(*arguments: Any) -> None:
    """Compiles `prefill` for arguments that may be abstract, so that its call need not."""
    prefill.lower(*arguments).compile()


def compile_decode(spec: ProgramSpec, *arguments: Any) -> None:
    """Does the same for `decode`. It raises if the program's scratch would not fit."""
    steps = decode_with_fused_sums if spec.matmuls.compiler_options else decode
    compiled: Any = steps.lower(spec, *arguments).compile()
    memory = spec.cache.mesh.devices.flat[0].memory_stats() or {}
    if memory.get("bytes_limit"):
        needed = compiled.memory_analysis().temp_size_in_bytes
        free = memory["bytes_limit"] - memory["bytes_in_use"]
        if needed > free / 2:  # A sync's changes and the drafter's training need room too.
            raise MemoryError(f"its scratch takes {needed / 1e9:.1f} of {free / 1e9:.1f} free GB")


class _Steps:
    """The steps of one launch, while it is traced."""

    def __init__(
        self, spec: ProgramSpec, strategy: Strategy, weights: Weights, batch: DecodeBatch
    ) -> None:
        self._spec = spec
        self._strategy = strategy
        self._weights = weights
        self._batch = batch
        policy = Decoder(spec.cache.policy, weights.policy)
        self._head: Any = weights.eagle.head(policy) if weights.eagle else None

    def guesses(self, state: DecodeState) -> jax.Array:
        """Returns one token from each drafter that is not in use: int32[rows, len(DRAFTERS)].

        The sampled token shows whether it would have been accepted. So the switch learns what a
        drafter is worth without compiling or running a step that uses it.
        """
        is_there = {"ngram": True, "eagle": self._weights.eagle is not None}
        guesses = []
        for drafter in DRAFTERS:
            guess = jnp.full_like(state.rows.lengths, NO_TOKEN)
            if state.ngrams is not None and is_there[drafter] and drafter != self._strategy.drafter:
                tree = self._draft(self._forward(state), state, drafter, TreeShape(1, 1, 2))
                guess = tree.tokens[:, 1]
            guesses.append(guess)
        return jnp.stack(guesses, 1)

    def repeat(self, state: DecodeState) -> tuple[DecodeState, Any]:
        """Returns the state after all steps, and their outputs with steps as the second axis."""
        rows = len(self._batch.slots)
        cache_spec, recording = self._spec.cache, self._spec.recording
        shape = (rows, STEPS, self._strategy.shape.depth + 1)
        states = routes = None
        if (blank := cache_spec.policy.blank_routes(1)).size:
            routes = jnp.zeros((*shape, *blank.shape[1:]), blank.dtype)
        if recording:
            width = len(recording.taps) * cache_spec.policy.hidden_size
            states = jnp.zeros((min(rows, recording.rows), *shape[1:], width), cache_spec.dtype)
        outputs = (
            jnp.full(shape, NO_TOKEN, jnp.int32),
            jnp.zeros(shape, jnp.float32),
            Recorded(states, routes),
        )

        def continues(carry: tuple[jax.Array, DecodeState, Any]) -> jax.Array:
            index, state, _ = carry
            if not self._spec.platform.ends_launch_early:
                return index < STEPS
            fits_smaller_batch = self._is_live(state.rows).sum() <= self._batch.smaller_batch
            return (index == 0) | ((index < STEPS) & ~fits_smaller_batch)

        def advance(
            carry: tuple[jax.Array, DecodeState, Any],
        ) -> tuple[jax.Array, DecodeState, Any]:
            index, state, outputs = carry
            state, new = self._step(state)
            return index + 1, state, jax.tree.map(lambda x, y: x.at[:, index].set(y), outputs, new)

        _, state, outputs = lax.while_loop(continues, advance, (jnp.int32(0), state, outputs))
        return state, outputs

    def _step(self, state: DecodeState) -> tuple[DecodeState, Any]:
        """Drafts a tree, verifies it in one pass, and keeps the path that the policy samples."""
        batch, shape, forward = self._batch, self._strategy.shape, self._forward(state)
        is_live = self._is_live(state.rows)
        with jax.named_scope("draft"):
            tree = self._draft(forward, state, self._strategy.drafter, shape)
            values = jnp.where(is_live, self._row_costs(forward.lengths), 0)
            selection, tree = Selection.best(tree, values, len(values) * self._strategy.checked)
        ancestors = tree.ancestors(shape.depth)
        with jax.named_scope("verify"):
            is_real = is_live[:, None] & (tree.tokens != NO_TOKEN)
            states, entries, routes = forward.run(
                jnp.maximum(tree.tokens, 0), ancestors, Routing(is_real=is_real), None, selection
            )
        with jax.named_scope("sample"):
            positions = selection.gather(forward.lengths[:, None] + ancestors.sum(-1))
            logits = forward.policy.logits(states[-1])
            seen = state.seen
            if seen is not None:
                seen = sampling.seen_in_tree(seen, tree.tokens, pack_masks(ancestors))
                seen = selection.gather(seen)
            keys, metadata = selection.of_rows((batch.keys, batch.sampling))
            sampled, logprobs = sampling.sample(logits, keys, positions, metadata, seen)
        states, routes, sampled, logprobs = jax.tree.map(
            selection.spread, (states, routes, sampled, logprobs)
        )
        path, accepted = proposers.accept(tree, ancestors, sampled, shape.depth)
        if not shape.is_chain:  # A chain's accepted nodes are already first, and in order.

            def on_path(x: jax.Array) -> jax.Array:
                return take(selection.spread(x.swapaxes(1, 2)), path).swapaxes(1, 2)

            forward.rewrite(jax.tree.map(on_path, entries))
        states = [take(x, path) for x in states]
        tokens = take(sampled, path)
        counts, rows = self._keep(state.rows, tokens, accepted)

        last = take(path, jnp.maximum(counts - 1, 0)) if shape.depth else jnp.zeros_like(counts)
        forward.commit(last)
        forward.update_drafter(states, tokens, ends=counts)
        ngrams = state.ngrams
        if ngrams is not None:
            history = jnp.concatenate([state.rows.recent, tokens], 1)
            ngrams = Ngrams(ngrams, batch.prompts).learn(history, counts)
        recorded = _record(self._spec, states, None if routes is None else take(routes, path))
        if recording := self._spec.recording:
            recorded = recorded._replace(states=recorded.states[: recording.rows])
        tokens = jnp.where(jnp.arange(shape.depth + 1)[None] < counts[:, None], tokens, NO_TOKEN)
        seen = None if state.seen is None else sampling.mark_seen(state.seen, tokens)
        outputs = tokens, take(logprobs, path), recorded
        return DecodeState(forward.cache, rows, ngrams, seen), outputs

    def _draft(
        self, forward: ForwardPass, state: DecodeState, drafter: Drafter | None, shape: TreeShape
    ) -> Tree:
        batch, recent = self._batch, state.rows.recent
        if drafter is None:
            return proposers.root_only(recent[:, -1:])
        ngrams = Ngrams(state.ngrams, batch.prompts)
        proposer = Proposer(ngrams, batch.keys, batch.sampling, forward.lengths)
        if drafter == "ngram":
            return proposer.grow(recent, None, shape)
        proposer.eagle, proposer.head = forward.proposer, self._head
        return proposer.grow(recent, forward.last_feature(), shape)

    def _row_costs(self, lengths: jax.Array) -> jax.Array:
        """Returns the values that a step reads for each row. An accepted draft spares it a step."""
        config = self._spec.cache.policy
        unwindowed = sum(not (kind.window or kind.delta_net) for kind in config.kinds)
        entry = 2 * config.num_kv_heads * config.head_dim * unwindowed
        return model_spec.weights_read(config) / len(lengths) + lengths.astype(jnp.float32) * entry

    def _keep(
        self, rows: RowState, tokens: jax.Array, accepted: jax.Array
    ) -> tuple[jax.Array, RowState]:
        """Returns how many accepted tokens come before each row's end, and the state after them."""
        is_live = self._is_live(rows)
        is_eos = (tokens[:, :, None] == self._batch.eos[:, None]).any(-1)
        until_eos = jnp.where(is_eos.any(1), is_eos.argmax(1) + 1, tokens.shape[1] + 1)
        until_end = jnp.minimum(until_eos, self._batch.limits - rows.lengths - 1)
        counts = jnp.where(is_live, jnp.minimum(accepted, until_end), 0).astype(jnp.int32)
        history = jnp.concatenate([rows.recent, tokens], 1)
        return counts, RowState(
            recent=take(history, counts[:, None] + jnp.arange(NGRAM_CONTEXT)[None]),
            lengths=rows.lengths + counts,
            has_ended=rows.has_ended | (is_live & (counts == until_end)),
        )

    def _is_live(self, rows: RowState) -> jax.Array:
        return ~rows.has_ended & (rows.lengths + MOST_NEW <= self._batch.capacities)

    def _forward(self, state: DecodeState) -> ForwardPass:
        """Returns a pass in which rows that are not live touch only the spare page and state."""
        is_live = self._is_live(state.rows)
        table = jnp.where(is_live[:, None, None], self._batch.table, SPARE_PAGE)
        states = jnp.where(is_live, self._batch.states, SPARE_STATE)
        lengths = jnp.where(is_live, state.rows.lengths, 0)
        return ForwardPass(self._spec, self._weights, state.cache, table, states, lengths)
