"""Conversions between arrays of any dtype and their words.

Floats are not safe carriers: XLA rewrites NaN payloads when it moves some of them. So values
become unsigned integers before anything else is done to them.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Format

from jdelta.backends.base import Array, Device, Layout, Shard
from jdelta.errors import UsageError
from jdelta.format.tensor import KEY_DTYPES, WORDS, Tensor, dtype_name, item_bytes, numpy_dtype


@functools.cache
def is_plain(dtype: str) -> bool:
    """Returns whether an element is one word on a device too, so that it is patched in place."""
    if dtype in KEY_DTYPES or dtype == "bool" or dtype.startswith("complex"):
        return False
    return jax.dtypes.itemsize_bits(numpy_dtype(dtype)) in (8, 16, 32)


def jax_dtype(name: str) -> Any:
    """Returns the dtype that JAX has for a dtype's name in a stream, which may be a PRNG key's."""
    return jax.random.key_dtype(KEY_DTYPES[name][0]) if name in KEY_DTYPES else numpy_dtype(name)


def float_dtype(dtype: Any) -> np.dtype | None:
    """Returns the public API's `dtype` argument as a dtype. Raises unless it is a float or None."""
    try:
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        pass
    raise UsageError(f"dtype must be a floating-point type such as 'bfloat16', not {dtype!r}")


@contextlib.contextmanager
def local(*, x64: bool = False) -> Iterator[None]:
    """Sets JAX up for work on single shards, whatever the caller has set.

    It clears the mesh and the default device, allows transfers, and sets `jax_enable_x64` to `x64`.
    """
    with jax.set_mesh(None), jax.default_device(None), jax.enable_x64(x64), unguarded():
        yield


def unguarded() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that lifts the caller's transfer guard: jdelta's transfers are meant."""
    return jax.transfer_guard("allow")


def fetch(x: Array) -> np.ndarray:
    """Returns `x` as a contiguous NumPy array, which on a CPU is a view.

    `device_get` would keep that view, and so prevent a donation.
    """
    if isinstance(x, np.ndarray):
        return np.asarray(x, order="C")
    with _fetching():
        return np.asarray(x, order="C")


def upload(arrays: Any, device: Device) -> Any:
    """Puts a tree's arrays on a device. On the default one they stay free to mix with any mesh."""
    with local(x64=any(x.dtype.itemsize > 4 for x in jax.tree.leaves(arrays))):
        return jax.device_put(arrays, None if device == jax.local_devices()[0] else device)


def to_words(x: jax.Array) -> jax.Array:
    """Returns the words of `x`, for use inside `jit`. A 64-bit dtype needs `local(x64=True)`."""
    tensor = Tensor("", str(x.dtype), x.shape)
    if tensor.dtype in KEY_DTYPES:
        return jax.random.key_data(x)
    if tensor.dtype.startswith("complex"):
        halves = [to_words(lax.real(x)), to_words(lax.imag(x))]
        return jnp.stack(halves, x.ndim).reshape(tensor.word_shape)
    if tensor.dtype != "bool":
        bits = min(jax.dtypes.itemsize_bits(x.dtype), 32)
        x = lax.bitcast_convert_type(x, numpy_dtype(f"uint{bits}"))
    return x.astype(tensor.word)


def from_words(words: jax.Array, dtype: str) -> jax.Array:
    """Returns the array of `dtype` that has these words: the inverse of `to_words`."""
    if dtype in KEY_DTYPES:
        return jax.random.wrap_key_data(words, impl=KEY_DTYPES[dtype][0])
    if dtype.startswith("complex"):
        half = f"float{4 * item_bytes(dtype)}"
        halves = jnp.split(words, 2, axis=-1)
        return lax.complex(*(from_words(x if x.shape[-1] > 1 else x[..., 0], half) for x in halves))
    if dtype == "bool":
        return words != 0
    bits = min(jax.dtypes.itemsize_bits(numpy_dtype(dtype)), 32)
    return lax.bitcast_convert_type(words.astype(numpy_dtype(f"uint{bits}")), numpy_dtype(dtype))


_to_words = jax.jit(to_words)
_from_words = jax.jit(from_words, static_argnums=1)


