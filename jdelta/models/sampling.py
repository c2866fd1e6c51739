"""Sampling by the Gumbel-max trick, with noise that depends only on what is being sampled.

The noise of a token is a function of the sequence's key, the position and the token's id. It does
not depend on the batch, on the step that reached the position, or on any drafter.
"""

import dataclasses
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jdelta.errors import UsageError
from jdelta.sync import arguments

_LAST_RANK = np.iinfo(np.int32).max
_LEAST_TEMPERATURE = 1e-30
_PENALTIES = 1e-20, 1e20  # Beyond these a penalised logit could overflow float32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingMetadata:
    """The sampling settings of one sequence, as scalars, or of a batch, as [batch, 1, 1] arrays.

    The numbers are run-time values, so changing them compiles nothing. A filter that no sequence
    uses is left out of the program.
    """

    temperature: Any  # Logits are divided by this.
    noise: Any  # 0 is greedy.
    top_k: Any
    top_p: Any
    has_top_k: bool = dataclasses.field(metadata={"static": True})
    has_top_p: bool = dataclasses.field(metadata={"static": True})
    min_p: Any = None  # None if unused.
    repetition_penalty: Any = None  # None if unused.


def settings(
    temperature: float,
    top_k: int | None,
    top_p: float,
    vocab: int,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
) -> SamplingMetadata:
    """Checks one sequence's settings, which are as for `Sampler.generate`, and returns them."""
    if not (_is_number(temperature) and 0 <= temperature < float("inf")):
        raise UsageError(f"temperature must be 0 or more, not {temperature!r:.80}")
    if 0 < temperature < _LEAST_TEMPERATURE:
        raise UsageError(f"a temperature of {temperature} would overflow the logits; 0 is greedy")
    if not (_is_number(top_p) and 0 < top_p <= 1):
        raise UsageError(f"top_p must be above 0 and at most 1, not {top_p!r:.80}")
    if top_k is not None and arguments.whole("top_k", top_k) < 0:
        raise UsageError(f"top_k must be positive, or 0 or None for no limit, not {top_k}")
    if min_p is not None and not (_is_number(min_p) and 0 <= min_p <= 1):
        raise UsageError(f"min_p must be from 0 to 1, or None, not {min_p!r:.80}")
    least, most = _PENALTIES
    if not (_is_number(repetition_penalty) and least <= float(repetition_penalty) <= most):
        raise UsageError(
            f"repetition_penalty must be from {least:g} to {most:g}, where 1 is no penalty, not "
            f"{repetition_penalty!r:.80}"
        )
    is_greedy = temperature == 0
    k = min(top_k or vocab, vocab)
    return SamplingMetadata(
        temperature=np.float32(temperature or 1),
        noise=np.float32(not is_greedy),
        top_k=np.int32(k),
        top_p=np.float32(top_p),
        has_top_k=not is_greedy and k < vocab,
        has_top_p=not is_greedy and top_p < 1,
        min_p=np.float32(min_p) if min_p and not is_greedy else None,
        repetition_penalty=None if repetition_penalty == 1 else np.float32(repetition_penalty),
    )


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not np.ndim(value)


def stack(rows: Sequence[SamplingMetadata]) -> SamplingMetadata:
    """Returns the settings of a batch, from those of its rows."""

    def column(name: str) -> np.ndarray:
        return np.array([getattr(row, name) for row in rows]).reshape(-1, 1, 1)

    def optional_column(name: str, off: float) -> np.ndarray | None:
        values = [getattr(row, name) for row in rows]
        if all(value is None for value in values):
            return None
        return np.array([off if x is None else x for x in values], np.float32).reshape(-1, 1, 1)

    return SamplingMetadata(
        temperature=column("temperature"),
        noise=column("noise"),
        top_k=column("top_k"),
        top_p=column("top_p"),
        has_top_k=any(row.has_top_k for row in rows),
        has_top_p=any(row.has_top_p for row in rows),
        min_p=optional_column("min_p", off=0),
        repetition_penalty=optional_column("repetition_penalty", off=1),
    )


def sequence_key(seed: int, request: int, sample: int) -> np.ndarray:
    """Returns the uint32[2] key of the noise for one sample of one request."""
    data = struct.pack("<3Q", *(number % 2**64 for number in (seed, request, sample)))
    return np.frombuffer(xxhash.xxh3_64_digest(data), "<u4")


