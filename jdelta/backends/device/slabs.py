"""Slabs: many chunks packed into a few equal arrays, which one compiled kernel scans.

A table of affine descriptors tells the kernel where each block of a slab lies in its tensor. Only
counts, sums and changed words ever come back to the host.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from jdelta import threads
from jdelta.backends import words
from jdelta.backends.base import Device, Scan, View, by_device, device_of
from jdelta.backends.device import programs as xla
from jdelta.backends.device.windows import index_dtype
from jdelta.backends.host import sums
from jdelta.format import affine, changes
from jdelta.format.changes import Sparse
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from jdelta.pallas.hashing import BLOCK

T = TypeVar("T")
ScanKernel = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

SLAB_BYTES = 128 << 20
_CHUNKS_PER_LAUNCH = 128  # Compiling takes longer the more arguments there are.
_BLOCKS_PER_FETCH = 128


class Slab:
    """Some chunks of one word size on one device, each starting on a block."""

    def __init__(self, chunks: list[Chunk], device: Device, blocks: int, rank: int) -> None:
        self.device = device or jax.local_devices()[0]
        self.tensor = Tensor("", chunks[0].tensor.word.name, (blocks * BLOCK,))
        ends = itertools.accumulate(map(_blocks, chunks), initial=0)
        self.spans = dict(
            zip(chunks, itertools.starmap(range, itertools.pairwise(ends)), strict=True)
        )
        self.table = np.zeros((blocks, 4 + 2 * rank), np.uint32)
        self.table[:, 6::2] = 1  # Unused blocks and axes must not divide by zero.
        for chunk, span in self.spans.items():
            key, piece = sums.chunk_segments(chunk)[0]
            axes = affine.from_box(chunk.tensor.word_shape, chunk.box).axes
            fields = [x for axis in axes[::-1] for x in (axis.src, axis.extent)][: 2 * rank - 1]
            rows = self.table[span.start : span.stop]
            rows[:, 0] = np.arange(0, chunk.size, BLOCK)
            rows[:, 1 : 5 + len(fields)] = np.array([chunk.size, *key, piece.src, *fields])

    @functools.cached_property
    def _device_table(self) -> jax.Array:
        return jax.device_put(self.table, self.device)

    def pack(self, array: jax.Array | None, views: Mapping[Chunk, View]) -> jax.Array:
        """Writes some consecutive chunks into `array`, or into a new one."""
        if array is None:
            array = jax.device_put(words.blank(self.tensor, self.device), self.device)
        chunks = [chunk for chunk in self.spans if chunk in views]
        for first in range(0, len(chunks), _CHUNKS_PER_LAUNCH):
            batch = [views[chunk] for chunk in chunks[first : first + _CHUNKS_PER_LAUNCH]]
            shards = {id(view.array): view.array for view in batch}
            index = {key: i for i, key in enumerate(shards)}
            boxes = tuple((index[id(view.array)], view.box) for view in batch)
            placed = jax.device_put([words.on_device(x) for x in shards.values()], self.device)
            array = xla.pack(
                array, np.int32(self.spans[chunks[first]].start * BLOCK), placed, boxes
            )
        return array

    def sums(self, array: jax.Array, kernel: ScanKernel) -> dict[Chunk, np.ndarray]:
        return self._scan(array, array, kernel)[2]

    def scan(self, old: jax.Array, new: jax.Array, kernel: ScanKernel) -> dict[Chunk, Scan]:
        bitmap, counts, totals = self._scan(old, new, kernel)
        dense = [chunk for chunk in counts if counts[chunk] > changes.sparse_limit(chunk.size)]
        scans = {
            chunk: sums.dense_scan(chunk, totals[chunk], *pair)
            for chunk, *pair in zip(
                dense, self.read(old, dense), self.read(new, dense), strict=True
            )
        }
        sparse = {chunk: count for chunk, count in counts.items() if chunk not in scans}
        wanted = np.zeros(len(self.table), bool)
        for chunk in sparse:
            wanted[self.spans[chunk].start : self.spans[chunk].stop] = True
        capacity = batch_capacity(new.size)
        skips = np.arange(0, max(sum(sparse.values()), 1), capacity, dtype=np.int32)
        batches = [xla.compact(old, new, bitmap, wanted, skip, capacity) for skip in skips]
        found = [np.concatenate(column) for column in zip(*jax.device_get(batches), strict=True)]
        for chunk, end in zip(sparse, itertools.accumulate(sparse.values()), strict=True):
            places, before, after = (column[end - sparse[chunk] : end] for column in found)
            positions = (places - self.spans[chunk].start * BLOCK).astype(np.uint32)
            if positions.size and positions.max() >= chunk.size:  # A faulty kernel.
                positions = before = after = positions[:0]
            scans[chunk] = sums.sparse_scan(chunk, totals[chunk], positions, before, after)
        return scans

    def read(self, array: jax.Array, chunks: Sequence[Chunk]) -> list[np.ndarray]:
        """Fetches the flat words of some chunks."""
        if not chunks:
            return []
        blocks = np.concatenate([self.spans[chunk] for chunk in chunks], dtype=np.int32)
        size = min(_BLOCKS_PER_FETCH, len(self.table))
        batches = np.pad(blocks, (0, -blocks.size % size)).reshape(-1, size)
        flat = np.concatenate([np.asarray(xla.take_blocks(array, b)) for b in batches], axis=None)
        starts = itertools.accumulate((BLOCK * _blocks(chunk) for chunk in chunks), initial=0)
        return [flat[at : at + chunk.size] for chunk, at in zip(chunks, starts, strict=False)]

    def _scan(
        self, old: jax.Array, new: jax.Array, kernel: ScanKernel
    ) -> tuple[jax.Array, dict[Chunk, int], dict[Chunk, np.ndarray]]:
        """The bitmap, and each chunk's number of changes and sum."""
        bitmap, stats = kernel(old, new, self._device_table)
        starts = [span.start for span in self.spans.values()]
        rows = np.add.reduceat(np.asarray(stats), starts, dtype=np.uint32)
        totals = dict(zip(self.spans, rows[:, 1:], strict=True))
        for chunk in totals:
            if len(sums.chunk_segments(chunk)) > 1:  # The table has room for one key.
                totals[chunk] = sums.of_chunk(self.read(new, [chunk])[0], chunk)
        return bitmap, dict(zip(self.spans, rows[:, 0].tolist(), strict=True)), totals


