"""What a publisher reports of a version."""

import dataclasses
from typing import Self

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
