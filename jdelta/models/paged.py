"""Writing keys and values into pages, and attending to them, on whatever devices hold them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jdelta.models import kernels, layout
from jdelta.models.attention import KV
from jdelta.models.config import Config
from jdelta.pallas import paged_reference
from jdelta.pallas.paged_reference import Sight


def stored_dtype(dtype: np.dtype, mesh: Mesh) -> np.dtype:
    """On a CPU, XLA converts the whole of an array of narrow floats to touch any of it."""
    if not layout.is_on_cpu(mesh):
        return dtype
    return np.dtype(np.uint16 if dtype == jnp.bfloat16 else np.float32)


def pack_masks(visible: jax.Array) -> jax.Array:
    """The masks of a `Sight`, from bool[rows, queries, span]."""
    bits = visible.astype(jnp.int32) << jnp.arange(visible.shape[2], dtype=jnp.int32)[None, None]
    return bits.sum(-1, dtype=jnp.int32)


def write(pages: KV, table: jax.Array, start: jax.Array, new: KV) -> KV:
    """Puts `new`, [rows, heads, tokens, width], in each row from the position `start` on."""
    page_size = pages.keys.shape[2]
    positions = start[:, None] + jnp.arange(new.keys.shape[2], dtype=jnp.int32)[None]
    page = jnp.take_along_axis(table, positions // page_size, axis=1, mode="clip")

    def put(array: jax.Array, entries: jax.Array) -> jax.Array:
        # A NaN would outlive its row, and get through the masks of the page's next owner.
        dtype = jnp.bfloat16 if array.dtype == jnp.uint16 else array.dtype
        finite = jnp.nan_to_num(entries.swapaxes(1, 2).astype(dtype), posinf=0, neginf=0)
        return array.at[page, :, positions % page_size].set(finite.view(array.dtype))

    return jax.tree.map(put, pages, new)


@dataclasses.dataclass(frozen=True)
class Attention:
    """Paged attention for one mesh. Each device attends with its own heads, with no collective."""

    mesh: Mesh
    has_kernel: bool

    @classmethod
    def on(cls, mesh: Mesh, config: Config, dtype: np.dtype) -> Self:
        """With the kernel, if that passes a check at the model's shapes."""
        return cls(mesh, kernel_obstacle(mesh.devices.flat[0], config, dtype) is None)

    @functools.partial(jax.jit, static_argnums=(0, 4))  # So that all layers share one trace.
    def __call__(self, queries: jax.Array, pages: KV, sight: Sight, span: int) -> jax.Array:
        """See `paged_reference.attend`."""
        rows, heads = queries.shape[:2]
        # An accelerator waits for the host at each turn of the loop, and a CPU has a small cache.
        block = (
            min(4 * rows, 16 if rows < 32 else 32)
            if layout.is_on_cpu(self.mesh)
            else min(64 * rows, 512)
        )
        attend = functools.partial(paged_reference.attend, span=span, block=block)
        if self.has_kernel:
            from jdelta.pallas import paged_attention

            if paged_attention.takes(pages.keys.dtype, *pages.keys.shape[2:]):
                attend = functools.partial(paged_attention.attend, span=span)
        by_head = PartitionSpec(None, None if heads % self.mesh.shape["tp"] else "tp")
        return jax.shard_map(
            attend,
            mesh=self.mesh,
            in_specs=(by_head, by_head, by_head, PartitionSpec()),
            out_specs=by_head,
            check_vma=False,
        )(queries, pages.keys, pages.values, sight)


def check_kernel(group: int, width: int, dtype: DTypeLike, spans: Sequence[int] = (1, 32)) -> None:
    """Raises unless the kernel agrees with XLA on small inputs, on the default device."""
    from jdelta.pallas import paged_attention

    rng = np.random.default_rng(0)
    keys, values = rng.normal(size=(2, 12, 1, paged_attention.PAGE_SIZE, width)).astype(dtype)
    for span in spans:
        queries = rng.normal(size=(2, 1, group, span, width)).astype(dtype)
        sight = Sight(
            table=jnp.asarray([rng.permutation(12), rng.permutation(12)], jnp.int32),
            lengths=jnp.asarray([3, 700], jnp.int32),
            masks=pack_masks(jnp.asarray(rng.random((2, span, span)) < 0.5)),
        )
        kernel = functools.partial(paged_attention.attend, span=span, runs=2)
        reference = functools.partial(paged_reference.attend, span=span, block=4)
        found, expected = (jax.jit(f)(queries, keys, values, sight) for f in (kernel, reference))
        if not np.allclose(found, expected, atol=0.03):
            raise RuntimeError("it differs from XLA")


@functools.cache
def kernel_obstacle(device: jax.Device, config: Config, dtype: np.dtype) -> str | None:
    """Returns why the kernel is not used, or None if it has passed its check."""
    if obstacle := kernels.obstacle(device):
        return obstacle
    from jdelta.pallas import paged_attention

    if not paged_attention.takes(dtype, paged_attention.PAGE_SIZE, config.head_width):
        return kernels.unfit(dtype, config.head_width)
    check = functools.partial(check_kernel, config.group, config.head_width, dtype)
    return kernels.failure(check, "paged attention", device)
