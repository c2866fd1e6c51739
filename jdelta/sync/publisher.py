"""The publisher: turns each set of params into the next version of a stream."""

import dataclasses
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, Self

from jax.typing import DTypeLike

from jdelta.backends import choice as backends
from jdelta.backends.base import View
from jdelta.errors import DigestError, FormatError, UsageError
from jdelta.format import codecs
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.tensor import check_same
from jdelta.layout import exporter, trees
from jdelta.layout.chunking import Chunking
from jdelta.layout.exporter import Exporter
from jdelta.layout.hosts import Hosts
from jdelta.layout.program import Convert
from jdelta.layout.trees import PyTree, Tree
from jdelta.store import keys, model_files, retention
from jdelta.store.kv import DEFAULT_TIMEOUT, Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream, logger
from jdelta.sync import arguments, resume
from jdelta.sync.jobs import Job, Worker
from jdelta.sync.report import PublishReport, Timings
from jdelta.sync.upload import Label, Upload
from jdelta.weights.baseline import Baseline, Bookmark

_BOOKMARK_BYTES = 256 << 20  # Of masks held for a slow snapshot, before `publish` waits for it.


class Publisher:
    """Publishes params as a stream of versions, sending only the bits that changed.

    A stream that already has versions is continued, with a delta against its newest.

    Args:
        url: A path, `file://`, `s3://` or `gs://` URL, or a tensorstore spec.
        dtype: Cast floating-point tensors to this, after `convert`.
        convert: A JAX function from params to the tree that the stream holds.
        codec: "fast", or "compact", which is smaller and reads the whole baseline at each step.
        snapshot_every: Also store every n-th version whole, for late joiners. None: only the first.
        keep: Delete what is not needed to read the last n versions. None keeps everything.
        baseline: Where the copy of the last version lives. With "host" the devices hold no copy,
            and all weights cross to the host at each step.
        files: A Hugging Face folder, whose config and tokenizer files go along for `checkout`.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
        store_timeout: Seconds after which a silent store or host is an error.
    """

    def __init__(
        self,
        url: Url,
        *,
        dtype: DTypeLike | None = None,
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
        self._dtype, self._convert = arguments.float_dtype(dtype), convert
        self._snapshot_every = arguments.optional_int("snapshot_every", snapshot_every, least=1)
        self._keep = arguments.optional_int("keep", keep, least=1)
        if self._keep and not self._snapshot_every:
            raise UsageError(
                "keep can delete only what comes before a snapshot; set snapshot_every"
            )
        self._files = None if files is None else model_files.pack(files)
        backend = backends.resolve(backend)
        self._backend = "host" if baseline == "host" else backend
        store = Store(url, store_timeout)
        store.check_writable()
        store.check_atomic()
        self._stream = Stream(store)
        # Where this publisher believes the stream to be. Another writer then shows as a conflict.
        self._head: Head | None = self._stream.open()
        self._parent: Commit | None = None
        self._exporter: Exporter | None = None
        self._hosts = Hosts()
        self._chunking = Chunking([], self._hosts, self._backend)
        self._baseline: Baseline | None = None
        self._snapshot_missing = False
        self._commits, self._upkeep = Worker("commit"), Worker("upkeep")
        self._pending: Job[PublishReport] | None = None
        self._snapshot: Job[None] | None = None
        self._chores: list[Job[Any]] = []
        self._closed = False
        self._lock = threading.Lock()

    def publish(
        self, params: PyTree, step: int | None = None, metadata: Mapping[str, Any] | None = None
    ) -> Future[PublishReport]:
        """Scans `params` and returns; encoding and uploading go on in the background.

        `params` may be donated or changed as soon as this returns. It first waits for the previous
        commit, and raises any background failure that no future has shown yet, in which case it
        publishes nothing. If `params` spans hosts, all of them must call this.

        `step` and `metadata` are labels for subscribers, and need not grow.
        """
        started = time.perf_counter()
        step, text = arguments.optional_int("step", step), arguments.metadata_json(metadata)
        tree = trees.flatten(params)
        tree = tree._replace(leaves=trees.arrays(tree))
        with self._lock:
            if self._closed:
                raise UsageError("the publisher is closed")
            export = self._prepare(tree)
            with self._hosts.together():
                self._settle()
            head = self._catch_up()
            version = head.newest + 1
            snapshot = self._snapshot_at(version)
            attempt = self._hosts.first(keys.new_id())
            baseline = self._scan(map(self._chunking.views, export(tree.leaves)))
            parent = self._parent.id if self._parent else None
            files = model_files.name(self._files, self._parent)
            label = Label(
                "version", attempt, version, parent, snapshot, step, text, self._codec, files
            )
            upload = Upload(self._stream, head.id, self._hosts, self._chunking, label)
            paused = time.perf_counter() - started
            self._pending = job = self._commits.submit(
                f"publishing version {version}", lambda: self._commit(upload, baseline, paused)
            )
            if snapshot == version and parent:
                whole = label._replace(
                    kind="snapshot", id=self._hosts.first(keys.new_id()), parent=None
                )
                self._begin_snapshot(dataclasses.replace(upload, label=whole), baseline, job)
            if self._keep and self._hosts.index == 0:
                self._begin_trim(self._keep, job)
            return job

    def close(self) -> None:
        """Waits for all background work, and raises any failure that has not been shown."""
        with self._lock:
            self._stop()
            jobs, self._pending, self._chores = [self._pending, *self._chores], None, []
        for job in filter(None, jobs):
            job.raise_unseen()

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
        self._upkeep.close()
        self._baseline = None

    def _prepare(self, params: Tree) -> Exporter:
        """Compiles for params of a new structure or sharding."""
        old = self._exporter
        if old and old.signature == exporter.signature(params):
            return old
        new = Exporter(params, self._convert, self._dtype)
        if self._pending:
            self._pending.failed()
        if self._parent:
            tensors = (leaf.tensor for leaf in new.tensors)
            check_same(tensors, self._parent.tensors, ("params", "the stream"))
        self._hosts = Hosts([*new.signature, *new.tensors])
        chunking = Chunking(new.tensors, self._hosts, self._backend)
        if self._hosts.any(not chunking.same_as(self._chunking)):
            self._chunking, self._baseline = chunking, None
        self._exporter = new
        return new

    def _settle(self) -> None:
        """Waits for the last commit, and winds the baseline back if it failed."""
        job = self._pending
        if job and job.failed():
            baseline, self._baseline, self._head = self._baseline, None, None
            if baseline and self._parent:
                baseline.retreat()
                self._baseline = baseline
        self._pending = None
        if job:
            job.raise_unseen()
        for chore in [chore for chore in self._chores if chore.done()]:
            self._chores.remove(chore)
            self._snapshot_missing |= chore is self._snapshot and chore.failed()
            chore.raise_unseen()

    def _catch_up(self) -> Head:
        """Leaves `_parent` the version to follow and `_baseline` holding it, or both None."""
        hosts, head = self._hosts, self._head
        if not hosts.any(head is None or self._baseline is None) and head:
            return head
        with hosts.together():
            head = head or self._stream.open()
        head = Head.from_bytes(bytes.fromhex(hosts.first(head.to_bytes().hex())), keys.HEAD)
        self._head = None  # Until the baseline is known to be right.
        try:
            with hosts.together():
                parent = self._stream.version(head.id, head.newest) if head.newest >= 0 else None
            if parent:
                check_same(self._chunking.cuts, parent.tensors, ("params", "the stream"))
            if parent and hosts.any(self._baseline is None or self._parent != parent):
                self._baseline = None
                self._baseline = resume.load(self._stream, head, parent, self._chunking, hosts)
                with hosts.together():
                    self._snapshot_missing = not retention.has_snapshot(
                        self._stream, head, parent.snapshot
                    )
        except (FormatError, DigestError) as error:
            logger.warning("%s; the next version will hold all its values", error)
            parent = None
        self._head, self._parent = head, parent
        if parent is None:
            self._baseline = None
        return head

    def _snapshot_at(self, version: int) -> int:
        """The latest version that has a snapshot, if this one gets one when it is due."""
        every, missing = self._snapshot_every, self._hosts.any(self._snapshot_missing)
        due = self._parent is None or (every and (version % every == 0 or missing))
        bookmark = self._baseline and self._baseline.bookmark
        if self._snapshot and (due or (bookmark and bookmark.nbytes > _BOOKMARK_BYTES)):
            self._snapshot.failed()  # Back-pressure: one snapshot at a time, in bounded memory.
        return version if due or not self._parent else self._parent.snapshot

    def _scan(self, batches: Iterator[Mapping[Chunk, View]]) -> Baseline:
        baseline, self._baseline = self._baseline, None  # An interrupted scan leaves it useless.
        with self._hosts.together():
            if baseline:
                baseline.advance(batches)
            else:
                baseline = Baseline(self._chunking, batches)
        self._baseline = baseline
        return baseline

    def _commit(self, upload: Upload, baseline: Baseline, paused: float) -> PublishReport:
        started = time.perf_counter()
        encoded = (
            baseline.delta(self._codec)
            if upload.label.parent
            else baseline.values(Bookmark(baseline.sums))
        )
        if self._hosts.index == 0:
            model_files.store(self._stream, upload.stream_id, self._files, self._parent)
        commit = upload.run(baseline.sums, encoded)
        report = PublishReport.of(commit, Timings(paused, time.perf_counter() - started))
        baseline.settle()
        if commit.snapshot == commit.version:
            self._snapshot_missing = False
        self._parent, self._head = commit, Head(upload.stream_id, commit.version, 0)
        return report

    def _begin_snapshot(self, upload: Upload, baseline: Baseline, delta: Job[Any]) -> None:
        baseline.bookmark = bookmark = Bookmark(baseline.sums)

        def run() -> None:
            try:
                if not delta.failed():
                    upload.run(bookmark.sums, baseline.values(bookmark))
            finally:
                baseline.bookmark = None

        self._snapshot = self._upkeep.submit(f"the snapshot of version {upload.label.version}", run)
        self._chores.append(self._snapshot)

    def _begin_trim(self, keep: int, delta: Job[Any]) -> None:
        def run() -> None:
            if not delta.failed():
                retention.trim(self._stream, keep)

        self._chores.append(self._upkeep.submit("deleting old versions", run))
