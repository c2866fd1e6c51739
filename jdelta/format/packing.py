"""One host's share of a version, as parts and an index, and the tally of it for the manifest."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from msgspec import Struct

from jdelta.format import digest, index, parts
from jdelta.format.catalog import Catalog
from jdelta.format.index import Records
from jdelta.format.manifest import Label, StoredCommit
from jdelta.format.parts import OutgoingChunk, Payload

PART_BYTES = 8 << 20  # A part is closed by the payload that takes it past this.


class Tally(Struct, frozen=True):
    """The totals of what some hosts have written. The first three have an item for each tensor."""

    sums: bytes
    changed: list[int]
    sizes: list[int]
    part_bytes: int
    indexes: dict[int, bytes]  # By host. There are none if they are in the hosts' parts.

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            sums=digest.to_bytes(digest.from_bytes(self.sums) + digest.from_bytes(other.sums)),
            changed=np.add(self.changed, other.changed).tolist(),
            sizes=np.add(self.sizes, other.sizes).tolist(),
            part_bytes=self.part_bytes + other.part_bytes,
            indexes=self.indexes | other.indexes,
        )

    def manifest(self, label: Label, catalog: Catalog, checksum: str) -> StoredCommit:
        """Returns the manifest, if this is the tally of all hosts. `checksum` is the catalog's."""
        return StoredCommit(
            **label.label_fields,
            catalog=checksum,
            sums=self.sums,
            changed=self.changed,
            sizes=self.sizes,
            part_bytes=self.part_bytes,
            index=self._whole_index(catalog) if self.indexes else None,
        )

    def _whole_index(self, catalog: Catalog) -> bytes:
        """Merges the hosts' packed indexes into the catalog's order of chunks."""
        by_host = index.as_rows(b"".join(self.indexes[host] for host in sorted(self.indexes)))
        hosts = catalog.hosts(np.arange(catalog.chunk_count))
        by_chunk = np.empty_like(by_host)
        by_chunk[np.argsort(hosts, kind="stable")] = by_host
        return by_chunk.tobytes()


class HostPacker:
    """A packer of one host's chunks into parts and an index.

    Unless the index `is_inline`, it takes the first part numbers.
    """

    tally: Tally  # Once `parts` has ended.

    def __init__(self, catalog: Catalog, host: int, *, is_inline: bool) -> None:
        self._tensors = len(catalog.items)
        self._share = catalog.written_by(host)
        self._host = host
        self._is_inline = is_inline

    def parts(self, chunks: Iterable[OutgoingChunk]) -> Iterator[tuple[int, bytes]]:
        """Yields each part's number and bytes, given all the host's chunks in any order."""
        ours = self._share.chunks
        pages = 0 if self._is_inline else -(-len(ours) // index.PART_RECORDS)
        packer = parts.Packer(self._host, first=pages)
        places = {chunk: place for place, chunk in enumerate(ours)}
        sums: list[np.ndarray | None] = [None] * len(ours)
        payloads: list[Payload | None] = [None] * len(ours)
        changed = [0] * len(ours)
        for chunk, total, encoded in chunks:
            place = places[chunk]
            sums[place] = total
            if encoded:
                payloads[place] = packer.add(encoded)
                changed[place] = encoded.changed
            if packer.size >= PART_BYTES:
                yield packer.part, packer.finish()
        if packer.size:
            yield packer.part, packer.finish()

        records = Records(np.array(sums, np.uint32).reshape(-1, 2), payloads)
        packed = index.pack(records)
        page_bytes = index.PART_RECORDS * index.RECORD_BYTES
        for page in range(pages):
            yield page, parts.join([packed[page * page_bytes : (page + 1) * page_bytes]])
        data_bytes = packer.total + (0 if self._is_inline else len(packed))
        self.tally = Tally(
            sums=digest.to_bytes(digest.by_row(records.sums, self._share.rows, self._tensors)),
            changed=self._by_tensor(changed),
            sizes=self._by_tensor([payload.size if payload else 0 for payload in payloads]),
            part_bytes=packer.part * parts.DATA_START + data_bytes,
            indexes={self._host: packed} if self._is_inline else {},
        )

    def _by_tensor(self, counts: Sequence[int]) -> list[int]:
        totals = np.zeros(self._tensors, np.int64)
        np.add.at(totals, self._share.rows, np.array(counts, np.int64))
        return totals.tolist()