def gumbel(keys: jax.Array, positions: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns Gumbel noise, float32[batch, tokens, ids].

    `keys` is uint32[batch, 2], `positions` is int[batch, tokens], and `ids` may have both axes too.
    It takes a few integer operations for each id: Threefry would cost as much as the model's head.
    """
    position = positions.astype(jnp.uint32)[:, :, None]
    first = scramble(scramble(keys[:, None, :1] + position) ^ keys[:, None, 1:])
    second = scramble(scramble(keys[:, None, 1:] ^ position) + keys[:, None, :1])
    bits = scramble(scramble(jnp.array(ids, jnp.uint32, ndmin=3) ^ first) + second)
    # Small values keep all 32 bits, and they are the ones that let a rare token win.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def sample(
    logits: jax.Array,
    keys: jax.Array,
    positions: jax.Array,
    metadata: SamplingMetadata,
    seen: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Samples a token for each row of logits.

    The order is vLLM's: the repetition penalty, temperature, min-p, top-k, and then top-p.

    Args:
        logits: float32[batch, tokens, vocab]
        keys: uint32[batch, 2], from `sequence_key`.
        positions: int[batch, tokens]: where in its sequence each sampled token goes.
        metadata: The batch's settings.
        seen: bool[batch, tokens, vocab]: the tokens that the repetition penalty covers, if any.

    Returns:
        The tokens, int32[batch, tokens], and their log-probabilities, which are after temperature
        and before any penalty or truncation.
    """
    distribution = unpenalised = _Distribution.of(logits, metadata.temperature)
    if seen is not None:
        penalty = jnp.where(seen, metadata.repetition_penalty, 1)
        penalised = jnp.where(logits < 0, logits * penalty, logits / penalty)
        distribution = _Distribution.of(penalised, metadata.temperature)
    ceiling = jnp.full(distribution.top.shape, _LAST_RANK, jnp.int32)
    if metadata.has_top_k:
        ceiling = _top_k_ceiling(distribution, metadata.top_k)
    if metadata.min_p is not None:  # It bounds how far a logit may be below the highest.
        gap = jnp.abs(metadata.temperature * jnp.log(metadata.min_p))
        ceiling = jnp.minimum(ceiling, jax.lax.bitcast_convert_type(gap, jnp.int32))

    def race(ceiling: jax.Array) -> jax.Array:
        """Returns the winner among the tokens whose ranks are no higher."""
        noise = metadata.noise * gumbel(keys, positions, jnp.arange(logits.shape[-1]))
        scores = distribution.logprobs() + noise
        if metadata.has_top_k or metadata.has_top_p or metadata.min_p is not None:
            scores = jnp.where(distribution.ranks() <= ceiling, scores, -jnp.inf)
        return _argmax(scores)

    if metadata.has_top_p:
        tokens = _race_in_nucleus(distribution, race, ceiling, metadata.top_p)
    else:
        tokens = race(ceiling)
    return tokens, unpenalised.only(tokens).logprobs()[..., 0]


def token_logprobs(logits: jax.Array, tokens: jax.Array, temperature: jax.Array) -> jax.Array:
    """Returns the log-probabilities that `sample` would give int[batch, tokens]."""
    return _Distribution.of(logits, temperature).only(tokens).logprobs()[..., 0]


def mark_seen(seen: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns `seen`, bool[batch, vocab], with those of int[batch, new] that are not negative."""
    rows = jnp.arange(len(seen))[:, None]
    return seen.at[rows, jnp.where(tokens < 0, seen.shape[1], tokens)].set(True, mode="drop")


def seen_in_tree(seen: jax.Array, tokens: jax.Array, ancestors: jax.Array) -> jax.Array:
    """Returns the tokens that each node of a draft has seen: bool[batch, nodes, vocab].

    Args:
        seen: bool[batch, vocab]: those of the sequence, up to and with the tree's root.
        tokens: int[batch, nodes]: each node's token.
        ancestors: int32[batch, nodes]: bit j says that node j is the node itself or above it.
    """
    rows, nodes = tokens.shape
    if nodes == 1:
        return seen[:, None]
    # A bit for each node that has the token, so that a logit takes one test and not `nodes`.
    bits = 1 << jnp.arange(nodes, dtype=jnp.int32)[None]
    places = jnp.arange(rows)[:, None], jnp.maximum(tokens, 0)
    holders = jnp.zeros(seen.shape, jnp.int32).at[places].add(jnp.where(tokens < 0, 0, bits))
    return seen[:, None] | (holders[:, None] & ancestors[:, :, None] != 0)


class _Distribution(NamedTuple):
    """A distribution over tokens. All follows from the logits anew, so nothing else is as large."""

    logits: jax.Array
    temperature: jax.Array
    top: jax.Array  # The highest logit.
    log_total: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, temperature: jax.Array) -> Self:
        top = logits.max(-1, keepdims=True)
        total = jnp.exp((logits - top) / temperature).sum(-1, keepdims=True)
        return cls(logits, temperature, top, jnp.log(total))

    def logprobs(self) -> jax.Array:
        return (self.logits - self.top) / self.temperature - self.log_total

    def ranks(self) -> jax.Array:
        """Returns 0 for the likeliest token, and more for others: a float's bits order like it."""
        return jax.lax.bitcast_convert_type(jnp.abs(self.top - self.logits), jnp.int32)

    def mass(self, ceiling: jax.Array) -> jax.Array:
        return jnp.where(self.ranks() <= ceiling, jnp.exp(self.logprobs()), 0).sum(
            -1, keepdims=True
        )

    def only(self, tokens: jax.Array) -> Self:
        return self._replace(logits=jnp.take_along_axis(self.logits, tokens[..., None], -1))


def _argmax(scores: jax.Array) -> jax.Array:
    if jax.default_backend() != "cpu":
        return scores.argmax(-1).astype(jnp.int32)
    # XLA's CPU argmax is a scalar loop, and takes all that is fused into it along.
    scores = jax.lax.optimization_barrier(scores)
    ids = jax.lax.broadcasted_iota(jnp.float32, scores.shape, scores.ndim - 1)
    beaten = scores < scores.max(-1, keepdims=True)
    return jnp.where(beaten, jnp.inf, ids).min(-1).astype(jnp.int32)


def _race_in_nucleus(
    distribution: _Distribution,
    race: Callable[[jax.Array], jax.Array],
    ceiling: jax.Array,
    top_p: jax.Array,
) -> jax.Array:
    """Returns the winner among the likeliest tokens that have `top_p` of the mass, by rejection.

    A winner stands if the tokens that are likelier have less than that. Otherwise it is outside,
    and so is every token that is no likelier, and the rest race again. Two or three rounds do for
    a whole batch, where finding the boundary takes a sort or 31 passes. Ties at it all stay.
    """
    nucleus = jnp.where(top_p < 1, top_p * distribution.mass(ceiling), jnp.inf)

    def again(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        _, ceiling, _ = state
        tokens = race(ceiling)
        likelier = distribution.only(tokens).ranks() - 1
        is_outside = (
            (distribution.mass(likelier) >= nucleus) & (likelier >= 0) & (likelier < ceiling)
        )
        return is_outside.any(), jnp.where(is_outside, likelier, ceiling), tokens

    start = jnp.array(True), ceiling, jnp.zeros(ceiling.shape[:-1], jnp.int32)
    return jax.lax.while_loop(lambda state: state[0], again, start)[2]


def _top_k_ceiling(distribution: _Distribution, k: jax.Array) -> jax.Array:
    """Returns the rank of the `k`th token, by bisection, which is cheaper than a sort."""

    def refine(i: jax.Array, bound: jax.Array) -> jax.Array:
        trial = bound | jnp.int32(1 << 30) >> i
        below = jnp.where(distribution.ranks() < trial, 1.0, 0.0).sum(-1, keepdims=True)
        return jnp.where(below < k.astype(jnp.float32), trial, bound)

    return jax.lax.fori_loop(0, 31, refine, jnp.zeros(distribution.top.shape, jnp.int32))


def scramble(x: jax.Array) -> jax.Array:
    """Hashes uint32 with a bijection in which each bit affects all."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x7FEB352D)
    x = (x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B)
    return x ^ x >> np.uint32(16)
