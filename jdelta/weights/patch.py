"""The receiving side: carries a chunk's change to every buffer that holds some of it, and back."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jdelta import threads
from jdelta.backends.base import Buffer
from jdelta.backends.host import sums
from jdelta.format import affine, codecs
from jdelta.format.affine import Piece
from jdelta.format.changes import Change, Dense, Sparse, Values
from jdelta.format.grid import Chunk

Slot = int | Chunk  # Names a buffer: a shard by its number, or a copy of a chunk.
Update = tuple[Chunk, Change]
# For a chunk that is held whole, a function that reads a copy of its flat words.
Bases = Callable[[Chunk], Callable[[], np.ndarray] | None]


class Routes:
    """Which pieces of which buffers each chunk lands in, whatever grid it is from."""

    def __init__(self, pieces: Iterable[tuple[str, Slot, Piece]]) -> None:
        self._pieces: dict[str, list[tuple[Slot, Piece]]] = {}
        self._found: dict[Chunk, list[tuple[Slot, Piece]]] = {}
        self._covers: dict[Chunk, list[tuple[Slot, Piece]]] = {}
        for name, slot, piece in pieces:
            self._pieces.setdefault(name, []).append((slot, piece))

    def __call__(self, chunk: Chunk) -> list[tuple[Slot, Piece]]:
        """Pieces from the chunk's own flat words to a buffer's."""
        if chunk not in self._found:
            self._found[chunk] = [
                (slot, part)
                for slot, piece in self._pieces.get(chunk.tensor.name, ())
                for part in affine.crop_source(piece, chunk.tensor.word_shape, chunk.box)
            ]
        return self._found[chunk]

    def cover(self, chunk: Chunk) -> list[tuple[Slot, Piece]]:
        """Pieces that between them hold every word of the chunk; or none, if it is not all here."""
        if chunk not in self._covers:
            distinct: dict[object, tuple[Slot, Piece]] = {}
            for slot, piece in self(chunk):
                once = piece._replace(axes=tuple(axis for axis in piece.axes if axis.src))
                footprint = sorted((axis.src, axis.extent) for axis in once.axes)
                distinct.setdefault((once.src, *footprint), (slot, once))
            found = [item for item in distinct.values() if item[1].size == chunk.size][:1]
            found = found or list(distinct.values())
            covered = affine.copies([piece for _, piece in found], chunk.size)
            self._covers[chunk] = found if covered else []
        return self._covers[chunk]

    def bases(self, buffers: Mapping[Slot, Buffer]) -> Bases:
        def read(chunk: Chunk) -> np.ndarray:
            (slot, piece), *others = pieces = self.cover(chunk)
            if not others and all(axis.src == 1 for axis in piece.axes):
                return buffers[slot].read(piece).reshape(-1)
            words = np.empty(chunk.size, chunk.tensor.word)
            for slot, piece in pieces:
                piece.flip().view(words)[...] = buffers[slot].read(piece)
            return words

        return lambda chunk: functools.partial(read, chunk) if self.cover(chunk) else None


class _Points(NamedTuple):
    positions: np.ndarray
    masks: np.ndarray


class _Block(NamedTuple):
    piece: Piece
    masks: bytes  # Compressed: replacing recent weights with newer ones flips few bits.
    word: np.dtype


class Patcher:
    """Patches buffers, and keeps the masks that would undo it all."""

    def __init__(self, buffers: Mapping[Slot, Buffer], blank: Iterable[Slot] = ()) -> None:
        """Buffers that are `blank` hold nothing that is worth going back to."""
        self.buffers = dict(buffers)
        self.blank = set(blank)
        self._log: dict[Slot, list[_Points | _Block]] = {}

    def apply(self, updates: Sequence[Update], routes: Routes) -> None:
        """The chunks must not overlap."""
        work: dict[Slot, list[tuple[Piece, Change]]] = {}
        for chunk, change in updates:
            for slot, piece in routes(chunk):
                work.setdefault(slot, []).append((piece, change))
        self.apply_pieces(work)

    def apply_pieces(self, work: Mapping[Slot, Sequence[tuple[Piece, Change]]]) -> None:
        threads.compute_all(lambda slot: self._apply(slot, work[slot]), work)

    def undo(self) -> None:
        threads.compute_all(self._undo, self._log)

    def _apply(self, slot: Slot, work: Sequence[tuple[Piece, Change]]) -> None:
        buffer, undoable = self.buffers[slot], slot not in self.blank
        log = self._log.setdefault(slot, []) if undoable else []
        points = []
        for piece, change in work:
            if isinstance(change, Sparse):
                held, positions = sums.route(piece, change.positions)
                points.append(_Points(positions, change.masks[held]))
                continue
            bits = piece.flip().view(change[0])
            if isinstance(change, Values) and not undoable:
                buffer.write(piece, bits)
                continue
            masks = bits if isinstance(change, Dense) else bits ^ buffer.read(piece)
            entries = [_Block(piece, codecs.compress_words(masks), masks.dtype)] if undoable else []
            buffer.xor(piece, masks)
            log += entries
        if points:
            merged = (
                points[0] if len(points) == 1 else map(np.concatenate, zip(*points, strict=True))
            )
            entry = _Points(*merged)
            if entry.masks.size:
                buffer.patch(*entry)
                log.append(entry)

    def _undo(self, slot: Slot) -> None:
        buffer, log = self.buffers[slot], self._log[slot]
        while log:
            entry = log.pop()
            if isinstance(entry, _Points):
                buffer.patch(*entry)
            else:
                masks = codecs.decompress_words(entry.masks, entry.piece.size, entry.word)
                buffer.xor(entry.piece, masks.reshape(entry.piece.extents))
