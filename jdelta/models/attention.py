"""Grouped-query attention: dense, over packed rows for training, and over pages for sampling."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jdelta.models import kernels, sharding
from jdelta.models.config import ModelConfig
from jdelta.pallas import packed_reference, paged_reference
from jdelta.pallas.packed_reference import Window
from jdelta.pallas.paged_reference import MASKED, PagedMask
from jdelta.pallas.products import einsum

_LEAST_TILE_ON_CPU = 64  # Tiles are those of packed attention, in tokens.
_LEAST_TILE = 128  # The kernels' own.
_MOST_TILE = 1024


class KV(NamedTuple):
    """Keys and values: of new tokens, or a cache's pages."""

    keys: jax.Array  # [batch, kv_heads, tokens, head_dim]
    values: jax.Array  # The same.


def attend_causally(queries: jax.Array, new: KV, window: int | None = None) -> jax.Array:
    """Attends densely. `queries` and the result are [batch, kv_heads, group, tokens, head_dim]."""
    scores = einsum("bhgqd,bhkd->bhgqk", queries * queries.shape[-1] ** -0.5, new.keys)
    is_seen = causal(scores.shape[-1])
    if window:
        is_seen &= ~jnp.tri(scores.shape[-1], k=-window, dtype=bool)[None]
    weights = jax.nn.softmax(jnp.where(is_seen[:, None, None], scores, MASKED))
    return einsum("bhgqk,bhkd->bhgqd", weights, new.values)


def causal(tokens: int) -> jax.Array:
    return jnp.tri(tokens, dtype=bool)[None]


def packed_row_size(tokens: int, mesh: Mesh) -> int:
    """Rounds a row's length up to a whole number of tiles."""
    return tokens + -tokens % _tile(tokens, mesh)


def _tile(tokens: int, mesh: Mesh) -> int:
    """Returns a sixteenth of a row or so. Larger tiles waste on masks, smaller on the loop."""
    least = _LEAST_TILE_ON_CPU if sharding.is_on_cpu(mesh) else _LEAST_TILE
    return min(max(1 << tokens.bit_length() >> 5, least), _MOST_TILE)


@dataclasses.dataclass(frozen=True)
class PackedAttention:
    """Attention over packed rows. Each device has its own row and heads, with no collective."""

    mesh: Mesh
    dtype: np.dtype  # The type of the products.
    has_kernel: bool

    @classmethod
    def on(cls, mesh: Mesh, config: ModelConfig, dtype: np.dtype) -> Self:
        """Makes one that uses the kernels, if they pass a check at the model's `head_dim`."""
        obstacle = packed_kernel_obstacle(mesh.local_devices[0], config, dtype)
        return cls(mesh, dtype, obstacle is None)

    def __call__(
        self, queries: jax.Array, new: KV, ends: jax.Array, window: Window | None
    ) -> jax.Array:
        """Runs `packed_reference.attend`, with rows as a further first axis of every array."""
        _, heads, _, tokens, _ = queries.shape

        def attend_row(*row: Any) -> jax.Array:
            arrays = jax.tree.map(lambda x: x[0], row)
            if self.has_kernel:
                from jdelta.pallas import packed_attention

                return packed_attention.attend(*arrays)[None]
            return packed_reference.attend(*arrays, tile=_tile(tokens, self.mesh))[None]

        by_head = PartitionSpec("fsdp", None if heads % self.mesh.shape["tp"] else "tp")
        return jax.shard_map(
            attend_row,
            mesh=self.mesh,
            in_specs=(by_head, by_head, by_head, PartitionSpec("fsdp"), PartitionSpec("fsdp")),
            out_specs=by_head,
            check_vma=False,
        )(*(x.astype(self.dtype) for x in (queries, *new)), ends, window)


def check_packed_kernel(head_dim: int, dtype: DTypeLike, has_window: bool = False) -> None:
    """Raises unless both passes agree with XLA on a small input, on the default device."""
    from jdelta.pallas import packed_attention

    rng = np.random.default_rng(0)
    ends = np.repeat([1024, 400, 1024], [150, 250, 624]).astype(np.int32)  # A prompt and two more.
    positions = np.r_[:400, 150:774].astype(np.int32)
    window = Window(positions, positions + 300) if has_window else None
    queries, cotangent = rng.normal(size=(2, 1, 2, len(ends), head_dim)).astype(dtype)
    keys, values = rng.normal(size=(2, 1, len(ends), head_dim)).astype(dtype)

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(attend: Any, ends: Any, cotangent: Any, *arrays: Any) -> list[jax.Array]:
        mixed, back = jax.vjp(lambda *inputs: attend(*inputs, ends, window), *arrays)
        return [mixed, *back(cotangent)]

    reference = functools.partial(packed_reference.attend, tile=512)
    actual, expected = (
        jax.device_get(both_passes(attend, ends, cotangent, queries, keys, values))
        for attend in (packed_attention.attend, reference)
    )
    kernels.compare(actual, expected)


