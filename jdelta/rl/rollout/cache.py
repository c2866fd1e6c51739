"""The sampler's state on the device: a row for each live sequence, as long as the longest."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta.models import layout
from jdelta.models.attention import KV
from jdelta.models.config import Config


class Cache(NamedTuple):
    """Every array is [rows, heads, capacity, width]. How full a row is, only the host knows."""

    layers: list[KV]
    features: jax.Array | None  # The policy's hidden states, as one head.
    drafted: KV | None  # The EAGLE layer's.

    @property
    def shape(self) -> tuple[int, int]:
        rows, _, capacity, _ = self.layers[0].keys.shape
        return rows, capacity


def bucket(size: int, least: int = 1) -> int:
    """Shapes are powers of two, which bounds the number of compilations."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def empty(
    config: Config,
    mesh: Mesh,
    dtype: DTypeLike,
    shape: tuple[int, int],
    features: bool,
    drafter: Config | None,
) -> Cache:
    if mesh.devices.flat[0].platform == "cpu":
        dtype = jnp.float32  # There XLA converts a whole narrower array to touch any of it.

    def zeros(of: Config, heads: int, width: int) -> jax.Array:
        sharding = layout.sharding(of, mesh, ("heads" if heads > 1 else None, None, None), 4)
        return jnp.zeros((shape[0], heads, shape[1], width), dtype, device=sharding)

    def entries(of: Config) -> KV:
        return KV(*(zeros(of, of.kv_heads, of.head_width) for _ in KV._fields))

    return Cache(
        [entries(config) for _ in range(config.layers)],
        zeros(config, 1, config.width) if features else None,
        entries(drafter) if drafter else None,
    )


def write(array: jax.Array, start: jax.Array, new: jax.Array) -> jax.Array:
    """Puts `new` in each row from its `start` on. What would go past the end is dropped."""
    rows = jnp.arange(len(start))[:, None]
    positions = start[:, None] + jnp.arange(new.shape[2])[None]
    return array.at[rows, :, positions].set(new.swapaxes(1, 2).astype(array.dtype), mode="drop")


def regroup(cache: Cache, rows: Sequence[int], capacity: int) -> Cache:
    """A cache of these rows, with another capacity. It frees the old one as it goes."""
    index = np.array(rows, np.int32)

    def move(array: jax.Array) -> jax.Array:
        moved = _regroup(array, index, capacity, array.sharding)
        array.delete()
        return moved

    return jax.tree.map(move, cache)


def insert(cache: Cache, row: int, prefix: Cache) -> Cache:
    """Copies a cache of one row into `row`."""
    return jax.tree.map(lambda x, new: _insert(x, np.int32(row), new, x.sharding), cache, prefix)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _regroup(
    x: jax.Array, rows: jax.Array, capacity: int, sharding: jax.NamedSharding
) -> jax.Array:
    kept = x[rows, :, :capacity]
    padded = jnp.pad(kept, [(0, 0), (0, 0), (0, capacity - kept.shape[2]), (0, 0)])
    return jax.lax.with_sharding_constraint(padded, sharding)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _insert(x: jax.Array, row: jax.Array, new: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    # The whole row is replaced: a NaN left by an earlier sequence would get through the mask.
    padded = jnp.pad(new, [(0, 0), (0, 0), (0, x.shape[2] - new.shape[2]), (0, 0)])
    updated = jax.lax.dynamic_update_slice_in_dim(x, padded, row, 0)
    return jax.lax.with_sharding_constraint(updated, sharding)
