"""The KV cache: pages that every program updates in place, and their allocator.

Layers that attend are dealt into equally large groups, each with one window or none. A request has
a table of pages for each group, all from one pool. So a page that leaves a window can serve any.
"""

import collections
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Hashable, Iterable
from numbers import Real
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jdelta.engine.platform import platform_of
from jdelta.engine.recurrent import RecurrentStates
from jdelta.errors import UsageError
from jdelta.models import sharding
from jdelta.models.attention import KV, page_dtype
from jdelta.models.config import ModelConfig

SPARE_PAGE = 0  # The page that nobody holds. Padding and rows that have ended write to it.
PAGE_SIZE = 64  # Tokens.

# The share of an accelerator's memory for the cache and all that is there already. The rest is for
# a step's scratch and a sync's staged changes. Beyond it XLA starts to recompute, to save memory.
_DEVICE_SHARE = 0.8
_MOST_DEVICE_SHARE = 0.9
_HOST_SHARE = 0.25
_STATES_SHARE = 1 / 3  # The most of a cache's memory that goes to recurrent states.


class PageAllocator:
    """Counts the references to each page, and hands out free pages.

    A page may have a name, by which it is found even when it is free. Pages with no name are handed
    out first, and then those that have been free for longest.

    It serves recurrent states too. The spare page is never handed out, and is not counted.
    """

    def __init__(self) -> None:
        self._ref_counts = [0]
        self._free: collections.OrderedDict[int, None] = collections.OrderedDict()  # Next first.
        self._names: dict[int, Hashable] = {}
        self._by_name: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: int) -> None:
        """Adds free pages, until there are `pages` in all."""
        for page in reversed(range(len(self), pages)):
            self._set_free(page)
        self._ref_counts += [0] * (pages - len(self))

    def allocate(self, count: int) -> list[int]:
        """Returns `count` free pages, each now with one reference and no name."""
        pages = list(itertools.islice(self._free, count))
        for page in pages:
            if page in self._names:
                del self._by_name[self._names.pop(page)]
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        """Adds a reference to each page, and returns them."""
        for page in pages:
            self._ref_counts[page] += 1
            self._free.pop(page, None)
        return pages

    def release(self, pages: Iterable[int]) -> None:
        """Drops a reference to each page, and frees those that have none left."""
        for page in pages:
            self._ref_counts[page] -= 1
            if page != SPARE_PAGE and not self._ref_counts[page]:
                self._set_free(page)

    def name(self, page: int, name: Hashable) -> bool:
        """Names a page that is held, unless it has a name or the name is taken. Says if it did."""
        if page in self._names or name in self._by_name:
            return False
        self._names[page], self._by_name[name] = name, page
        return True

    def find(self, name: Hashable) -> int:
        """Returns the page of this name, or else the spare one."""
        return self._by_name.get(name, SPARE_PAGE)

    def forget_names(self) -> None:
        self._names.clear()
        self._by_name.clear()

    def _set_free(self, page: int) -> None:
        self._free[page] = None
        self._free.move_to_end(page, last=page in self._names)


def first_column(position: int, window: int | None, page_size: int) -> int:
    """Returns the first column of a page table that a query at this position sees."""
    return max(position + 1 - window, 0) // page_size if window else 0


class PageGroups(NamedTuple):
    """The groups of a model's layers that share a page table. Those with no window come first."""

    windows: tuple[int | None, ...]  # Each group's.
    size: int  # The most layers in a group.
    places: dict[int, tuple[int, int]]  # For a layer that attends: its group, and its place there.

    @classmethod
    def of(cls, config: ModelConfig) -> Self:
        by_window: dict[int | None, list[int]] = {}
        for layer, kind in enumerate(config.kinds):
            if not kind.delta_net:
                by_window.setdefault(kind.window, []).append(layer)
        size = min(map(len, by_window.values()))
        groups = [
            (window, layers[first : first + size])
            for window, layers in sorted(by_window.items(), key=lambda item: item[0] or 0)
            for first in range(0, len(layers), size)
        ]
        places = {x: (g, i) for g, (_, layers) in enumerate(groups) for i, x in enumerate(layers)}
        return cls(tuple(window for window, _ in groups), size, places)


