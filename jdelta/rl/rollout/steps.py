"""The program that decodes: several steps, each of which drafts a tree and keeps what agrees.

Plain decoding is the step whose tree is only a root. Each row's progress stays on the device, so
the next launch can be queued before this one's tokens are read.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.drafter import ngram
from jdelta.drafter import tree as trees
from jdelta.drafter.ngram import NO_TOKEN
from jdelta.drafter.tree import Shape, Tree, take
from jdelta.models import layout, sampling
from jdelta.models.decoder import Decoder
from jdelta.models.sampling import Sampling
from jdelta.pallas.paged_reference import MOST_NEW
from jdelta.rl.rollout.cache import Pool
from jdelta.rl.rollout.pages import SPARE
from jdelta.rl.rollout.programs import Pass, Setup, Weights, side_by_side
from jdelta.rl.rollout.strategies import DRAFTERS, Drafter, Strategy

STEPS = 8  # In one launch.
EOS_IDS = 4  # That the device looks for. The host finds any others, a little later.


class Progress(NamedTuple):
    """For each slot, or for each row of a batch."""

    recent: Any  # int32[rows, ngram.CONTEXT]: the last tokens. The very last is the next root.
    lengths: Any  # int32[rows]: tokens in the pages, and so the root's position.
    has_ended: Any  # bool[rows]


class Batch(NamedTuple):
    """What the host says of each row."""

    slots: Any  # int32[rows]
    is_new: Any  # bool[rows]: whether its progress is `start`, rather than its slot's.
    start: Progress
    table: Any  # int32[rows, most pages]
    rooms: Any  # int32[rows]: tokens that its pages hold. A row that fills them waits.
    limits: Any  # int32[rows]
    keys: Any  # uint32[rows, 2]
    eos: Any  # int32[rows, EOS_IDS]
    how: Sampling


class Emitted(NamedTuple):
    """What a launch found. It crosses to the host as one array, in one read."""

    tokens: Any  # int32[rows, STEPS, depth + 1], with NO_TOKEN where a step gave fewer.
    logprobs: Any  # float32, the same.
    guesses: Any  # int32[rows, len(DRAFTERS)]: what each took the first token to be.

    def pack(self) -> jax.Array:
        parts = self.guesses, self.tokens, lax.bitcast_convert_type(self.logprobs, jnp.int32)
        return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)

    @classmethod
    def unpack(cls, packed: Any) -> "Emitted":
        both = packed[:, len(DRAFTERS) :].reshape(len(packed), 2, STEPS, -1)
        return cls(both[:, 0], both[:, 1].view("float32"), packed[:, : len(DRAFTERS)])


class Decoded(NamedTuple):
    pool: Pool
    slots: Progress
    ngrams: Any
    emitted: Any  # Packed.
    states: (
        Any  # If recording: [recorded rows, STEPS, depth + 1, width], where tokens were sampled.
    )


class _State(NamedTuple):
    """Between two steps."""

    pool: Pool
    progress: Progress
    ngrams: Any


@functools.partial(jax.jit, static_argnames=("setup", "strategy"), donate_argnames="pool")
def decode(
    setup: Setup,
    strategy: Strategy,
    weights: Weights,
    pool: Pool,
    slots: Progress,
    ngrams: jax.Array | None,
    batch: Batch,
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
    small = slots, state.ngrams, Emitted(tokens, logprobs, guesses).pack(), states
    return Decoded(setup.geometry.constrain(state.pool), *setup.replicated(small))


class _Stepper:
    """The steps of one launch, while it is traced."""

    def __init__(self, setup: Setup, strategy: Strategy, weights: Weights, batch: Batch) -> None:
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
                guess = self._draft(self._pass(state), state, drafter, Shape(1, 1, 2)).tokens[:, 1]
            found.append(guess)
        return jnp.stack(found, 1)

    def repeat(self, state: _State) -> tuple[_State, Any]:
        """The state after all steps, and their outputs with the steps as the second axis."""
        rows = len(self._batch.slots)
        geometry, recording = self._setup.geometry, self._setup.recording
        shape = (rows, STEPS, self._strategy.shape.depth + 1)
        states = None
        if recording:
            width = len(recording.taps) * geometry.policy.width
            states = jnp.zeros((min(rows, recording.rows), *shape[1:], width), geometry.dtype)
        outputs = jnp.full(shape, NO_TOKEN, jnp.int32), jnp.zeros(shape, jnp.float32), states

        def goes_on(carry: tuple[jax.Array, _State, Any]) -> jax.Array:
            index, state, _ = carry
            if not layout.is_on_cpu(geometry.mesh):  # There a count that is not fixed means a wait.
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

    def _draft(self, now: Pass, state: _State, drafter: Drafter | None, shape: Shape) -> Tree:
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
        self, progress: Progress, tokens: jax.Array, accepted: jax.Array
    ) -> tuple[jax.Array, Progress]:
        """How many of the accepted tokens come before a row's end, and where that leaves it."""
        is_live = self._is_live(progress)
        is_eos = (tokens[:, :, None] == self._batch.eos[:, None]).any(-1)
        until_eos = jnp.where(is_eos.any(1), is_eos.argmax(1) + 1, tokens.shape[1] + 1)
        until_end = jnp.minimum(until_eos, self._batch.limits - progress.lengths - 1)
        counts = jnp.where(is_live, jnp.minimum(accepted, until_end), 0).astype(jnp.int32)
        history = jnp.concatenate([progress.recent, tokens], 1)
        return counts, Progress(
            recent=take(history, counts[:, None] + jnp.arange(ngram.CONTEXT)[None]),
            lengths=progress.lengths + counts,
            has_ended=progress.has_ended | (is_live & (counts == until_end)),
        )

    def _is_live(self, progress: Progress) -> jax.Array:
        return ~progress.has_ended & (progress.lengths + MOST_NEW <= self._batch.rooms)

    def _pass(self, state: _State) -> Pass:
        """A row that is not live reads and writes only the spare page."""
        is_live = self._is_live(state.progress)
        table = jnp.where(is_live[:, None], self._batch.table, SPARE)
        lengths = jnp.where(is_live, state.progress.lengths, 0)
        return Pass(self._setup, self._weights, state.pool, table, lengths)
