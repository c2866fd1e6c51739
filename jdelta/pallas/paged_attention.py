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
_STAGES = 3  # Pages in flight.
_BLOCKS = 1024  # Enough to fill the GPU a few times over, so that unequal rows even out.
_LEAST_RUNS = 4  # Of a decoding row, lest one very long row finish far after the others.
_MOST_RUNS = 64

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # The weighted values, top score, total weight.


def takes(dtype: np.dtype, page_size: int, width: int) -> bool:
    return dtype.itemsize == 2 and page_size == PAGE_SIZE and width in (64, 128)


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    sight: PagedMask,
    *,
    span: int,
    runs: int | None = None,
) -> jax.Array:
    """As `paged_reference.attend`. Each row's pages are shared among `runs` blocks."""
    rows, heads, group, count, width = queries.shape
    real = group * count
    tiles = pl.cdiv(real, _TILE)
    kept = min(_TILE, 8 * pl.cdiv(real, 8))  # Of a tile's queries. The rest are padding.
    if runs is None:
        least = _LEAST_RUNS if tiles == 1 else 1
        runs = min(max(_BLOCKS // (rows * heads * tiles), least), _MOST_RUNS)

    padding = (0, tiles * _TILE - real)
    flat = queries.astype(keys.dtype).reshape(rows, heads, real, width)
    parts = (rows, heads, runs, tiles)
    mixed, log_totals = plgpu.kernel(
        functools.partial(_kernel, span=span),
        out_type=(
            jax.ShapeDtypeStruct((*parts, kept, width), jnp.float32),
            jax.ShapeDtypeStruct((*parts, _TILE), jnp.float32),
        ),
        scratch_types=(
            swizzled((_TILE, width), keys.dtype),
            swizzled((_STAGES, PAGE_SIZE, width), keys.dtype),
            swizzled((_STAGES, PAGE_SIZE, width), keys.dtype),
            swizzled((_TILE, width), jnp.float32),
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        ),
        grid=(rows, runs, heads * tiles),
        grid_names=("row", "run", "head_and_tile"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(
        jnp.pad(flat, [(0, 0), (0, 0), padding, (0, 0)]),
        keys,
        values,
        sight.table,
        sight.lengths,
        jnp.pad(jnp.tile(sight.masks, (1, group)), [(0, 0), padding]),
    )
    shares = jax.nn.softmax(log_totals[..., :kept], axis=2)
    merged = (mixed * shares[..., None]).sum(2).reshape(rows, heads, tiles * kept, width)
    return merged[:, :, :real].reshape(queries.shape)


def _kernel(
    queries: Ref,
    keys: Ref,
    values: Ref,
    table: Ref,
    lengths: Ref,
    masks: Ref,
    mixed_out: Ref,
    log_totals_out: Ref,
    queries_here: Ref,
    keys_here: Ref,
    values_here: Ref,
    mixed_here: Ref,
    queries_ready: Ref,
    page_ready: Ref,
    *,
    span: int,
) -> None:
    _, _, runs, tiles, kept, width = mixed_out.shape
    matrix = plgpu.Layout.WGMMA
    vector = matrix.reduce(1)
    row = lax.axis_index("row")
    run = lax.axis_index("run")
    head, tile = unravel(lax.axis_index("head_and_tile"), (keys.shape[1], tiles))
    length = lengths[row]
    pages = lax.div(length + span + PAGE_SIZE - 1, np.int32(PAGE_SIZE))
    run_pages = lax.div(pages + runs - 1, np.int32(runs))
    first = run * run_pages
    count = lax.min(run_pages, pages - first)  # Negative if the row ends before this run.

    def fetch(index: jax.Array) -> None:
        @pl.when(index < count)
        def _() -> None:
            page = table[row, first + index]
            stage = lax.rem(index, np.int32(_STAGES))
            for source, target in ((keys, keys_here), (values, values_here)):
                plgpu.copy_gmem_to_smem(
                    source.at[page, head], target.at[stage], page_ready.at[stage]
                )

    mine = pl.ds(tile * _TILE, _TILE)
    plgpu.copy_gmem_to_smem(queries.at[row, head, mine], queries_here, queries_ready)
    for index in range(_STAGES):
        fetch(jnp.int32(index))
    bits = plgpu.load(masks.at[row, mine], layout=vector, optimized=False)  # type: ignore[call-arg]
    plgpu.barrier_wait(queries_ready)

    def add_page(index: jax.Array, so_far: Softmax) -> Softmax:
        mixed, top, total = so_far
        stage = lax.rem(index, np.int32(_STAGES))
        plgpu.barrier_wait(page_ready.at[stage])

        def score(sums: Ref) -> jax.Array:
            plgpu.wgmma(sums, queries_here, keys_here.at[stage].transpose((1, 0)))
            return sums[...]

        scores = pl.run_scoped(score, plgpu.ACC((_TILE, PAGE_SIZE), jnp.float32)) * width**-0.5
        new = plgpu.broadcasted_iota(jnp.int32, (_TILE, PAGE_SIZE), 1, layout=matrix)
        new += (first + index) * PAGE_SIZE - length
        bit = lax.shift_right_logical(_across(bits, PAGE_SIZE), new & 31) & 1
        scores = jnp.where((new < 0) | ((new < span) & (bit == 1)), scores, -jnp.inf)
        higher = jnp.maximum(top, scores.max(axis=1))
        weights = jnp.exp(scores - _across(higher, PAGE_SIZE))
        decay = jnp.exp(top - higher)

        def mix(sums: Ref) -> None:
            plgpu.wgmma(sums, weights.astype(values.dtype), values_here.at[stage])

        mixed = pl.run_state(mix)(plgpu.ACC.init(mixed * _across(decay, width)))
        fetch(index + _STAGES)
        return mixed, higher, total * decay + weights.sum(axis=1)

    nothing = (
        plgpu.layout_cast(jnp.zeros((_TILE, width), jnp.float32), matrix),
        plgpu.layout_cast(jnp.full(_TILE, MASKED, jnp.float32), vector),
        plgpu.layout_cast(jnp.zeros(_TILE, jnp.float32), vector),
    )
    mixed, top, total = lax.fori_loop(0, count, add_page, nothing)
    total = jnp.maximum(total, 1e-30)  # It is 0 if the run saw no key.
    log_totals_out[row, head, run, tile] = top + jnp.log(total)
    mixed_here[...] = mixed / _across(total, width)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(mixed_here.at[pl.ds(0, kept)], mixed_out.at[row, head, run, tile])
    plgpu.wait_smem_to_gmem(0)


def _across(vector: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(vector, (_TILE, columns), [0])
