"""Manifests: what a version is. Nothing that one stores grows with the number of shards.

A record that decodes is consistent: each `__post_init__` rejects what its type cannot.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from jdelta.errors import FormatError
from jdelta.format import codecs, digest, index, parts
from jdelta.format.catalog import Catalog, ChunkSubset, Count
from jdelta.format.codecs import Codec
from jdelta.format.index import Index, Records
from jdelta.format.parts import Payload
from jdelta.format.tensor import Tensor

FORMAT_VERSION = 2  # Of a manifest in a stream. `listing.py` reads version 1.
MAX_METADATA_BYTES = 1 << 20
ADAPTER_KEY = "peft_adapter_config"  # In the metadata of a version that has only adapters.

Kind = Literal["version", "snapshot"]
Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Manifest:
    """A set of tensors, and the change that leads to them. The arrays have a row for each."""

    catalog: Catalog
    sums: np.ndarray  # uint32[tensors, 2]
    changed: np.ndarray  # Elements.
    sizes: np.ndarray  # Bytes of payloads.
    records: Index

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.catalog.tensors

    @functools.cached_property
    def digest(self) -> str:
        """The hex digest of all the tensors, after the change."""
        return self.catalog.digest(self.sums)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Label:
    """The place of a version or a snapshot in its stream, and what its publisher said of it."""

    kind: Kind
    id: Id  # Unique to the attempt that wrote it.
    version: Count
    parent: Id | None  # The previous version's id. None if every chunk holds its values.
    snapshot: Count  # The latest version, up to this one, at which a snapshot was begun.
    step: int | None
    metadata_json: Annotated[str, Meta(max_length=MAX_METADATA_BYTES)]
    rising: Count = 0  # For this many versions back, steps are known never to have fallen.
    codec: codecs.Name = "fast"  # The publisher's, so that readers keep what the next delta needs.
    files: Id | None = None  # Names the model's config and tokenizer files.
    outline: Id | None = None  # Names the structure of the pytree that was published.

    def __post_init__(self) -> None:
        first = self.version == 0 or self.kind == "snapshot"
        if max(self.snapshot, self.rising) > self.version or (first and self.parent):
            raise ValueError("it refers to a version that cannot come before it")
        if not isinstance(self.metadata, dict):
            raise ValueError("its metadata is not a JSON object")

    @property
    def metadata(self) -> Any:
        return json.loads(self.metadata_json)

    @property
    def label_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Label)}

    def __str__(self) -> str:
        return describe(self.kind, self.version)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Commit(Label, Manifest):
    """A manifest in a stream: a version's delta, or its snapshot."""

    catalog_checksum: str | None  # None in format 1, where each manifest has its own.
    nbytes: int  # As stored, with its parts.

    def follows(self, previous: "Commit") -> bool:
        """Returns whether this is a delta against `previous`, with the same tensors."""
        is_same = self.catalog is previous.catalog or self.tensors == previous.tensors
        return self.parent == previous.id and is_same

    def payloads(self, share: ChunkSubset) -> Sequence[Payload | None]:
        """Returns the payloads of some chunks, checked against their limits. None is no change."""
        payloads = self.records(share.numbers).payloads
        try:
            for chunk, payload in zip(share.chunks, payloads, strict=True):
                if self.parent is None and not (payload and payload.codec == Codec.VALUES):
                    raise ValueError(f"it has no parent, yet lacks the values of {chunk}")
                if payload:
                    parts.check_limits(payload, chunk)
                    if payload.offset + payload.size > parts.MAX_BYTES:
                        raise ValueError(f"a part is over the limit of {parts.MAX_BYTES} bytes")
        except ValueError as error:
            raise FormatError(f"the index of {self} is damaged: {error}") from None
        return payloads


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StoredCommit(Label):
    """A commit as its manifest stores it, which names its catalog by a checksum."""

    catalog: Id
    sums: bytes
    changed: list[Count]
    sizes: list[Count]
    part_bytes: Count
    index: bytes | None  # All the records, unless they are in the hosts' parts.

    def resolve(self, catalog: Catalog, nbytes: int, in_parts: Index) -> Commit:
        """Returns the commit, given its catalog, its size, and a reader of the hosts' indexes."""
        count = len(catalog.items)
        fits = (len(self.sums), len(self.changed), len(self.sizes)) == (8 * count, count, count)
        index_bytes = catalog.chunk_count * index.RECORD_BYTES
        what = f"the manifest of {self}"
        if not fits or (self.index is not None and len(self.index) != index_bytes):
            raise FormatError(f"{what} is damaged: it does not fit its catalog")
        rows = index.as_rows(self.index or b"")

        def inline(numbers: np.ndarray) -> Records:
            return index.unpack(rows[numbers], catalog.hosts(numbers), what)

        return Commit(
            **self.label_fields,
            catalog=catalog,
            catalog_checksum=self.catalog,
            sums=digest.from_bytes(self.sums),
            changed=np.array(self.changed, np.int64),
            sizes=np.array(self.sizes, np.int64),
            records=in_parts if self.index is None else inline,
            nbytes=nbytes + self.part_bytes,
        )


def most_bytes(catalog: Catalog) -> int:
    """Returns an upper bound on the length, as JSON, of any manifest of these tensors."""
    # For each tensor: its sum in base64, and two counts, each with a comma.
    counts = (len(f"{t.size},{2 * t.nbytes + 64 * t.words},") for t in catalog.tensors)
    inline = 4 * index.INLINE_RECORDS * index.RECORD_BYTES // 3
    return 11 * len(catalog.items) + sum(counts) + inline + 2 * MAX_METADATA_BYTES + 1024


def step_order(step: int | None) -> float:
    """Returns a sort key for a step, by which None comes before every number."""
    return -np.inf if step is None else step


def describe(kind: Kind, version: int) -> str:
    return f"version {version}" if kind == "version" else f"the snapshot of version {version}"
