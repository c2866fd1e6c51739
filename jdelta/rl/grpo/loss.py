"""The GRPO loss, as TRL defines it. The loss type is in the batch's weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jdelta.drafter.tree import take
from jdelta.models import attention
from jdelta.models.attention import KV
from jdelta.models.decoder import Decoder
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.config import GRPOConfig

LOGITS = 1 << 26  # The most that one device holds at once.
_MAX_LOG_RATIO = 20.0  # Past this an exponential would swamp the gradient, and soon overflow.


class Sums(NamedTuple):
    """Over the tokens in the loss."""

    tokens: jax.Array
    loss: jax.Array
    entropy: jax.Array
    kl: jax.Array
    clipped_low: jax.Array
    clipped_high: jax.Array
    correction: jax.Array
    mismatch: jax.Array  # Between the trainer's log-probabilities and the sampler's.


def logprobs(model: Decoder, batch: Batch, args: GRPOConfig) -> tuple[jax.Array, jax.Array]:
    """Of each packed token, and the entropy there: float32[rows, packed]."""
    features, (rows, packed) = _features(model, batch, args), batch.targets.shape

    def score(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits = model.logits(part[0]) / args.temperature
        total = jax.nn.logsumexp(logits, -1)
        chosen = jnp.take_along_axis(logits, part[1][..., None], -1)[..., 0]
        entropy = total - (jnp.exp(logits - total[..., None]) * logits).sum(-1)
        return chosen - total, jax.lax.stop_gradient(entropy)

    count, logits = 1, rows // args.mesh[0] * packed * model.config.vocab
    while logits > count * LOGITS and packed % (2 * count) == 0:
        count *= 2
    if count == 1:
        return score((features, batch.targets))
    parts = (
        x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1) for x in (features, batch.targets)
    )
    scores = jax.lax.map(jax.checkpoint(score), tuple(parts))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, packed), scores)


def loss(
    model: Decoder, batch: Batch, args: GRPOConfig
) -> tuple[jax.Array, tuple[Sums, jax.Array]]:
    """This micro-batch's share of the step's loss, with its sums and its `old`."""
    current, entropy = logprobs(model, batch, args)
    live, advantages = batch.weights > 0, batch.advantages
    old = jnp.where(jnp.isnan(batch.old), jax.lax.stop_gradient(current), batch.old)

    def difference(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(live, jnp.clip(a - b, -_MAX_LOG_RATIO, _MAX_LOG_RATIO), 0)

    ratio = jnp.exp(difference(current, old))
    low = 1 - args.epsilon
    high = 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
    clipped_low, clipped_high = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    clipped = jnp.where(clipped_low, low, jnp.where(clipped_high, high, ratio))
    mismatch = difference(old, batch.sampled)
    correction = _correction(mismatch, batch, args)
    terms, kl = -clipped * advantages * correction, jnp.zeros_like(ratio)
    if args.beta:
        gap = difference(batch.reference, current)
        kl = (jnp.expm1(gap) - gap) * ratio
        terms += args.beta * kl
    total = (terms * batch.weights).sum()
    counted = entropy, kl, clipped_low, clipped_high, correction, jnp.abs(mismatch)
    sums = (x.sum(where=live, dtype=jnp.float32) for x in counted)
    return total, (Sums(live.sum(dtype=jnp.float32), total, *sums), old)


def _correction(mismatch: jax.Array, batch: Batch, args: GRPOConfig) -> jax.Array:
    """The importance weight of each token."""
    if not args.vllm_importance_sampling_correction:
        return jnp.ones_like(mismatch)
    level, _, bounding = args.vllm_importance_sampling_mode.partition("_")
    if level == "sequence":
        totals = take(mismatch, batch.places).sum(-1, where=batch.places >= 0)
        mismatch = take(totals, batch.origins // batch.places.shape[2])
    weights, most = jnp.exp(mismatch), args.vllm_importance_sampling_clip_max
    return jnp.where(weights > most, most if bounding == "truncate" else 0, weights)


def _features(model: Decoder, batch: Batch, args: GRPOConfig) -> jax.Array:
    """Products run on the packed tokens. Only attention sees completions padded and apart."""
    shared = batch.tokens.shape[1] - batch.targets.shape[1]

    def apart(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Splits the token axis, second to last, into the prompt and [completions, length]."""
        rest = jax.vmap(lambda row, places: row[..., places, :])(x[..., shared:, :], batch.places)
        return x[..., :shared, :], rest

    def attend(queries: jax.Array, new: KV) -> jax.Array:
        (first_q, rest_q), (first_k, rest_k), (first_v, rest_v) = map(apart, (queries, *new))
        prefix, visible = KV(first_k, first_v), attention.causal(batch.places.shape[2])

        def one(q: jax.Array, own: KV) -> jax.Array:
            return attention.attend(q, own, visible, prefix, batch.prompt_lengths)

        first = attention.attend(first_q, prefix, attention.causal(shared))
        rest = jax.vmap(one, -3, -3)(rest_q, KV(rest_k, rest_v))
        flat = rest.reshape(*first.shape[:-2], -1, first.shape[-1])
        packed = jax.vmap(lambda row, origins: row[..., origins, :])(flat, batch.origins)
        return jnp.concatenate([first, packed], -2)

    features = model.features(batch.tokens, batch.positions, attend, args.gradient_checkpointing)
    return features[:, shared:]
