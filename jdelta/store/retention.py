"""Deleting old versions and abandoned uploads, without harming a kept version or a live upload."""

import dataclasses
import functools
import re
from collections.abc import Iterable

from jdelta import threads
from jdelta.errors import FormatError
from jdelta.format.head import Head
from jdelta.format.manifest import Kind
from jdelta.store import keys, pins
from jdelta.store.endpoint import FullError
from jdelta.store.stream import Stream

GRACE_SECONDS = 24 * 3600.0


@dataclasses.dataclass(frozen=True)
class CollectionResult:
    """The outcome of a collection: the versions that remain, and how much was deleted."""

    oldest: int
    newest: int
    versions_deleted: int
    uploads_deleted: int
    versions_kept: int  # With those below the oldest that pins need.


def trim(stream: Stream, keep: int) -> None:
    """Runs `collect` if that would free a version. Finding that it would not takes no listing."""
    head = stream.existing()
    if _new_oldest(stream, head, keep) > head.oldest:
        collect(stream, keep)


def collect(stream: Stream, keep: int | None, grace: float = GRACE_SECONDS) -> CollectionResult:
    """Deletes what no pin and none of the last `keep` versions needs, and abandoned uploads."""
    stream.store.check_writable()
    head = stream.existing()
    if keep:
        # Readers and publishers must learn that versions are going before any is gone.
        trimmed = head._replace(oldest=_new_oldest(stream, head, keep))
        try:
            head = stream.raise_head(trimmed)
        except FullError:
            _make_room(stream, trimmed, grace)
            head = stream.raise_head(trimmed)
    objects, others = _listing(stream, head)
    listed = [int(m["version"]) for m in objects if m["version"]]
    delete = functools.partial(stream.store.delete, sparing=others)
    kept = _kept(stream, head, grace)
    start = 0
    for span in sorted(kept, key=lambda span: span.start):
        for kind in keys.KINDS if start < span.start else ():
            delete(*(keys.folder(head.id, kind, at) for at in (start, span.start)))
        start = max(start, span.stop)
    deleted = {v for v in listed if v < head.oldest and not any(v in span for span in kept)}
    abandoned = _abandoned(stream, head, grace)
    for _ in threads.transfer(delete, abandoned):
        pass
    return CollectionResult(
        head.oldest, head.newest, len(deleted), len(abandoned), len(set().union(*kept))
    )


def has_snapshot(stream: Stream, head: Head, version: int) -> bool:
    """Returns whether a version has a readable manifest that holds all its values."""
    try:
        return stream.snapshot(head.id, stream.version(head.id, version)) is not None
    except FormatError:
        return False


def pinned(stream: Stream, head: Head, versions: Iterable[int]) -> list[range]:
    """Returns the range from its snapshot to each of `versions` below the oldest, in order."""
    return [
        range(snapshot_before(stream, head, v), v + 1) for v in sorted(versions) if v < head.oldest
    ]


def _kept(stream: Stream, head: Head, grace: float) -> list[range]:
    """Sweeps the pins, and returns the ranges of versions that must stay."""
    # The head was read first, so any version that is pinned from now on is one that it keeps.
    held = pinned(stream, head, pins.sweep(stream, head, grace))
    return [*held, range(head.oldest, head.newest + 1)]


def _make_room(stream: Stream, trimmed: Head, grace: float) -> None:
    """Deletes parts that are about to go, since even writing the head takes some space.

    Their manifests stay until it is written, so no number can be committed twice meanwhile.
    """
    kept = _kept(stream, trimmed, grace)
    objects, others = _listing(stream, trimmed)
    versions = {m[0]: int(m["version"]) for m in objects if m["part"]}
    doomed = [
        key
        for key, version in versions.items()
        if version < trimmed.oldest and not any(version in span for span in kept)
    ]
    delete = functools.partial(stream.store.delete, sparing=others)
    for _ in threads.transfer(delete, doomed + _abandoned(stream, trimmed, grace)):
        pass


def _new_oldest(stream: Stream, head: Head, keep: int) -> int:
    return snapshot_before(stream, head, head.newest - keep + 1, head.oldest)


def snapshot_before(stream: Stream, head: Head, version: int, floor: int = 0) -> int:
    """Returns the latest committed snapshot from which `version` follows, or else `floor`."""
    while version > floor:
        try:
            begun = stream.version(head.id, version).snapshot
        except FormatError:
            begun = version
        if begun > floor and has_snapshot(stream, head, begun):
            return begun
        version = begun - 1
    return floor


def _listing(stream: Stream, head: Head) -> tuple[list[re.Match[str]], list[str]]:
    """Lists the stream's objects, and the other keys in its folder, which must not be deleted."""
    matches = {key: keys.OBJECT.fullmatch(key) for key in stream.store.list(f"{head.id}/")}
    return list(filter(None, matches.values())), [
        key for key, match in matches.items() if not match
    ]


def _abandoned(stream: Stream, head: Head, grace: float) -> list[str]:
    """Lists the prefixes of attempts that lost their commit, or have none after `grace` seconds."""
    attempts: dict[tuple[Kind, int], set[str]] = {}
    for match in _listing(stream, head)[0]:
        if match["attempt"]:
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

    return [prefix for prefixes in threads.transfer(losers, attempts) for prefix in prefixes]
