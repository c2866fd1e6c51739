"""Grouped-query attention of some new tokens over a cached prefix and over each other."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jdelta.pallas.products import einsum

_MASKED = -1e30  # Finite, so that a row with nothing to attend to gives no NaN.


class KV(NamedTuple):
    keys: jax.Array  # [batch, kv_heads, tokens, head_width]
    values: jax.Array  # The same.


def attend(
    queries: jax.Array,  # [batch, kv_heads, group, new, head_width]
    new: KV,
    visible: jax.Array,  # bool[batch or 1, new, new]: which new tokens each one sees
    prefix: KV | None = None,
    lengths: jax.Array | None = None,  # int[batch]: how much of the prefix is filled
) -> jax.Array:
    """Returns float32 in the shape of `queries`.

    The new tokens are not in the cache, so a caller that speculates need store only what it keeps.
    """
    parts = [(new, visible)]
    if prefix is not None and lengths is not None:
        filled = jnp.arange(prefix.keys.shape[2])[None] < lengths[:, None]
        parts.append((prefix, filled[:, None]))
    queries = queries * queries.shape[-1] ** -0.5
    scores = [
        jnp.where(mask[:, None, None], einsum("bhgqd,bhkd->bhgqk", queries, kv.keys), _MASKED)
        for kv, mask in parts
    ]
    weights = jnp.split(jax.nn.softmax(jnp.concatenate(scores, -1)), [visible.shape[-1]], -1)
    first, *rest = (
        einsum("bhgqk,bhkd->bhgqd", part, kv.values)
        for part, (kv, _) in zip(weights, parts, strict=False)
    )
    return sum(rest, first)


def causal(tokens: int) -> jax.Array:
    return jnp.tri(tokens, dtype=bool)[None]
