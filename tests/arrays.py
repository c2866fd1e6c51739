"""Making weights and comparing them, with no help from jdelta."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def bits(x):
    """An array's bytes, with a last axis for those of each element."""
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    x = np.array(x, order="C")
    return x.reshape(-1).view(np.uint8).reshape(*x.shape, x.itemsize)


def assert_same(got, want):
    """Same structure, dtypes and bits, in every replica."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, x), y in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert getattr(x, "dtype", type(x)) == getattr(y, "dtype", type(y)), path
        assert np.shape(x) == np.shape(y), path
        expected = bits(y)
        for index, data in shards(x):
            np.testing.assert_array_equal(bits(data), expected[index], err_msg=str(path))


def shards(x):
    if isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding):
        return [(shard.index, shard.data) for shard in x.addressable_shards]
    return [((), x)]


def random(rng, shape, dtype="bfloat16"):
    """Uniform over all bit patterns, NaNs included."""
    dtype = jnp.dtype(dtype)
    top = 2 if dtype.kind == "b" else 1 << min(jax.dtypes.itemsize_bits(dtype), 8)
    data = rng.integers(0, top, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def changed(rng, tree, share=0.02):
    """A copy in which about `share` of the elements have random bits."""

    def change(x):
        x = np.array(x)
        chosen = np.asarray(rng.random(x.shape) < share)
        x[chosen] = random(rng, (int(chosen.sum()),), x.dtype)
        return x

    return jax.tree.map(change, tree)


def versions(rng, count, shapes=None, share=0.02):
    shapes = shapes or {"a": (40, 50), "b": (300,), "c": (4, 8, 16)}
    found = [{name: random(rng, shape) for name, shape in shapes.items()}]
    while len(found) < count:
        found.append(changed(rng, found[-1], share))
    return found


def mesh(shape=(2, 2), explicit=False, start=0):
    names = ("x", "y", "z")[: len(shape)]
    kinds = (AxisType.Explicit if explicit else AxisType.Auto,) * len(shape)
    devices = np.array(jax.devices()[start : start + int(np.prod(shape))]).reshape(shape)
    return jax.sharding.Mesh(devices, names, axis_types=kinds)


def put(x, on, *spec):
    return jax.device_put(x, NamedSharding(on, PartitionSpec(*spec)))


def abstract(shape, on, *spec, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(on, PartitionSpec(*spec)))


def flip_in_memory(array, shard=0, byte=0):
    """Damages a live JAX array behind JAX's back, as a stray write would."""
    data = array.block_until_ready().addressable_shards[shard].data
    ctypes.c_uint8.from_address(data.unsafe_buffer_pointer() + byte).value ^= 1


def trained(rng, count, shapes=None, dtype="bfloat16", rate=1e-4):
    """Versions of normal weights that take small steps, as rounded from master weights."""
    shapes = shapes or {"a": (40, 48), "b": (304,), "c": (4, 8, 16)}
    master, found = {name: rng.normal(size=shape) for name, shape in shapes.items()}, []
    for _ in range(count):
        found.append({name: x.astype(jnp.dtype(dtype)) for name, x in master.items()})
        master = {name: x + rng.normal(0, rate, x.shape) for name, x in master.items()}
    return found
