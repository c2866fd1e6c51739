"""The Pallas kernels behind the signatures of `xla.py`, and their check against it.

A window that is not a matrix of whole tiles goes to XLA: padding it would cost a copy.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.backends import words
from jdelta.backends.base import Device
from jdelta.backends.device import programs as xla
from jdelta.backends.device import slabs
from jdelta.backends.device.buffers import XLA, Kernels
from jdelta.backends.device.windows import Window
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from jdelta.pallas import kernels
from jdelta.pallas.tiles import Tile

scan = jax.jit(kernels.scan)


def digest(shard: jax.Array, window: Window, source: np.ndarray) -> jax.Array:
    tiled = as_tiles(window, shard.dtype)
    if tiled is None:
        return xla.digest(shard, window, source)
    if len(window.shape) == 1:
        source = np.concatenate([source[:3], source[3:] * np.uint32(tiled.view[1]), source[3:]])
    with words.local():  # Rows and columns fit 32 bits, even where flat positions do not.
        return tiled_digest(shard, tiled, source)


def xor(shard: jax.Array, window: Window, masks: np.ndarray) -> jax.Array:
    tiled = as_tiles(window, shard.dtype)
    if tiled is None:
        return xla.xor(shard, window, masks)
    with words.local():
        return tiled_xor(shard, tiled, masks.reshape(tiled.shape))


@jax.jit
def tiled_digest(shard: jax.Array, window: Window, source: jax.Array) -> jax.Array:
    matrix = words.to_words(shard).reshape(window.view)
    return kernels.digest(matrix, jnp.asarray(window.corner), source, window.shape)


@functools.partial(jax.jit, donate_argnums=0)
def tiled_xor(shard: jax.Array, window: Window, masks: jax.Array) -> jax.Array:
    matrix = words.to_words(shard).reshape(window.view)
    return xla.like(shard, kernels.xor(matrix, jnp.asarray(window.corner), masks))


def as_tiles(window: Window, dtype: np.dtype) -> Window | None:
    """The window as the kernels take it, with its first column counted in tiles, if it fits."""
    tile = Tile.of_cache_lines(dtype)
    view, shape, corner = window.view, window.shape, window.corner.tolist()
    if len(shape) == 1:  # Fold it into rows of one tile's width.
        if math.gcd(view[0], shape[0], corner[0]) % tile.columns:
            return None
        view, shape = ((n[0] // tile.columns, tile.columns) for n in (view, shape))
        corner = corner[0] // tile.columns, 0
    if len(shape) != 2 or shape[0] % tile.rows or max(view) >= 2**31:
        return None
    if math.gcd(view[1], shape[1], corner[1]) % tile.columns:
        return None
    return Window(np.array([corner[0], corner[1] // tile.columns], np.int32), view, shape)


_interpreter = threading.Lock()  # It keeps its state in globals.


def _interpreted(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        gpu: Any = plgpu  # Older jax, which never gets here, has neither name.
        with _interpreter, gpu.force_gpu_interpret_mode(gpu.InterpretGPUParams(detect_races=True)):
            return jax.block_until_ready(kernel(*args))

    return run


COMPILED = Kernels(scan, digest, xor)
INTERPRETED = Kernels(_interpreted(scan), _interpreted(digest), _interpreted(xor))


def check(candidate: Kernels, device: Device) -> None:
    """Raises unless the kernels agree with XLA on a small input of each word size."""
    rng = np.random.default_rng(0)
    for dtype in ("uint8", "uint16", "uint32"):
        chunk = Chunk(Tensor("check", dtype, (200, 300)), (range(3, 103), range(7, 104)))
        table = slabs.Slab([chunk], device, blocks=2, rank=2).table
        old, noise = rng.integers(0, 2**32, (2, 2 * slabs.BLOCK)).astype(dtype)
        new = np.where(rng.random(old.size) < 0.1, noise, old)
        window = Window(np.array([3, 128], np.int32), (64, 256), (32, 128))
        source = rng.integers(0, 2**32, 5, np.uint32)
        cases = [(new, table), (window, source), (window, noise[:4096].reshape(32, 128))]
        for name, args in zip(Kernels._fields, cases, strict=True):
            both = getattr(candidate, name), getattr(XLA, name)
            with words.local():
                got, want = (fn(jax.device_put(old, device), *args) for fn in both)
            if not jax.tree.all(jax.tree.map(np.array_equal, got, want)):
                raise RuntimeError(f"the {name} kernel differs from XLA on {dtype}")
