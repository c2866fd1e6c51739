"""The host backend: threaded Numba loops over NumPy arrays and JAX's CPU arrays."""

import ctypes
import functools
import math
from collections.abc import Mapping

import jax
import numpy as np

from jdelta import threads
from jdelta.backends import words
from jdelta.backends.base import Array, Device, Scan, View, device_of
from jdelta.backends.host import loops, sums
from jdelta.format import affine, changes, grid
from jdelta.format.affine import Piece
from jdelta.format.changes import Sparse
from jdelta.format.digest import Segment
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Shape, Tensor

# Donation waits for the array's readers and invalidates it. If anything else still holds the
# memory, such as a NumPy view, XLA copies. Either way nobody else can see the result's buffer.
_take_over = jax.jit(lambda x: x, donate_argnums=0)


class HostBuffer:
    def __init__(self, shard: Array, tensor: Tensor, donate: bool) -> None:
        self._shard = shard
        self._tensor = tensor
        self._donate = donate
        self._owned: np.ndarray | None = None  # The flat words, once they may be written.
        self._in_place = False

    def digest(self, segment: Segment) -> np.ndarray:
        return sums.of_segment(self._readable(), segment)

    def read(self, piece: Piece) -> np.ndarray:
        return piece.view(self._readable()).copy()

    def write(self, piece: Piece, words: np.ndarray) -> None:
        piece.view(self._writable())[...] = words

    def xor(self, piece: Piece, masks: np.ndarray) -> None:
        piece.view(self._writable())[...] ^= masks

    def patch(self, positions: np.ndarray, masks: np.ndarray) -> None:
        loops.patch(self._writable(), positions, masks)

    def result(self) -> Array:
        if self._owned is None or self._in_place:
            return self._shard
        return words.restore(self._owned, self._tensor, device_of(self._shard))

    def _readable(self) -> np.ndarray:
        # Not kept: a view that is alive would turn a later donation into a copy.
        return words.on_host(self._shard).reshape(-1) if self._owned is None else self._owned

    def _writable(self) -> np.ndarray:
        if self._owned is not None:
            return self._owned
        shard, device = self._shard, device_of(self._shard)
        if isinstance(shard, np.ndarray):
            if not (self._donate and shard.flags.writeable and shard.flags.c_contiguous):
                self._shard = np.array(shard, order="C")
            self._owned, self._in_place = self._readable(), True
        elif device and device.platform == "cpu" and words.is_plain(self._tensor.dtype):
            with words.local():
                shard = _take_over(
                    shard if self._donate else jax.device_put(shard, may_alias=False)
                )
            self._shard = shard.block_until_ready()
            memory = (ctypes.c_char * shard.nbytes).from_address(shard.unsafe_buffer_pointer())
            self._owned, self._in_place = np.frombuffer(memory, self._tensor.word), True
        else:
            self._owned = self._readable().copy()
        return self._owned


class HostBaseline:
    def __init__(self) -> None:
        self._words: dict[Chunk, np.ndarray] = {}

    def fill(self, views: Mapping[Chunk, View]) -> dict[Chunk, np.ndarray]:
        views = _on_host(views)

        def fill(chunk: Chunk) -> np.ndarray:
            self._words[chunk] = flat_copy(views[chunk])
            return sums.of_chunk(self._words[chunk], chunk)

        return dict(zip(views, threads.compute_all(fill, views), strict=True))

    def advance(self, views: Mapping[Chunk, View]) -> dict[Chunk, Scan]:
        views = _on_host(views)

        def advance(chunk: Chunk) -> Scan:
            held, shape = self._words[chunk], grid.extents(chunk.box)
            found = scan(chunk, View(held.reshape(shape), grid.whole(shape)), views[chunk])
            if isinstance(found.change, Sparse):
                self.patch(chunk, found.change)
            elif found.change:
                changes.xor_into(held, found.change)
            return found

        return dict(zip(views, threads.compute_all(advance, views), strict=True))

    def read(self, chunk: Chunk) -> np.ndarray:
        return self._words[chunk].copy()

    def patch(self, chunk: Chunk, change: Sparse) -> None:
        loops.patch(self._words[chunk], *change)


class HostBackend:
    def open(self, shard: Array, tensor: Tensor, *, donate: bool) -> HostBuffer:
        return HostBuffer(shard, tensor, donate)

    def compare(self, old: Mapping[Chunk, View], new: Mapping[Chunk, View]) -> dict[Chunk, Scan]:
        old, new = _on_host(old), _on_host(new)
        scans = threads.compute_all(lambda chunk: scan(chunk, old[chunk], new[chunk]), new)
        return dict(zip(new, scans, strict=True))

    def baseline(self, chunks: Mapping[Chunk, Device]) -> HostBaseline:
        return HostBaseline()


def _on_host(views: Mapping[Chunk, View]) -> dict[Chunk, View]:
    """The same views over words in host memory. An array is fetched once for all its chunks."""
    arrays = {id(view.array): view.array for view in views.values()}
    fetched = {key: words.on_host(array) for key, array in arrays.items()}
    return {chunk: View(fetched[id(array)], box) for chunk, (array, box) in views.items()}


def flat_copy(view: View) -> np.ndarray:
    return np.array(view.array[grid.slices(view.box)], order="C").reshape(-1)


def scan(chunk: Chunk, old: View, new: View) -> Scan:
    """Compares two views over words in host memory."""
    table = _runs(chunk, (old.array.shape, old.box), (new.array.shape, new.box))
    segments, limit = sums.chunk_segments(chunk), changes.sparse_limit(chunk.size)
    flat = [sums.readonly(np.asarray(view.array)) for view in (old, new)]
    total, base, positions, masks = loops.scan(*flat, table, segments[0].key, limit)
    if positions.size > limit:
        total = total if len(segments) == 1 else sums.of_chunk(flat_copy(new), chunk)
        return sums.dense_scan(chunk, total, flat_copy(old), flat_copy(new))
    if len(segments) > 1:  # The loop takes one key.
        after = flat_copy(new)
        total, changed = sums.of_chunk(after, chunk), after[positions]
        return sums.sparse_scan(chunk, total, positions, changed ^ masks, changed)
    return Scan(total, base, Sparse(positions, masks) if positions.size else None)


@functools.lru_cache(1 << 15)
def _runs(chunk: Chunk, *views: tuple[Shape, grid.Box]) -> np.ndarray:
    """The table that `loops.scan` takes."""
    shape, extents = chunk.tensor.word_shape, grid.extents(chunk.box)
    # From the last axis that the chunk does not span on, its words are contiguous everywhere.
    inner = max((k for k in range(len(shape)) if extents[k] < shape[k]), default=0)
    columns = [(1, *extents[:inner], math.prod(extents[inner:]))]
    for outer, box in ((shape, chunk.box), *views):
        strides = affine.strides(outer)
        columns.append((affine.dot((span.start for span in box), strides), *strides[:inner], 1))
    return np.array(columns, np.int64).T.copy()
