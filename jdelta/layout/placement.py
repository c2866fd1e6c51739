"""The map from each word of a stream's tensors to where it is held. It needs no JAX.

A receiver's memory is a list of *slots*, each the flat words of a shard or of a chunk.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from jdelta.format import affine, digest
from jdelta.format.affine import Piece
from jdelta.format.catalog import Catalog
from jdelta.format.digest import Segment, TreeDigest
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor

Source = str | int  # A tensor of the stream by name, or a constant by number.


class HeldPiece(NamedTuple):
    """A piece, from the flat words of a source to those of one of this host's slots."""

    source: Source
    slot: int
    piece: Piece
    is_first: bool  # Whether it is part of the one copy of its tensor that a digest is taken of.


class GlobalPieces(NamedTuple):
    """The pieces of a tensor that all hosts together hold."""

    pieces: Sequence[Piece]  # With an axis that repeats each for its every holder.
    first: Sequence[Piece]


class Landing(NamedTuple):
    """A piece, from the flat words of a chunk to those of a slot."""

    slot: int
    piece: Piece


class Placement:
    """The pieces that this host holds of some tensors, beside what all hosts hold.

    A `tied` tensor is in memory that another is patched in. It is summed, but nothing of it lands.
    """

    def __init__(
        self,
        tensors: Iterable[Tensor],
        held: Sequence[HeldPiece],
        everywhere: Mapping[str, GlobalPieces],
        tied: Collection[Source] = (),
    ) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.held = held
        self._everywhere = everywhere
        self._by_source: dict[Source, list[HeldPiece]] = {}
        for item in held:
            if item.source not in tied:
                self._by_source.setdefault(item.source, []).append(item)
        self._landings: dict[Chunk, list[Landing]] = {}
        self._covers: dict[Chunk, list[Landing]] = {}
        self._copies: dict[str | Chunk, int | None] = {}

    @classmethod
    def of_chunks(cls, tensors: Sequence[Tensor], chunks: Sequence[Chunk]) -> Self:
        """Returns a placement with a slot for each of some disjoint chunks.

        All hosts together must hold each tensor once.
        """
        held = [
            HeldPiece(
                c.tensor.name, slot, affine.from_box(c.tensor.word_shape, c.box), is_first=True
            )
            for slot, c in enumerate(chunks)
            if c.size
        ]
        wholes = {t.name: [affine.identity(t.words)] if t.size else [] for t in tensors}
        placement = cls(tensors, held, {name: GlobalPieces(x, x) for name, x in wholes.items()})
        for item in held:  # Searching for these would be quadratic in a tensor's chunks.
            chunk = chunks[item.slot]
            placement._landings[chunk] = [Landing(item.slot, affine.identity(chunk.size))]
        return placement

    @functools.cached_property
    def segments(self) -> list[tuple[HeldPiece, Segment]]:
        """The segments to sum, of every held piece. A constant is keyed by the empty name."""
        return [
            (item, segment)
            for item in self.held
            for segment in digest.segments(_key_name(item.source), item.piece)
        ]

    @functools.cached_property
    def is_whole(self) -> np.ndarray:
        """A flag for each tensor: whether its first pieces hold every word exactly once."""
        flags = [
            not tensor.size or affine.copies(self._everywhere[name].first, tensor.words) == 1
            for name, tensor in self.tensors.items()
        ]
        return np.array(flags, bool)

    @functools.cached_property
    def digest(self) -> TreeDigest:
        return TreeDigest(list(self.tensors.values()))

    def touched(self, catalog: Catalog) -> dict[int, Sequence[int]]:
        """Returns, by catalog row, the indices of the tensor's chunks that have a landing here."""
        alike: dict[object, list[int]] = {}
        by_row: dict[int, Sequence[int]] = {}
        for name, held in self._by_source.items():
            if isinstance(name, str):
                row = catalog.rows[name]
                shape = catalog.tensors[row].word_shape
                pieces = {_footprint(item.piece): item.piece for item in held}
                kind = (shape, catalog.items[row].grid, frozenset(pieces))
                if kind not in alike:
                    alike[kind] = [
                        place
                        for place, box in enumerate(catalog.boxes(row))
                        if any(affine.crop_source(piece, shape, box) for piece in pieces.values())
                    ]
                by_row[row] = alike[kind]
        return by_row

    def landings(self, chunk: Chunk) -> list[Landing]:
        """Returns every place on this host where a chunk's words are, whatever its grid."""
        if chunk not in self._landings:
            self._landings[chunk] = [
                Landing(item.slot, part)
                for item in self._by_source.get(chunk.tensor.name, ())
                for part in affine.crop_source(item.piece, chunk.tensor.word_shape, chunk.box)
            ]
        return self._landings[chunk]

    def cover(self, chunk: Chunk) -> list[Landing]:
        """Returns landings that together hold every word of a chunk, or [] if some are not here."""
        if chunk not in self._covers:
            distinct: dict[object, Landing] = {}
            for slot, piece in self.landings(chunk):
                once = piece._replace(axes=tuple(axis for axis in piece.axes if axis.src))
                distinct.setdefault(_footprint(once), Landing(slot, once))
            covering = [item for item in distinct.values() if item.piece.size == chunk.size][:1]
            covering = covering or list(distinct.values())
            is_covered = affine.copies([item.piece for item in covering], chunk.size)
            self._covers[chunk] = covering if is_covered else []
        return self._covers[chunk]

    def tensor_copies(self, tensor: Tensor) -> int | None:
        """Returns how often all hosts together hold each word of a tensor, or None if it varies."""
        if tensor.name not in self._copies:
            pieces = self._everywhere[tensor.name].pieces
            self._copies[tensor.name] = affine.copies(pieces, tensor.words) if tensor.size else 0
        return self._copies[tensor.name]

    def copies(self, chunk: Chunk) -> int | None:
        """Returns how often all hosts together hold each word of a chunk, or None if it varies."""
        tensor = chunk.tensor
        count = self.tensor_copies(tensor)
        if count is not None:
            return count
        pieces = self._everywhere[tensor.name].pieces
        if chunk not in self._copies:
            parts = (affine.crop_source(piece, tensor.word_shape, chunk.box) for piece in pieces)
            self._copies[chunk] = affine.copies([x for part in parts for x in part], chunk.size)
        return self._copies[chunk]


def first_copy(pieces: Sequence[Piece], words: int) -> tuple[int, ...]:
    """Picks, by index, the pieces that are likeliest to hold a tensor of `words` exactly once."""
    return _first_copy(tuple(pieces), words)


@functools.lru_cache(1 << 12)
def _first_copy(pieces: tuple[Piece, ...], words: int) -> tuple[int, ...]:
    chosen: dict[object, int] = {}
    missing = words
    for index, piece in sorted(enumerate(pieces), key=lambda item: -item[1].size):
        repeats = any(not axis.src for axis in piece.axes)
        if piece.size <= missing and not repeats and _footprint(piece) not in chosen:
            chosen[_footprint(piece)] = index
            missing -= piece.size
    return tuple(chosen.values())


@functools.lru_cache(1 << 14)
def _footprint(piece: Piece) -> object:
    """Returns a key that is equal for pieces that read the same words in the same pattern."""
    return piece.src, *sorted((axis.src, axis.extent) for axis in piece.axes)


def _key_name(source: Source) -> str:
    return source if isinstance(source, str) else ""
