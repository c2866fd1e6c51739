"""The two compiled programs: `prefill` fills pages, and `decode` drafts, verifies and samples."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.drafter import ngram
from jdelta.drafter import tree as trees
from jdelta.drafter.eagle import Eagle
from jdelta.drafter.ngram import NO_TOKEN
from jdelta.drafter.tree import EagleProposer, Tree, TreeShape, take
from jdelta.engine.kv_cache import SPARE_PAGE, CacheSpec, KVCache
from jdelta.engine.request import Recording
from jdelta.engine.speculation import DRAFTERS, Drafter, Strategy
from jdelta.models import attention, sampling, sharding
from jdelta.models.attention import KV, PagedAttention, pack_masks, write_pages
from jdelta.models.layers import Decoder
from jdelta.models.sampling import SamplingMetadata
from jdelta.models.spec import Params
from jdelta.pallas.paged_reference import MOST_NEW, PagedMask

SEGMENT = MOST_NEW
BEFORE = ngram.CONTEXT - 1  # Tokens that go with a segment from before its start.

STEPS = 8  # In one launch.
EOS_IDS = 4  # That the device looks for. The host finds any others, a little later.


class ProgramSpec(NamedTuple):
    """All that a program is compiled for, beside its arrays' shapes."""

    geometry: CacheSpec
    attention: PagedAttention
    recording: Recording | None

    def replicated(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, sharding.replicated_on(self.geometry.mesh))


class Weights(NamedTuple):
    policy: Params
    eagle: Eagle | None


@dataclasses.dataclass
class ForwardPass:
    """New tokens for some rows, while a program is traced. It updates `pool` as it goes."""

    setup: ProgramSpec
    weights: Weights
    pool: KVCache
    table: jax.Array  # int32[rows, most pages]
    lengths: jax.Array  # int32[rows]: tokens in the pages.

    @functools.cached_property
    def policy(self) -> Decoder:
        return Decoder(self.setup.geometry.policy, self.weights.policy)

    @functools.cached_property
    def drafting(self) -> EagleProposer:
        assert self.weights.eagle is not None
        assert self.pool.drafted is not None
        return EagleProposer(
            eagle=self.weights.eagle,
            policy=self.policy,
            attention=self.setup.attention,
            pages=self.pool.drafted,
            table=self.table,
            lengths=self.lengths,
        )

    def run(self, tokens: jax.Array, visible: jax.Array) -> tuple[list[jax.Array], list[KV]]:
        """Stores the tokens' keys and values after those in the pages, and attends to both.

        Args:
            tokens: int[rows, new]
            visible: bool[rows, new, new]: each token's ancestors and itself.

        Returns:
            What `Decoder.decode` does.
        """
        sight = PagedMask(self.table, self.lengths, pack_masks(visible))
        written = []

        def attend(pages: KV, queries: jax.Array, new: KV) -> jax.Array:
            written.append(write_pages(pages, self.table, self.lengths, new))
            return self.setup.attention(queries, written[-1], sight, tokens.shape[1])

        positions = self.lengths[:, None] + visible.sum(-1) - 1
        attends = [functools.partial(attend, pages) for pages in self.pool.layers]
        found = self.policy.decode(tokens, positions, attends)
        self.pool = self.pool._replace(layers=written)
        return found

    def rewrite(self, entries: list[KV]) -> None:
        """Replaces the first of the keys and values that `run` stored."""
        layers = [
            write_pages(pages, self.table, self.lengths, new)
            for pages, new in zip(self.pool.layers, entries, strict=True)
        ]
        self.pool = self.pool._replace(layers=layers)

    def last_feature(self) -> jax.Array:
        """The drafter's, for the last position in the pages: float32[rows, 1, width]."""
        return self.pool.features[self._page_before(self.lengths)][:, None]

    def tell_drafter(self, states: list[jax.Array], tokens: jax.Array, ends: jax.Array) -> None:
        """Gives the EAGLE drafter, if there is one, its entries for the new positions.

        Args:
            states: The policy's there.
            tokens: Those that follow them.
            ends: How many of them the row will next draft after, or 0 if it is not to draft yet.
        """
        if self.weights.eagle is None:
            return
        taps = self.weights.eagle.config.taps(self.policy.config)
        features = self.drafting.remember(side_by_side(states, taps), tokens)
        last = features[jnp.arange(len(ends)), jnp.maximum(ends - 1, 0)]
        page = jnp.where(ends > 0, self._page_before(self.lengths + ends), SPARE_PAGE)
        self.pool = self.pool._replace(
            drafted=self.drafting.pages,
            features=self.pool.features.at[page].set(last),
        )

    def _page_before(self, lengths: jax.Array) -> jax.Array:
        column = jnp.maximum(lengths - 1, 0) // self.setup.geometry.page_size
        return self.table[jnp.arange(len(lengths)), column]


