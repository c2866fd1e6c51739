"""The writer: adds versions to a stream. It needs no JAX.

Everything that writes a version does it through this, from whatever source. It owns three rules:

- **Commit.** A version follows the one that the writer last saw, so another writer is a conflict.
- **Snapshot.** One is due every `snapshot_every` versions, and after one has gone missing.
- **Repair.** If the newest version cannot be read, the next holds all its values.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from jdelta.errors import DigestError, FormatError, JdeltaError, UsageError
from jdelta.format import codecs, envelope, index, manifest
from jdelta.format.catalog import Catalog
from jdelta.format.head import Head
from jdelta.format.manifest import Commit, Label, step_order
from jdelta.format.parts import OutgoingChunk
from jdelta.layout.hosts import Hosts
from jdelta.notices import logger
from jdelta.store import attachments, heads, keys, retention
from jdelta.store.attachments import Attachment
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync.upload import Upload

T = TypeVar("T")


class StreamPosition(NamedTuple):
    """The place in a stream where the next version goes."""

    head: Head
    parent: Commit | None  # What it is a delta against. None if it must hold all its values.

    @property
    def has_files(self) -> bool:
        """Whether the next version would inherit a config or tokenizer files."""
        return self.parent is not None and self.parent.files is not None


class PendingVersion(NamedTuple):
    """A version that all hosts have agreed to write, and its snapshot if it gets one."""

    parent: Commit | None
    version: Upload
    snapshot: Upload | None
    catalog: Attachment
    attachments: list[Attachment]  # Those that the parent lacks.

    @property
    def label(self) -> Label:
        return self.version.label


class StreamWriter:
    """A writer of one stream's versions and snapshots."""

    def __init__(self, store: Store, *, codec: codecs.Name, snapshot_every: int | None) -> None:
        store.check_writable()
        store.check_atomic()
        self.stream = Stream(store)
        self._codec = codec
        self._snapshot_every = snapshot_every
        # A head until its newest version has been read, and None after a commit has failed.
        self._position: StreamPosition | Head | None = heads.open_head(self.stream)
        self._lacks_snapshot = False
        self._catalog: tuple[Catalog, Attachment] | None = None  # The latest.
        self._unannounced: Head | None = None  # What the stored head has yet to say.

    def with_position(self, hosts: Hosts, attempt: Callable[[StreamPosition], T]) -> T:
        """Calls `attempt` with the next version's position, and returns its result.

        If the parent cannot be read, it calls `attempt` with no parent. It is a collective.
        """
        cached = self._position
        is_known = not hosts.any(not isinstance(cached, StreamPosition))
        position = cached if is_known and isinstance(cached, StreamPosition) else None
        head = position.head if position else self._agree_on_head(hosts)
        try:
            if position is None:
                with hosts.together():
                    self._position = position = self._read_position(head)
            if position.parent:
                return attempt(position)
        except (FormatError, DigestError) as error:
            logger.warning("%s; the next version will hold all its values", error)
        self._position = position = StreamPosition(head, parent=None)
        return attempt(position)

    def plan_version(
        self,
        position: StreamPosition,
        catalog: Catalog,
        hosts: Hosts,
        *,
        step: int | None,
        metadata: str,
        files: Attachment | None,
        outline: Attachment | None,
    ) -> PendingVersion:
        """Plans the next version, which has its parent's attachments by default. A collective."""
        head, parent = position
        version = head.newest + 1
        every = self._snapshot_every
        is_large = catalog.chunk_count > index.INLINE_RECORDS
        flags = hosts.gather(np.array([self._lacks_snapshot, is_large]))
        lacks_snapshot, is_large = map(any, flags.T)
        listed = self._attach(catalog)
        is_due = every is not None and (version % every == 0 or lacks_snapshot)
        old_files, old_outline = (parent.files, parent.outline) if parent else (None, None)
        label = Label(
            kind="version",
            id=hosts.first(keys.new_id()),
            version=version,
            parent=parent.id if parent else None,
            snapshot=parent.snapshot if parent and not is_due else version,
            step=step,
            metadata_json=metadata,
            rising=parent.rising + 1
            if parent and step_order(step) >= step_order(parent.step)
            else 0,
            codec=self._codec,
            files=files.checksum if files else old_files,
            outline=outline.checksum if outline else old_outline,
        )
        upload = Upload(
            stream=self.stream,
            stream_id=head.id,
            hosts=hosts,
            catalog=catalog,
            catalog_checksum=listed.checksum,
            is_inline=not is_large,
            label=label,
        )
        snapshot = None
        if parent and is_due:
            attempt = hosts.first(keys.new_id())
            whole = dataclasses.replace(label, kind="snapshot", id=attempt, parent=None)
            snapshot = dataclasses.replace(upload, label=whole)
        stored = (old_files, old_outline, parent.catalog_checksum if parent else None)
        new = [x for x in (files, outline, listed) if x and x.checksum not in stored]
        return PendingVersion(parent, upload, snapshot, listed, new)

    def commit(self, pending: PendingVersion, chunks: Iterable[OutgoingChunk]) -> Commit:
        """Writes a version, given all of this host's chunks. It may run in the background."""
        upload = pending.version
        self._position = None  # If this fails, the version may have landed or not.
        for attachment in pending.attachments if upload.hosts.index == 0 else ():
            attachments.store(self.stream, upload.stream_id, attachment)
        commit = upload.run(chunks)
        if commit.snapshot == commit.version:
            self._lacks_snapshot = False
        self._position = StreamPosition(Head(upload.stream_id, commit.version, 0), commit)
        self._unannounced = self._position.head if upload.hosts.index == 0 else None
        return commit

    def announce(self, *, is_last: bool) -> None:
        """Puts the newest version in the head, unless that was just written and more may follow.

        Readers search on from there, so it only saves them requests, and no failure matters.
        """
        head = self._unannounced
        if head and self._position is not None and (is_last or self.stream.is_head_free):
            self._unannounced = None
            with contextlib.suppress(JdeltaError):
                self.stream.raise_head(head)

    def snapshot(self, pending: PendingVersion, chunks: Iterable[OutgoingChunk]) -> None:
        """Writes a committed version's snapshot. Later versions may be written meanwhile."""
        assert pending.snapshot is not None
        try:
            if pending.snapshot.hosts.index == 0:  # Without it, even a snapshot could not be read.
                attachments.store(self.stream, pending.snapshot.stream_id, pending.catalog)
            pending.snapshot.run(chunks)
        except BaseException:
            self._lacks_snapshot = True
            raise

    def _attach(self, catalog: Catalog) -> Attachment:
        """Returns a catalog as an attachment. It refuses one past a limit, before any upload."""
        if self._catalog is None or self._catalog[0] is not catalog:
            what = f"{len(catalog.items):,} tensors"
            if (most := manifest.most_bytes(catalog)) > envelope.MAX_BYTES:
                raise UsageError(
                    f"the manifest of {what} may need {most} bytes, and the limit is "
                    f"{envelope.MAX_BYTES}; stack some of them, or publish several streams"
                )
            self._catalog = (catalog, Attachment.of(catalog, f"the catalog of {what}"))
        self.stream.remember(self._catalog[1].checksum, catalog)
        return self._catalog[1]

    def _agree_on_head(self, hosts: Hosts) -> Head:
        """Returns the first host's head. A collective."""
        position = self._position
        with hosts.together():
            head = position.head if isinstance(position, StreamPosition) else position
            head = head or heads.open_head(self.stream)
        return Head.from_bytes(bytes.fromhex(hosts.first(head.to_bytes().hex())), keys.HEAD)

    def _read_position(self, head: Head) -> StreamPosition:
        """Reads the newest version as the parent, and notes if its last snapshot is missing."""
        if head.newest < 0:
            return StreamPosition(head, None)
        parent = self.stream.version(head.id, head.newest)
        if parent.catalog_checksum is None:
            logger.warning(
                "%s goes on in format %d; its subscribers and relays need this release of jdelta",
                self.stream.store,
                manifest.FORMAT_VERSION,
            )
        self._lacks_snapshot = not retention.has_snapshot(self.stream, head, parent.snapshot)
        return StreamPosition(head, parent)
