"""What publishers and subscribers report of a version."""

import dataclasses
import itertools
from typing import Any

from jdelta.format.manifest import Commit
from jdelta.notices import versions_logger


@dataclasses.dataclass(frozen=True)
class Timings:
    """The seconds that publishing one version took."""

    paused: float
    """Seconds inside `publish`: waiting for the previous commit, and scanning."""
    upload: float
    """Seconds in the background: encoding, uploading and committing."""


@dataclasses.dataclass(frozen=True)
class PublishReport:
    """The report of one committed version. The sizes and counts are for all hosts together."""

    version: int
    """The version's number in the stream, from 0."""
    step: int | None
    """The label that `publish` was given."""
    digest: str
    """The digest of the stream's tensors, as `jdelta.digest` would give it."""
    bytes: int
    """The bytes that a subscriber at the previous version has to read: the manifest and parts."""
    full_bytes: int
    """The size of the raw tensors."""
    changed: int
    """The number of elements whose bits changed."""
    elements: int
    """The number of elements in all the tensors."""
    timings: Timings
    """Seconds: `paused` inside `publish`, and `upload` in the background."""
    changed_tensors: tuple[str, ...] = dataclasses.field(repr=False)
    """The names of the tensors in which any element changed, in order."""


@dataclasses.dataclass(frozen=True)
class SyncReport:
    """The report of one `Subscriber.sync`."""

    version: int
    """The version that is now held."""
    step: int | None
    """The step that the publisher labelled it with."""
    metadata: dict[str, Any]
    """The metadata that the publisher gave with it."""
    digest: str
    """The digest of the stream's tensors, computed from the live weights. It is the publisher's.

    A tensor that the weights do not hold whole counts as the stream has it.
    """
    bytes_read: int
    """The bytes that this host read during the call."""
    bytes_prefetched: int
    """The bytes that this host read between the sync before and this one."""
    paused: float
    """Seconds inside `sync`, apart from any wait for the version to exist."""
    changed_tensors: tuple[str, ...] = dataclasses.field(repr=False)
    """The names of the stream's tensors that differ from the version held before, in order.

    If none was held, that is all of them.
    """


def of_commit(commit: Commit, timings: Timings) -> PublishReport:
    """Makes the report of a version that has just been committed."""
    return PublishReport(
        version=commit.version,
        step=commit.step,
        digest=commit.digest,
        bytes=commit.nbytes,
        full_bytes=commit.catalog.nbytes,
        changed=int(commit.changed.sum()),
        elements=commit.catalog.elements,
        timings=timings,
        changed_tensors=tuple(itertools.compress(commit.catalog.rows, commit.changed.tolist())),
    )


def changed_between(old: Commit | None, new: Commit) -> tuple[str, ...]:
    """Returns the names of the tensors whose sums differ, or all if `old` has other tensors."""
    if old is None or old.tensors != new.tensors:
        return tuple(new.catalog.rows)
    return tuple(itertools.compress(new.catalog.rows, (old.sums != new.sums).any(axis=1).tolist()))


def log_publish(report: PublishReport, store: object) -> None:
    versions_logger.info(
        "published %s to %s: %.3g%% changed, %s bytes, paused %.3f s, uploaded in %.3f s",
        _named(report),
        store,
        100 * report.changed / max(report.elements, 1),
        f"{report.bytes:,}",
        report.timings.paused,
        report.timings.upload,
    )


def log_sync(report: SyncReport, store: object) -> None:
    versions_logger.info(
        "synced to %s from %s: changes in %d of its tensors, %s bytes, paused %.3f s",
        _named(report),
        store,
        len(report.changed_tensors),
        f"{report.bytes_read + report.bytes_prefetched:,}",
        report.paused,
    )


def _named(report: PublishReport | SyncReport) -> str:
    return f"version {report.version}" + ("" if report.step is None else f" (step {report.step})")
