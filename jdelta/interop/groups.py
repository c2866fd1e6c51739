"""Weights that live in files, taken a group of tensors at a time so that memory is bounded."""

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
from jdelta.sync.reader import StreamReader
from jdelta.sync.routes import Router
from jdelta.weights import replica
from jdelta.weights.replica import Replica

GROUP_BYTES = 64 << 20  # A larger tensor is a group by itself.


class Source(NamedTuple):
    """Weights that are read on demand.

    `load` takes the names of a whole group, so that its requests can be joined or sent side by
    side. It returns their values in that order: NumPy arrays, except for PRNG keys.
    """

    tensors: Sequence[Tensor]
    load: Callable[[Sequence[str]], list[Any]]
    outline: Outline | None = None

    def load_group(self, group: Sequence[Tensor]) -> dict[Tensor, Any]:
        return dict(zip(group, self.load([tensor.name for tensor in group]), strict=True))

    def in_forms(self, forms: Mapping[str, Tensor]) -> "Source":
        """Returns a source that has some tensors, by name, in equivalent forms."""
        if not forms:
            return self
        tensors = {tensor.name: forms.get(tensor.name, tensor) for tensor in self.tensors}
        old_names = {tensor.name: name for name, tensor in tensors.items()}

        def load(names: Sequence[str]) -> list[Any]:
            wanted = [old_names[name] for name in names]
            loaded = zip(wanted, self.load(wanted), strict=True)
            return [equivalents.recast(array, tensors[name]) for name, array in loaded]

        outline = self.outline and tuple(
            Branch(branch.path, tensors[branch.tensor].name) if branch.tensor else branch
            for branch in self.outline
        )
        return Source(list(tensors.values()), load, outline)


def of(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yields the tensors in order of name, in groups of up to `GROUP_BYTES`."""
    return by_size(sorted(tensors), GROUP_BYTES)


def by_size(tensors: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Yields runs of consecutive tensors of at most `limit` bytes, or one that is larger."""
    group: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if group and size + tensor.nbytes > limit:
            yield group
            group = []
            size = 0
        group.append(tensor)
        size += tensor.nbytes
    if group:
        yield group


def read(
    stream: Stream, head: Head, commit: Commit, base: tuple[Commit, Source] | None = None
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yields each tensor's verified words, in order of name.

    `base` is a version that is at hand.
    """
    router = Router(stream, head, commit)  # One search serves every group.
    for group in of(commit.tensors):
        group_words = _read_group(stream, head, commit, group, router, base)
        for tensor in group:  # Each is freed as soon as its consumer is done with it.
            yield tensor, group_words.pop(tensor)


def as_source(stream: Stream, head: Head, commit: Commit) -> Source:
    """Returns a version as a source, which reads only the tensors that are asked for."""
    router = Router(stream, head, commit)
    by_name = {tensor.name: tensor for tensor in commit.tensors}

    def load(names: Sequence[str]) -> list[Any]:
        group = [by_name[name] for name in names]
        group_words = _read_group(stream, head, commit, sorted(group), router, base=None)
        return [
            equivalents.recast(as_array(tensor, group_words[tensor]), tensor) for tensor in group
        ]

    return Source(commit.tensors, load, attachments.load_outline(stream, head.id, commit))


def as_array(tensor: Tensor, tensor_words: np.ndarray) -> np.ndarray:
    """Returns a view of a tensor's words as its values, or for a PRNG key as its data."""
    _, dtype, shape = equivalents.as_data(tensor)
    return tensor_words.reshape(-1).view(numpy_dtype(dtype)).reshape(shape)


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
        held = base[1].load_group(group)
        for chunk in flat:
            flat[chunk][...] = words.on_host(held.pop(chunk.tensor)).reshape(-1)
    reader = StreamReader(stream, head, commit, Replica.of_chunks(group, flat), router)
    reader.load(base[0] if base else None)
    return {chunk.tensor: array.reshape(chunk.tensor.word_shape) for chunk, array in flat.items()}
