"""Attention over packed sequences, in plain XLA. `packed_attention.py` is its kernel.

Key `j` is seen by the queries from `j` up to `ends[j]`. A completion's keys end where it does, and
a prompt's where the last of its completions does. A sliding window compares positions as well,
since each completion sees a prompt's key for a stretch of its own. Both passes go a pair of tiles
at a time and skip the pairs that see nothing, so memory is linear in the length.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jdelta.pallas.paged_reference import MASKED
from jdelta.pallas.products import einsum

T = TypeVar("T")

RESULTS = "attention"  # What a checkpoint policy saves, to spare a second forward pass.


class Window(NamedTuple):
    """A sliding window: a key is seen only from positions below its expiry."""

    positions: jax.Array  # int32[tokens]
    expiries: jax.Array  # int32[tokens]: each position, plus the window's length.


class TileSchedule(NamedTuple):
    """The tiles of the other side that each tile of queries, or of keys, must visit."""

    order: jax.Array  # int32[tiles, other tiles]: first those that need no mask.
    unmasked: jax.Array  # int32[tiles]: how many those are.
    total: jax.Array  # int32[tiles]


def tile_schedule(
    ends: jax.Array,
    query_tile: int,
    key_tile: int,
    window: Window | None = None,
    *,
    by_key: bool = False,
) -> TileSchedule:
    """Returns the key tiles that each query tile sees, or with `by_key` the other way round."""
    queries = jnp.arange(0, len(ends), query_tile)[:, None]  # Each tile's first.
    keys = jnp.arange(0, len(ends), key_tile)[None]
    tiled_ends = ends.reshape(1, -1, key_tile)
    sees_some = (keys < queries + query_tile) & (queries < tiled_ends.max(2))
    sees_all = (keys + key_tile <= queries + 1) & (queries + query_tile <= tiled_ends.min(2))
    if window is not None:
        positions = window.positions.reshape(-1, 1, query_tile)
        expiries = window.expiries.reshape(1, -1, key_tile)
        sees_some &= positions.min(2) < expiries.max(2)
        sees_all &= positions.max(2) < expiries.min(2)
    ranks = jnp.where(sees_all, 0, jnp.where(sees_some, 1, 2))
    if by_key:
        ranks = ranks.T
    return TileSchedule(
        order=jnp.argsort(ranks, axis=1, dtype=jnp.int32),
        unmasked=(ranks < 1).sum(1, dtype=jnp.int32),
        total=(ranks < 2).sum(1, dtype=jnp.int32),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ends: jax.Array,
    window: Window | None = None,
    tile: int = 128,
) -> jax.Array:
    """Returns causal attention within packed sequences, in the shape and dtype of `queries`.

    Args:
        queries: [heads, group, tokens, head_dim]
        keys: [heads, tokens, head_dim]
        values: [heads, tokens, head_dim]
        ends: int32[tokens]: the first query that no longer sees each key, which is after that key.
        window: Hides the keys that are too far back, if it is given.
        tile: The tokens in a tile. It must divide the length.
    """
    return _forward(queries, keys, values, ends, window, tile)[0]


class AttentionResiduals(NamedTuple):
    """The values that the forward pass saves for the backward one."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    ends: jax.Array
    window: Window | None
    output: jax.Array
    logsumexps: jax.Array  # float32: the log of each query's softmax's denominator.


class _Tiles:
    """The arrays of one call, a tile at a time."""

    def __init__(
        self, queries: jax.Array, keys: jax.Array, ends: jax.Array, window: Window | None, size: int
    ) -> None:
        self._queries = queries
        self._keys = keys
        self._ends = ends
        self._window = window
        self._size = size
        self._schedule = tile_schedule(ends, size, size, window)
        self.scale = queries.shape[-1] ** -0.5
        self.count = len(ends) // size

    def get(self, x: jax.Array, tile: jax.Array) -> jax.Array:
        """Returns one tile of `x`, whose second axis from the end is the tokens."""
        return lax.dynamic_slice_in_dim(x, tile * self._size, self._size, x.ndim - 2)

    def put(self, x: jax.Array, tile: jax.Array, new: jax.Array) -> jax.Array:
        """Returns `x` with one tile replaced by `new`."""
        start = tile * self._size
        return lax.dynamic_update_slice_in_dim(x, new.astype(x.dtype), start, x.ndim - 2)

    def scores(self, query_tile: jax.Array, key_tile: jax.Array) -> jax.Array:
        """Returns the scaled and masked scores of a pair of tiles: [heads, group, query, key]."""
        within = jnp.arange(self._size)
        query = query_tile * self._size + within[:, None]
        key = key_tile * self._size + within[None]
        is_seen = (key <= query) & (query < self.get(self._ends[:, None], key_tile).T)
        if self._window is not None:
            positions, expiries = (x[:, None] for x in self._window)
            is_seen &= self.get(positions, query_tile) < self.get(expiries, key_tile).T
        pair = self.get(self._queries, query_tile), self.get(self._keys, key_tile)
        return jnp.where(is_seen[None, None], einsum("hgqd,hkd->hgqk", *pair) * self.scale, MASKED)

    def fold(self, query_tile: jax.Array, add: Callable[[jax.Array, T], T], start: T) -> T:
        """Folds `add` over the tiles of keys that some query of this tile sees."""
        order, _, count = self._schedule
        return lax.fori_loop(0, count[query_tile], lambda i, x: add(order[query_tile, i], x), start)


