"""Records that many versions share, named by their checksums: a model's files, and an outline."""

from typing import NamedTuple, TypeVar

import xxhash

from jdelta.errors import FormatError
from jdelta.format import envelope
from jdelta.format import outline as outlines
from jdelta.format.manifest import Commit
from jdelta.format.outline import Outline
from jdelta.store import keys
from jdelta.store.stream import Stream

T = TypeVar("T")


class Attachment(NamedTuple):
    checksum: str
    data: bytes

    @classmethod
    def of(cls, record: object) -> "Attachment":
        data = envelope.dump(record)
        return cls(xxhash.xxh3_128_hexdigest(data), data)


def of_outline(outline: Outline | None) -> Attachment | None:
    return None if outline is None or outlines.is_implied(outline) else Attachment.of(outline)


def store(stream: Stream, stream_id: str, attachment: Attachment) -> None:
    stream.store.write(keys.files(stream_id, attachment.checksum), attachment.data)


def load(stream: Stream, stream_id: str, checksum: str, kind: type[T], what: str) -> T:
    key = keys.files(stream_id, checksum)
    with stream.store.checking(key):
        if (data := stream.read_record(key, key)) is None:
            raise FormatError(f"{key}, {what}, is missing")
        return envelope.load(data, kind, key)


def load_outline(stream: Stream, stream_id: str, commit: Commit) -> Outline | None:
    if commit.outline is None:
        return None
    return load(stream, stream_id, commit.outline, Outline, f"the outline of {commit}")
