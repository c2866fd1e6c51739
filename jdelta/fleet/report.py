"""What a fleet reports of each server."""

import dataclasses
from typing import Literal

State = Literal[
    "unknown", "serving", "paused", "asleep", "staging", "waiting", "updating", "failed", "down"
]


@dataclasses.dataclass(frozen=True)
class ServerReport:
    """One server of a `Fleet`, as it was last seen."""

    url: str
    """With no credentials."""
    state: State = "unknown"
    """`serving`, or `paused` or `asleep` by its owner's wish; `staging`, `waiting` for its turn or
    `updating`; `failed`, or `down` if it does not answer; and `unknown` until it is asked."""
    version: int | None = None
    """The one that it holds. None if it holds none that is known."""
    step: int | None = None
    """That version's label."""
    digest: str | None = None
    """Computed by the server from its live weights. For an adapter, it is that of the files."""
    error: str | None = None
    """Why the last attempt did not bring it to the version that was wanted. None if it did."""
    paused: float = 0.0
    """Seconds for which its last update kept requests waiting."""
    bytes_read: int = 0
    """By all its ranks, for its last update."""
    updates: int = 0
    """That this fleet has made."""
    failures: int = 0
    """Attempts that failed."""
    total_paused: float = 0.0
    """Seconds, over all those updates."""
    total_bytes_read: int = 0
    """Over all those updates."""

    def lag(self, newest: int | None) -> int | None:
        """Returns how many versions it is behind `newest`. With no version, it lacks them all."""
        if newest is None:
            return None
        return newest + 1 if self.version is None else max(newest - self.version, 0)