def side_by_side(states: list[jax.Array], taps: tuple[int, ...]) -> jax.Array:
    return jnp.concatenate([states[tap] for tap in taps], -1)


class Segments(NamedTuple):
    table: Any  # int32[segments, most pages]: of the sequence that each is from.
    starts: Any  # int32[segments]
    counts: Any  # int32[segments]: its real tokens.
    is_last: Any  # bool[segments]
    tokens: Any  # int32[segments, BEFORE + SEGMENT + 1]: with the one after.


@functools.partial(jax.jit, static_argnames="setup", donate_argnames="pool")
def prefill(
    setup: ProgramSpec,
    weights: Weights,
    pool: KVCache,
    ngrams: jax.Array | None,
    segments: Segments,
) -> tuple[KVCache, jax.Array | None, jax.Array | None]:
    """Returns the pool, the n-grams, and any recorded states: [segments, SEGMENT, width]."""
    tokens = jnp.maximum(segments.tokens[:, BEFORE:], 0)
    visible = jnp.broadcast_to(attention.causal(SEGMENT), (len(tokens), SEGMENT, SEGMENT))
    now = ForwardPass(setup, weights, pool, segments.table, segments.starts)
    states, _ = now.run(tokens[:, :-1], visible)
    now.tell_drafter(states, tokens[:, 1:], ends=jnp.where(segments.is_last, segments.counts, 0))
    if ngrams is not None:
        ngrams = ngram.learn(ngrams, segments.tokens, segments.counts)
    recorded = None
    if setup.recording:
        recorded = side_by_side(states, setup.recording.taps).astype(setup.geometry.dtype)
    return setup.geometry.constrain(now.pool), setup.replicated(ngrams), setup.replicated(recorded)


class RowState(NamedTuple):
    """For each slot, or for each row of a batch."""

    recent: Any  # int32[rows, ngram.CONTEXT]: the last tokens. The very last is the next root.
    lengths: Any  # int32[rows]: tokens in the pages, and so the root's position.
    has_ended: Any  # bool[rows]


class DecodeBatch(NamedTuple):
    """What the host says of each row."""

    slots: Any  # int32[rows]
    is_new: Any  # bool[rows]: whether its progress is `start`, rather than its slot's.
    start: RowState
    table: Any  # int32[rows, most pages]
    rooms: Any  # int32[rows]: tokens that its pages hold. A row that fills them waits.
    limits: Any  # int32[rows]
    keys: Any  # uint32[rows, 2]
    eos: Any  # int32[rows, EOS_IDS]
    how: SamplingMetadata


class DecodeOutput(NamedTuple):
    """What a launch found. It crosses to the host as one array, in one read."""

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


class Decoded(NamedTuple):
    pool: KVCache
    slots: RowState
    ngrams: Any
    emitted: Any  # Packed.
    states: (
        Any  # If recording: [recorded rows, STEPS, depth + 1, width], where tokens were sampled.
    )


