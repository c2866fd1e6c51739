"""The envelope around every stored record: magic, format version, length and checksum."""

import struct
from typing import TypeVar

import msgspec
import xxhash
import zstandard

from jdelta.errors import FormatError, UsageError
from jdelta.format import codecs

T = TypeVar("T")

FORMAT_VERSION = 1  # Of everything but the manifests in a stream.
MAX_BYTES = 64 << 20  # Of a body, as stored and as JSON.
_MAGIC = b"JDLT"
_HEADER = struct.Struct("<4sIQQ")
HEADER_BYTES = _HEADER.size


def seal(body: bytes, version: int = FORMAT_VERSION) -> bytes:
    """Returns `body` in an envelope."""
    return _HEADER.pack(_MAGIC, version, len(body), xxhash.xxh3_64_intdigest(body)) + body


def check_version(version: int, what: str, newest: int = FORMAT_VERSION) -> None:
    """Raises a `FormatError` unless this release reads that format version."""
    if version not in range(1, newest + 1):
        raise FormatError(
            f"{what} has format version {version}, and this jdelta reads up to version "
            f"{newest}: upgrade jdelta"
        )


def version_of(data: bytes) -> int | None:
    """Returns the format version that an envelope states, unchecked, or None if it is too short."""
    return _HEADER.unpack_from(data)[1] if len(data) >= HEADER_BYTES else None


def is_intact(data: bytes) -> bool:
    """Returns whether `data` is an envelope, of any release, with the right length and checksum."""
    version = version_of(data) or 0
    return 0 < version < 256 and data == seal(data[HEADER_BYTES:], version)


def body_bytes(data: bytes, what: str, newest: int = FORMAT_VERSION) -> int:
    """Returns the length of the body, from the first `HEADER_BYTES` of an envelope."""
    if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
        raise FormatError(f"{what} is damaged, or was not written by jdelta")
    _, version, length, _ = _HEADER.unpack_from(data)
    check_version(version, what, newest)
    if length > MAX_BYTES:
        raise FormatError(f"{what} declares {length} bytes, and the limit is {MAX_BYTES}")
    return length


def unseal(data: bytes, what: str, newest: int = FORMAT_VERSION) -> bytes:
    """Returns an envelope's body, or raises a `FormatError` that calls it `what`."""
    length, body = body_bytes(data, what, newest), data[HEADER_BYTES:]
    if len(body) != length or xxhash.xxh3_64_intdigest(body) != _HEADER.unpack_from(data)[3]:
        raise FormatError(f"{what} is damaged: its checksum does not match")
    return body


def dump(record: object, what: str = "the manifest", version: int = FORMAT_VERSION) -> bytes:
    """Returns a record as compressed JSON in an envelope."""
    text = msgspec.json.encode(record)
    if len(text) > MAX_BYTES:
        raise UsageError(f"{what} needs {len(text)} bytes, and the limit is {MAX_BYTES}")
    return seal(zstandard.compress(text), version)


def load(data: bytes, kind: type[T], what: str, newest: int = FORMAT_VERSION) -> T:
    """Decodes what `dump` wrote as a `kind`, or raises a `FormatError` that calls it `what`."""
    body = unseal(data, what, newest)
    try:
        return msgspec.json.decode(codecs.decompress(body, MAX_BYTES), type=kind)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise FormatError(f"{what} is damaged: {error}") from None