@functools.cache
def packed_kernel_obstacle(device: jax.Device, config: ModelConfig, dtype: np.dtype) -> str | None:
    """Returns why the kernels are not used, or None if they have passed their check."""
    if obstacle := kernels.obstacle(device):
        return obstacle
    from jdelta.pallas import packed_attention

    if not packed_attention.takes(dtype, config.head_dim):
        return _unfit(dtype, config.head_dim)

    def check() -> None:
        for has_window in {bool(kind.window) for kind in config.kinds}:
            check_packed_kernel(config.head_dim, dtype, has_window)

    return kernels.check_failure(check, "packed attention", device)


def page_dtype(dtype: np.dtype, mesh: Mesh) -> np.dtype:
    """Returns the cache's dtype. On a CPU, XLA converts all of a narrow array to touch any."""
    if not sharding.is_on_cpu(mesh):
        return dtype
    return np.dtype(np.uint16 if dtype == jnp.bfloat16 else np.float32)


def pack_masks(visible: jax.Array) -> jax.Array:
    """Packs bool[rows, queries, span] into the int32[rows, queries] masks of a `PagedMask`."""
    bits = visible.astype(jnp.int32) << jnp.arange(visible.shape[2], dtype=jnp.int32)[None, None]
    return bits.sum(-1, dtype=jnp.int32)


def paged_mask(
    table: jax.Array, lengths: jax.Array, visible: jax.Array, window: int | None
) -> PagedMask:
    """Returns the mask of new tokens. `visible`, bool[rows, new, new], has each one's ancestors."""
    if window is None:
        return PagedMask(table, lengths, pack_masks(visible))
    depths = visible.sum(-1, dtype=jnp.int32) - 1
    is_near = depths[:, :, None] - depths[:, None] < window
    firsts = jnp.clip(lengths[:, None] + depths + 1 - window, 0, lengths[:, None])
    return PagedMask(table, lengths, pack_masks(visible & is_near), firsts)


def write_pages(pages: KV, table: jax.Array, start: jax.Array, new: KV) -> KV:
    """Puts `new`, [rows, heads, tokens, head_dim], in each row from the position `start` on."""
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
class PagedAttention:
    """Paged attention for one mesh. Each device attends with its own heads, with no collective."""

    mesh: Mesh
    has_kernel: bool

    @classmethod
    def on(cls, mesh: Mesh, config: ModelConfig, dtype: np.dtype) -> Self:
        """Makes one that uses the kernel, if that passes a check at the model's shapes."""
        return cls(mesh, paged_kernel_obstacle(mesh.devices.flat[0], config, dtype) is None)

    @functools.partial(jax.jit, static_argnums=(0, 4))  # So that all layers share one trace.
    def __call__(self, queries: jax.Array, pages: KV, mask: PagedMask, span: int) -> jax.Array:
        """Runs `paged_reference.attend` or its kernel, with each device on its own heads."""
        rows, heads = queries.shape[:2]
        # An accelerator waits for the host at each turn of the loop, and a CPU has a small cache.
        block = min(64 * rows, 512)
        if sharding.is_on_cpu(self.mesh):
            block = min(4 * rows, 16 if rows < 32 else 32)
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
        )(queries, pages.keys, pages.values, mask)


def check_paged_kernel(
    group: int,
    head_dim: int,
    dtype: DTypeLike,
    spans: Sequence[int] = (1, 32),
    has_window: bool = False,
) -> None:
    """Raises unless the kernel agrees with XLA on small inputs, on the default device."""
    from jdelta.pallas import paged_attention

    rng = np.random.default_rng(0)
    keys, values = rng.normal(size=(2, 12, 1, paged_attention.PAGE_SIZE, head_dim)).astype(dtype)
    for span in spans:
        queries = rng.normal(size=(2, 1, group, span, head_dim)).astype(dtype)
        mask = PagedMask(
            table=jnp.asarray([rng.permutation(12), rng.permutation(12)], jnp.int32),
            lengths=jnp.asarray([3, 700], jnp.int32),
            masks=pack_masks(jnp.asarray(rng.random((2, span, span)) < 0.5)),
            firsts=jnp.asarray(rng.integers([[0], [330]], [[2], [400]], (2, span)), jnp.int32)
            if has_window
            else None,
        )
        kernel = functools.partial(paged_attention.attend, span=span, runs=2)
        reference = functools.partial(paged_reference.attend, span=span, block=4)
        actual, expected = (jax.jit(f)(queries, keys, values, mask) for f in (kernel, reference))
        if not np.allclose(actual, expected, atol=0.03):
            raise RuntimeError("it differs from XLA")


@functools.cache
def paged_kernel_obstacle(device: jax.Device, config: ModelConfig, dtype: np.dtype) -> str | None:
    """Returns why the kernel is not used, or None if it has passed its check."""
    if obstacle := kernels.obstacle(device):
        return obstacle
    from jdelta.pallas import paged_attention

    if not paged_attention.takes(dtype, paged_attention.PAGE_SIZE, config.head_dim):
        return _unfit(dtype, config.head_dim)

    def check() -> None:
        for has_window in {bool(kind.window) for kind in config.kinds}:
            check_paged_kernel(config.group, config.head_dim, dtype, has_window=has_window)

    return kernels.check_failure(check, "paged attention", device)


def _unfit(dtype: np.dtype, head_dim: int) -> str:
    """Returns the obstacle for a model that the kernels do not take."""
    return f"the Pallas kernels do not take {dtype} heads of width {head_dim}"
