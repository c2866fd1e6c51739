"""Attention over pages of keys and values, for Hopper. `paged_reference.py` describes it.

A block of threads takes one row, one key head, a tile of queries and a run of the row's pages. It
keeps several pages in flight from memory, and one softmax over all that it has seen. XLA then
merges the runs.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas.paged_reference import MASKED, PagedMask
from jdelta.pallas.tiles import Ref, swizzled, unravel

PAGE_SIZE = 64
_TILE = 64  # Queries in one `wgmma`.
_STAGES = {64: 3, 128: 3, 256: 2}  # Pages in flight, by head size.
_BLOCKS = 1024  # Enough to fill the GPU a few times over, so that unequal rows even out.
_LEAST_RUNS = 4  # Of a decoding row, lest one very long row finish far after the others.
_MOST_RUNS = 64

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # The weighted values, top score, total weight.


def takes(dtype: np.dtype, page_size: int, head_dim: int) -> bool:
    """Returns whether the kernel supports this dtype, page size and head size."""
    return dtype.itemsize == 2 and page_size == PAGE_SIZE and head_dim in _STAGES


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    paged_mask: PagedMask,
    *,
    span: int,
    runs: int | None = None,
) -> jax.Array:
    """Computes `paged_reference.attend`. Each row's pages are shared among `runs` blocks."""
    rows, heads, group, count, head_dim = queries.shape
    real = group * count
    tiles = pl.cdiv(real, _TILE)
    kept = min(_TILE, 8 * pl.cdiv(real, 8))  # Of a tile's queries. The rest are padding.
    if runs is None:
        least = _LEAST_RUNS if tiles == 1 else 1
        runs = min(max(_BLOCKS // (rows * heads * tiles), least), _MOST_RUNS)

    stages, padding = _STAGES[head_dim], (0, tiles * _TILE - real)

    def by_query(x: jax.Array) -> jax.Array:
        return jnp.pad(jnp.tile(x, (1, group)), [(0, 0), padding])

    window = []  # Each row's first page, and each query's first key relative to the new ones.
    if (firsts := paged_mask.firsts) is not None:
        window = [firsts.min(1) // PAGE_SIZE, by_query(firsts - paged_mask.lengths[:, None])]
    flat = queries.astype(keys.dtype).reshape(rows, heads, real, head_dim)
    parts = (rows, heads, runs, tiles)
    output, logsumexps = plgpu.kernel(
        functools.partial(_kernel, span=span),
        out_type=(
            jax.ShapeDtypeStruct((*parts, kept, head_dim), jnp.float32),
            jax.ShapeDtypeStruct((*parts, _TILE), jnp.float32),
        ),
        scratch_types=(
            swizzled((_TILE, head_dim), keys.dtype),
            swizzled((stages, PAGE_SIZE, head_dim), keys.dtype),
            swizzled((stages, PAGE_SIZE, head_dim), keys.dtype),
            swizzled((_TILE, head_dim), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ),
        grid=(rows, runs, heads * tiles),
        grid_names=("row", "run", "head_and_tile"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(
        jnp.pad(flat, [(0, 0), (0, 0), padding, (0, 0)]),
        keys,
        values,
        paged_mask.table,
        paged_mask.lengths,
        by_query(paged_mask.masks),
        window,
    )
    shares = jax.nn.softmax(logsumexps[..., :kept], axis=2)
    merged = (output * shares[..., None]).sum(2).reshape(rows, heads, tiles * kept, head_dim)
    return merged[:, :, :real].reshape(queries.shape)


def _kernel(
    queries: Ref,
    keys: Ref,
    values: Ref,
    table: Ref,
    lengths: Ref,
    masks: Ref,
    window: list[Ref],
    output_ref: Ref,
    logsumexps_ref: Ref,
    queries_smem: Ref,
    keys_smem: Ref,
    values_smem: Ref,
    output_smem: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    *,
    span: int,
) -> None:
    """Writes the output and the logsumexp of one tile of queries, over one run of a row's pages."""
    _, _, runs, tiles, kept, head_dim = output_ref.shape
    stages = keys_smem.shape[0]
    matrix = plgpu.Layout.WGMMA
    vector = matrix.reduce(1)
    row = lax.axis_index("row")
    run = lax.axis_index("run")
    head, tile = unravel(lax.axis_index("head_and_tile"), (keys.shape[1], tiles))
    length = lengths[row]
    pages = lax.div(length + span + PAGE_SIZE - 1, np.int32(PAGE_SIZE))
    skipped = window[0][row] if window else 0
    run_pages = lax.div(pages - skipped + runs - 1, np.int32(runs))
    first = skipped + run * run_pages
    count = lax.min(run_pages, pages - first)  # Negative if the row ends before this run.

    def fetch(index: jax.Array) -> None:
        @pl.when(index < count)
        def _() -> None:
            page = table[row, first + index]
            stage = lax.rem(index, np.int32(stages))
            for source, target in ((keys, keys_smem), (values, values_smem)):
                plgpu.copy_gmem_to_smem(
                    source.at[page, head], target.at[stage], page_ready.at[stage]
                )

    mine = pl.ds(tile * _TILE, _TILE)
    plgpu.copy_gmem_to_smem(queries.at[row, head, mine], queries_smem, queries_ready)
    for index in range(stages):
        fetch(jnp.int32(index))
    bits, *oldest = (
        plgpu.load(x.at[row, mine], layout=vector, optimized=False)  # type: ignore[call-arg]
        for x in (masks, *window[1:])
    )
    plgpu.barrier_wait(queries_ready)

    def add_page(index: jax.Array, carry: Softmax) -> Softmax:
        output, row_max, total = carry
        stage = lax.rem(index, np.int32(stages))
        plgpu.barrier_wait(page_ready.at[stage])

        def score(sums: Ref) -> jax.Array:
            plgpu.wgmma(sums, queries_smem, keys_smem.at[stage].transpose((1, 0)))
            return sums[...]

        scores = pl.run_scoped(score, plgpu.ACC((_TILE, PAGE_SIZE), jnp.float32)) * head_dim**-0.5
        new = plgpu.broadcasted_iota(jnp.int32, (_TILE, PAGE_SIZE), 1, layout=matrix)
        new += (first + index) * PAGE_SIZE - length
        bit = lax.shift_right_logical(_across(bits, PAGE_SIZE), new & 31) & 1
        is_seen = (new < 0) | ((new < span) & (bit == 1))
        if window:
            is_seen &= new >= _across(oldest[0], PAGE_SIZE)
        scores = jnp.where(is_seen, scores, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(axis=1))
        weights = jnp.exp(scores - _across(new_max, PAGE_SIZE))
        decay = jnp.exp(row_max - new_max)

        def add_values(sums: Ref) -> None:
            plgpu.wgmma(sums, weights.astype(values.dtype), values_smem.at[stage])

        output = pl.run_state(add_values)(plgpu.ACC.init(output * _across(decay, head_dim)))
        fetch(index + stages)
        return output, new_max, total * decay + weights.sum(axis=1)

    init = (
        plgpu.layout_cast(jnp.zeros((_TILE, head_dim), jnp.float32), matrix),
        plgpu.layout_cast(jnp.full(_TILE, MASKED, jnp.float32), vector),
        plgpu.layout_cast(jnp.zeros(_TILE, jnp.float32), vector),
    )
    output, row_max, total = lax.fori_loop(0, count, add_page, init)
    total = jnp.maximum(total, 1e-30)  # It is 0 if the run saw no key.
    logsumexps_ref[row, head, run, tile] = row_max + jnp.log(total)
    output_smem[...] = output / _across(total, head_dim)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(output_smem.at[pl.ds(0, kept)], output_ref.at[row, head, run, tile])
    plgpu.wait_smem_to_gmem(0)


def _across(vector: jax.Array, columns: int) -> jax.Array:
    """Broadcasts a value for each query across `columns`."""
    return lax.broadcast_in_dim(vector, (_TILE, columns), [0])
