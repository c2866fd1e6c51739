"""The writer: adds versions to a stream. It needs no JAX.

Everything that writes a version does it through this, from whatever source. It owns three rules:

- **Commit.** A version follows the one that the writer last saw, so another writer is a conflict.
- **Snapshot.** One is due every `snapshot_every` versions, and after one has gone missing.
- **Repair.** If the newest version cannot be read, the next holds all its values.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

from jdelta.errors import DigestError, FormatError
from jdelta.format import codecs
from jdelta.format.grid import Cuts
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.parts import Outgoing
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import Hosts
from jdelta.notices import logger
from jdelta.store import attachments, keys, retention
from jdelta.store.attachments import Attachment
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync.upload import Label, Upload

T = TypeVar("T")


class Tip(NamedTuple):
    """Where the next version goes."""

    head: Head
    parent: Commit | None  # What it is a delta against. None if it must hold all its values.


class Draft(NamedTuple):
    """A version that all hosts have agreed to write, and its snapshot if it gets one."""

    parent: Commit | None
    version: Upload
    snapshot: Upload | None
    attachments: list[Attachment]  # Those that the parent lacks.

    @property
    def label(self) -> Label:
        return self.version.label


class Writer:
    """Writes one stream. `files` are a model's config and tokenizer."""

    def __init__(
        self,
        store: Store,
        *,
        codec: codecs.Name,
        snapshot_every: int | None,
        files: Attachment | None,
    ) -> None:
        store.check_writable()
        store.check_atomic()
        self.stream = Stream(store)
        self._codec = codec
        self._snapshot_every = snapshot_every
        self._files = files
        # A head until its newest version has been read, and None after a commit has failed.
        self._position: Tip | Head | None = self.stream.open()
        self._lacks_snapshot = False

    def at_tip(self, hosts: Hosts, attempt: Callable[[Tip], T]) -> T:
        """Calls `attempt`; and again with no parent, if it cannot read that. A collective."""
        position = self._position
        is_known = not hosts.any(not isinstance(position, Tip))
        tip = position if is_known and isinstance(position, Tip) else None
        head = tip.head if tip else self._agree_on_head(hosts)
        try:
            if tip is None:
                with hosts.together():
                    self._position = tip = self._read_tip(head)
            if tip.parent:
                return attempt(tip)
        except (FormatError, DigestError) as error:
            logger.warning("%s; the next version will hold all its values", error)
        self._position = tip = Tip(head, parent=None)
        return attempt(tip)

    def draft(
        self,
        tip: Tip,
        cuts: Mapping[Tensor, Cuts],
        hosts: Hosts,
        *,
        step: int | None,
        metadata: str,
        outline: Attachment | None,
    ) -> Draft:
        """Plans the next version, which has its parent's attachments by default. A collective."""
        head, parent = tip
        version = head.newest + 1
        every = self._snapshot_every
        lacks_snapshot = hosts.any(self._lacks_snapshot)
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
            codec=self._codec,
            files=self._files.checksum if self._files else old_files,
            outline=outline.checksum if outline else old_outline,
        )
        snapshot = None
        if parent and is_due:
            whole = label._replace(kind="snapshot", id=hosts.first(keys.new_id()), parent=None)
            snapshot = Upload(self.stream, head.id, hosts, cuts, whole)
        new = [
            x for x in (self._files, outline) if x and x.checksum not in (old_files, old_outline)
        ]
        return Draft(parent, Upload(self.stream, head.id, hosts, cuts, label), snapshot, new)

    def commit(self, draft: Draft, chunks: Iterable[Outgoing]) -> Commit:
        """Writes a version, given all of this host's chunks. It may run in the background."""
        upload = draft.version
        self._position = None  # If this fails, the version may have landed or not.
        for attachment in draft.attachments if upload.hosts.index == 0 else ():
            attachments.store(self.stream, upload.stream_id, attachment)
        commit = upload.run(chunks)
        if commit.snapshot == commit.version:
            self._lacks_snapshot = False
        self._position = Tip(Head(upload.stream_id, commit.version, 0), commit)
        return commit

    def snapshot(self, draft: Draft, chunks: Iterable[Outgoing]) -> None:
        """Writes a committed draft's snapshot. Later versions may be written meanwhile."""
        assert draft.snapshot is not None
        try:
            draft.snapshot.run(chunks)
        except BaseException:
            self._lacks_snapshot = True
            raise

    def _agree_on_head(self, hosts: Hosts) -> Head:
        position = self._position
        with hosts.together():
            head = position.head if isinstance(position, Tip) else position or self.stream.open()
        return Head.from_bytes(bytes.fromhex(hosts.first(head.to_bytes().hex())), keys.HEAD)

    def _read_tip(self, head: Head) -> Tip:
        if head.newest < 0:
            return Tip(head, None)
        parent = self.stream.version(head.id, head.newest)
        self._lacks_snapshot = not retention.has_snapshot(self.stream, head, parent.snapshot)
        return Tip(head, parent)
