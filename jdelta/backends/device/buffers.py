"""A device's shards, patched and summed a bundle at a time.

Staging lays changes out in the fixed batches that the programs take, so that applying them is
only a launch for each bundle.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jdelta.backends import words
from jdelta.backends.base import Array, Points, Shard, StepSequence
from jdelta.backends.device import patch, slabs, windows
from jdelta.backends.device.kernels import Kernels
from jdelta.backends.device.patch import WindowTables
from jdelta.backends.device.windows import WindowedPiece
from jdelta.format.affine import Piece
from jdelta.format.digest import Segment
from jdelta.pallas import reference
from jdelta.pallas.window import Window

STAGED_BYTES = 2 << 30  # Of changes that wait on a device. Any more cross when they are applied.
_FEW_POINTS = 1 << 20  # Padding of no more than this costs less than further launches.


class PatchBatch(NamedTuple):
    """The sparse changes that one launch of the patch program applies."""

    slots: list[int]
    changed: frozenset[int]  # The other slots have only padding.
    points: Points  # With a row for each slot.


@dataclasses.dataclass(eq=False)
class Bundle:
    """Shards with the same shape and windows, such as one weight of every layer."""

    shard: Shard
    windows: tuple[Window, ...]
    slots: list[int] = dataclasses.field(default_factory=list)
    tables: list[list[WindowTables]] = dataclasses.field(
        default_factory=list
    )  # By slot and window.
    segments: list[int] = dataclasses.field(default_factory=list)  # That each sum belongs to.

    @property
    def size(self) -> int:
        """The number of words in each shard."""
        return _size(self.shard)

    @property
    def place_dtype(self) -> np.dtype:
        """The dtype of a batch's places, with room for its padding past the shard's end."""
        return _index_dtype(self.size + patch.capacity(self.size))

    @functools.cached_property
    def device_tables(self) -> list[list[WindowTables]]:
        return words.upload(self.tables, self.shard.device)

    def batches(self, points: Mapping[int, Sequence[Points]]) -> Iterator[PatchBatch]:
        """Yields its shards' changes, a launch at a time. A usual step is one launch for all."""
        size = patch.capacity(self.size)
        waiting = {slot: self._joined(points[slot]) for slot in self.slots if slot in points}
        is_small = len(self.slots) * size <= _FEW_POINTS
        while waiting:
            if is_small or 2 * len(waiting) >= len(self.slots):
                yield self._batch(self.slots, waiting)
            else:  # The rest would be mostly padding.
                yield from (self._batch([slot], waiting) for slot in waiting)
            waiting = {
                slot: Points(places[size:], masks[size:])
                for slot, (places, masks) in waiting.items()
                if masks.size > size
            }

    def _joined(self, points: Sequence[Points]) -> Points:
        places, masks = zip(*points, strict=True)
        joined = np.concatenate(places, dtype=self.place_dtype, casting="unsafe")
        return Points(joined, np.concatenate(masks))

    def _batch(self, slots: list[int], waiting: Mapping[int, Points]) -> PatchBatch:
        """Returns the first batch of the `waiting` changes of `slots`, padded to its capacity."""
        size = patch.capacity(self.size)
        beyond = np.arange(self.size, self.size + size, dtype=self.place_dtype)
        places = np.tile(beyond, (len(slots), 1))
        masks = np.zeros(places.shape, self.shard.tensor.word)
        for row, slot in enumerate(slots):
            if slot in waiting:
                count = min(waiting[slot].masks.size, size)
                places[row, :count] = waiting[slot].places[:count]
                masks[row, :count] = waiting[slot].masks[:count]
        return PatchBatch(slots, frozenset(waiting), Points(places, masks))


