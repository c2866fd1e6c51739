"""Training an EAGLE drafter on the policy's own hidden states."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jdelta.drafter.eagle import WINDOW, Eagle, EagleConfig, default_vocab, initial
from jdelta.models.attention import KV
from jdelta.models.config import ModelConfig
from jdelta.models.decoder import Decoder
from jdelta.models.matmul import linear
from jdelta.models.spec import Params
from jdelta.pallas.products import einsum

_ACCEPTANCE_WEIGHT = 0.8  # The rest is cross-entropy, which has a gradient even when far off.
_DEPTH_DECAY = 0.8  # A factor on the loss, for each token deeper into a draft.
# The first EAGLE's later tokens are made from its own features, so one that has only learnt the
# next token's distribution is seldom right twice in a row.
_FEATURE_WEIGHT = 30.0

_PEAK_RATE = 4e-3  # At the width below. Adam's effect grows with the width, so the rate falls.
_TUNED_WIDTH = 576
_FC_RATES = (2.0, 0.25)  # In the first EAGLE, for embeddings and for the far larger features.

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b1=0.9, b2=0.95))
_WEIGHT_DECAY = 0.1

_RAMP = 30  # A new drafter's updates until the rate is reached. There are never fewer.
_EAGLE1_PACE = 0.55  # Over minutes, the first EAGLE gets further at this share of the peak rate.
_VOCAB_STEP = 1024


class RecordedSequence(NamedTuple):
    """A rollout, with the policy's hidden states for it."""

    tokens: np.ndarray  # int32[length]
    states: np.ndarray  # [length - 1, taps x hidden_size]: `training_taps`, up to the last token.
    prompt_length: int


class DrafterBatch(NamedTuple):
    """Packed rollouts. Entry t has the states at t and token t + 1, and should give token t + 2."""

    tokens: np.ndarray  # int32[rows, length]
    states: np.ndarray  # [rows, length, taps x hidden_size]
    targets: np.ndarray  # [rows, length, hidden_size]: the policy's features at t + 1.
    positions: np.ndarray  # int32[rows, length]
    segments: np.ndarray  # int32[rows, length]: where each token's rollout begins in its row.
    weights: np.ndarray  # float32[rows, length]: 1 where the token to draft was sampled.