def _forward(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ends: jax.Array,
    window: Window | None,
    tile: int,
) -> tuple[jax.Array, AttentionResiduals]:
    """Returns the attention's output, by online softmax, and the residuals."""
    tiles = _Tiles(queries, keys, ends, window, tile)

    def finish_queries(own: jax.Array, results: tuple[Any, Any]) -> tuple[Any, Any]:
        def add_keys(other: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            output, row_max, total = carry
            scores = tiles.scores(own, other)
            new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_max)
            decay = jnp.exp(row_max - new_max)
            new = einsum("hgqk,hkd->hgqd", weights.astype(values.dtype), tiles.get(values, other))
            return output * decay + new, new_max, total * decay + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros((*queries.shape[:2], tile, queries.shape[3]), jnp.float32)
        init = zeros, zeros[..., :1] + MASKED, zeros[..., :1]
        output, row_max, total = tiles.fold(own, add_keys, init)
        return (
            tiles.put(results[0], own, output / total),
            tiles.put(results[1], own, row_max + jnp.log(total)),
        )

    blank = jnp.zeros_like(queries), jnp.zeros((*queries.shape[:3], 1), jnp.float32)
    output, logsumexps = lax.fori_loop(0, tiles.count, finish_queries, blank)
    output, logsumexps = (checkpoint_name(x, RESULTS) for x in (output, logsumexps))
    return output, AttentionResiduals(queries, keys, values, ends, window, output, logsumexps)


def _backward(tile: int, residuals: AttentionResiduals, d_output: jax.Array) -> tuple[Any, ...]:
    """Returns the cotangents of the queries, keys and values, and None for the mask."""
    queries, keys, values, ends, window, output, logsumexps = residuals
    tiles = _Tiles(queries, keys, ends, window, tile)
    deltas = (d_output.astype(jnp.float32) * output.astype(jnp.float32)).sum(-1, keepdims=True)

    def finish_queries(own: jax.Array, results: tuple[Any, ...]) -> tuple[Any, ...]:
        d_own = tiles.get(d_output, own)

        def add_keys(other: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            d_queries, d_keys, d_values = carry
            weights = jnp.exp(tiles.scores(own, other) - tiles.get(logsumexps, own))
            d_weights = einsum("hgqd,hkd->hgqk", d_own, tiles.get(values, other))
            d_scores = weights * (d_weights - tiles.get(deltas, own)) * tiles.scale
            d_scores = d_scores.astype(queries.dtype)
            for_keys = einsum("hgqk,hgqd->hkd", d_scores, tiles.get(queries, own))
            for_values = einsum("hgqk,hgqd->hkd", weights.astype(d_own.dtype), d_own)
            return (
                d_queries + einsum("hgqk,hkd->hgqd", d_scores, tiles.get(keys, other)),
                tiles.put(d_keys, other, tiles.get(d_keys, other) + for_keys),
                tiles.put(d_values, other, tiles.get(d_values, other) + for_values),
            )

        start = jnp.zeros(d_own.shape, jnp.float32), *results[1:]
        d_queries, d_keys, d_values = tiles.fold(own, add_keys, start)
        return tiles.put(results[0], own, d_queries), d_keys, d_values

    zeros = jnp.zeros(keys.shape, jnp.float32)
    cotangents = lax.fori_loop(
        0, tiles.count, finish_queries, (jnp.zeros_like(queries), zeros, zeros)
    )
    return *(x.astype(queries.dtype) for x in cotangents), None, None


attend.defvjp(_forward, _backward)
