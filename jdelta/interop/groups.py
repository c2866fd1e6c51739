"""Reading and publishing a version a few tensors at a time, for weights that live in files."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdelta import threads
from jdelta.backends import words
from jdelta.backends.base import View
from jdelta.backends.host import backend as host
from jdelta.backends.host import sums as host_sums
from jdelta.errors import DigestError, UsageError
from jdelta.format import codecs, digest, grid, parts
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit, Entry
from jdelta.format.parts import Encoded
from jdelta.format.tensor import Tensor, check_same
from jdelta.layout.chunking import Chunking
from jdelta.layout.hosts import Hosts
from jdelta.layout.shards import Placed
from jdelta.store import keys, model_files, retention
from jdelta.store.stream import Stream
from jdelta.sync.reader import Router
from jdelta.sync.report import PublishReport, Timings
from jdelta.sync.upload import Label, Upload
from jdelta.weights.host_copy import HostCopy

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
    router = Router(stream, head, commit, lambda _: True)
    entries = {entry.name: entry for entry in commit.entries}
    for group in of(commit.tensors):
        wanted = [entries[tensor.name] for tensor in group]
        try:
            found = _read_group(router, wanted, base)
        except DigestError:
            if base is None:
                raise
            found = _read_group(router, wanted, None)  # What was at hand has been altered.
        while found:
            yield found.pop(0)


def _read_group(
    router: Router, entries: Sequence[Entry], base: tuple[Commit, Source] | None
) -> list[tuple[Tensor, np.ndarray]]:
    copy = HostCopy(chunks := [Chunk(e.tensor, grid.whole(e.tensor.word_shape)) for e in entries])
    if base:
        for chunk, flat in copy.words.items():
            flat[...] = words.on_host(base[1].load(chunk.tensor.name)).reshape(-1)
    router.follow(base[0] if base else None, copy)
    found = threads.compute_all(
        lambda c: host_sums.of_chunk(copy.words[c], c) if c.size else digest.total([]), chunks
    )
    for entry, total in zip(entries, found, strict=True):
        if (entry.sum != total).any():
            raise DigestError(f"tensor {entry.name!r} does not have its digest at {router.target}")
    return [(chunk.tensor, copy.words[chunk].reshape(chunk.tensor.word_shape)) for chunk in chunks]


def publish(
    stream: Stream,
    source: Source,
    *,
    codec: codecs.Name,
    snapshot_every: int,
    step: int | None,
    metadata_json: str,
    files: bytes | None,
) -> PublishReport:
    """Adds a version. It holds no baseline, but reads the last version back as it goes."""
    started, head, hosts = time.perf_counter(), stream.open(), Hosts()
    parent = stream.version(head.id, head.newest) if head.newest >= 0 else None
    if parent:
        check_same(source.tensors, parent.tensors, ("the source", "the stream"))
    chunking = Chunking([Placed(tensor, None) for tensor in source.tensors], hosts, "host")
    version = snapshot = head.newest + 1
    if (
        parent
        and version % snapshot_every
        and retention.has_snapshot(stream, head, parent.snapshot)
    ):
        snapshot = parent.snapshot
    label = Label(
        "version",
        keys.new_id(),
        version,
        parent.id if parent else None,
        snapshot,
        step,
        metadata_json,
        codec,
        model_files.name(files, parent),
    )
    upload = Upload(stream, head.id, hosts, chunking, label)
    model_files.store(stream, head.id, files, parent)
    sums: dict[Chunk, np.ndarray] = {}
    if parent:
        encoded = _changes(chunking, source, read(stream, head, parent), codec, sums)
    else:
        encoded = _values(chunking, source, sums)
    commit = upload.run(sums, encoded)
    if parent and snapshot == version:
        whole = label._replace(kind="snapshot", id=keys.new_id(), parent=None)
        dataclasses.replace(upload, label=whole).run(sums, _values(chunking, source, sums))
    return PublishReport.of(commit, Timings(0.0, time.perf_counter() - started))


def _values(
    chunking: Chunking, source: Source, sums: dict[Chunk, np.ndarray]
) -> Iterator[tuple[Chunk, Encoded]]:
    """Fills in `sums` on the way, or checks against those that are there."""

    def encode(item: tuple[Chunk, View]) -> tuple[Chunk, Encoded]:
        chunk, flat = item[0], host.flat_copy(item[1])
        total = host_sums.of_chunk(flat, chunk)
        if (sums.setdefault(chunk, total) != total).any():
            raise UsageError(f"{chunk} changed in the source while it was being published")
        return chunk, parts.encode_values(chunk, flat)

    for group in of(source.tensors):
        yield from threads.compute(encode, _views(chunking, source, group).items())


def _changes(
    chunking: Chunking,
    source: Source,
    olds: Iterator[tuple[Tensor, np.ndarray]],
    codec: codecs.Name,
    sums: dict[Chunk, np.ndarray],
) -> Iterator[tuple[Chunk, Encoded]]:
    """Fills in `sums` on the way."""

    def encode(item: tuple[Chunk, View, View]) -> tuple[Chunk, Encoded | None]:
        chunk, old, new = item
        sums[chunk], _, change = host.scan(chunk, old, new)
        return chunk, change and parts.encode(chunk, change, lambda: host.flat_copy(new), codec)

    for group in of(source.tensors):
        old = chunking.views({t.name: x for _, (t, x) in zip(group, olds, strict=False)})
        new = _views(chunking, source, group)
        found = threads.compute(encode, [(chunk, old[chunk], new[chunk]) for chunk in new])
        yield from ((chunk, encoded) for chunk, encoded in found if encoded)
        del old, new  # Let go of one group before the next is read.


def _views(chunking: Chunking, source: Source, group: Sequence[Tensor]) -> dict[Chunk, View]:
    return chunking.views({t.name: words.on_host(source.load(t.name)) for t in group})