def on_host(x: Array) -> np.ndarray:
    """Returns the words of `x` in contiguous host memory, as a view wherever that is possible."""
    if x.dtype.itemsize <= 4:
        return _view(fetch(x))
    tensor = Tensor("", dtype_name(x.dtype), x.shape)
    if tensor.dtype in KEY_DTYPES:
        x = on_device(x)
    return fetch(x).reshape(-1).view(tensor.word).reshape(tensor.word_shape)


def download(shard: Array) -> np.ndarray:
    """Copies a whole shard's words to the host, on a stream that computation does not hold up.

    JAX keeps an array's host copy for as long as the array lives. So this reads through a second
    array over the same buffer, and the copy is freed with the result.
    """
    if isinstance(shard, np.ndarray):
        return on_host(shard)
    return on_host(jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard]))


def all_on_host(arrays: Iterable[Array]) -> list[np.ndarray]:
    """Does `on_host` for many arrays, lifting the transfer guard only once, since that is slow."""
    with _fetching():
        return [
            _view(np.asarray(x, order="C")) if x.dtype.itemsize <= 4 else on_host(x) for x in arrays
        ]


def _view(fetched: np.ndarray) -> np.ndarray:
    return fetched.view(WORDS[fetched.itemsize])


def _fetching() -> contextlib.AbstractContextManager[Any]:
    return jax.transfer_guard_device_to_host("allow")


def on_device(x: Array, device: Device = None) -> jax.Array:
    """Returns a JAX array that `to_words` turns into the words of `x` with at most a bitcast."""
    if isinstance(x, np.ndarray):
        return upload(on_host(x), device)
    if is_plain(dtype_name(x.dtype)):
        return x
    with local(x64=x.dtype.itemsize > 4):
        return _to_words(x)


def memory_order(shard: Shard) -> tuple[int, ...] | None:
    """Returns the axes of a shard's words in memory order, or None if that is row-major."""
    if shard.layout is None or not is_plain(shard.tensor.dtype):
        return None
    return tuple(shard.layout.major_to_minor)


def restore(words: Array, tensor: Tensor, device: Device, layout: Layout = None) -> Array:
    """Returns the array that has these words: on `device`, or in NumPy if that is None."""
    if device is None:
        return fetch(words).copy().reshape(-1).view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)
    with local(x64=tensor.words_per_element > 1):
        placed = upload(words.reshape(tensor.word_shape), device)
        return lay_out(_from_words(placed, tensor.dtype), layout)


def blank(tensor: Tensor, device: Device, layout: Layout = None) -> Array:
    """Returns an array whose bits are all zero."""
    return blanks(Shard(tensor._replace(name=""), device, layout), 1)[0]


def blanks(shard: Shard, count: int) -> list[Array]:
    """Makes `count` arrays like `blank`'s, for a tenth of the cost of making each by itself."""
    tensor, device, layout = shard
    if device is None:
        return [np.zeros(tensor.shape, numpy_dtype(tensor.dtype)) for _ in range(count)]
    if layout is not None and count > 1:  # Each is made row-major first, which takes room too.
        return [blank(*shard) for _ in range(count)]
    with local(x64=tensor.words_per_element > 1):
        with jax.default_device(device):
            zeros = [_blank(tensor) for _ in range(count)]
        return [lay_out(x, layout) for x in upload(zeros, device)]


def copy(shard: Any, layout: Layout) -> jax.Array:
    """Copies a shard that has this layout, on its device."""
    return copies([shard], [layout])[0]


def copies(shards: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
    """Does `copy` for many shards. One call to JAX for them all is several times faster."""
    # Unless it is told the layout, jax 0.10 copies row by row and still claims the old one.
    targets = [
        None if layout is None else Format(layout, shard.sharding)
        for shard, layout in zip(shards, layouts, strict=True)
    ]
    return jax.device_put(list(shards), targets, may_alias=False)


def lay_out(x: jax.Array, layout: Layout) -> jax.Array:
    """Returns `x` in a memory layout, or as it is if that is None."""
    return x if layout is None else jax.device_put(x, Format(layout, x.sharding))


@functools.partial(jax.jit, static_argnums=0)
def _blank(tensor: Tensor) -> jax.Array:
    return from_words(jnp.zeros(tensor.word_shape, tensor.word), tensor.dtype)