class _State(NamedTuple):
    """Between two steps."""

    pool: KVCache
    progress: RowState
    ngrams: Any


@functools.partial(jax.jit, static_argnames=("setup", "strategy"), donate_argnames="pool")
def decode(
    setup: ProgramSpec,
    strategy: Strategy,
    weights: Weights,
    pool: KVCache,
    slots: RowState,
    ngrams: jax.Array | None,
    batch: DecodeBatch,
) -> Decoded:
    """Takes `STEPS` steps. Rows whose states are recorded come first in the batch."""

    def starting(new: jax.Array, held: jax.Array) -> jax.Array:
        is_new = batch.is_new.reshape(-1, *[1] * (new.ndim - 1))
        return jnp.where(is_new, new, held.at[batch.slots].get(mode="clip"))

    state = _State(pool, jax.tree.map(starting, batch.start, slots), ngrams)
    stepper = _Stepper(setup, strategy, weights, batch)
    guesses = stepper.guesses(state)
    state, (tokens, logprobs, states) = stepper.repeat(state)
    slots = jax.tree.map(lambda x, y: x.at[batch.slots].set(y, mode="drop"), slots, state.progress)
    small = slots, state.ngrams, DecodeOutput(tokens, logprobs, guesses).pack(), states
    return Decoded(setup.geometry.constrain(state.pool), *setup.replicated(small))


