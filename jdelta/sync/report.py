"""What publishers and subscribers report of a version."""

import dataclasses
from typing import Any, Self

from jdelta.format.manifest import Commit
from jdelta.store.stream import stored_bytes


@dataclasses.dataclass(frozen=True)
class Timings:
    """In seconds."""

    paused: float
    """Inside `publish`: waiting for the previous commit, and scanning."""
    upload: float
    """In the background: encoding, uploading and committing."""


@dataclasses.dataclass(frozen=True)
class PublishReport:
    """One committed version. The sizes and counts are for all hosts together."""

    version: int
    step: int | None
    digest: str
    bytes: int
    """What a subscriber at the previous version has to read: the manifest and the parts."""
    full_bytes: int
    """The size of the raw tensors."""
    changed: int
    """Elements whose bits changed."""
    elements: int
    timings: Timings

    @classmethod
    def of(cls, commit: Commit, timings: Timings) -> Self:
        return cls(
            version=commit.version,
            step=commit.step,
            digest=commit.digest,
            bytes=stored_bytes(commit),
            full_bytes=sum(tensor.nbytes for tensor in commit.tensors),
            changed=commit.changed,
            elements=sum(tensor.size for tensor in commit.tensors),
            timings=timings,
        )


@dataclasses.dataclass(frozen=True)
class SyncReport:
    """What one `Subscriber.sync` did."""

    version: int
    step: int | None
    metadata: dict[str, Any]
    digest: str
    """Of the stream's tensors, computed from the live weights. It is the publisher's.

    A tensor that the weights do not hold whole counts as the stream has it.
    """
    bytes_read: int
    """By this host, during the call."""
    bytes_prefetched: int
    """By this host, since the sync before."""
    paused: float
    """Seconds inside `sync`, apart from any wait for the version to exist."""
