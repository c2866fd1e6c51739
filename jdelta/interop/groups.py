"""Weights that live in files, taken a group of tensors at a time so that memory is bounded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.backends import words
from jdelta.format import grid
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.tensor import Tensor
from jdelta.store.stream import Stream
from jdelta.sync.reader import Reader
from jdelta.sync.routes import Router
from jdelta.weights import replica
from jdelta.weights.replica import Replica

GROUP_BYTES = 64 << 20  # A larger tensor is a group by itself.


class Source(NamedTuple):
    """Weights that are read on demand."""

    tensors: Sequence[Tensor]
    load: Callable[[str], np.ndarray]


def of(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    return by_size(sorted(tensors), GROUP_BYTES)


def by_size(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Consecutive tensors of at most `limit` bytes together, or one that is larger."""
    group: list[Tensor] = []
    for tensor in tensors:
        if group and tensor.nbytes + sum(t.nbytes for t in group) > limit:
            yield group
            group = []
        group.append(tensor)
    if group:
        yield group


def read(
    stream: Stream, head: Head, commit: Commit, base: tuple[Commit, Source] | None = None
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Each tensor's verified words, in order of name. `base` is a version that is at hand."""
    router = Router(stream, head, commit, wants=lambda _: True)  # One search serves every group.
    for group in of(commit.tensors):
        flat = replica.blank([Chunk(tensor, grid.whole(tensor.word_shape)) for tensor in group])
        if base:
            for chunk in flat:
                flat[chunk][...] = words.on_host(base[1].load(chunk.tensor.name)).reshape(-1)
        reader = Reader(stream, head, commit, Replica.of_chunks(group, flat), router)
        reader.load(base[0] if base else None)
        del reader  # Each tensor is freed as soon as its consumer is done with it.
        for chunk in list(flat):
            yield chunk.tensor, flat.pop(chunk).reshape(chunk.tensor.word_shape)
