"""Attention over pages of keys and values, in plain XLA. `paged_attention.py` is its kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.pallas.products import einsum

MOST_NEW = 32  # Tokens that one mask can describe.
MASKED = -1e30  # Below any score, and finite, so that a difference of two is never NaN.


class PagedMask(NamedTuple):
    """Which keys each query sees: all of its row's first `lengths`, and some of the next `span`."""

    table: jax.Array  # int32[rows, most pages]: each row's pages, in order.
    lengths: jax.Array  # int32[rows]
    masks: jax.Array  # int32[rows, queries]: bit j is for the key at `lengths + j`.


class _Softmax(NamedTuple):
    """Of the keys so far. Each array is [rows, heads, queries, ...]."""

    top: jax.Array  # The highest score.
    total: jax.Array  # The sum of exp(score - top).
    mixed: jax.Array  # The sum of the values, with those weights.


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    sight: PagedMask,
    *,
    span: int,
    block: int,
) -> jax.Array:
    """Lists the pages in use, row after row, and goes through that list `block` at a time.

    So the work follows the live tokens, however unequal the rows are and however large the pool.

    Args:
        queries: [rows, heads, group, queries, width]
        keys: [pages, heads, page size, width]. Even slots that nothing sees must be finite.
            uint16 stands for the bits of bfloat16.
        values: The same.
        sight: Every query must see some key.
        span: At most `MOST_NEW`.
        block: Pages to gather at once.

    Returns:
        float32, in the shape of `queries`.
    """
    rows, heads, group, count, width = queries.shape
    page_size = keys.shape[2]
    scaled = (queries * width**-0.5).reshape(rows, heads, group * count, width)
    masks = jnp.tile(sight.masks, (1, group))
    pages_used = (sight.lengths + span + page_size - 1) // page_size
    ends = jnp.cumsum(pages_used)

    def add_block(index: jax.Array, so_far: _Softmax) -> _Softmax:
        # Items past the end of the list fall to the last row, beyond the keys that it sees.
        items = index * block + jnp.arange(block, dtype=jnp.int32)
        row = (items[:, None] >= ends[None, :-1]).sum(1, dtype=jnp.int32)
        column = items - (ends - pages_used)[row]
        page = sight.table.at[row, column].get(mode="clip")
        first = column * page_size - sight.lengths[row]
        new = first[:, None, None] + jnp.arange(page_size, dtype=jnp.int32)[None, None]
        is_seen = (new < 0) | ((new < span) & (masks[row][:, :, None] >> (new & 31) & 1 == 1))

        scores = einsum("phqd,phkd->phqk", scaled[row], _floats(keys[page]))
        scores = jnp.where(is_seen[:, None], scores, -jnp.inf)
        top = so_far.top.at[row].max(scores.max(-1))
        weights = jnp.exp(scores - top[row][..., None])
        mixed = einsum("phqk,phkd->phqd", weights, _floats(values[page]))
        decay = jnp.exp(so_far.top - top)
        return _Softmax(
            top=top,
            total=(so_far.total * decay).at[row].add(weights.sum(-1)),
            mixed=(so_far.mixed * decay[..., None]).at[row].add(mixed),
        )

    nothing = _Softmax(
        top=jnp.full(scaled.shape[:-1], MASKED, jnp.float32),
        total=jnp.zeros(scaled.shape[:-1], jnp.float32),
        mixed=jnp.zeros(scaled.shape, jnp.float32),
    )
    found = lax.fori_loop(0, (ends[-1] + block - 1) // block, add_block, nothing)
    return (found.mixed / found.total[..., None]).reshape(queries.shape)


def _floats(stored: jax.Array) -> jax.Array:
    if stored.dtype != jnp.uint16:
        return stored
    return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