class _Stepper:
    """The steps of one launch, while it is traced."""

    def __init__(
        self, setup: ProgramSpec, strategy: Strategy, weights: Weights, batch: DecodeBatch
    ) -> None:
        self._setup = setup
        self._strategy = strategy
        self._weights = weights
        self._batch = batch
        policy = Decoder(setup.geometry.policy, weights.policy)
        self._head: Any = weights.eagle.head(policy) if weights.eagle else None

    def guesses(self, state: _State) -> jax.Array:
        """One token from each drafter that is not in use.

        The sampled token shows whether it would have been accepted. So the switch learns what a
        drafter is worth without compiling or running a step that uses it.
        """
        is_there = {"ngram": state.ngrams is not None, "eagle": self._weights.eagle is not None}
        found = []
        for drafter in DRAFTERS:
            guess = jnp.full_like(state.progress.lengths, NO_TOKEN)
            if is_there[drafter] and drafter != self._strategy.drafter:
                guess = self._draft(self._pass(state), state, drafter, TreeShape(1, 1, 2)).tokens[
                    :, 1
                ]
            found.append(guess)
        return jnp.stack(found, 1)

    def repeat(self, state: _State) -> tuple[_State, Any]:
        """The state after all steps, and their outputs with the steps as the second axis."""
        rows = len(self._batch.slots)
        geometry, recording = self._setup.geometry, self._setup.recording
        shape = (rows, STEPS, self._strategy.shape.depth + 1)
        states = None
        if recording:
            width = len(recording.taps) * geometry.policy.hidden_size
            states = jnp.zeros((min(rows, recording.rows), *shape[1:], width), geometry.dtype)
        outputs = jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape, jnp.float32), states

        def goes_on(carry: tuple[jax.Array, _State, Any]) -> jax.Array:
            index, state, _ = carry
            if not sharding.is_on_cpu(
                geometry.mesh
            ):  # There a count that is not fixed means a wait.
                return index < STEPS
            fits_smaller_batch = self._is_live(state.progress).sum() <= rows // 2
            return (index == 0) | ((index < STEPS) & ~fits_smaller_batch)

        def advance(carry: tuple[jax.Array, _State, Any]) -> tuple[jax.Array, _State, Any]:
            index, state, outputs = carry
            state, new = self._step(state)
            return index + 1, state, jax.tree.map(lambda x, y: x.at[:, index].set(y), outputs, new)

        _, state, outputs = lax.while_loop(goes_on, advance, (jnp.int32(0), state, outputs))
        return state, outputs

    def _step(self, state: _State) -> tuple[_State, Any]:
        batch, shape, now = self._batch, self._strategy.shape, self._pass(state)
        with jax.named_scope("draft"):
            tree = self._draft(now, state, self._strategy.drafter, shape)
        ancestors = tree.ancestors(shape.depth)
        with jax.named_scope("verify"):
            states, entries = now.run(jnp.maximum(tree.tokens, 0), ancestors)
        with jax.named_scope("sample"):
            positions = now.lengths[:, None] + ancestors.sum(-1)
            logits = now.policy.logits(states[-1])
            sampled, logprobs = sampling.sample(logits, batch.keys, positions, batch.how)
        path, accepted = trees.accept(tree, ancestors, sampled, shape.depth)
        if shape.width > 1:  # A chain's accepted nodes are already first, and in order.
            now.rewrite(
                jax.tree.map(lambda x: take(x.swapaxes(1, 2), path).swapaxes(1, 2), entries)
            )
        states = [take(x, path) for x in states]
        tokens = take(sampled, path)
        counts, progress = self._keep(state.progress, tokens, accepted)

        now.tell_drafter(states, tokens, ends=counts)
        ngrams = state.ngrams
        if ngrams is not None:
            ngrams = ngram.learn(
                ngrams, jnp.concatenate([state.progress.recent, tokens], 1), counts
            )
        recorded = None
        if recording := self._setup.recording:
            recorded = side_by_side(states, recording.taps)[: recording.rows]
            recorded = recorded.astype(self._setup.geometry.dtype)
        is_kept = jnp.arange(shape.depth + 1)[None] < counts[:, None]
        outputs = jnp.where(is_kept, tokens, NO_TOKEN), take(logprobs, path), recorded
        return _State(now.pool, progress, ngrams), outputs

    def _draft(
        self, now: ForwardPass, state: _State, drafter: Drafter | None, shape: TreeShape
    ) -> Tree:
        recent = state.progress.recent
        root = recent[:, -1:]
        if drafter == "eagle":
            keys, how = self._batch.keys, self._batch.how
            return now.drafting.grow(root, now.last_feature(), self._head, keys, how, shape)
        if drafter == "ngram":
            drafts = ngram.propose(state.ngrams, recent, shape.depth)
            return trees.chain(jnp.concatenate([root, drafts], 1))
        return trees.chain(root)

    def _keep(
        self, progress: RowState, tokens: jax.Array, accepted: jax.Array
    ) -> tuple[jax.Array, RowState]:
        """How many of the accepted tokens come before a row's end, and where that leaves it."""
        is_live = self._is_live(progress)
        is_eos = (tokens[:, :, None] == self._batch.eos[:, None]).any(-1)
        until_eos = jnp.where(is_eos.any(1), is_eos.argmax(1) + 1, tokens.shape[1] + 1)
        until_end = jnp.minimum(until_eos, self._batch.limits - progress.lengths - 1)
        counts = jnp.where(is_live, jnp.minimum(accepted, until_end), 0).astype(jnp.int32)
        history = jnp.concatenate([progress.recent, tokens], 1)
        return counts, RowState(
            recent=take(history, counts[:, None] + jnp.arange(ngram.CONTEXT)[None]),
            lengths=progress.lengths + counts,
            has_ended=progress.has_ended | (is_live & (counts == until_end)),
        )

    def _is_live(self, progress: RowState) -> jax.Array:
        return ~progress.has_ended & (progress.lengths + MOST_NEW <= self._batch.rooms)

    def _pass(self, state: _State) -> ForwardPass:
        """A row that is not live reads and writes only the spare page."""
        is_live = self._is_live(state.progress)
        table = jnp.where(is_live[:, None], self._batch.table, SPARE_PAGE)
        lengths = jnp.where(is_live, state.progress.lengths, 0)
        return ForwardPass(self._setup, self._weights, state.pool, table, lengths)
