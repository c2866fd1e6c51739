"""Manifests: which tensors there are, their chunks and digests, and where the changes lie.

A record that decodes is consistent: each `__post_init__` rejects what its type cannot.
"""

import functools
import itertools
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from jdelta.format import codecs, compact, digest, grid
from jdelta.format.codecs import Codec
from jdelta.format.grid import Chunk
from jdelta.format.tensor import Tensor

MAX_RANK = 32
MAX_PART_BYTES = 64 << 20
MAX_METADATA_BYTES = 1 << 20

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Sums = Annotated[str, Meta(pattern=r"\A(?:[0-9a-f]{16})*\Z")]
Kind = Literal["version", "snapshot"]
Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class Payload(Struct, frozen=True, array_like=True):
    """Where one chunk's encoded change is."""

    codec: Codec
    changed: Count  # Elements.
    host: Count  # With `part`, this names the part.
    part: Count
    offset: Count  # Within the part's data.
    size: Annotated[int, Meta(gt=0)]
    checksum: str


class Entry(Struct, frozen=True, omit_defaults=True):
    """One tensor. `sums` and `payloads` have an item for each chunk; None means unchanged."""

    name: str
    dtype: str
    shape: Annotated[tuple[Count, ...], Meta(max_length=MAX_RANK)]
    cuts: tuple[tuple[Count, ...], ...]
    sums: Sums
    payloads: tuple[Payload | None, ...]
    base: Sums = ""  # In a `Delta`: the sum of the whole tensor before the change.

    def __post_init__(self) -> None:
        count = _count_chunks(self.tensor, self.cuts)
        if len(self.payloads) != count or len(self.sums) != 16 * count:
            raise ValueError(f"tensor {self.name!r} does not list its {count} chunks")
        for chunk, payload in zip(self.chunks, self.payloads, strict=True):
            if (size := chunk.size) > grid.MAX_CHUNK_WORDS:
                raise ValueError(f"{chunk} is over the limit of {grid.MAX_CHUNK_WORDS} words")
            if payload and (payload.size > codecs.max_bytes(chunk) or payload.changed > size):
                raise ValueError(f"the payload of {chunk} is too large")
            if payload and payload.codec == Codec.COMPACT and not compact.serves(self.dtype):
                raise ValueError(f"the compact codec does not serve the dtype of {chunk}")

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.name, self.dtype, self.shape)

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        return grid.chunks(self.tensor, self.cuts)

    @property
    def chunk_sums(self) -> np.ndarray:
        return digest.from_hex(self.sums)

    @property
    def sum(self) -> np.ndarray:
        sums = self.chunk_sums
        return sums[0] if len(sums) == 1 else sums.sum(0, dtype=np.uint32)


@functools.lru_cache(1 << 13)
def _count_chunks(tensor: Tensor, cuts: grid.Cuts) -> int:
    """Checks a grid without building it."""
    shape = tensor.word_shape
    if len(cuts) != len(shape) or any(
        a >= b
        for size, at in zip(shape, cuts, strict=True)
        for a, b in itertools.pairwise((0, *at, max(size, 1)))
    ):
        raise ValueError(f"the cuts of tensor {tensor.name!r} do not fit its shape")
    if math.prod(size or 1 for size in shape) >= 1 << 58:
        raise ValueError(f"tensor {tensor.name!r} is too large")
    return math.prod(len(at) + 1 for at in cuts) if tensor.size else 0


class Manifest(Struct, frozen=True, dict=True):
    """A set of tensors, in order of name, and the change that leads to them."""

    entries: tuple[Entry, ...]

    def __post_init__(self) -> None:
        if any(a.name >= b.name for a, b in itertools.pairwise(self.entries)):
            raise ValueError("its tensors are not in order of name")

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(entry.tensor for entry in self.entries)

    @functools.cached_property
    def payloads(self) -> dict[Chunk, Payload]:
        """Of the chunks that changed."""
        pairs = (zip(entry.chunks, entry.payloads, strict=True) for entry in self.entries)
        return {chunk: payload for pair in pairs for chunk, payload in pair if payload}

    @property
    def changed(self) -> int:
        return sum(payload.changed for payload in self.payloads.values())

    @property
    def digest(self) -> str:
        return digest.tree_digest((entry.tensor, entry.sum) for entry in self.entries)


class Commit(Manifest, frozen=True, omit_defaults=True):
    """A manifest in a stream: a version's delta, or its snapshot."""

    kind: Kind
    id: Id  # Unique to the attempt that wrote it.
    version: Count
    parent: Id | None  # The previous version's id. None if every chunk holds its values.
    snapshot: Count  # The latest version, up to this one, at which a snapshot was begun.
    step: int | None
    metadata_json: Annotated[str, Meta(max_length=MAX_METADATA_BYTES)]
    codec: codecs.Name = "fast"  # The publisher's, so that readers keep what the next delta needs.
    files: Id | None = None  # Names the model's config and tokenizer files.
    outline: Id | None = None  # Names the structure of the pytree that was published.

    def __post_init__(self) -> None:
        super().__post_init__()
        payloads = [payload for entry in self.entries for payload in entry.payloads]
        if self.parent is None and not all(p and p.codec == Codec.VALUES for p in payloads):
            raise ValueError("it has no parent, yet lacks the values of some chunk")
        first = self.version == 0 or self.kind == "snapshot"
        if self.snapshot > self.version or (first and self.parent):
            raise ValueError("it refers to a version that cannot come before it")
        if any(p and p.offset + p.size > MAX_PART_BYTES for p in payloads):
            raise ValueError(f"a part is over the limit of {MAX_PART_BYTES} bytes")
        if not isinstance(self.metadata, dict):
            raise ValueError("its metadata is not a JSON object")

    @property
    def metadata(self) -> Any:
        return json.loads(self.metadata_json)

    def follows(self, previous: "Commit") -> bool:
        return self.parent == previous.id and self.tensors == previous.tensors

    def __str__(self) -> str:
        return describe(self.kind, self.version)


def entries(
    cuts: Mapping[Tensor, grid.Cuts],
    sums: Mapping[Chunk, np.ndarray],
    payloads: Mapping[Chunk, Payload],
    bases: Mapping[Chunk, np.ndarray] | None = None,
) -> tuple[Entry, ...]:
    """The entries of a manifest. Only that of a `Delta` has `bases`, the sums before the change."""

    def entry(tensor: Tensor) -> Entry:
        chunks = grid.chunks(tensor, cuts[tensor])
        base = [] if bases is None else [digest.total(bases[chunk] for chunk in chunks)]
        return Entry(
            name=tensor.name,
            dtype=tensor.dtype,
            shape=tensor.shape,
            cuts=cuts[tensor],
            sums=digest.to_hex(sums[chunk] for chunk in chunks),
            payloads=tuple(map(payloads.get, chunks)),
            base=digest.to_hex(base),
        )

    return tuple(map(entry, sorted(cuts)))


def describe(kind: Kind, version: int) -> str:
    return f"version {version}" if kind == "version" else f"the snapshot of version {version}"
