"""The trainer's fp32 master weights."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jdelta.models.spec import Params


def dither(params: Params, seed: int) -> Params:
    """Moves each weight that is exactly a bf16 value to a random point that still rounds to it.

    An RL update is far smaller than a bf16 step. From the middle of their rounding intervals, most
    weights would not change for the sampler in dozens of steps, and it would lag the policy that
    is being trained. From random points, the rounded weights follow it without bias.
    """
    leaves, structure = jax.tree.flatten(params)
    keys = jax.random.split(jax.random.key(seed % 2**31), len(leaves))
    moved = [_dither(x, key, x.sharding) for x, key in zip(leaves, keys, strict=True)]
    return jax.tree.unflatten(structure, moved)


@functools.partial(jax.jit, donate_argnums=0, static_argnums=2)
def _dither(x: jax.Array, key: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.int32)
    offsets = jnp.maximum(jax.random.bits(key, x.shape, jnp.uint16).astype(jnp.int32), 1) - 0x8000
    moved = lax.bitcast_convert_type(bits + offsets, jnp.float32)
    exact = (bits & 0xFFFF == 0) & (x != 0) & jnp.isfinite(x)
    return lax.with_sharding_constraint(jnp.where(exact, moved, x), sharding)


def rounded(params: Params, dtype: DTypeLike) -> Params:
    """Still in float32, the values that a stream of `dtype` has."""
    kind = jnp.finfo(dtype)
    # XLA may drop a cast to bf16 and back, to keep the extra precision.
    return jax.tree.map(lambda x: lax.reduce_precision(x, kind.nexp, kind.nmant), params)
