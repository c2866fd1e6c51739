"""Deleting old versions and abandoned uploads, without harming a kept version or a live upload."""

import dataclasses

from jdelta import threads
from jdelta.errors import FormatError
from jdelta.format.head import Head
from jdelta.format.manifest import Kind
from jdelta.sync import keys
from jdelta.sync.stream import Stream

GRACE_SECONDS = 24 * 3600.0


@dataclasses.dataclass(frozen=True)
class Collected:
    oldest: int
    newest: int
    versions_deleted: int
    uploads_deleted: int


def trim(stream: Stream, keep: int) -> None:
    """Collects, if that would free a version. Finding out that it would not takes no listing."""
    head = stream.existing()
    if _new_oldest(stream, head, keep) > head.oldest:
        collect(stream, keep)


def collect(stream: Stream, keep: int | None, grace: float = GRACE_SECONDS) -> Collected:
    """Deletes what the last `keep` versions do not need, and uploads that will never commit."""
    stream.store.check_writable()
    before = head = stream.existing()
    if keep:
        # Readers and publishers must learn that versions are going before any is gone.
        head = stream.raise_head(head._replace(oldest=_new_oldest(stream, head, keep)))
    for kind in keys.KINDS if head.oldest else ():
        stream.store.delete(keys.shelf(head.id, kind), keys.folder(head.id, kind, head.oldest))
    abandoned = _abandoned(stream, head, grace)
    for _ in threads.transfer(stream.store.delete, abandoned):
        pass
    return Collected(head.oldest, head.newest, head.oldest - before.oldest, len(abandoned))


def has_snapshot(stream: Stream, head: Head, version: int) -> bool:
    try:
        return stream.snapshot(head.id, stream.version(head.id, version)) is not None
    except FormatError:
        return False


def _new_oldest(stream: Stream, head: Head, keep: int) -> int:
    """The latest committed snapshot from which all of the last `keep` versions follow."""
    version = head.newest - keep + 1
    while version > head.oldest:
        try:
            begun = stream.version(head.id, version).snapshot
        except FormatError:
            begun = version
        if begun > head.oldest and has_snapshot(stream, head, begun):
            return begun
        version = begun - 1
    return head.oldest


def _abandoned(stream: Stream, head: Head, grace: float) -> list[str]:
    """The prefixes of attempts that lost their commit, or are older than `grace` without one."""
    attempts: dict[tuple[Kind, int], set[str]] = {}
    for key in stream.store.list(f"{head.id}/"):
        if (match := keys.OBJECT.fullmatch(key)) and match["attempt"]:
            kind: Kind = "version" if match["kind"] == "version" else "snapshot"
            attempts.setdefault((kind, int(match["version"])), set()).add(match["attempt"])

    def losers(place: tuple[Kind, int]) -> list[str]:
        try:
            commit = stream.find(head.id, *place)
        except FormatError:  # Its parts may be all that is left to repair it from.
            return []
        if commit is None and place[0] == "version" and place[1] <= head.newest:
            return []  # It was committed, so its manifest has been lost.
        return [
            keys.attempt(head.id, *place, attempt)
            for attempt in sorted(attempts[place])
            if (attempt != commit.id if commit else keys.age(attempt) >= grace)
        ]

    return [prefix for found in threads.transfer(losers, attempts) for prefix in found]
