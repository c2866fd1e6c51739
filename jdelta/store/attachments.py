"""Records that many versions share, named by their checksums: catalogs, files and outlines."""

from typing import NamedTuple

import xxhash

from jdelta.format import envelope
from jdelta.format import outline as outlines
from jdelta.format.manifest import Commit
from jdelta.format.outline import Outline
from jdelta.store import keys
from jdelta.store.stream import Stream


class Attachment(NamedTuple):
    """An encoded record that many versions share, and the checksum that names it."""

    checksum: str
    data: bytes

    @classmethod
    def of(cls, record: object, what: str) -> "Attachment":
        data = envelope.dump(record, what)
        return cls(xxhash.xxh3_128_hexdigest(data), data)


def of_outline(outline: Outline | None) -> Attachment | None:
    """Returns an outline as an attachment, or None if there is none or the names imply it."""
    if outline is None or outlines.is_implied(outline):
        return None
    return Attachment.of(outline, "the outline of the tree")


def store(stream: Stream, stream_id: str, attachment: Attachment) -> None:
    """Writes an attachment, unless it is there and sound."""
    key = keys.files(stream_id, attachment.checksum)
    if stream.store.read(key) != attachment.data:
        stream.store.write(key, attachment.data)


def load_outline(stream: Stream, stream_id: str, commit: Commit) -> Outline | None:
    if commit.outline is None:
        return None
    return stream.attachment(stream_id, commit.outline, Outline, f"the outline of {commit}")
