"""Attention over packed sequences, for Hopper. `packed_reference.py` describes it.

The backward pass is two kernels, one for the queries and one for the keys and values. That computes
the scores twice, but needs no atomic additions, so its result is the same at every run.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas import pipeline
from jdelta.pallas.packed_reference import RESULTS, AttentionResiduals, Window, tile_schedule
from jdelta.pallas.paged_reference import MASKED
from jdelta.pallas.pipeline import ROWS, TILE, ComputeWarpgroup, StreamedTile
from jdelta.pallas.tiles import Ref

_MATRIX = plgpu.Layout.WGMMA
_LOG2_E = math.log2(math.e)  # Exponents are in base 2, which is what the hardware has.
# By head size: tokens in a streamed tile, and tiles in flight. Going back, twice as many scores
# need registers. Heads of 256 leave little of those, or of shared memory.
_FORWARD = {64: (128, 3), 128: (128, 3), 256: (64, 2)}
_BACKWARD = {64: (64, 4), 128: (64, 4), 256: (32, 3)}


def takes(dtype: np.dtype, head_dim: int) -> bool:
    """Returns whether the kernels support this dtype and head size."""
    return dtype.itemsize == 2 and head_dim in _FORWARD


@jax.custom_vjp
def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    ends: jax.Array,
    window: Window | None = None,
) -> jax.Array:
    """Computes `packed_reference.attend`, with tiles of its own size."""
    return _forward(queries, keys, values, ends, window)[0]


def _forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, ends: jax.Array, window: Window | None
) -> tuple[jax.Array, AttentionResiduals]:
    """Returns the attention's output, and the residuals for the backward pass."""
    flat = _by_head(queries)
    size, stages = _FORWARD[keys.shape[2]]
    output, logsumexps = pipeline.launch(
        _forward_kernel,
        held=[flat],
        streamed=[keys, values],
        others=[_spans(ends, window)],
        results=[_like(flat), jax.ShapeDtypeStruct(flat.shape[:2], jnp.float32)],
        schedule=tile_schedule(ends, TILE, size, window),
        stages=stages,
        last_first=True,
    )
    output = checkpoint_name(output.reshape(queries.shape), RESULTS)
    logsumexps = checkpoint_name(logsumexps, RESULTS)
    return output, AttentionResiduals(queries, keys, values, ends, window, output, logsumexps)


def _backward(residuals: AttentionResiduals, d_output: jax.Array) -> tuple[Any, ...]:
    """Returns the cotangents of the queries, keys and values, and None for the mask."""
    queries, keys, values, ends, window, output, logsumexps = residuals
    flat = _by_head(queries)
    d_output = _by_head(d_output)
    deltas = (d_output.astype(jnp.float32) * _by_head(output).astype(jnp.float32)).sum(-1)
    size, stages = _BACKWARD[keys.shape[2]]
    (d_queries,) = pipeline.launch(
        _dq_kernel,
        held=[flat, d_output],
        streamed=[keys, values],
        others=[_spans(ends, window), logsumexps, deltas],
        results=[_like(flat)],
        schedule=tile_schedule(ends, TILE, size, window),
        stages=stages,
        last_first=True,
    )
    # Each head of queries has blocks of its own, so that a long prompt's work is spread out.
    launch = functools.partial(
        pipeline.launch,
        held=[keys, values],
        streamed=[flat, d_output, logsumexps, deltas],
        others=[_spans(ends, window)],
        schedule=tile_schedule(ends, size, TILE, window, by_key=True),
        stages=stages,
        last_first=False,
    )
    # With heads of 256, the two sums together would take all of a thread's registers.
    passes = [("keys", "values")] if keys.shape[2] < 256 else [("keys",), ("values",)]
    by_query_head: list[jax.Array] = []
    for wanted in passes:
        kernel = functools.partial(_dkv_kernel, wanted=wanted)
        by_query_head += launch(kernel, results=[_like(flat) for _ in wanted])
    d_keys, d_values = (x.reshape(queries.shape).sum(1) for x in by_query_head)
    return d_queries.reshape(queries.shape), d_keys, d_values, None, None


attend.defvjp(_forward, _backward)


def _forward_kernel(
    worker: ComputeWarpgroup, spans: Ref, output_ref: Ref, logsumexps_ref: Ref
) -> None:
    """Writes the output and the base-2 logsumexp of a tile of queries, by online softmax."""
    (queries,) = worker.held
    head_dim = queries.shape[1]
    scale = _LOG2_E * head_dim**-0.5

    def add_keys(streamed: StreamedTile, carry: Any) -> Any:
        keys, values = streamed.arrays
        output, row_max, total = carry
        (scores,) = _scores((queries, keys))
        scores = _masked(scores, spans, worker, streamed, key_axis=1)
        new_max = jnp.maximum(row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - _broadcast(new_max, scores.shape, 0))
        decay = jnp.exp2(row_max - new_max)
        total = total * decay + weights.sum(axis=1)
        (output,) = _accumulate([output * _broadcast(decay, output.shape, 0)], (weights, values))
        return output, new_max, total

    init = _full((ROWS, head_dim), 0), _full((ROWS,), MASKED), _full((ROWS,), 0)
    output, row_max, total = worker.fold(add_keys, init)
    logsumexps_ref[worker.head, worker.tokens] = row_max + jnp.log(total) * _LOG2_E
    worker.store([output_ref], [output * _broadcast(1 / total, output.shape, 0)])


