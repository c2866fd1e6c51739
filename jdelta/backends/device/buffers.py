"""The device backends. `pallas` and `xla` differ only in three kernels."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jdelta.backends import words
from jdelta.backends.base import Array, Device, Scan, View, device_of
from jdelta.backends.device import programs as xla
from jdelta.backends.device import slabs
from jdelta.backends.device.windows import Window, index_dtype, windows
from jdelta.format import digest
from jdelta.format.affine import Piece
from jdelta.format.digest import Segment
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor


class Kernels(NamedTuple):
    """Functions with the signatures of their namesakes in `xla.py`."""

    scan: slabs.ScanKernel
    digest: Callable[[jax.Array, Window, np.ndarray], jax.Array]
    xor: Callable[[jax.Array, Window, np.ndarray], jax.Array]


XLA = Kernels(xla.scan, xla.digest, xla.xor)


class DeviceBuffer:
    def __init__(self, shard: Array, tensor: Tensor, donate: bool, kernels: Kernels) -> None:
        self._shard = shard
        self._tensor = tensor
        self._kernels = kernels
        self._size = math.prod(tensor.word_shape)
        self._array = words.on_device(shard)
        self._converted = self._array is not shard
        self._owned = donate and not self._converted
        self._written = False

    def digest(self, segment: Segment) -> np.ndarray:
        found = []
        with self._context():
            for _, part, window in windows(segment.piece, self._size):
                source = np.array([*segment.key, part.src, *(axis.src for axis in part.axes)])
                found.append(self._kernels.digest(self._array, window, source.astype(np.uint32)))
        return digest.total(jax.device_get(found))

    def read(self, piece: Piece) -> np.ndarray:
        found = np.empty(piece.extents, self._tensor.word)
        with self._context():
            for index, _, window in windows(piece, self._size):
                part = found[index]
                part[...] = np.asarray(xla.read(self._array, window)).reshape(part.shape)
        return found

    def write(self, piece: Piece, words: np.ndarray) -> None:
        self._update(xla.write, piece, words)

    def xor(self, piece: Piece, masks: np.ndarray) -> None:
        self._update(self._kernels.xor, piece, masks)

    def patch(self, positions: np.ndarray, masks: np.ndarray) -> None:
        with self._context():
            self._array = slabs.patch(self._writable(), positions, masks)

    def result(self) -> Array:
        if not self._written:
            return self._shard
        if self._converted:
            return words.restore(self._array, self._tensor, device_of(self._shard))
        return self._array

    def _update(self, program: Callable[..., jax.Array], piece: Piece, values: np.ndarray) -> None:
        with self._context():
            for index, _, window in windows(piece, self._size):
                part = values[index].reshape(window.shape)
                self._array = program(self._writable(), window, part)
        self._array.block_until_ready()  # Or staged values would pile up on the device.

    def _writable(self) -> jax.Array:
        if not self._owned:
            self._array = jax.device_put(self._array, may_alias=False)
        self._owned = self._written = True
        return self._array

    def _context(self) -> contextlib.AbstractContextManager[None]:
        return words.local(x64=index_dtype(self._size) == np.int64)


class DeviceBackend(NamedTuple):
    kernels: Kernels

    def open(self, shard: Array, tensor: Tensor, *, donate: bool) -> DeviceBuffer:
        return DeviceBuffer(shard, tensor, donate, self.kernels)

    def compare(self, old: Mapping[Chunk, View], new: Mapping[Chunk, View]) -> dict[Chunk, Scan]:
        return slabs.compare(old, new, self.kernels.scan)

    def baseline(self, chunks: Mapping[Chunk, Device]) -> slabs.SlabBaseline:
        return slabs.SlabBaseline(chunks, self.kernels.scan)
