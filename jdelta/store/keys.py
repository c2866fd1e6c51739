"""The names of a stream's objects. They are made of numbers and ids alone."""

import re
import secrets
import time
from typing import Literal

from jdelta.format.manifest import Kind

HEAD = "head"
ID_PREFIX = "00"  # Of every id that is made before the year 2106.
KINDS: tuple[Kind, ...] = ("version", "snapshot")

OBJECT = re.compile(
    r"(?P<stream>[0-9a-f]{32})/(?:files/[0-9a-f]{32}|"
    r"(?P<kind>version|snapshot)s/(?P<version>[0-9]{12})/"
    r"(?:manifest|(?P<attempt>[0-9a-f]{32})/(?:(?P<part>[0-9]{1,19}-[0-9]{1,19}\.safetensors)|"
    r"(?P<note>(?:done|failed)/[0-9]{1,19}|[0-9]{1,19}\.(?:done|failed)))))"  # Or as in format 1.
)


def new_id() -> str:
    """Returns a unique id.

    It starts with the time, from which collection learns an upload's age.
    """
    return f"{int(time.time()):010x}{secrets.token_hex(11)}"


def begun(attempt: str) -> int:
    """Returns the Unix time at which an id was made."""
    return int(attempt[:10], 16)


def age(attempt: str) -> float:
    return time.time() - begun(attempt)


def kind_prefix(stream: str, kind: Kind) -> str:
    """Returns the prefix of all of a stream's versions, or of all its snapshots."""
    return f"{stream}/{kind}s/"


def folder(stream: str, kind: Kind, version: int) -> str:
    return f"{kind_prefix(stream, kind)}{version:012d}/"


def manifest(stream: str, kind: Kind, version: int) -> str:
    return f"{folder(stream, kind, version)}manifest"


def attempt(stream: str, kind: Kind, version: int, attempt: str) -> str:
    """Returns the prefix of everything that one attempt to commit writes before its manifest."""
    return f"{folder(stream, kind, version)}{attempt}/"


def part(prefix: str, host: int, number: int) -> str:
    return f"{prefix}{host}-{number}.safetensors"


def notes(prefix: str, outcome: Literal["done", "failed"]) -> str:
    """Returns the prefix of the notes, one from each host, by which an attempt's hosts agree."""
    return f"{prefix}{outcome}/"


def files(stream: str, checksum: str) -> str:
    """Returns the key of an attachment."""
    return f"{stream}/files/{checksum}"


def pins(stream: str) -> str:
    return f"{stream}/pins/"


def pin(stream: str, version: int) -> str:
    return f"{pins(stream)}{version:012d}"


def news(version: int, seconds: float) -> str:
    """Returns a relay's long-poll path, answered once `version` exists or after `seconds`."""
    return f"news/{version}/{int(1000 * seconds)}"


def damaged(key: str) -> str:
    """Returns the path that makes a relay drop `key` from its cache. It is not an object."""
    return f"damaged/{key}"