def _dq_kernel(
    worker: ComputeWarpgroup, spans: Ref, logsumexps: Ref, deltas: Ref, out: Ref
) -> None:
    """Writes the cotangent of a tile of queries."""
    queries, d_output = worker.held
    scale = queries.shape[1] ** -0.5
    logsumexp, delta = (_load(x.at[worker.head, worker.tokens], 0) for x in (logsumexps, deltas))

    def add_keys(streamed: StreamedTile, carry: Any) -> Any:
        keys, values = streamed.arrays
        scores, d_weights = _scores((queries, keys), (d_output, values))
        shape = scores.shape
        scores = _masked(scores, spans, worker, streamed, key_axis=1)
        weights = jnp.exp2(scores * (scale * _LOG2_E) - _broadcast(logsumexp, shape, 0))
        return _accumulate(carry, (weights * (d_weights - _broadcast(delta, shape, 0)), keys))

    (d_queries,) = worker.fold(add_keys, [_full(queries.shape, 0)])
    worker.store([out], [d_queries * scale])


def _dkv_kernel(worker: ComputeWarpgroup, spans: Ref, *outs: Ref, wanted: Sequence[str]) -> None:
    """Writes a tile's cotangents of "keys", "values" or both. Its matrices have a row for a key."""
    keys, values = worker.held
    scale = keys.shape[1] ** -0.5

    def add_queries(streamed: StreamedTile, carry: Any) -> Any:
        queries, d_output, logsumexps, deltas = streamed.arrays
        if "keys" in wanted:
            scores, d_weights = _scores((keys, queries), (values, d_output))
        else:
            (scores,) = _scores((keys, queries))
        shape = scores.shape
        scores = _masked(scores, spans, worker, streamed, key_axis=0)
        weights = jnp.exp2(scores * (scale * _LOG2_E) - _broadcast(_load(logsumexps, 1), shape, 1))
        terms = {"values": (weights, d_output)}
        if "keys" in wanted:
            terms["keys"] = weights * (d_weights - _broadcast(_load(deltas, 1), shape, 1)), queries
        plgpu.commit_smem()  # Orders the reads of the two vectors before their next copy.
        return _accumulate(carry, *(terms[name] for name in wanted))

    sums = worker.fold(add_queries, [_full(keys.shape, 0) for _ in wanted])
    named = zip(wanted, sums, strict=True)
    worker.store(outs, [x * scale if name == "keys" else x for name, x in named])


def _scores(*pairs: tuple[Ref, Ref]) -> list[jax.Array]:
    """Returns `left @ right.T` for each pair. All are started before any is waited for."""

    def multiply(*sums: Ref) -> list[jax.Array]:
        for total, (left, right) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, left, right.transpose((1, 0)))
        return [total[...] for total in sums]

    return pl.run_scoped(multiply, *(plgpu.ACC((ROWS, x.shape[0]), jnp.float32) for _, x in pairs))


def _accumulate(totals: Sequence[jax.Array], *pairs: tuple[jax.Array, Ref]) -> list[jax.Array]:
    """Returns `total + left @ right` for each total and pair."""
    narrowed = [(left.astype(right.dtype), right) for left, right in pairs]

    def multiply(sums: Sequence[Ref]) -> None:
        for total, (left, right) in zip(sums, narrowed, strict=True):
            plgpu.wgmma(total, left, right)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total in totals])


def _masked(
    scores: jax.Array, spans: Ref, worker: ComputeWarpgroup, streamed: StreamedTile, key_axis: int
) -> jax.Array:
    """Sets to -inf the scores of keys that their query does not see, if the tile has any."""

    def hide() -> jax.Array:
        firsts = worker.first, streamed.first()

        def along(axis: int, row: int) -> jax.Array:
            vector = spans.at[row, pl.ds(firsts[axis], scores.shape[axis])]
            return _broadcast(_load(vector, axis), scores.shape, axis)

        query = along(1 - key_axis, 0)
        is_seen = (along(key_axis, 0) <= query) & (query < along(key_axis, 1))
        if spans.shape[0] > 2:
            is_seen &= along(1 - key_axis, 2) < along(key_axis, 3)
        return jnp.where(is_seen, scores, -jnp.inf)

    return lax.cond(streamed.needs_mask, hide, lambda: scores)


def _spans(ends: jax.Array, window: Window | None) -> jax.Array:
    """Returns int32[2 or 4, tokens]: each token's place in the row, its end, and any `Window`.

    An iota would be kept in registers all through a loop.
    """
    return jnp.stack([jnp.arange(len(ends), dtype=jnp.int32), ends, *(window or ())])


def _load(vector: Ref, axis: int) -> jax.Array:
    """Loads a vector into the registers that hold `axis` of a `wgmma` matrix."""
    return plgpu.load(vector, layout=_MATRIX.reduce(1 - axis), optimized=False)  # type: ignore[call-arg]


def _broadcast(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, [axis])


def _full(shape: tuple[int, ...], value: float) -> jax.Array:
    layout = _MATRIX if len(shape) == 2 else _MATRIX.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _by_head(x: jax.Array) -> jax.Array:
    """Merges the leading axes of key heads and groups into one of query heads."""
    return x.reshape(-1, *x.shape[2:])


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
