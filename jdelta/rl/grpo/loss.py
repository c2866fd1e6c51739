"""The GRPO loss, as TRL defines it. How tokens are averaged is in the batch's weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.scoring import Scores

_MAX_LOG_RATIO = 20.0  # Past this an exponential would swamp the gradient, and soon overflow.
_CISPO_CAP = 5.0


class Sums(NamedTuple):
    """Over the tokens in the loss."""

    tokens: jax.Array
    loss: jax.Array
    entropy: jax.Array
    kl: jax.Array
    correction: jax.Array
    mismatch: jax.Array  # Between the trainer's log-probabilities and the sampler's.
    ratios: jax.Array  # How many could be clipped: one for each token, or for each completion.
    clipped_low: jax.Array
    clipped_high: jax.Array


def loss(
    scores: Scores, batch: Batch, args: GRPOConfig
) -> tuple[jax.Array, tuple[Sums, jax.Array]]:
    """This micro-batch's share of the step's loss, with its sums and its `old`."""
    current = scores.logprobs
    live = batch.weights > 0
    old = jnp.where(jnp.isnan(batch.old), jax.lax.stop_gradient(current), batch.old)

    def difference(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(live, jnp.clip(a - b, -_MAX_LOG_RATIO, _MAX_LOG_RATIO), 0)

    moved = difference(current, old)
    share = live.astype(jnp.float32)  # Of a ratio, that each token has.
    ratio = token_ratio = jnp.exp(moved)
    if args.importance_sampling_level == "sequence":
        share /= jnp.maximum(_by_completion(share, batch), 1)
        ratio = jnp.exp(_by_completion(moved * share, batch))
    gain, clipped_low, clipped_high = _clip(ratio, current, batch.advantages, args)
    mismatch = difference(old, jnp.where(jnp.isnan(batch.sampled), old, batch.sampled))
    correction = _correction(mismatch, batch, args)
    terms = -gain * batch.advantages * correction
    kl = jnp.zeros_like(ratio)
    if args.beta:
        gap = difference(batch.reference, current)
        kl = (jnp.expm1(gap) - gap) * token_ratio
        terms += args.beta * kl
    total = (terms * batch.weights).sum()
    sums = Sums(
        tokens=live.sum(dtype=jnp.float32),
        loss=total,
        entropy=scores.entropy.sum(where=live),
        kl=kl.sum(where=live),
        correction=correction.sum(where=live),
        mismatch=jnp.abs(mismatch).sum(),
        ratios=share.sum(),
        clipped_low=share.sum(where=clipped_low),
        clipped_high=share.sum(where=clipped_high),
    )
    return total, (sums, old)


def _clip(
    ratio: jax.Array, logprobs: jax.Array, advantages: jax.Array, args: GRPOConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What an advantage is multiplied by, and where the ratio was too low and too high."""
    if args.loss_type == "cispo":
        cap = _CISPO_CAP if args.epsilon_high is None else args.epsilon_high
        gain = jax.lax.stop_gradient(jnp.minimum(ratio, cap)) * logprobs
        return gain, jnp.zeros(ratio.shape, bool), (ratio > cap) & (advantages > 0)
    low = 1 - args.epsilon
    high = 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)
    is_low = (ratio < low) & (advantages < 0)
    is_high = (ratio > high) & (advantages > 0)
    return jnp.where(is_low, low, jnp.where(is_high, high, ratio)), is_low, is_high


def _correction(mismatch: jax.Array, batch: Batch, args: GRPOConfig) -> jax.Array:
    """The importance weight of each token."""
    if not args.vllm_importance_sampling_correction:
        return jnp.ones_like(mismatch)
    level, _, bounding = args.vllm_importance_sampling_mode.partition("_")
    weights = jnp.exp(_by_completion(mismatch, batch) if level == "sequence" else mismatch)
    most = args.vllm_importance_sampling_clip_max
    return jnp.where(weights > most, most if bounding == "truncate" else 0, weights)


def _by_completion(x: jax.Array, batch: Batch) -> jax.Array:
    """For each token, the sum over its completion. `x` must be 0 for prompts."""

    def in_row(values: jax.Array, ends: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(values, ends - 1, len(ends))[ends - 1]

    return jax.vmap(in_row)(x, batch.ends)
