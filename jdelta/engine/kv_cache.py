"""The KV cache: pages that every program updates in place, and their allocator."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jdelta.engine.platform import platform_of
from jdelta.errors import UsageError
from jdelta.models import sharding
from jdelta.models.attention import KV, page_dtype
from jdelta.models.spec import ModelConfig

SPARE_PAGE = 0  # The page that nobody holds. Padding and rows that have ended write to it.
PAGE_SIZE = 64  # Tokens.

# The share of an accelerator's memory for the cache and all that is there already. The rest is for
# a step's scratch and a sync's staged changes. Beyond it XLA starts to recompute, to save memory.
_DEVICE_SHARE = 0.8
_MOST_DEVICE_SHARE = 0.9
_HOST_SHARE = 0.25


class PageAllocator:
    """Counts the references to each page, and hands out the free page that was freed last."""

    def __init__(self) -> None:
        self._ref_counts = [0]
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: int) -> None:
        """Adds free pages, until there are `pages` in all."""
        self._free[:0] = reversed(range(len(self), pages))
        self._ref_counts += [0] * (pages - len(self))

    def allocate(self, count: int) -> list[int]:
        """Returns `count` free pages, each now with one reference."""
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        """Adds a reference to each page, and returns them."""
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def release(self, pages: Iterable[int]) -> None:
        """Drops a reference to each page, and frees those that have none left."""
        for page in pages:
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free.append(page)


class KVCache(NamedTuple):
    """The cache's arrays. Each layer's keys and values are [pages, heads, page size, width]."""

    layers: list[KV]
    drafted: KV | None  # The EAGLE layer's keys and values.
    # [pages, width]: the drafter's feature for a row's last position, kept with that position's
    # page. So it is shared, copied and paused with the page.
    features: Any


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The shapes of a cache, but for its number of pages."""

    policy: ModelConfig
    drafter: ModelConfig | None
    mesh: Mesh
    dtype: np.dtype
    page_size: int = PAGE_SIZE

    def abstract(self, pages: int) -> KVCache:
        """Returns the shapes, dtypes and shardings of a cache of so many pages."""

        def entries(config: ModelConfig) -> KV:
            array = jax.ShapeDtypeStruct(
                shape=(pages, config.num_kv_heads, self.page_size, config.head_dim),
                dtype=page_dtype(self.dtype, self.mesh),
                sharding=sharding.named_sharding(config, self.mesh, ("heads", None, None), 4),
            )
            return KV(array, array)  # type: ignore[arg-type]

        layers = [entries(self.policy) for _ in range(self.policy.num_layers)]
        if self.drafter is None:
            return KVCache(layers, None, None)
        shape, everywhere = (pages, self.policy.hidden_size), sharding.replicated_on(self.mesh)
        features = jax.ShapeDtypeStruct(shape, "float32", sharding=everywhere)
        return KVCache(layers, entries(self.drafter), features)

    @property
    def page_bytes(self) -> int:
        """The memory that one page takes on each device."""
        arrays = jax.tree.leaves(self.abstract(1))
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)

    def affordable_pages(self, before: int) -> int:
        """Returns how many pages fit in the memory that is free now.

        Another number means other programs. So it is rounded, and stays as `before` if it can.
        """
        if platform_of(self.mesh).shares_host_memory:
            return int(_HOST_SHARE * host_bytes()) // self.mesh.size // self.page_bytes
        shares = _DEVICE_SHARE, _MOST_DEVICE_SHARE
        free = [min(_free_bytes(d, share) for d in self.mesh.devices.flat) for share in shares]
        usual, most = (max(int(size), 0) // self.page_bytes for size in free)
        if usual / 2 < before <= most:
            return before
        dropped_bits = max(usual.bit_length() - 4, 0)
        return usual >> dropped_bits << dropped_bits

    def allocate(self, pages: int, smaller: KVCache | None = None) -> KVCache:
        """Returns a cache of zeros, which begins with the pages of a `smaller` one."""
        wanted = self.abstract(pages)
        if smaller is None:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), wanted)

        def grown(old: jax.Array, new: Any) -> jax.Array:
            padding = [(0, pages - len(old))] + [(0, 0)] * (old.ndim - 1)
            return jax.device_put(jnp.pad(old, padding), new.sharding)

        return jax.tree.map(grown, smaller, wanted)

    def constrain(self, cache: KVCache) -> KVCache:
        """Pins the sharding of a program's result. Another would cost a copy and a compilation."""
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract(1))
        return jax.lax.with_sharding_constraint(cache, shardings)


def check_cache_gb(cache_gb: float | None) -> None:
    if cache_gb is not None and not (isinstance(cache_gb, Real) and 0 < cache_gb < 1e12):
        raise UsageError(f"cache_gb must be a positive number, not {cache_gb!r}")


@functools.partial(jax.jit, static_argnames="spec", donate_argnames="cache")
def copy_pages(spec: CacheSpec, cache: KVCache, sources: jax.Array, targets: jax.Array) -> KVCache:
    """Returns the cache with the pages `sources` copied to `targets`, both int32[copies]."""

    def copy(x: jax.Array) -> jax.Array:
        # Without the barrier XLA copies all of `x`, to read it while it is written.
        return x.at[targets].set(jax.lax.optimization_barrier(x[sources]))

    return spec.constrain(jax.tree.map(copy, cache))


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _free_bytes(device: jax.Device, share: float) -> float:
    memory = device.memory_stats()
    if not memory or not memory.get("bytes_limit"):
        raise UsageError(f"JAX's allocator does not say how much of {device} is free; set cache_gb")
    return share * memory["bytes_limit"] - memory["bytes_in_use"]


def bucket(size: int, least: int = 1) -> int:
    """Rounds a size up to a power of two, which bounds the number of compilations."""
    return max(least, 1 << max(size - 1, 0).bit_length())
