"""The sampler's compiled programs. Plain decoding is the step whose tree is only a root."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jdelta.drafter import eagle as eagles
from jdelta.drafter import tree as trees
from jdelta.drafter.eagle import Eagle, Shape
from jdelta.drafter.tree import Tree, take
from jdelta.models import attention, sampling
from jdelta.models.attention import KV
from jdelta.models.config import Config
from jdelta.models.decoder import Decoder, Params
from jdelta.models.sampling import Sampling
from jdelta.rl.rollout.cache import Cache, write


class Strategy(NamedTuple):
    """A way to take one step."""

    drafter: Literal["none", "ngram", "eagle"]
    shape: Shape


PLAIN = Strategy("none", Shape(depth=0, width=1, nodes=1))


class Rows(NamedTuple):
    """What the host knows of each row."""

    lengths: Any  # int[rows]: tokens in the cache. The last one sampled is not.
    keys: Any  # uint32[rows, 2]
    # int[rows, depth + 1]: the last token and then its drafts. For EAGLE, the tokens after
    # position `max(length - depth - 1, 0)`, which its cache may lack.
    tokens: Any


class Emitted(NamedTuple):
    tokens: jax.Array  # int[rows, depth + 1]
    logprobs: jax.Array  # float32[rows, depth + 1]
    counts: jax.Array  # int[rows]: how many of those are real.


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def prefill(
    config: Config, params: Params, cache: Cache, start: jax.Array, tokens: jax.Array
) -> Cache:
    count = tokens.shape[1]
    positions = start[:, None] + jnp.arange(count)[None]
    features, entries = _decode(
        Decoder(config, params), cache, start, tokens, positions, attention.causal(count)
    )
    return _store(cache, start, entries, features)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def catch_up(
    config: Config, params: Params, eagle: Eagle, cache: Cache, start: jax.Array, tokens: jax.Array
) -> Cache:
    """Fills the drafter's cache from the stored features, so the policy never prefills twice."""
    return _read(eagle, Decoder(config, params), cache, start, tokens)[0]


@functools.partial(jax.jit, static_argnames=("config", "strategy"), donate_argnames="cache")
def step(
    config: Config,
    strategy: Strategy,
    params: Params,
    eagle: Eagle | None,
    cache: Cache,
    rows: Rows,
    how: Sampling,
) -> tuple[Cache, Emitted]:
    """Drafts a tree, samples at all its nodes in one pass, and keeps the path that agrees."""
    policy, depth, (lengths, keys, tokens) = Decoder(config, params), strategy.shape.depth, rows
    tree: Tree = trees.chain(tokens)
    if eagle is not None:
        start = jnp.maximum(lengths - depth - 1, 0)
        cache, outputs = _read(eagle, policy, cache, start, tokens)
        assert cache.drafted is not None
        last = (lengths - 1 - start)[:, None]  # For a one-token prompt, -1: the root is there too.
        root, feature = take(tokens, last), take(outputs, last)
        tree = eagles.draft(
            eagle, policy, cache.drafted, lengths, root, feature, keys, how, strategy.shape
        )
    ancestors = tree.ancestors(depth)
    positions = lengths[:, None] + ancestors.sum(-1) - 1
    features, entries = _decode(policy, cache, lengths, tree.tokens, positions, ancestors)
    sampled, logprobs = sampling.sample(policy.logits(features), keys, positions + 1, how)
    path, counts = trees.accept(tree, ancestors, sampled, depth)
    if strategy.shape.width > 1:  # A chain's accepted nodes are already first, and in order.
        entries = jax.tree.map(lambda x: take(x.swapaxes(1, 2), path).swapaxes(1, 2), entries)
        features = take(features, path)
    emitted = Emitted(take(sampled, path), take(logprobs, path), counts)
    return _store(cache, lengths, entries, features), emitted


def _decode(
    policy: Decoder,
    cache: Cache,
    lengths: jax.Array,
    tokens: jax.Array,
    positions: jax.Array,
    visible: jax.Array,
) -> tuple[jax.Array, list[KV]]:
    attend = functools.partial(attention.attend, visible=visible, lengths=lengths)
    return policy.decode(
        tokens, positions, [functools.partial(attend, prefix=kv) for kv in cache.layers]
    )


def _store(cache: Cache, start: jax.Array, entries: list[KV], features: jax.Array) -> Cache:
    # Writing only after every read keeps XLA from copying the cache to preserve the old values.
    entries, features = jax.lax.optimization_barrier((entries, features))
    layers = jax.tree.map(lambda array, new: write(array, start, new), cache.layers, entries)
    stored = None if cache.features is None else write(cache.features, start, features[:, None])
    return Cache(layers, stored, cache.drafted)


def _read(
    eagle: Eagle, policy: Decoder, cache: Cache, start: jax.Array, tokens: jax.Array
) -> tuple[Cache, jax.Array]:
    assert cache.drafted is not None
    assert cache.features is not None
    outputs, new = eagles.read(eagle, policy, cache.drafted, start, tokens, cache.features[:, 0])
    drafted = jax.tree.map(lambda array, x: write(array, start, x), cache.drafted, new)
    return cache._replace(drafted=drafted), outputs
