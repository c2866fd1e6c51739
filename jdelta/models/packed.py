"""Attention for training, over rows of packed prompts and completions: one row for each device."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jdelta.models import kernels, layout
from jdelta.models.attention import KV
from jdelta.models.config import Config
from jdelta.pallas import packed_reference

_LEAST_TILE_ON_CPU = 64
_LEAST_TILE = 128  # The kernels' own.
_MOST_TILE = 1024


def row_size(tokens: int, mesh: Mesh) -> int:
    """The least that holds so many tokens in whole tiles."""
    return tokens + -tokens % _tile(tokens, mesh)


@dataclasses.dataclass(frozen=True)
class Attention:
    """For one mesh. Each device attends in its own row with its own heads, with no collective."""

    mesh: Mesh
    dtype: np.dtype  # Of the products.
    has_kernel: bool

    @classmethod
    def on(cls, mesh: Mesh, config: Config, dtype: np.dtype) -> Self:
        """With the kernels, if they pass a check at the model's head width."""
        obstacle = kernel_obstacle(mesh.local_devices[0], config.head_width, dtype)
        return cls(mesh, dtype, obstacle is None)

    def __call__(self, queries: jax.Array, new: KV, ends: jax.Array) -> jax.Array:
        """`packed_reference.attend`, with rows as a further first axis of every array."""
        _, heads, _, tokens, _ = queries.shape

        def attend_row(*row: jax.Array) -> jax.Array:
            arrays = [x[0] for x in row]
            if self.has_kernel:
                from jdelta.pallas import packed_attention

                return packed_attention.attend(*arrays)[None]
            return packed_reference.attend(*arrays, _tile(tokens, self.mesh))[None]

        by_head = PartitionSpec("fsdp", None if heads % self.mesh.shape["tp"] else "tp")
        return jax.shard_map(
            attend_row,
            mesh=self.mesh,
            in_specs=(by_head, by_head, by_head, PartitionSpec("fsdp")),
            out_specs=by_head,
            check_vma=False,
        )(*(x.astype(self.dtype) for x in (queries, *new)), ends)


def check_kernel(width: int, dtype: DTypeLike) -> None:
    """Raises unless both passes agree with XLA on a small input, on the default device."""
    from jdelta.pallas import packed_attention

    rng = np.random.default_rng(0)
    ends = np.repeat([1024, 400, 1024], [150, 250, 624]).astype(np.int32)  # A prompt and two more.
    queries, slope = rng.normal(size=(2, 1, 2, len(ends), width)).astype(dtype)
    keys, values = rng.normal(size=(2, 1, len(ends), width)).astype(dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(attend: Any, ends: Any, slope: Any, *arrays: Any) -> list[jax.Array]:
        mixed, back = jax.vjp(lambda *inputs: attend(*inputs, ends), *arrays)
        return [x.astype("float32") for x in (mixed, *back(slope))]

    found, expected = (
        jax.device_get(both_passes(attend, ends, slope, queries, keys, values))
        for attend in (
            packed_attention.attend,
            functools.partial(packed_reference.attend, tile=512),
        )
    )
    for ours, theirs in zip(found, expected, strict=True):
        if not np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs):
            raise RuntimeError("it differs from XLA")


def _tile(tokens: int, mesh: Mesh) -> int:
    """About a sixteenth of a row. Larger ones waste more on masks, and smaller ones on the loop."""
    least = _LEAST_TILE_ON_CPU if layout.is_on_cpu(mesh) else _LEAST_TILE
    return min(max(1 << tokens.bit_length() >> 5, least), _MOST_TILE)


@functools.cache
def kernel_obstacle(device: jax.Device, width: int, dtype: np.dtype) -> str | None:
    """Returns why the kernels are not used, or None if they have passed their check."""
    if obstacle := kernels.obstacle(device):
        return obstacle
    from jdelta.pallas import packed_attention

    if not packed_attention.takes(dtype, width):
        return kernels.unfit(dtype, width)
    check = functools.partial(check_kernel, width, dtype)
    return kernels.failure(check, "packed attention", device)
