"""The publisher: turns each set of params into the next version of a stream."""

import functools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

from jax.typing import DTypeLike

from jdelta import threads
from jdelta.backends import choice, words
from jdelta.errors import UsageError
from jdelta.format import codecs, fp8_checkpoint
from jdelta.format.tensor import Tensor
from jdelta.layout import equivalents, trees
from jdelta.layout.exporter import Exporter
from jdelta.layout.program import Convert
from jdelta.layout.trees import PyTree, Tree
from jdelta.notices import logger
from jdelta.store import attachments, model_files, retention
from jdelta.store.attachments import Attachment
from jdelta.store.kv import DEFAULT_TIMEOUT, Store
from jdelta.store.specs import Url
from jdelta.sync import arguments, reader
from jdelta.sync.jobs import Job, JobQueue
from jdelta.sync.report import PublishReport, Timings, log_publish, of_commit
from jdelta.sync.writer import PendingVersion, StreamPosition, StreamWriter
from jdelta.weights.baseline import Baseline, LostError, ScanResult, SnapshotReader


class _Prepared(NamedTuple):
    """Params in the forms that the stream has them in, and the baseline that can scan them."""

    params: Tree
    baseline: Baseline
    outline: Attachment | None


class Publisher:
    """A writer of params as a stream of versions, which sends only the bits that changed.

    A stream that already has versions is continued, with a delta against its newest.

    Args:
        url: A path, `file://`, `s3://` or `gs://` URL, or a tensorstore spec.
        dtype: Cast floating-point tensors to this, after `convert`. It is refused for quantised
            weights, whose scales it would round.
        quantize: "fp8" publishes what a block-scaled checkpoint holds, as vLLM loads it: codes and
            scales for the linear layers, and its `quantization_config`. Tensors need Hugging Face
            names, and are first cast to `dtype`, which is then bfloat16 by default. Weights that
            are quantised already go out as they are.
        convert: A JAX function from params to the tree that the stream holds.
        codec: "fast", or "compact", which is smaller and reads the whole baseline at each step.
        snapshot_every: Also store every n-th version whole, for late joiners. None: only the first.
        keep: Delete what is not needed to read the last n versions. None keeps everything.
        baseline: Where the copy of the last version lives. With "host" the devices hold no copy,
            and all weights cross to the host at each step.
        files: A Hugging Face folder, whose config and tokenizer files go along for `checkout`.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
        store_timeout: Seconds for which a store or host that is silent or busy is tried.
    """

    def __init__(
        self,
        url: Url,
        *,
        dtype: DTypeLike | None = None,
        quantize: Literal["fp8"] | None = None,
        convert: Convert | None = None,
        codec: str = "fast",
        snapshot_every: int | None = 50,
        keep: int | None = None,
        baseline: Literal["device", "host"] = "device",
        files: str | os.PathLike[str] | None = None,
        backend: str | None = None,
        store_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._codec = codecs.checked_name(codec)
        if baseline not in ("device", "host"):
            raise UsageError(f"baseline is 'device' or 'host', not {baseline!r}")
        self._dtype = words.float_dtype(dtype)
        fp8_checkpoint.check_options(quantize, self._dtype)
        self._quantize = quantize
        self._convert = convert
        snapshot_every = arguments.optional_int("snapshot_every", snapshot_every, least=1)
        self._keep = arguments.optional_int("keep", keep, least=1)
        if self._keep and not snapshot_every:
            raise UsageError(
                "keep can delete only what comes before a snapshot; set snapshot_every"
            )
        collected = None if files is None else model_files.collect(files)
        self._pack_files = functools.lru_cache(1)(functools.partial(model_files.pack, collected))
        backend = choice.resolve(backend)
        self._backend = "host" if baseline == "host" else backend
        store = Store(url, store_timeout)
        self._writer = StreamWriter(store, codec=self._codec, snapshot_every=snapshot_every)
        self._baseline: Baseline | None = None  # Until the first params show their structure.
        self._outline: Attachment | None = None  # Of the params that it was made for.
        self._forms: dict[str, Tensor] = {}  # Of the params that the stream holds in another.
        self._flatten = trees.Flattener()
        self._commits = JobQueue("commit")
        self._maintenance = JobQueue("upkeep")
        self._commit: Job[PublishReport] | None = None  # The latest of each.
        self._snapshot: Job[None] | None = None
        # Snapshots and deletions that nobody has looked at.
        self._maintenance_jobs: list[Job[None]] = []
        self._closed = False
        self._lock = threading.Lock()

    def publish(
        self, params: PyTree, step: int | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Future[PublishReport]:
        """Scans `params` and returns; encoding and uploading go on in the background.

        It first waits for the previous commit, and raises any background failure that no future has
        shown yet, in which case it publishes nothing. If `params` spans hosts, all of them must
        call this.

        Args:
            params: A pytree of arrays. It may be donated or changed as soon as this returns.
            step: A label for subscribers. A step that is lower than earlier ones abandons them, as
                after a restart from a checkpoint.
            metadata: A dict for subscribers, which must be JSON.

        Returns:
            A future of the version's report, which is ready once the version is committed.
        """
        started = time.perf_counter()
        step = arguments.optional_int("step", step)
        metadata_json = arguments.metadata_json(metadata)
        tree = self._flatten(params)
        with self._lock:
            if self._closed:
                raise UsageError("the publisher is closed")
            prepared = self._prepare(params, tree)
            hosts = prepared.baseline.hosts
            with hosts.together():
                self._raise_failures()

            def catch_up(position: StreamPosition) -> StreamPosition:
                nonlocal prepared
                if position.parent and self._learn_forms(
                    prepared.baseline, position.parent.tensors
                ):
                    prepared = self._prepare(params, tree)
                self._catch_up(prepared.baseline, position)
                self._outline = prepared.outline
                return position

            position = self._writer.with_position(hosts, catch_up)
            tree, baseline, outline = prepared
            pending = self._writer.plan_version(
                position,
                baseline.chunking.catalog,
                hosts,
                step=step,
                metadata=metadata_json,
                files=self._pack_files(baseline.exporter.recipe, position.has_files),
                outline=outline,
            )
            self._wait_for_snapshot(baseline, pending)
            with hosts.together():
                scanned = baseline.advance(
                    tree.leaves, pending.label.id, compare=bool(pending.parent)
                )
            paused = time.perf_counter() - started
            return threads.uninterrupted(lambda: self._queue(baseline, pending, scanned, paused))

    def close(self) -> None:
        """Waits for all background work, and raises any failure that has not been shown."""
        with self._lock:
            self._stop()
            self._writer.announce(is_last=True)
            self._raise_failures()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:  # Failures were logged as they happened; another must not hide this one.
            self._stop()

    def _stop(self) -> None:
        self._closed = True
        self._commits.close()
        self._maintenance.close()
        self._baseline = None

    def _prepare(self, params: PyTree, flat: Tree) -> _Prepared:
        """Pairs params with the baseline, or an empty one if their structure or sharding is new."""
        flat = equivalents.conform(flat, self._forms) if self._forms else flat
        if self._baseline and self._baseline.exporter.takes(flat):
            return _Prepared(flat, self._baseline, self._outline)
        made = Exporter(flat, self._convert, self._dtype, self._backend, self._quantize)
        outline = made.outline if self._convert else trees.outline(params, flat)
        if made.recipe:  # The tree has no place for the scales.
            outline = None
        return _Prepared(flat, Baseline(made, self._backend), attachments.of_outline(outline))

    def _learn_forms(self, baseline: Baseline, stream: Sequence[Tensor]) -> bool:
        """Notes the params that the stream has in other forms, and says whether there are any."""
        forms = {} if baseline is self._baseline else baseline.exporter.forms_for(stream)
        self._forms |= forms
        return bool(forms)

    def _raise_failures(self) -> None:
        """Waits for the last commit, and raises a failure that no future has shown."""
        if self._commit:
            self._commit.raise_unseen()
            self._commit = None
        for job in [job for job in self._maintenance_jobs if job.ended.is_open]:
            self._maintenance_jobs.remove(job)
            job.raise_unseen()

    def _catch_up(self, baseline: Baseline, position: StreamPosition) -> None:
        """Makes `baseline` the publisher's, holding the version that the next one follows."""
        head, parent = position
        if parent is None:
            self._baseline = baseline
            return
        fp8_checkpoint.check_continues(baseline.chunking.catalog.tensors, parent.tensors, "params")
        hosts = baseline.hosts
        chunks = baseline.chunking.homes.keys()
        old = self._baseline
        with hosts.together():
            has_chunks = old is baseline or (old and old.chunking.homes.keys() == chunks)
            is_held = old and has_chunks and old.return_to(parent.id)
        if hosts.any(not is_held) or old is None:
            held = reader.read_chunks(self._writer.stream, head, parent, list(chunks), hosts)
        elif hosts.any(old is not baseline):
            with hosts.together():
                held = old.copy()
        else:
            return
        del old  # Its memory goes before the new one's is taken.
        self._baseline = baseline
        with hosts.together():
            baseline.load(held, parent.id)

    def _wait_for_snapshot(self, baseline: Baseline, pending: PendingVersion) -> None:
        """Waits for the running snapshot, if another is due or its masks take too much memory."""
        is_due = pending.label.snapshot == pending.label.version
        if self._snapshot and (is_due or baseline.is_snapshot_backlogged):
            self._snapshot.ended.wait()

    def _queue(
        self, baseline: Baseline, pending: PendingVersion, scanned: ScanResult, paused: float
    ) -> Job[PublishReport]:
        """Starts a version's background work: its commit, its snapshot, and deleting old ones."""
        version = pending.label.version

        def commit() -> PublishReport:
            started = time.perf_counter()
            written = self._writer.commit(pending, chunks)
            baseline.confirm()
            report = of_commit(written, Timings(paused, time.perf_counter() - started))
            log_publish(report, self._writer.stream.store)
            return report

        def snapshot(snapshot_reader: SnapshotReader) -> None:
            try:
                if not job.failed():
                    self._writer.snapshot(pending, baseline.values(scanned, snapshot_reader))
            except LostError as error:
                logger.warning("version %d gets no snapshot: %s", version, error)
            finally:
                baseline.end_snapshot()

        def trim() -> None:
            if self._keep and not job.failed():
                retention.trim(self._writer.stream, self._keep)

        chunks = (
            baseline.delta(scanned, self._codec) if pending.parent else baseline.values(scanned)
        )
        self._commit = job = self._commits.submit(f"publishing version {version}", commit)
        self._commits.submit("updating the head", lambda: self._writer.announce(is_last=False))
        if pending.snapshot:
            work = functools.partial(snapshot, baseline.begin_snapshot())
            self._snapshot = self._maintenance.submit(f"the snapshot of version {version}", work)
            self._maintenance_jobs.append(self._snapshot)
        if self._keep and baseline.hosts.index == 0:
            self._maintenance_jobs.append(self._maintenance.submit("deleting old versions", trim))
        return job
