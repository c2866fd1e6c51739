"""Listings: manifests of format 1, which list every chunk of every tensor in one JSON object.

A delta file has one, since it stands alone. In a stream they are only read.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import astuple

from jdelta.format import digest, grid, parts
from jdelta.format.catalog import MAX_RANK, Catalog, Count, Counts, Grid
from jdelta.format.codecs import Codec
from jdelta.format.grid import Chunk
from jdelta.format.index import Records
from jdelta.format.manifest import Commit, Label, Manifest
from jdelta.format.parts import Payload
from jdelta.format.tensor import Tensor

Sums = Annotated[str, Meta(pattern=r"\A(?:[0-9a-f]{16})*\Z")]


class ListedPayload(Struct, frozen=True, array_like=True):
    """A payload as a listing stores it, with the number of elements that it changes."""

    codec: Codec
    changed: Annotated[int, Meta(ge=0, le=grid.MAX_CHUNK_WORDS)]
    host: Count
    part: Count
    offset: Count
    size: Count
    checksum: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]

    @classmethod
    def of(cls, payload: Payload, changed: int) -> "ListedPayload":
        codec, host, part, offset, size, checksum = astuple(payload)
        return cls(codec, changed, host, part, offset, size, f"{checksum:016x}")

    @property
    def payload(self) -> Payload:
        checksum = int(self.checksum, 16)
        return Payload(self.codec, self.host, self.part, self.offset, self.size, checksum)


class Entry(Struct, frozen=True, omit_defaults=True):
    """One tensor. `sums` and `payloads` have an item for each chunk; None means unchanged."""

    name: str
    dtype: str
    shape: Annotated[Counts, Meta(max_length=MAX_RANK)]
    cuts: tuple[Counts, ...]
    sums: Sums
    payloads: tuple[ListedPayload | None, ...]
    base: Sums = ""  # In a `Delta`: the sum of the whole tensor before the change.

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.name, self.dtype, self.shape)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Listing:
    """A set of tensors, in order of name, and the change that leads to them."""

    entries: tuple[Entry, ...]

    def __post_init__(self) -> None:
        if [entry.name for entry in self.entries] != list(self.catalog.rows):
            raise ValueError("its tensors are not in order of name")
        for entry in self.entries:
            if len(entry.sums) != 16 * len(entry.payloads):
                raise ValueError(f"tensor {entry.name!r} does not have a sum for each chunk")
        for chunk, payload in self.payloads.items():
            parts.check_limits(payload, chunk)

    @functools.cached_property
    def catalog(self) -> Catalog:
        def grid_of(entry: Entry) -> Grid:
            return Grid(entry.cuts, tuple(item.host if item else 0 for item in entry.payloads))

        return Catalog.of({entry.tensor: grid_of(entry) for entry in self.entries})

    @functools.cached_property
    def payloads(self) -> dict[Chunk, Payload]:
        """The payload of each chunk that changed."""
        return {
            chunk: item.payload
            for entry in self.entries
            for chunk, item in zip(
                grid.chunks(entry.tensor, entry.cuts), entry.payloads, strict=True
            )
            if item
        }

    @property
    def bases(self) -> np.ndarray:
        """Each tensor's sum before the change, which only a delta file has."""
        return digest.from_hex("".join(entry.base for entry in self.entries))

    @functools.cached_property
    def manifest(self) -> Manifest:
        entries = self.entries
        records = Records(
            sums=digest.from_hex("".join(entry.sums for entry in entries)),
            payloads=[x.payload if x else None for entry in entries for x in entry.payloads],
        )
        rows = np.repeat(np.arange(len(entries)), [len(entry.payloads) for entry in entries])
        return Manifest(
            catalog=self.catalog,
            sums=digest.by_row(records.sums, rows, len(entries)),
            changed=np.array([sum(x.changed for x in e.payloads if x) for e in entries], np.int64),
            sizes=np.array([sum(x.size for x in e.payloads if x) for e in entries], np.int64),
            records=records.take,
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ListedCommit(Label, Listing):
    """A stream's manifest in format 1: a listing with a label."""

    def __post_init__(self) -> None:
        Label.__post_init__(self)
        Listing.__post_init__(self)

    def resolve(self, nbytes: int) -> Commit:
        """Returns the commit that this manifest stands for, given its own stored size."""
        ends: dict[tuple[int, int], int] = {}
        for _, host, part, offset, size, _ in map(astuple, self.payloads.values()):
            ends[host, part] = max(ends.get((host, part), 0), parts.DATA_START + offset + size)
        return Commit(
            **self.label_fields,
            **vars(self.manifest),
            catalog_checksum=None,
            nbytes=nbytes + sum(ends.values()),
        )


def of_delta(
    catalog: Catalog,
    *,
    sums: Mapping[Chunk, np.ndarray],
    bases: Mapping[Chunk, np.ndarray],
    payloads: Mapping[Chunk, ListedPayload],
) -> Listing:
    """Returns the listing of a delta file. `bases` are the chunks' sums before the change."""

    def entry(row: int, tensor: Tensor) -> Entry:
        cuts = catalog.grid(row).cuts
        chunks = grid.chunks(tensor, cuts)
        return Entry(
            name=tensor.name,
            dtype=tensor.dtype,
            shape=tensor.shape,
            cuts=cuts,
            sums=digest.to_hex(sums[chunk] for chunk in chunks),
            payloads=tuple(map(payloads.get, chunks)),
            base=digest.to_hex([digest.total(bases[chunk] for chunk in chunks)]),
        )

    return Listing(entries=tuple(entry(*item) for item in enumerate(catalog.tensors)))