class DeviceBuffers:
    """`Buffers` on one device."""

    def __init__(
        self, shards: Mapping[int, Shard], segments: Sequence[tuple[int, Segment]], kernels: Kernels
    ) -> None:
        self.bundles = _bundle(shards, segments)
        self._shards = shards
        self._segment_count = len(segments)
        self._segments = np.array([i for bundle in self.bundles for i in bundle.segments], int)
        self._kernels = kernels
        self._arrays: dict[int, Any] = {}
        self._donated: dict[int, bool] = {}
        # NumPy arrays, and dtypes that are not plain words, are patched as a copy of their words.
        self._converted = {
            slot
            for slot, (tensor, device, _) in shards.items()
            if device is None or not words.is_plain(tensor.dtype)
        }
        self._copies: dict[int, jax.Array] = {}

    def hold(self, slot: int, array: Array, *, donated: bool) -> None:
        self._arrays[slot] = array
        self._donated[slot] = donated
        self._copies.pop(slot, None)

    def arrays(self, *, donated: bool) -> dict[int, Array]:
        for slot, copy in list(self._copies.items()):
            self.hold(slot, words.restore(copy, *self._shards[slot]), donated=donated)
        self._donated = dict.fromkeys(self._arrays, donated)
        return dict(self._arrays)

    def stage(self, points: Mapping[int, Sequence[Points]], *, upload: bool) -> list[StepSequence]:
        room = STAGED_BYTES if upload else 0
        steps: StepSequence = []
        for bundle in self.bundles:
            for batch in bundle.batches(points):
                room -= sum(x.nbytes for x in batch.points)
                if room >= 0:
                    staged = jax.block_until_ready(words.upload(batch.points, bundle.shard.device))
                    batch = batch._replace(points=staged)
                steps.append(functools.partial(self._patch, bundle, batch))
        return [steps]

    def read(self, slot: int, piece: Piece) -> np.ndarray:
        shard = self._shards[slot]
        array = self._readable(slot)
        values = np.empty(piece.extents, shard.tensor.word)
        for window, corner, _, index in _frame(piece, shard):
            dtype = _index_dtype(max(window.view))
            with words.local(x64=dtype == np.int64):
                part = patch.read(array, words.memory_order(shard), window, np.array(corner, dtype))
            values[index] = words.fetch(part).reshape(values[index].shape)
        return values

    def on_host(self, slot: int) -> np.ndarray:
        fetched = words.download(self._copies.get(slot, self._arrays[slot]))
        order = words.memory_order(self._shards[slot])
        return (fetched if order is None else fetched.transpose(order)).reshape(-1)

    def write(self, slot: int, piece: Piece, values: np.ndarray) -> None:
        self._update(reference.write, slot, piece, values)

    def xor(self, slot: int, piece: Piece, masks: np.ndarray) -> None:
        self._update(self._kernels.xor, slot, piece, masks)

    def sums(self) -> Callable[[], np.ndarray]:
        totals = np.zeros((self._segment_count, 2), np.uint32)
        if not self._segment_count:
            return lambda: totals
        bundle_sums = [self._digest(bundle) for bundle in self.bundles if bundle.windows]
        with words.local():
            joined = patch.join_sums(bundle_sums) if len(bundle_sums) > 1 else bundle_sums[0]

        def wait() -> np.ndarray:
            np.add.at(totals, self._segments, words.fetch(joined))
            return totals

        return wait

    def _digest(self, bundle: Bundle) -> jax.Array:
        """Launches the digest of a bundle, and returns the sum of each of its windows."""
        order = words.memory_order(bundle.shard)
        program = patch.digest_program(self._kernels, order, bundle.windows)
        arrays = [self._readable(slot) for slot in bundle.slots]
        tables = bundle.device_tables
        with words.local(x64=tables[0][0].corners.dtype == np.int64):
            return self._kernels.launch(program, arrays, tables)

    def _patch(self, bundle: Bundle, batch: PatchBatch) -> None:
        points = batch.points
        if isinstance(points.masks, np.ndarray):
            points = words.upload(points, bundle.shard.device)
        with words.local(x64=bundle.place_dtype == np.int64):
            arrays = [self._writable(slot) for slot in batch.slots]
            patched = patch.patch_program(bundle.shard)(arrays, *points)
        for slot, array in zip(batch.slots, patched, strict=True):
            if slot in batch.changed or self._is_donatable(
                slot
            ):  # Otherwise it is a needless copy.
                self._keep(slot, array)

    def _update(self, fn: Callable[..., Any], slot: int, piece: Piece, values: np.ndarray) -> None:
        """Applies `fn`, a write or an XOR, to each window of a piece, and waits for it."""
        shard = self._shards[slot]
        for window, corner, _, index in _frame(piece, shard):
            program = patch.update_program(fn, shard, window)
            dtype = _index_dtype(max(window.view))
            part = values[index].reshape(window.shape)
            with words.local(x64=dtype == np.int64):
                array = self._writable(slot)
                self._keep(
                    slot, self._kernels.launch(program, array, np.array(corner, dtype), part)
                )
        self._readable(slot).block_until_ready()  # Or values would pile up on the device.

    def _readable(self, slot: int) -> jax.Array:
        if slot not in self._converted:
            return self._arrays[slot]
        if slot in self._copies:
            return self._copies[slot]
        return words.on_device(self._arrays[slot], self._shards[slot].device)

    def _writable(self, slot: int) -> jax.Array:
        """Returns a slot's array if it may be donated, and otherwise a copy of it."""
        array = self._readable(slot)
        return array if self._is_donatable(slot) else words.copy(array, self._shards[slot].layout)

    def _is_donatable(self, slot: int) -> bool:
        """Returns whether a slot's array may be donated without copying it first."""
        return slot in self._copies if slot in self._converted else self._donated[slot]

    def _keep(self, slot: int, array: jax.Array) -> None:
        if slot in self._converted:
            self._copies[slot] = array
        else:
            self._arrays[slot] = array
            self._donated[slot] = True


def _bundle(shards: Mapping[int, Shard], segments: Sequence[tuple[int, Segment]]) -> list[Bundle]:
    """Groups shards that are alike into bundles, with the tables that their digests take."""
    # For each slot and window: each part's segment, corner and source.
    parts: dict[int, dict[Window, list[tuple[int, Any, Any]]]] = {slot: {} for slot in shards}
    for index, (slot, (key, piece)) in enumerate(segments):
        for window, corner, part, _ in _frame(piece, shards[slot]):
            source = (*key, part.src, *(axis.src for axis in part.axes))
            parts[slot].setdefault(window, []).append((index, corner, source))
    bundles: list[Bundle] = []
    filling: dict[object, Bundle] = {}
    for slot, ours in parts.items():
        kind = shards[slot], *((window, len(rows)) for window, rows in ours.items())
        if kind not in filling or len(filling[kind].slots) == slabs.SHARDS_PER_PROGRAM:
            filling[kind] = Bundle(shards[slot], tuple(ours))
            bundles.append(filling[kind])
        bundle = filling[kind]
        bundle.slots.append(slot)
        bundle.tables.append([])
        dtype = _index_dtype(max((max(window.view) for window in ours), default=0))
        for rows in ours.values():
            indices, corners, sources = zip(*rows, strict=True)
            tables = WindowTables(np.array(corners, dtype), np.array(sources).astype(np.uint32))
            bundle.tables[-1].append(tables)
            bundle.segments += indices
    return bundles


def _frame(piece: Piece, shard: Shard) -> list[WindowedPiece]:
    return list(windows.frame(piece, _size(shard), shard.tensor.word.itemsize))


def _size(shard: Shard) -> int:
    return math.prod(shard.tensor.word_shape)


def _index_dtype(end: int) -> np.dtype:
    return np.dtype(np.int32 if end < 2**31 else np.int64)
