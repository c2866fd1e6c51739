"""Attention over pages of keys and values, in plain XLA. `paged_attention.py` is its kernel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jdelta.pallas.products import einsum

MOST_NEW = 32  # Tokens that one mask can describe.
MASKED = -1e30  # Below any score, and finite, so that a difference of two is never NaN.


class PagedMask(NamedTuple):
    """The keys that each query sees: its row's first `lengths`, and some of the next `span`."""

    table: jax.Array  # int32[rows, most pages]: each row's pages, in order.
    lengths: jax.Array  # int32[rows]
    masks: jax.Array  # int32[rows, queries]: bit j is for the key at `lengths + j`.
    # int32[rows, queries]: in a sliding window, the first position that each query sees, which
    # is at most `lengths`. Pages that no query sees are not read.
    firsts: jax.Array | None = None


class _Softmax(NamedTuple):
    """The state of an online softmax over the keys so far: [rows, heads, queries, ...]."""

    row_max: jax.Array  # The highest score.
    total: jax.Array  # The sum of exp(score - row_max).
    output: jax.Array  # The sum of the values, with those weights.


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    paged_mask: PagedMask,
    *,
    span: int,
    block: int,
) -> jax.Array:
    """Returns the attention of each row's queries over its pages of keys and values.

    It lists the pages in use, row after row, and goes through that list `block` at a time. So the
    work follows the live tokens, however unequal the rows are and however large the pool.

    Args:
        queries: [rows, heads, group, queries, head_dim]
        keys: [pages, heads, page size, head_dim]. Even slots that nothing sees must be finite.
            uint16 stands for the bits of bfloat16.
        values: As `keys`.
        paged_mask: The keys that each query sees. Every query must see some key.
        span: How many keys after a row's length the mask describes, at most `MOST_NEW`.
        block: Pages to gather at once.

    Returns:
        float32, in the shape of `queries`.
    """
    rows, heads, group, count, head_dim = queries.shape
    page_size = keys.shape[2]
    scaled = (queries * head_dim**-0.5).reshape(rows, heads, group * count, head_dim)
    masks = jnp.tile(paged_mask.masks, (1, group))
    firsts = None if paged_mask.firsts is None else jnp.tile(paged_mask.firsts, (1, group))
    last_pages = (paged_mask.lengths + span + page_size - 1) // page_size
    ends = jnp.cumsum(last_pages - (0 if firsts is None else firsts.min(1) // page_size))

    def add_block(index: jax.Array, carry: _Softmax) -> _Softmax:
        # Items past the end of the list fall to the last row, beyond the keys that it sees.
        items = index * block + jnp.arange(block, dtype=jnp.int32)
        row = (items[:, None] >= ends[None, :-1]).sum(1, dtype=jnp.int32)
        column = items - (ends - last_pages)[row]
        page = paged_mask.table.at[row, column].get(mode="clip")
        first = column * page_size - paged_mask.lengths[row]
        new = first[:, None, None] + jnp.arange(page_size, dtype=jnp.int32)[None, None]
        is_seen = (new < 0) | ((new < span) & (masks[row][:, :, None] >> (new & 31) & 1 == 1))
        if firsts is not None:
            oldest = firsts[row] - paged_mask.lengths[row][:, None]
            is_seen &= new >= oldest[:, :, None]

        scores = einsum("phqd,phkd->phqk", scaled[row], _floats(keys[page]))
        scores = jnp.where(is_seen[:, None], scores, -jnp.inf)
        row_max = carry.row_max.at[row].max(scores.max(-1))
        weights = jnp.exp(scores - row_max[row][..., None])
        output = einsum("phqk,phkd->phqd", weights, _floats(values[page]))
        decay = jnp.exp(carry.row_max - row_max)
        return _Softmax(
            row_max=row_max,
            total=(carry.total * decay).at[row].add(weights.sum(-1)),
            output=(carry.output * decay[..., None]).at[row].add(output),
        )

    init = _Softmax(
        row_max=jnp.full(scaled.shape[:-1], MASKED, jnp.float32),
        total=jnp.zeros(scaled.shape[:-1], jnp.float32),
        output=jnp.zeros(scaled.shape, jnp.float32),
    )
    final = lax.fori_loop(0, (ends[-1] + block - 1) // block, add_block, init)
    return (final.output / final.total[..., None]).reshape(queries.shape)


def _floats(stored: jax.Array) -> jax.Array:
    """Returns stored keys or values as floats, reading uint16 as the bits of bfloat16."""
    if stored.dtype != jnp.uint16:
        return stored
    return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
