"""Sampling by the Gumbel-max trick, with noise that depends only on what is being sampled.

The noise of a token is a function of the sequence's key, the position and the token's id. It does
not depend on the batch, on the step that reached the position, or on any drafter.
"""

import dataclasses
import struct

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jdelta.errors import UsageError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    """The numbers are run-time values, so changing them compiles nothing."""

    temperature: np.float32  # Logits are divided by this.
    noise: np.float32  # 0 is greedy.
    top_k: np.int32
    top_p: np.float32
    truncates: bool = dataclasses.field(metadata={"static": True})


def settings(temperature: float, top_k: int | None, top_p: float, vocab: int) -> Sampling:
    if not 0 <= temperature < float("inf"):
        raise UsageError(f"temperature must be 0 or more, not {temperature}")
    if not 0 < top_p <= 1:
        raise UsageError(f"top_p must be above 0 and at most 1, not {top_p}")
    if top_k is not None and top_k < 0:
        raise UsageError(f"top_k must be positive, or 0 or None for no limit, not {top_k}")
    k = min(top_k or vocab, vocab)
    truncates = temperature > 0 and (k < vocab or top_p < 1)
    noise = np.float32(temperature > 0)
    return Sampling(np.float32(temperature or 1), noise, np.int32(k), np.float32(top_p), truncates)


def sequence_key(seed: int, request: int, sample: int) -> np.ndarray:
    """uint32[2]."""
    data = struct.pack("<3Q", *(number % 2**64 for number in (seed, request, sample)))
    return np.frombuffer(xxhash.xxh3_64_digest(data), "<u4")


def gumbel(keys: jax.Array, positions: jax.Array, ids: jax.Array) -> jax.Array:
    """float32[batch, tokens, ids], from uint32[batch, 2] keys and int[batch, tokens] positions.

    A few integer operations for each id: Threefry would cost as much as the model's head does.
    """
    position = positions.astype(jnp.uint32)[:, :, None]
    first = _scramble(_scramble(keys[:, None, :1] + position) ^ keys[:, None, 1:])
    second = _scramble(_scramble(keys[:, None, 1:] ^ position) + keys[:, None, :1])
    bits = _scramble(_scramble(ids.astype(jnp.uint32)[None, None] ^ first) + second)
    # Small values keep all 32 bits, and they are the ones that let a rare token win.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def sample(
    logits: jax.Array, keys: jax.Array, positions: jax.Array, how: Sampling
) -> tuple[jax.Array, jax.Array]:
    """Tokens for float32[batch, tokens, vocab] logits, and their log-probabilities.

    Those are after temperature, and before top-k and top-p.
    """
    logprobs = jax.nn.log_softmax(logits / how.temperature)
    scores = logprobs + how.noise * gumbel(keys, positions, jnp.arange(logits.shape[-1]))
    if how.truncates:
        scores = jnp.where(_kept(logprobs, how), scores, -jnp.inf)
    tokens = _argmax(scores)
    return tokens, jnp.take_along_axis(logprobs, tokens[..., None], -1)[..., 0]


def _argmax(scores: jax.Array) -> jax.Array:
    if jax.default_backend() != "cpu":
        return scores.argmax(-1).astype(jnp.int32)
    # XLA's CPU argmax is a scalar loop, and takes all that is fused into it along.
    scores = jax.lax.optimization_barrier(scores)
    ids = jax.lax.broadcasted_iota(jnp.float32, scores.shape, scores.ndim - 1)
    beaten = scores < scores.max(-1, keepdims=True)
    return jnp.where(beaten, jnp.inf, ids).min(-1).astype(jnp.int32)


def _kept(logprobs: jax.Array, how: Sampling) -> jax.Array:
    """Top-k, and then top-p of what that leaves. Ties at a boundary all stay."""
    # The bits of a positive float order as it does, so this is a rank: 0 is a certain token.
    ranks = jax.lax.bitcast_convert_type(jnp.abs(logprobs), jnp.int32)
    kept = _heaviest(ranks, jnp.ones_like(logprobs), how.top_k.astype(jnp.float32))
    mass = jnp.where(kept, jnp.exp(logprobs), 0)
    target = jnp.where(how.top_p < 1, how.top_p * mass.sum(-1, keepdims=True), jnp.inf)
    return kept & _heaviest(ranks, mass, target)


def _heaviest(ranks: jax.Array, weights: jax.Array, target: jax.Array) -> jax.Array:
    """The lowest ranks whose weights reach `target`, by bisection, which is cheaper than a sort."""

    def refine(i: jax.Array, bound: jax.Array) -> jax.Array:
        trial = bound | jnp.int32(1 << 30) >> i
        below = jnp.where(ranks < trial, weights, 0).sum(-1, keepdims=True)
        return jnp.where(below < target, trial, bound)

    return ranks <= jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(ranks[..., :1]))


def _scramble(x: jax.Array) -> jax.Array:
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x7FEB352D)
    x = (x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B)
    return x ^ x >> np.uint32(16)
