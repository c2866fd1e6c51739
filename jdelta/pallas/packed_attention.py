"""Attention over packed sequences, for Hopper. `packed_reference.py` describes it.

The backward pass is two kernels, one for the queries and one for the keys and values. That computes
the scores twice, but needs no atomic additions, so its result is the same at every run.
"""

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
from jdelta.pallas.packed_reference import RESULTS, Saved, meetings
from jdelta.pallas.paged_reference import MASKED
from jdelta.pallas.pipeline import ROWS, TILE, Visit, Worker
from jdelta.pallas.tiles import Ref

_MATRIX = plgpu.Layout.WGMMA
_LOG2_E = math.log2(math.e)  # Exponents are in base 2, which is what the hardware has.
# Tokens in a streamed tile, and tiles in flight. Going back, twice as many scores need registers.
_FORWARD = 128, 3
_BACKWARD = 64, 4


def takes(dtype: np.dtype, width: int) -> bool:
    return dtype.itemsize == 2 and width in (64, 128)


@jax.custom_vjp
def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, ends: jax.Array) -> jax.Array:
    """As `packed_reference.attend`."""
    return _forward(queries, keys, values, ends)[0]


def _forward(
    queries: jax.Array, keys: jax.Array, values: jax.Array, ends: jax.Array
) -> tuple[jax.Array, Saved]:
    flat = _by_head(queries)
    size, stages = _FORWARD
    mixed, log_totals = pipeline.launch(
        _mix,
        held=[flat],
        streamed=[keys, values],
        others=[_spans(ends)],
        results=[_like(flat), jax.ShapeDtypeStruct(flat.shape[:2], jnp.float32)],
        meetings=meetings(ends, TILE, size),
        stages=stages,
        last_first=True,
    )
    mixed = checkpoint_name(mixed.reshape(queries.shape), RESULTS)
    log_totals = checkpoint_name(log_totals, RESULTS)
    return mixed, Saved(queries, keys, values, ends, mixed, log_totals)


def _backward(saved: Saved, d_mixed: jax.Array) -> tuple[Any, ...]:
    queries, keys, values, ends, mixed, log_totals = saved
    flat = _by_head(queries)
    d_mixed = _by_head(d_mixed)
    means = (d_mixed.astype(jnp.float32) * _by_head(mixed).astype(jnp.float32)).sum(-1)
    size, stages = _BACKWARD
    (d_queries,) = pipeline.launch(
        _back_to_queries,
        held=[flat, d_mixed],
        streamed=[keys, values],
        others=[_spans(ends), log_totals, means],
        results=[_like(flat)],
        meetings=meetings(ends, TILE, size),
        stages=stages,
        last_first=True,
    )
    # Each head of queries has blocks of its own, so that a long prompt's work is spread out.
    by_query_head = pipeline.launch(
        _back_to_keys,
        held=[keys, values],
        streamed=[flat, d_mixed, log_totals, means],
        others=[_spans(ends)],
        results=[_like(flat), _like(flat)],
        meetings=meetings(ends, size, TILE, by_key=True),
        stages=stages,
        last_first=False,
    )
    d_keys, d_values = (x.reshape(queries.shape).sum(1) for x in by_query_head)
    return d_queries.reshape(queries.shape), d_keys, d_values, None


attend.defvjp(_forward, _backward)


def _mix(worker: Worker, spans: Ref, mixed_out: Ref, log_totals_out: Ref) -> None:
    (queries,) = worker.held
    width = queries.shape[1]
    scale = _LOG2_E * width**-0.5

    def add_keys(visit: Visit, so_far: Any) -> Any:
        keys, values = visit.arrays
        mixed, top, total = so_far
        (scores,) = _scores((queries, keys))
        scores = _masked(scores, spans, worker, visit, key_axis=1)
        higher = jnp.maximum(top, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - _spread(higher, scores.shape, 0))
        decay = jnp.exp2(top - higher)
        total = total * decay + weights.sum(axis=1)
        (mixed,) = _add([mixed * _spread(decay, mixed.shape, 0)], (weights, values))
        return mixed, higher, total

    nothing = _full((ROWS, width), 0), _full((ROWS,), MASKED), _full((ROWS,), 0)
    mixed, top, total = worker.fold(add_keys, nothing)
    log_totals_out[worker.head, worker.tokens] = top + jnp.log(total) * _LOG2_E
    worker.store([mixed_out], [mixed * _spread(1 / total, mixed.shape, 0)])