class KVCache(NamedTuple):
    """The cache's arrays. Keys and values are [pages, heads, page size, width]."""

    layers: list[KV]  # For each place in a group.
    drafted: KV | None  # The EAGLE layer's keys and values, in the first group's pages.
    # [pages, width]: the drafter's feature for a row's last position, kept with that position's
    # page. So it is shared, copied and paused with the page.
    features: Any
    recurrent: list[RecurrentStates]  # For each Gated DeltaNet layer.


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The shapes of a cache, but for its numbers of pages and of recurrent states."""

    policy: ModelConfig
    drafter: ModelConfig | None
    mesh: Mesh
    dtype: np.dtype
    page_size: int = PAGE_SIZE

    @functools.cached_property
    def groups(self) -> PageGroups:
        return PageGroups.of(self.policy)

    def abstract(self, pages: int, states: int = 0) -> KVCache:
        """Returns the shapes, dtypes and shardings of a cache of so many pages and states."""

        def floats(*shape: int, axes: tuple[str | None, ...] = ()) -> jax.ShapeDtypeStruct:
            where = sharding.named_sharding(self.policy, self.mesh, axes, len(shape))
            return jax.ShapeDtypeStruct(shape, "float32", sharding=where)

        def entries(config: ModelConfig) -> KV:
            array = jax.ShapeDtypeStruct(
                shape=(pages, config.num_kv_heads, self.page_size, config.head_dim),
                dtype=page_dtype(self.dtype, self.mesh),
                sharding=sharding.named_sharding(config, self.mesh, ("heads", None, None), 4),
            )
            return KV(array, array)  # type: ignore[arg-type]

        layers = [entries(self.policy) for _ in range(self.groups.size)]
        recurrent = [
            RecurrentStates(
                floats(states, net.conv_width - 1, net.channels),
                floats(
                    states,
                    net.value_heads,
                    net.value_dim,
                    net.key_dim,
                    axes=("value_heads", None, None),
                ),
            )
            for net in filter(None, (kind.delta_net for kind in self.policy.kinds))
        ]
        if self.drafter is None:
            return KVCache(layers, None, None, recurrent)
        return KVCache(
            layers, entries(self.drafter), floats(pages, self.policy.hidden_size), recurrent
        )

    @functools.cached_property
    def page_bytes(self) -> int:
        """The memory that one page takes on each device."""
        return sharding.device_bytes(self.abstract(pages=1))

    @functools.cached_property
    def state_bytes(self) -> int:
        """The memory that one request's recurrent state takes on each device, if it has any."""
        return sharding.device_bytes(self.abstract(pages=0, states=1))

    def divide(self, pages: int, most_states: int) -> tuple[int, int]:
        """Returns the pages and the recurrent states that share the memory of so many pages."""
        if not self.state_bytes:
            return pages, 0
        affordable = int(_STATES_SHARE * pages * self.page_bytes / self.state_bytes)
        states = max(min(affordable, most_states), 2)  # With the spare.
        return max(pages - math.ceil(states * self.state_bytes / self.page_bytes), 0), states

    def affordable_pages(self, before: int) -> int:
        """Returns how many pages fit in the memory that is free now.

        Another number means other programs. So it is rounded, and stays as `before` if it can.
        """
        if platform_of(self.mesh).computes_on_host:
            return int(_HOST_SHARE * host_bytes()) // self.mesh.size // self.page_bytes
        shares = _DEVICE_SHARE, _MOST_DEVICE_SHARE
        free = [min(_free_bytes(d, share) for d in self.mesh.devices.flat) for share in shares]
        usual, most = (max(int(size), 0) // self.page_bytes for size in free)
        if usual / 2 < before <= most:
            return before
        dropped_bits = max(usual.bit_length() - 4, 0)
        return usual >> dropped_bits << dropped_bits

    def allocate(self, pages: int, states: int, smaller: KVCache | None = None) -> KVCache:
        """Returns a cache of zeros, which begins with the pages of a `smaller` one."""
        wanted = self.abstract(pages, states)
        if smaller is None:
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), wanted)

        def grown(old: jax.Array, new: Any) -> jax.Array:
            padding = [(0, new.shape[0] - len(old))] + [(0, 0)] * (old.ndim - 1)
            return jax.device_put(jnp.pad(old, padding), new.sharding)

        return jax.tree.map(grown, smaller, wanted)

    def constrain(self, cache: KVCache) -> KVCache:
        """Pins the sharding of a program's result. Another would cost a copy and a compilation."""
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract(1))
        return jax.lax.with_sharding_constraint(cache, shardings)


def check_cache_gb(cache_gb: float | None) -> None:
    if cache_gb is not None and not (isinstance(cache_gb, Real) and 0 < cache_gb < 1e12):
        raise UsageError(f"cache_gb must be a positive number, not {cache_gb!r}")


@functools.partial(jax.jit, static_argnames=("spec", "are_states"), donate_argnames="cache")
def copy_entries(
    spec: CacheSpec, cache: KVCache, sources: jax.Array, targets: jax.Array, are_states: bool
) -> KVCache:
    """Returns the cache with the pages or states `sources` copied to `targets`, int32[copies]."""

    def copy(x: jax.Array) -> jax.Array:
        # Without the barrier XLA copies all of `x`, to read it while it is written.
        return x.at[targets].set(jax.lax.optimization_barrier(x[sources]))

    if are_states:
        return spec.constrain(cache._replace(recurrent=jax.tree.map(copy, cache.recurrent)))
    pages = jax.tree.map(copy, cache._replace(recurrent=[]))
    return spec.constrain(pages._replace(recurrent=cache.recurrent))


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
