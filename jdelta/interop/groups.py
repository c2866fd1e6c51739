"""Weights that live in files, taken a group of tensors at a time so that memory is bounded."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdelta.backends import words
from jdelta.format import grid
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.outline import Branch, Outline
from jdelta.format.tensor import Tensor, numpy_dtype
from jdelta.layout import equivalents
from jdelta.store import attachments
from jdelta.store.stream import Stream
from jdelta.sync.reader import Reader
from jdelta.sync.routes import Router
from jdelta.weights import replica
from jdelta.weights.replica import Replica

GROUP_BYTES = 64 << 20  # A larger tensor is a group by itself.


class Source(NamedTuple):
    """Weights that are read on demand."""

    tensors: Sequence[Tensor]
    load: Callable[[str], Any]  # Gives a NumPy array, unless the tensor is a PRNG key.
    outline: Outline | None = None

    def in_forms(self, forms: Mapping[str, Tensor]) -> "Source":
        """With some tensors, by name, in equivalent forms."""
        if not forms:
            return self
        tensors = {tensor.name: forms.get(tensor.name, tensor) for tensor in self.tensors}
        names = {tensor.name: name for name, tensor in tensors.items()}

        def load(name: str) -> Any:
            return equivalents.recast(self.load(names[name]), tensors[names[name]])

        outline = self.outline and tuple(
            Branch(branch.path, tensors[branch.tensor].name) if branch.tensor else branch
            for branch in self.outline
        )
        return Source(list(tensors.values()), load, outline)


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
        found = _read_group(stream, head, commit, group, router, base)
        for tensor in group:  # Each is freed as soon as its consumer is done with it.
            yield tensor, found.pop(tensor)


def as_source(stream: Stream, head: Head, commit: Commit) -> Source:
    """A version, of which one group is held at a time."""
    router = Router(stream, head, commit, wants=lambda _: True)
    homes = {t.name: (t, tuple(group)) for group in of(commit.tensors) for t in group}
    read_group = functools.lru_cache(1)(
        lambda group: _read_group(stream, head, commit, group, router, base=None)
    )

    def load(name: str) -> Any:
        tensor, group = homes[name]
        return equivalents.recast(as_array(tensor, read_group(group)[tensor]), tensor)

    return Source(commit.tensors, load, attachments.load_outline(stream, head.id, commit))


def as_array(tensor: Tensor, found: np.ndarray) -> np.ndarray:
    """A view of a tensor's words as its values, or for a PRNG key as its data."""
    _, dtype, shape = equivalents.as_data(tensor)
    return found.reshape(-1).view(numpy_dtype(dtype)).reshape(shape)


def _read_group(
    stream: Stream,
    head: Head,
    commit: Commit,
    group: Sequence[Tensor],
    router: Router,
    base: tuple[Commit, Source] | None,
) -> dict[Tensor, np.ndarray]:
    flat = replica.blank([Chunk(tensor, grid.whole(tensor.word_shape)) for tensor in group])
    if base:
        for chunk in flat:
            flat[chunk][...] = words.on_host(base[1].load(chunk.tensor.name)).reshape(-1)
    reader = Reader(stream, head, commit, Replica.of_chunks(group, flat), router)
    reader.load(base[0] if base else None)
    return {chunk.tensor: found.reshape(chunk.tensor.word_shape) for chunk, found in flat.items()}
