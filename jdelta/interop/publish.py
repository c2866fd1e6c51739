"""Publishing checkpoints that are on disk or in a bucket."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping

import numpy as np

from jdelta import notices, threads
from jdelta.backends import words
from jdelta.backends.host import scan, sums
from jdelta.backends.host.scan import Region
from jdelta.errors import FormatError, UsageError
from jdelta.format import catalog as catalogs
from jdelta.format import codecs, fp8_checkpoint, grid, parts
from jdelta.format.catalog import Catalog
from jdelta.format.fp8_checkpoint import Recipe
from jdelta.format.grid import Chunk
from jdelta.format.manifest import Commit
from jdelta.format.parts import OutgoingChunk
from jdelta.format.tensor import Tensor
from jdelta.interop import groups, locations, sources, trl
from jdelta.interop.groups import Source
from jdelta.interop.locations import Location
from jdelta.layout.hosts import ALONE
from jdelta.notices import logger
from jdelta.store import attachments, model_files
from jdelta.store.kv import Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream
from jdelta.sync import arguments
from jdelta.sync.report import PublishReport, Timings, of_commit
from jdelta.sync.writer import PendingVersion, StreamPosition, StreamWriter


def from_path(
    location: str | os.PathLike[str],
    url: Url,
    *,
    select: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    codec: str = "fast",
    snapshot_every: int = 50,
    step: int | None = None,
    files: str | os.PathLike[str] | None = None,
) -> Iterator[PublishReport]:
    """Publishes a checkpoint as one version, and yields its report.

    A folder of TRL's patches gives a version for each step that the stream lacks.
    """
    path = locations.parse(location)
    cast = words.float_dtype(dtype)
    fp8_checkpoint.check_options(quantize, cast)
    is_trl = trl.is_patches(path)
    by_step = dict(trl.read(path)) if is_trl else {step: sources.read(path)}
    prepared = {
        label: _prepare(source, select, cast, quantize) for label, source in by_step.items()
    }
    carried = _model_files(path, locations.parse(files) if files else None)
    name = codecs.checked_name(codec)
    writer = StreamWriter(Store(url), codec=name, snapshot_every=snapshot_every)
    done = _last_trl_step(writer.stream) if is_trl else 0
    for label, (source, recipe) in prepared.items():
        if not is_trl or (label or 0) > done:
            metadata = arguments.metadata_json({"trl_step": label} if is_trl else None)
            yield _publish(writer, source, recipe, carried, step=label, metadata=metadata)


def _prepare(
    source: Source, select: str | None, dtype: np.dtype | None, quantize: str | None
) -> tuple[Source, Recipe | None]:
    """Returns the tensors that the stream is to hold, and the recipe if it quantises them."""
    if quantize:
        selected = sources.narrow(source, select, dtype=None)
        if recipe := fp8_checkpoint.recipe(selected.tensors, dtype):
            return sources.quantize(selected, recipe), recipe
    return sources.narrow(source, select, dtype), None


def _model_files(source: Location, chosen: Location | None) -> dict[str, bytes] | None:
    """Returns the model files of the `chosen` folder, or else the source's own, if it has any."""
    if chosen is None:
        return model_files.collect(source) if model_files.names_in(source) else None
    files = model_files.collect(chosen)
    own = model_files.read(source)
    if own and own != files:
        logger.warning("the files of %s replace the source's %s", chosen, notices.listing(own))
    return files


def _last_trl_step(stream: Stream) -> int:
    """Returns the TRL step of the newest version whose manifest can be read, or 0."""
    head = stream.existing()
    for version in range(head.newest, head.oldest - 1, -1):
        with contextlib.suppress(FormatError):
            return stream.version(head.id, version).metadata.get("trl_step", 0)
    return 0


def _publish(
    writer: StreamWriter,
    source: Source,
    recipe: Recipe | None,
    files: dict[str, bytes] | None,
    *,
    step: int | None,
    metadata: str,
) -> PublishReport:
    """Adds a version. It holds no baseline, but reads the last version back as it goes."""
    started = time.perf_counter()

    def attempt(position: StreamPosition) -> tuple[Source, PendingVersion, Commit]:
        ours = sources.conform(source, position.parent.tensors) if position.parent else source
        catalog = catalogs.of_one_host(ours.tensors)
        pending = writer.plan_version(
            position,
            catalog,
            ALONE,
            step=step,
            metadata=metadata,
            files=model_files.pack(files, recipe, position.has_files),
            outline=attachments.of_outline(ours.outline),
        )
        if position.parent is None:
            return ours, pending, writer.commit(pending, _values(ours, catalog, expected=None))
        fp8_checkpoint.check_continues(ours.tensors, position.parent.tensors, "the source")
        olds = groups.read(writer.stream, position.head, position.parent)
        return (
            ours,
            pending,
            writer.commit(pending, _changes(ours, catalog, olds, pending.label.codec)),
        )

    written, pending, commit = writer.with_position(ALONE, attempt)
    if pending.snapshot:
        writer.snapshot(pending, _values(written, pending.snapshot.catalog, expected=commit))
    report = of_commit(commit, Timings(0.0, time.perf_counter() - started))
    writer.announce(is_last=True)
    return report


def _values(source: Source, catalog: Catalog, expected: Commit | None) -> Iterator[OutgoingChunk]:
    """Yields every chunk of a source, encoded whole.

    A snapshot reads the source a second time, and `expected` is the commit of the first.
    """
    stated = {}
    if expected:
        share = catalog.everything()
        stated = dict(zip(share.chunks, expected.records(share.numbers).sums, strict=True))

    def encode(item: tuple[Chunk, Region]) -> OutgoingChunk:
        chunk, region = item
        flat = region.flat_copy()
        total = sums.of_chunk(flat, chunk)
        if (stated.get(chunk, total) != total).any():
            raise UsageError(f"{chunk} changed in the source while it was being published")
        return OutgoingChunk(chunk, total, parts.encode_values(chunk, flat))

    for group in groups.of(source.tensors):
        yield from threads.compute(encode, _regions(_load(source, group), catalog).items(), _words)


def _changes(
    source: Source,
    catalog: Catalog,
    olds: Iterator[tuple[Tensor, np.ndarray]],
    codec: codecs.Name,
) -> Iterator[OutgoingChunk]:
    """Yields every chunk of a source, encoded as its change from `olds`."""

    def encode(item: tuple[Chunk, Region, Region]) -> OutgoingChunk:
        chunk, old, new = item
        scanned = scan.compare(chunk, old, new)
        encoded = scanned.change and parts.encode(chunk, scanned.change, new.flat_copy, codec)
        return OutgoingChunk(chunk, scanned.sum, encoded)

    for group in groups.of(source.tensors):
        before = _regions(dict(itertools.islice(olds, len(group))), catalog)
        after = _regions(_load(source, group), catalog)
        yield from threads.compute(encode, [(c, before[c], after[c]) for c in after], _words)
        del before, after  # Let go of one group before the next is read.


def _words(item: tuple[Chunk, *tuple[Region, ...]]) -> int:
    return item[0].size


def _load(source: Source, group: list[Tensor]) -> dict[Tensor, np.ndarray]:
    return {tensor: words.on_host(array) for tensor, array in source.load_group(group).items()}


def _regions(arrays: Mapping[Tensor, np.ndarray], catalog: Catalog) -> dict[Chunk, Region]:
    return {
        chunk: Region(array, chunk.box)
        for tensor, array in arrays.items()
        for chunk in grid.chunks(tensor, catalog.grid(catalog.rows[tensor.name]).cuts)
    }