def _back_to_queries(worker: Worker, spans: Ref, log_totals: Ref, means: Ref, out: Ref) -> None:
    queries, d_mixed = worker.held
    scale = queries.shape[1] ** -0.5
    log_total, mean = (_load(x.at[worker.head, worker.tokens], 0) for x in (log_totals, means))

    def add_keys(visit: Visit, so_far: Any) -> Any:
        keys, values = visit.arrays
        scores, d_weights = _scores((queries, keys), (d_mixed, values))
        shape = scores.shape
        scores = _masked(scores, spans, worker, visit, key_axis=1)
        weights = jnp.exp2(scores * (scale * _LOG2_E) - _spread(log_total, shape, 0))
        return _add(so_far, (weights * (d_weights - _spread(mean, shape, 0)), keys))

    (d_queries,) = worker.fold(add_keys, [_full(queries.shape, 0)])
    worker.store([out], [d_queries * scale])


def _back_to_keys(worker: Worker, spans: Ref, keys_out: Ref, values_out: Ref) -> None:
    """Its matrices have a row for each key."""
    keys, values = worker.held
    scale = keys.shape[1] ** -0.5

    def add_queries(visit: Visit, so_far: Any) -> Any:
        queries, d_mixed, log_totals, means = visit.arrays
        scores, d_weights = _scores((keys, queries), (values, d_mixed))
        shape = scores.shape
        scores = _masked(scores, spans, worker, visit, key_axis=0)
        weights = jnp.exp2(scores * (scale * _LOG2_E) - _spread(_load(log_totals, 1), shape, 1))
        d_scores = weights * (d_weights - _spread(_load(means, 1), shape, 1))
        plgpu.commit_smem()  # Orders the reads of the two vectors before their next copy.
        return _add(so_far, (d_scores, queries), (weights, d_mixed))

    d_keys, d_values = worker.fold(add_queries, [_full(keys.shape, 0), _full(keys.shape, 0)])
    worker.store([keys_out, values_out], [d_keys * scale, d_values])


def _scores(*pairs: tuple[Ref, Ref]) -> list[jax.Array]:
    """`left @ right.T` for each pair. All are started before any is waited for."""

    def multiply(*sums: Ref) -> list[jax.Array]:
        for total, (left, right) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, left, right.transpose((1, 0)))
        return [total[...] for total in sums]

    return pl.run_scoped(multiply, *(plgpu.ACC((ROWS, x.shape[0]), jnp.float32) for _, x in pairs))


def _add(totals: Sequence[jax.Array], *pairs: tuple[jax.Array, Ref]) -> list[jax.Array]:
    """`total + left @ right` for each total and pair."""
    narrowed = [(left.astype(right.dtype), right) for left, right in pairs]

    def multiply(sums: Sequence[Ref]) -> None:
        for total, (left, right) in zip(sums, narrowed, strict=True):
            plgpu.wgmma(total, left, right)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total in totals])


def _masked(
    scores: jax.Array, spans: Ref, worker: Worker, visit: Visit, key_axis: int
) -> jax.Array:
    def hide() -> jax.Array:
        firsts = worker.first, visit.first()

        def along(axis: int, row: int) -> jax.Array:
            vector = spans.at[row, pl.ds(firsts[axis], scores.shape[axis])]
            return _spread(_load(vector, axis), scores.shape, axis)

        query = along(1 - key_axis, 0)
        is_seen = (along(key_axis, 0) <= query) & (query < along(key_axis, 1))
        return jnp.where(is_seen, scores, -jnp.inf)

    return lax.cond(visit.needs_mask, hide, lambda: scores)


def _spans(ends: jax.Array) -> jax.Array:
    """Each token's place and end. An iota would be kept in registers all through a loop."""
    return jnp.stack([jnp.arange(len(ends), dtype=jnp.int32), ends])


def _load(vector: Ref, axis: int) -> jax.Array:
    """Into the registers that hold that axis of a matrix."""
    return plgpu.load(vector, layout=_MATRIX.reduce(1 - axis), optimized=False)  # type: ignore[call-arg]


def _spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, [axis])


def _full(shape: tuple[int, ...], value: float) -> jax.Array:
    layout = _MATRIX if len(shape) == 2 else _MATRIX.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _by_head(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
