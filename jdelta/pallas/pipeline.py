"""The warp-specialised pipeline that the kernels of packed attention share.

A block of threads holds one head's tile of tokens, half for each of two warpgroups. A third
warpgroup streams the tiles that they must visit past them. So a tile that is fetched serves twice,
and one warpgroup's softmax overlaps the other's products.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.pallas.packed_reference import TileSchedule
from jdelta.pallas.tiles import Ref, swizzled

T = TypeVar("T")

ROWS = 64  # Of one `wgmma`, and so of one warpgroup.
_WORKERS = 2
TILE = _WORKERS * ROWS
# A multiprocessor's registers, for each thread of the two kinds of warpgroup.
_WORKER_REGISTERS = 240
_FETCHER_REGISTERS = 24


class StreamedTile(NamedTuple):
    """One tile of the streamed arrays, as a computing warpgroup sees it."""

    arrays: Sequence[Ref]  # In shared memory.
    needs_mask: jax.Array
    first: Callable[[], jax.Array]  # Reads its first token's place, which only a mask needs.


@dataclasses.dataclass(frozen=True)
class ComputeWarpgroup:
    """One of the two computing warpgroups: its tokens, and its access to the streamed tiles."""

    head: jax.Array
    first: jax.Array  # Of its tokens.
    held: Sequence[Ref]  # Its rows of the held arrays, in shared memory.
    _tile: jax.Array
    _schedule: TileSchedule
    _streamed: Sequence[Ref]
    _is_ready: Ref
    _is_used: Ref

    @property
    def tokens(self) -> Any:
        return pl.ds(self.first, ROWS)

    def fold(self, add: Callable[[StreamedTile, T], T], start: T) -> T:
        """Folds `add` over the streamed tiles, waiting for each and then releasing its stage."""
        order, unmasked, total = self._schedule
        stages, size = self._streamed[0].shape[:2]
        boundary = unmasked[self._tile]

        def step(index: jax.Array, carry: T) -> T:
            stage = lax.rem(index, np.int32(stages))
            plgpu.barrier_wait(self._is_ready.at[stage])
            streamed = StreamedTile(
                arrays=[x.at[stage] for x in self._streamed],
                needs_mask=index >= boundary,
                first=lambda: order[self._tile, index] * size,
            )
            carry = add(streamed, carry)
            plgpu.barrier_arrive(self._is_used.at[stage])
            return carry

        return lax.fori_loop(np.int32(0), total[self._tile], step, start)

    def store(self, targets: Sequence[Ref], results: Sequence[jax.Array]) -> None:
        """Writes its rows of some results. They pass through `held`, which is then lost."""
        for held, result in zip(self.held, results, strict=False):
            held[...] = result.astype(held.dtype)
        plgpu.commit_smem()
        for held, target in zip(self.held, targets, strict=False):
            plgpu.copy_smem_to_gmem(held, target.at[self.head, self.tokens])
        plgpu.wait_smem_to_gmem(0)


def launch(
    work: Callable[..., None],
    *,
    held: Sequence[jax.Array],
    streamed: Sequence[jax.Array],
    others: Sequence[jax.Array],
    results: Sequence[jax.ShapeDtypeStruct],
    schedule: TileSchedule,
    stages: int,
    last_first: bool,
) -> Sequence[jax.Array]:
    """Runs `work(worker, *others, *results)` for each head and tile.

    Args:
        work: The kernel's own part.
        held: Each is [heads, tokens, head_dim]. One with fewer heads shares each among a group.
        streamed: The same, or [heads, tokens].
        others: Arrays that stay in global memory.
        results: The shapes and dtypes of the results.
        schedule: The streamed tiles that each held tile visits.
        stages: Streamed tiles in flight.
        last_first: Whether to begin with the last tile. The longest work should come first.
    """
    heads = max(len(x) for x in (*held, *streamed))
    tiles, streamed_tiles = schedule.order.shape
    size = tiles * TILE // streamed_tiles

    def kernel(held: Any, streamed: Any, schedule: TileSchedule, *refs: Ref) -> None:
        *own_refs, held_smem, streamed_smem, is_held, is_ready, is_used = refs
        head = lax.axis_index("head")
        tile = tiles - 1 - lax.axis_index("tile") if last_first else lax.axis_index("tile")
        warpgroup = lax.axis_index("warpgroup")

        def part(array: Ref, first: jax.Array, count: int) -> Ref:
            return array.at[lax.div(head, np.int32(heads // array.shape[0])), pl.ds(first, count)]

        @pl.when(warpgroup < _WORKERS)
        def _compute() -> None:
            plgpu.set_max_registers(_WORKER_REGISTERS, action="increase")
            first = tile * TILE + warpgroup * ROWS
            mine = [x.at[warpgroup] for x in held_smem]
            for source, target in zip(held, mine, strict=True):
                plgpu.copy_gmem_to_smem(part(source, first, ROWS), target, is_held.at[warpgroup])
            plgpu.barrier_wait(is_held.at[warpgroup])
            worker = ComputeWarpgroup(
                head=head,
                first=first,
                held=mine,
                _tile=tile,
                _schedule=schedule,
                _streamed=streamed_smem,
                _is_ready=is_ready,
                _is_used=is_used,
            )
            work(worker, *own_refs)

        @pl.when(warpgroup == _WORKERS)
        def _fetch() -> None:
            plgpu.set_max_registers(_FETCHER_REGISTERS, action="decrease")
            count = schedule.total[tile]

            @pl.loop(np.int32(0), count + stages)  # No barrier's last round may go unawaited.
            def _(index: jax.Array) -> None:
                stage = lax.rem(index, np.int32(stages))
                pl.when(index >= stages)(lambda: plgpu.barrier_wait(is_used.at[stage]))

                @pl.when(index < count)
                def _() -> None:
                    first = schedule.order[tile, index] * size
                    for source, target in zip(streamed, streamed_smem, strict=True):
                        plgpu.copy_gmem_to_smem(
                            part(source, first, size), target.at[stage], is_ready.at[stage]
                        )

    def scratch(copies: int, tokens: int, like: jax.Array) -> Any:
        shape = (copies, tokens, *like.shape[2:])
        if like.ndim < 3:
            return plgpu.SMEM(shape, like.dtype)
        return swizzled(shape, like.dtype, min(2 * size, 128))  # A product's depth is whole lines.

    return plgpu.kernel(
        kernel,
        out_type=tuple(results),
        scratch_types=(
            [scratch(_WORKERS, ROWS, x) for x in held],
            [scratch(stages, size, x) for x in streamed],
            plgpu.Barrier(num_arrivals=len(held), num_barriers=_WORKERS),
            plgpu.Barrier(num_arrivals=len(streamed), num_barriers=stages),
            plgpu.Barrier(num_arrivals=_WORKERS, num_barriers=stages),
        ),
        grid=(tiles, heads),
        grid_names=("tile", "head"),
        num_threads=_WORKERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(held, streamed, schedule, *others)