class ReplayBuffer:
    """Holds at most `capacity` tokens, dropping the oldest rollouts first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._rollouts: collections.deque[RecordedSequence] = collections.deque()

    def add(self, rollout: RecordedSequence) -> None:
        """Stores a rollout, or the end of one that is longer than the whole buffer."""
        skipped = max(len(rollout.tokens) - self.capacity, 0)
        tokens, prompt_length = rollout.tokens[skipped:], max(rollout.prompt_length - skipped, 0)
        if len(tokens) > max(prompt_length, 2):
            self._rollouts.append(RecordedSequence(tokens, rollout.states[skipped:], prompt_length))
            self.size += len(tokens)
        while self.size > self.capacity:
            self.size -= len(self._rollouts.popleft().tokens)

    def token_counts(self, vocab: int) -> np.ndarray:
        return np.bincount(np.concatenate([r.tokens for r in self._rollouts]), minlength=vocab)

    def commonest(self, count: int, vocab: int, known: np.ndarray | None = None) -> np.ndarray:
        """Chooses `count` ids: those seen most, then the `known`, then low and so common ones."""
        seen = 2 * self.token_counts(vocab)
        if known is not None:
            seen[known] += 1
        return np.sort(np.argsort(-seen, kind="stable")[:count]).astype(np.int32)

    def batch(
        self, rng: np.random.Generator, rows: int, length: int, hidden_size: int
    ) -> DrafterBatch:
        """Fills each row with random rollouts. One that is too long gives a random window."""
        like = self._rollouts[0].states
        tokens, positions, segments = np.zeros((3, rows, length), np.int32)
        states = np.empty((rows, length, like.shape[1]), like.dtype)
        targets = np.empty((rows, length, hidden_size), like.dtype)
        weights = np.zeros((rows, length), np.float32)
        for row in range(rows):
            at = 0
            while at < length:
                rollout = self._rollouts[rng.integers(len(self._rollouts))]
                entries = len(rollout.states) - 1
                latest = max(entries - length, 0)
                # A window that is mostly prompt would teach little.
                earliest = min(max(rollout.prompt_length - length // 2, 0), latest)
                start = int(rng.integers(earliest, latest + 1))
                t = np.arange(start, min(entries, start + length - at))
                place = row, slice(at, at + len(t))
                tokens[place] = rollout.tokens[t + 1]
                states[place] = rollout.states[t]
                targets[place] = rollout.states[t + 1, -hidden_size:]
                positions[place] = t
                segments[place] = at
                weights[place] = t + 2 >= rollout.prompt_length
                at += len(t)
        return DrafterBatch(tokens, states, targets, positions, segments, weights)


class DrafterMetrics(NamedTuple):
    """The results of one update."""

    loss: jax.Array
    agreement: jax.Array  # How often the drafter's first choice is the policy's.


def predictions(
    eagle: Eagle, policy: Decoder, batch: DrafterBatch, steps: int
) -> Iterator[jax.Array]:
    """Yields the drafter's outputs when it is one token deep into a draft, then two, and so on.

    Deeper in, it reads its own outputs in place of the policy's features, as it will when drafting.
    """
    embeddings = policy.embeddings(jnp.asarray(batch.tokens))
    read = len(eagle.config.taps(policy.config)) * policy.config.hidden_size
    features = eagle.fuse(jnp.asarray(batch.states[..., :read]))
    entries: list[KV] = []

    def attend(queries: jax.Array, new: KV) -> jax.Array:
        return _attend_unrolled(queries, [*entries, new], jnp.asarray(batch.segments))

    for _ in range(steps):
        output, new = eagle(embeddings, features, jnp.asarray(batch.positions), attend)
        yield output
        entries.append(new)
        features = jnp.roll(output, 1, axis=1)


def _attend_unrolled(queries: jax.Array, passes: list[KV], segments: jax.Array) -> jax.Array:
    """Attends as in a draft: d deep, to the first pass up to d places back, and one of each other.

    Those lie on diagonals, so memory does not grow with the depth as it would with masks.
    """
    depth, length = len(passes) - 1, segments.shape[1]
    stored, *drafted = passes
    drafted = [
        jax.tree.map(functools.partial(jnp.roll, shift=depth - index, axis=2), entries)
        for index, entries in enumerate(drafted, 1)
    ]
    is_early = jnp.tri(length, k=-depth, dtype=bool)[None]
    is_seen = is_early & (segments[:, :, None] == segments[:, None])
    queries = queries * queries.shape[-1] ** -0.5
    scores = einsum("bhgqd,bhkd->bhgqk", queries, stored.keys)
    scores = jnp.where(is_seen[:, None, None], scores, -1e30)
    diagonals = [einsum("bhgqd,bhqd->bhgq", queries, x.keys)[..., None] for x in drafted]
    weights = jax.nn.softmax(jnp.concatenate([scores, *diagonals], -1))
    mixed = einsum("bhgqk,bhkd->bhgqd", weights[..., :length], stored.values)
    for index, entries in enumerate(drafted, length):
        mixed += weights[..., index, None] * entries.values[:, :, None]
    return mixed


def loss(
    eagle: Eagle, policy: Decoder, batch: DrafterBatch, steps: int
) -> tuple[jax.Array, DrafterMetrics]:
    """Returns the loss: mostly -log of the two distributions' overlap, which bounds acceptance."""
    targets = jnp.asarray(batch.targets, jnp.float32)
    head = eagle.head(policy).astype(jnp.float32)
    wanted = jax.nn.softmax(linear(targets, policy.head_weight[eagle.vocab].astype(jnp.float32)))
    index = jnp.arange(batch.tokens.shape[1])[None]
    losses, agreements = [], []
    for depth, output in enumerate(predictions(eagle, policy, batch, steps)):
        logprobs = jax.nn.log_softmax(eagle.logits(output, head))
        overlap = jnp.minimum(wanted, jnp.exp(logprobs)).sum(-1)
        entropy = -(wanted * logprobs).sum(-1)
        terms = -_ACCEPTANCE_WEIGHT * jnp.log(overlap + 1e-6) + (1 - _ACCEPTANCE_WEIGHT) * entropy
        if not eagle.config.is_eagle3:
            terms += _FEATURE_WEIGHT * optax.huber_loss(output, eagle.fuse(targets)).mean(-1)
        # A draft that would have begun in the rollout before does not count.
        weights = jnp.where(index - depth >= batch.segments, batch.weights, 0)
        weights /= jnp.maximum(weights.sum(), 1)
        losses.append(_DEPTH_DECAY**depth * (weights * terms).sum())
        agreements.append(jnp.where(logprobs.argmax(-1) == wanted.argmax(-1), weights, 0).sum())
    total = jnp.stack(losses).sum() / sum(_DEPTH_DECAY**depth for depth in range(steps))
    return total, DrafterMetrics(total, agreements[0])


