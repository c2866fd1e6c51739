"""The Pallas kernels, compiled or interpreted, and their check against XLA."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdelta.backends import words
from jdelta.backends.base import Device
from jdelta.backends.device import slabs
from jdelta.backends.device.kernels import XLA, Kernels
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from jdelta.pallas import digest, scan, xor
from jdelta.pallas.hashing import BLOCK, ROW
from jdelta.pallas.window import Window

_interpreter = threading.Lock()  # It keeps its state in globals.


def _interpret(program: Callable[..., Any], *args: Any) -> Any:
    """Runs a program in the GPU interpreter, with race detection, and waits for its result."""
    gpu: Any = plgpu  # Older jax, which never gets here, has neither name.
    with _interpreter, gpu.force_gpu_interpret_mode(gpu.InterpretGPUParams(detect_races=True)):
        return jax.block_until_ready(program(*args))


COMPILED = Kernels(scan.scan, digest.digest, xor.xor)
# Slabs of one size share the interpreter's slow trace.
INTERPRETED = COMPILED._replace(scan=jax.jit(scan.scan, static_argnames="run"), launch=_interpret)


def check(candidate: Kernels, device: Device) -> None:
    """Raises unless the kernels agree with XLA on a small input of each word size."""
    for dtype in ("uint8", "uint16", "uint32"):
        for name, arrays, settings in _samples(dtype):
            results = []
            for kernels in (candidate, XLA):
                program = jax.jit(functools.partial(_by_keyword, getattr(kernels, name), settings))
                with words.local():
                    results.append(kernels.launch(program, jax.device_put(arrays, device)))
            if not jax.tree.all(jax.tree.map(np.array_equal, *results)):
                raise RuntimeError(f"the {name} kernel differs from XLA on {dtype}")


def _by_keyword(
    kernel: Callable[..., Any], settings: dict[str, Any], arrays: dict[str, Any]
) -> Any:
    return kernel(**arrays, **settings)


def _samples(dtype: str) -> list[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Returns a test case for each kernel: its name, its array arguments and its static ones."""
    rng = np.random.default_rng(0)
    old, noise = rng.integers(0, 2**32, (2, 2 * BLOCK)).astype(dtype)
    new = np.where(rng.random(old.size) < 0.1, noise, old)
    chunk = Chunk(Tensor("check", dtype, (200, 320)), (range(3, 103), range(32, 128)))
    corners = np.array([[3, 16], [24, 96]], np.int32)
    sources = rng.integers(0, 2**32, (2, 5), np.uint32)
    ragged = Window(view=(64, 256), shape=(20, 144), aligned=True)
    tiled = ragged._replace(shape=(32, 128))
    masks = noise[:4096].reshape(tiled.shape)
    return [
        ("scan", {"old": old, "new": new, "table": slabs.descriptors([chunk])}, {"run": ROW}),
        ("digest", {"words": old, "corners": corners, "sources": sources}, {"window": ragged}),
        ("xor", {"words": old, "corner": corners[0], "masks": masks}, {"window": tiled}),
    ]