class SlabBaseline:
    """The slabs of the last version. Each is replaced as soon as its successor is scanned."""

    def __init__(self, chunks: Mapping[Chunk, Device], kernel: ScanKernel) -> None:
        self._kernel = kernel
        self._lanes = plan(chunks)
        self._homes = {chunk: slab for lane in self._lanes for slab in lane for chunk in slab.spans}
        self._held: dict[Slab, jax.Array] = {}
        self._open: dict[Slab, jax.Array] = {}

    def fill(self, views: Mapping[Chunk, View]) -> dict[Chunk, np.ndarray]:
        return self._replace(views, lambda slab, new: slab.sums(new, self._kernel))

    def advance(self, views: Mapping[Chunk, View]) -> dict[Chunk, Scan]:
        return self._replace(
            views, lambda slab, new: slab.scan(self._held[slab], new, self._kernel)
        )

    def read(self, chunk: Chunk) -> np.ndarray:
        slab = self._homes[chunk]
        with words.local():
            return slab.read(self._held[slab], [chunk])[0]

    def patch(self, chunk: Chunk, change: Sparse) -> None:
        slab = self._homes[chunk]
        positions = change.positions + slab.spans[chunk].start * BLOCK
        with words.local():
            self._held[slab] = patch(self._held[slab], positions, change.masks)

    def _replace(
        self, views: Mapping[Chunk, View], inspect: Callable[[Slab, jax.Array], dict[Chunk, T]]
    ) -> dict[Chunk, T]:
        touched = {self._homes[chunk] for chunk in views}

        def replace(slab: Slab) -> dict[Chunk, T]:
            if slab not in touched:
                return {}
            new = slab.pack(self._open.pop(slab, None), views)
            if next(reversed(slab.spans)) not in views:
                self._open[slab] = new.block_until_ready()
                return {}
            found = inspect(slab, new)
            self._held[slab] = new
            return found

        return _each_slab(replace, self._lanes)


def compare(
    old: Mapping[Chunk, View], new: Mapping[Chunk, View], kernel: ScanKernel
) -> dict[Chunk, Scan]:
    lanes = plan({chunk: device_of(view.array) for chunk, view in new.items()})
    return _each_slab(lambda s: s.scan(s.pack(None, old), s.pack(None, new), kernel), lanes)


def plan(devices: Mapping[Chunk, Device]) -> list[list[Slab]]:
    """Slabs for these chunks, in order: one list of equal slabs for each device and word size."""
    lanes = []
    for device, chunks in by_device(devices):
        most = SLAB_BYTES // (BLOCK * chunks[0].tensor.word.itemsize)
        blocks = min(1 << (sum(map(_blocks, chunks)) - 1).bit_length(), most)
        rank = max(2, *(len(affine.from_box(c.tensor.word_shape, c.box).axes) for c in chunks))
        groups: list[list[Chunk]] = []
        free = 0
        for chunk in chunks:
            if _blocks(chunk) > free:
                groups.append([])
                free = blocks
            groups[-1].append(chunk)
            free -= _blocks(chunk)
        lanes.append([Slab(group, device, blocks, rank) for group in groups])
    return lanes


def batch_capacity(size: int) -> int:
    """How many changes of an array of `size` words one launch handles."""
    return min(max(size // 128, 1024), 1 << 20)


def patch(array: jax.Array, positions: np.ndarray, masks: np.ndarray) -> jax.Array:
    """XORs any number of masks into a donated array."""
    capacity = batch_capacity(array.size)
    padding = np.arange(array.size, array.size + -positions.size % capacity)
    positions = np.concatenate([positions, padding]).astype(index_dtype(array.size))
    masks = np.pad(masks, (0, padding.size))
    for batch in zip(positions.reshape(-1, capacity), masks.reshape(-1, capacity), strict=True):
        array = xla.patch(array, *batch)
    return array


def _blocks(chunk: Chunk) -> int:
    return -(-chunk.size // BLOCK)


def _each_slab(fn: Callable[[Slab], dict[Chunk, T]], lanes: Iterable[list[Slab]]) -> dict[Chunk, T]:
    """Devices work side by side, and each lane has one slab in hand at a time."""

    def run(lane: list[Slab]) -> list[dict[Chunk, T]]:
        with words.local():
            return [fn(slab) for slab in lane]

    results = itertools.chain.from_iterable(threads.compute_all(run, lanes))
    return {chunk: value for result in results for chunk, value in result.items()}
