"""Grouped products and their gradients, for Hopper. `grouped_reference.py` describes them.

Weights are the left operand of `wgmma`, so a tile may have as few as 8 rows. fp8 codes are read
once, and widened in registers. A dense layer in fp8 is the case of one expert.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.format.fp8 import BLOCK
from jdelta.pallas.grouped_reference import Groups, Matrices
from jdelta.pallas.tiles import Ref, swizzled, unravel

_MATRIX = plgpu.Layout.WGMMA
_LINE = 64  # The rows of one `wgmma`, and the 16-bit values in a line of shared memory.
# The most shared memory for tiles in flight. Two blocks then fit a multiprocessor, and one
# multiplies while the other waits.
_STREAMED_BYTES = 88 << 10
_MOST_STAGES = 8


def takes(dtype: np.dtype, shape: Sequence[int]) -> bool:
    """Returns whether the kernels support rows of this dtype, and matrices of this shape."""
    return dtype.itemsize == 2 and not any(size % BLOCK for size in shape[-2:])


@jax.custom_vjp
def multiply(x: jax.Array, weights: Matrices, groups: Groups) -> jax.Array:
    """Computes `grouped_reference.multiply`. Its gradient needs tiles of 64 or 128 rows."""
    return multiply_tiles(x, weights, groups.owners)


def _backward(residuals: tuple[jax.Array, Matrices, Groups], d_y: jax.Array) -> tuple[Any, ...]:
    x, weights, groups = residuals
    d_x = multiply_tiles(d_y, weights, groups.owners, is_backward=True)
    return d_x, Matrices(_weight_cotangents(x, d_y, groups)), None


multiply.defvjp(lambda *inputs: (multiply(*inputs), inputs), _backward)


def multiply_tiles(
    x: jax.Array, weights: Matrices, owners: jax.Array, *, is_backward: bool = False
) -> jax.Array:
    """Multiplies each tile by the transpose of its owner's matrix, or going back by the matrix."""
    dtype, tile, is_quantized = x.dtype, len(x) // len(owners), weights.scales is not None
    experts, outputs, inputs = weights.values.shape
    if is_backward:
        outputs, inputs = inputs, outputs
    # A block of threads makes `width` outputs, from `depth` inputs at a time.
    width, depth = (BLOCK, _LINE) if tile >= _LINE and not is_quantized else (_LINE, BLOCK)

    def kernel(
        x: Ref, weights: Any, owners: Ref, y: Ref, streamed: Any, y_smem: Ref, ready: Ref
    ) -> None:
        index = lax.axis_index("group")
        rows, columns = _part(index, tile), _part(lax.axis_index("block"), width)
        expert = owners[index]

        def sources(step: jax.Array) -> list[Ref]:
            inner = _part(step, depth)
            part = (inner, columns) if is_backward else (columns, inner)
            scales = [weights.scales.at[expert, step, columns]] if is_quantized else []
            return [x.at[rows, inner], weights.values.at[expert, *part], *scales]

        def add(total: jax.Array, x: Ref, matrix: Ref, scales: Ref = None) -> jax.Array:
            if is_backward:
                matrix = matrix.transpose((1, 0))
            if is_quantized:  # Hopper has no cast from fp8 to bf16.
                codes = plgpu.load(matrix, layout=_MATRIX).astype(jnp.float32)  # type: ignore[call-arg]
                by_row = plgpu.load(scales, layout=_MATRIX.reduce(1), optimized=False)  # type: ignore[call-arg]
                plgpu.commit_smem()  # Orders those reads before the next copy.
                matrix = (codes * lax.broadcast_in_dim(by_row, codes.shape, [0])).astype(dtype)
            return _accumulate(total, matrix, x.transpose((1, 0)))

        @pl.when(expert < experts)
        def _() -> None:
            total = _fold(add, (width, tile), sources, inputs // depth, streamed, ready)
            flipped = plgpu.layout_cast(total.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            y_smem.transpose((1, 0))[...] = flipped
            _write(y_smem, y.at[rows, columns])

    matrix = (depth, width) if is_backward else (width, depth)
    streamed = [_array((tile, depth), dtype), _array(matrix, weights.values.dtype)]
    streamed += [_array((width,), jnp.float32)] if is_quantized else []
    result, grid = _array((len(x), outputs), dtype), (len(owners), outputs // width)
    return _launch(kernel, result, grid, streamed, (tile, width))(x, weights, owners)


def _weight_cotangents(x: jax.Array, d_y: jax.Array, groups: Groups) -> jax.Array:
    """Returns `d_y.T @ x` over each expert's tiles. Their padding is zero."""
    dtype, steps_per_tile = x.dtype, len(x) // len(groups.owners) // _LINE
    blocks = d_y.shape[1] // BLOCK, x.shape[1] // BLOCK

    def kernel(
        x: Ref, d_y: Ref, bounds: Ref, out: Ref, streamed: Any, smem: Ref, ready: Ref
    ) -> None:
        expert = lax.axis_index("group")
        outputs, inputs = (_part(i, BLOCK) for i in unravel(lax.axis_index("block"), blocks))
        first, last = bounds[expert] * steps_per_tile, bounds[expert + 1] * steps_per_tile

        def sources(step: jax.Array) -> list[Ref]:
            rows = _part(first + step, _LINE)
            return [d_y.at[rows, outputs], x.at[rows, inputs]]

        def add(total: jax.Array, d_y: Ref, x: Ref) -> jax.Array:
            return _accumulate(total, d_y.transpose((1, 0)), x)

        smem[...] = _fold(add, smem.shape, sources, last - first, streamed, ready).astype(dtype)
        _write(smem, out.at[expert, outputs, inputs])

    result = _array((len(groups.bounds) - 1, d_y.shape[1], x.shape[1]), dtype)
    grid, streamed = (result.shape[0], blocks[0] * blocks[1]), [_array((_LINE, BLOCK), dtype)] * 2
    return _launch(kernel, result, grid, streamed, (BLOCK, BLOCK))(x, d_y, groups.bounds)


def _launch(
    kernel: Callable[..., None],
    result: jax.ShapeDtypeStruct,
    grid: tuple[int, int],
    streamed: Sequence[jax.ShapeDtypeStruct],
    own_part: tuple[int, int],
) -> Callable[..., jax.Array]:
    """Gives a kernel stages for the `streamed` tiles, room for its own result, and barriers."""
    stage_bytes = sum(x.size * x.dtype.itemsize for x in streamed)
    stages = min(_STREAMED_BYTES // stage_bytes, _MOST_STAGES)
    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=(
            [
                (swizzled if x.ndim > 1 else plgpu.SMEM)((stages, *x.shape), x.dtype)
                for x in streamed
            ],
            swizzled(own_part, result.dtype),
            plgpu.Barrier(num_arrivals=len(streamed), num_barriers=stages),
        ),
        grid=grid,
        grid_names=("group", "block"),
    )


def _fold(
    add: Callable[..., jax.Array],
    shape: tuple[int, ...],
    sources: Callable[[jax.Array], Sequence[Ref]],
    steps: jax.Array | int,
    streamed: Sequence[Ref],
    ready: Ref,
) -> jax.Array:
    """Folds `add` over each step's `sources`, which pass through shared memory, from zeros."""
    stages = streamed[0].shape[0]

    def fetch(step: jax.Array) -> None:
        @pl.when(step < steps)
        def _() -> None:
            stage = lax.rem(step, np.int32(stages))
            for source, target in zip(sources(step), streamed, strict=True):
                plgpu.copy_gmem_to_smem(source, target.at[stage], ready.at[stage])

    def advance(step: jax.Array, total: jax.Array) -> jax.Array:
        stage = lax.rem(step, np.int32(stages))
        plgpu.barrier_wait(ready.at[stage])
        total = add(total, *(x.at[stage] for x in streamed))
        fetch(step + stages)
        return total

    pl.loop(np.int32(0), np.int32(stages))(fetch)
    zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _MATRIX)
    return lax.fori_loop(np.int32(0), jnp.int32(steps), advance, zeros)


def _accumulate(total: jax.Array, left: Any, right: Ref) -> jax.Array:
    return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(total))


def _write(smem: Ref, target: Ref) -> None:
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem, target)
    plgpu.wait_smem_to_gmem(0)


def _part(index: jax.Array, size: int) -> Any:
    return pl.ds(index * size, size)


def _array(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)
