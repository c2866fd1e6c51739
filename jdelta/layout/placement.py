"""Affine leaves cut into shards: what this host holds of each source, and what all hosts do."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jdelta.backends.base import Device
from jdelta.format import affine
from jdelta.format.affine import Piece
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor
from jdelta.layout import shards
from jdelta.layout.hosts import Hosts
from jdelta.layout.moves import Pieces
from jdelta.layout.plan import Affine


class Shard(NamedTuple):
    """One of this host's shards."""

    leaf: int
    device: Device
    tensor: Tensor  # With the shard's shape.
    pieces: Pieces  # To the shard's flat words.


class Layout:
    def __init__(
        self, leaves: Sequence[Affine], sources: Mapping[str, Tensor], hosts: Hosts
    ) -> None:
        self.leaves = [leaf for leaf, _ in leaves]
        self.shards: list[Shard] = []
        self._everywhere: dict[str, list[Piece]] = {name: [] for name in sources}
        for index, (leaf, pieces) in enumerate(leaves):
            for box, devices in leaf.boxes.items():
                shape = leaf.tensor.word_shape
                parts = [
                    (s, part) for s, piece in pieces for part in affine.crop(piece, shape, box)
                ]
                for device in filter(shards.is_local, devices):
                    self.shards.append(Shard(index, device, leaf.shard(box), parts))
                holders = len(devices) * (1 if leaf.is_global else hosts.count)
                for source, part in parts:
                    if isinstance(source, str):
                        repeat = affine.Axis(holders, 0, 0)
                        self._everywhere[source].append(part._replace(axes=(repeat, *part.axes)))
        self._copies: dict[str | Chunk, int | None] = {
            name: affine.copies(
                pieces, max(sources[name].size, 1) * sources[name].words_per_element
            )
            for name, pieces in self._everywhere.items()
        }

    def pieces(self) -> Iterable[tuple[str, int, Piece]]:
        """Every local piece of a tensor of the stream, with the index of its shard."""
        for slot, shard in enumerate(self.shards):
            yield from ((s, slot, piece) for s, piece in shard.pieces if isinstance(s, str))

    def copies(self, chunk: Chunk) -> int | None:
        """How often all hosts together hold each word of a chunk, or None if that varies."""
        name, shape = chunk.tensor.name, chunk.tensor.word_shape
        if self._copies[name] is not None:
            return self._copies[name]
        if chunk not in self._copies:
            pieces = self._everywhere[name]
            parts = [
                part for piece in pieces for part in affine.crop_source(piece, shape, chunk.box)
            ]
            self._copies[chunk] = affine.copies(parts, chunk.size)
        return self._copies[chunk]
