"""Chunks of a version in host memory."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jdelta import threads
from jdelta.backends import choice as backends
from jdelta.backends.base import Buffer, View
from jdelta.backends.host import sums
from jdelta.errors import DigestError
from jdelta.format import affine, digest, grid
from jdelta.format.affine import Piece
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Commit, Manifest
from jdelta.format.tensor import Tensor
from jdelta.weights.patch import Bases, Patcher, Routes, Slot, Update

_BATCH_CHUNKS = 32


class HostCopy:
    """Starts blank, and takes updates from any grid. Nothing can be undone."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self.words = {chunk: np.zeros(chunk.size, chunk.tensor.word) for chunk in chunks}
        self._buffers: dict[Slot, Buffer] = {c: host_buffer(x) for c, x in self.words.items()}
        self._routes = Routes(chunk_pieces(self.words))

    def wants(self, chunk: Chunk) -> bool:
        return bool(self._routes(chunk))

    def apply(self, updates: Sequence[Update]) -> None:
        Patcher(self._buffers, blank=self._buffers).apply(updates, self._routes)

    def bases(self) -> Bases:
        return self._routes.bases(self._buffers)

    def totals(self, manifest: Manifest) -> np.ndarray:
        """For each of the manifest's tensors, the sum of the chunks that are here."""
        by_name: dict[str, list[np.ndarray]] = {entry.name: [] for entry in manifest.entries}
        found = threads.compute_all(
            lambda item: sums.of_chunk(item[1], item[0]), self.words.items()
        )
        for chunk, value in zip(self.words, found, strict=True):
            by_name[chunk.tensor.name].append(value)
        return np.array([digest.total(values) for values in by_name.values()]).reshape(-1, 2)

    @staticmethod
    def check(commit: Commit, totals: np.ndarray) -> None:
        """`totals` is over all copies, which between them hold every chunk once."""
        for entry, total in zip(commit.entries, totals, strict=True):
            if (entry.sum != total).any():
                raise DigestError(f"tensor {entry.name!r} does not have its digest at {commit}")

    def drain(self) -> Iterator[dict[Chunk, View]]:
        """Hands the chunks over in order, a few at a time, and forgets them."""
        chunks = list(self.words)
        self._buffers.clear()
        for start in range(0, len(chunks), _BATCH_CHUNKS):
            shapes = {c: grid.extents(c.box) for c in chunks[start : start + _BATCH_CHUNKS]}
            yield {c: View(self.words.pop(c).reshape(s), grid.whole(s)) for c, s in shapes.items()}


def host_buffer(flat: np.ndarray) -> Buffer:
    """A buffer that patches `flat` itself."""
    return backends.HOST.open(flat, Tensor("", flat.dtype.name, flat.shape), donate=True)


def chunk_pieces(chunks: Iterable[Chunk]) -> Iterator[tuple[str, Slot, Piece]]:
    """Routes to buffers that each hold one chunk, and are named by it."""
    for chunk in chunks:
        yield chunk.tensor.name, chunk, affine.from_box(chunk.tensor.word_shape, chunk.box)