@functools.partial(jax.jit, static_argnames=("config", "steps"), donate_argnames="state")
def _update(
    eagle: Eagle,
    state: Any,
    config: ModelConfig,
    policy: Params,
    batch: DrafterBatch,
    rate: float,
    steps: int,
) -> tuple[Eagle, Any, DrafterMetrics]:
    def objective(params: Params) -> tuple[jax.Array, DrafterMetrics]:
        trained = dataclasses.replace(eagle, params=params)
        return loss(trained, Decoder(config, policy), batch, steps)

    def moved(x: jax.Array, update: jax.Array) -> jax.Array:
        return x - rate * (update + _WEIGHT_DECAY * x if x.ndim > 1 else update)

    # The drafter is trained in float32, but it drafts in the policy's dtype. If that is narrower,
    # the device's fast products are precise enough.
    is_narrow = policy["embed"].dtype != jnp.float32
    with jax.default_matmul_precision("default") if is_narrow else contextlib.nullcontext():
        gradients, metrics = jax.grad(objective, has_aux=True)(eagle.params)
    updates, state = _OPTIMIZER.update(gradients, state)
    if not eagle.config.is_eagle3:
        updates["fc"] *= np.array(_FC_RATES, np.float32).repeat(config.hidden_size)[None]
    params = jax.tree.map(moved, eagle.params, updates)
    return dataclasses.replace(eagle, params=params), state, metrics


class DrafterTrainer:
    """Holds an fp32 drafter and its optimiser. Each `update` is short, and complete.

    An accelerator trains on the drafter's whole window, and unrolls EAGLE-3 further than a CPU.
    """

    def __init__(self, eagle: Eagle, seed: int = 0) -> None:
        is_on_cpu = jax.default_backend() == "cpu"
        self.restart_from(eagle)
        self._rows, self._length = (2, 256) if is_on_cpu else (1, WINDOW)
        self._steps = 1
        if eagle.config.is_eagle3:
            self._steps = 2 if is_on_cpu else 4
        self._state = _OPTIMIZER.init(self.eagle.params)
        self._rng = np.random.default_rng(seed)

    @property
    def tokens(self) -> int:
        """The number of tokens in each update."""
        return self._rows * self._length

    def restart_from(self, eagle: Eagle) -> None:
        """Takes other weights of the same shapes, and keeps the optimiser's state."""
        eagle = jax.device_get(eagle)  # So that it is free to go wherever the policy is.
        params = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), eagle.params)
        self.eagle: Eagle = dataclasses.replace(eagle, params=params)

    def compile(self, buffer: ReplayBuffer, config: ModelConfig, policy: Params) -> None:
        """Compiles `update`, and changes nothing. Any thread may call it."""
        rng = np.random.default_rng(0)
        batch = buffer.batch(rng, self._rows, self._length, config.hidden_size)
        _update.lower(self.eagle, self._state, config, policy, batch, 0.0, self._steps).compile()

    def update(
        self, buffer: ReplayBuffer, config: ModelConfig, policy: Params, pace: float
    ) -> DrafterMetrics:
        """Takes one step, at `pace` times the peak rate, which an untrained drafter needs."""
        batch = buffer.batch(self._rng, self._rows, self._length, config.hidden_size)
        rate = pace * _PEAK_RATE * min(_TUNED_WIDTH / config.hidden_size, 1)
        self.eagle, self._state, metrics = _update(
            self.eagle, self._state, config, policy, batch, rate, self._steps
        )
        return jax.device_get(metrics)


def train_new(
    shape: EagleConfig,
    buffer: ReplayBuffer,
    config: ModelConfig,
    policy: Params,
    *,
    vocab: int | None,
    seed: int,
    seconds_left: Callable[[], float],
    report: Callable[[int, float], None],
) -> Eagle:
    """Trains a drafter from scratch, for as long as there is time.

    Args:
        vocab: It proposes only this many of the buffer's commonest tokens.
        report: Gets the updates so far, and how often its first choice was the policy's, lately.
    """
    # Tokens that were hardly seen cannot be learnt, and would only slow training and drafting.
    seen = int(np.count_nonzero(buffer.token_counts(config.vocab_size) > 1))
    usual = min(-(-seen // _VOCAB_STEP) * _VOCAB_STEP, default_vocab(config))
    ids = buffer.commonest(vocab or usual, config.vocab_size)
    if shape.is_eagle3:
        shape = dataclasses.replace(shape, draft_vocab=len(ids))
    trainer = DrafterTrainer(initial(shape, ids, policy, seed, config.layer_class), seed)
    peak = 1 if shape.is_eagle3 else _EAGLE1_PACE
    seconds, agreement, updates = seconds_left(), 0.0, 0
    while updates < _RAMP or seconds_left() > 2 * (seconds - seconds_left()) / updates:
        updates += 1
        share_left = max(seconds_left(), 0) / max(seconds, 1e-9)
        pace = peak * min(updates / _RAMP, 1) * min(1.5 * share_left + 0.01, 1)
        metrics = trainer.update(buffer, config, policy, pace)
        agreement += (float(metrics.agreement) - agreement) / min(updates, 20)
        report(updates, agreement)
    return trainer.eagle
