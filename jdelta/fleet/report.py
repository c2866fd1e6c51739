"""`ServerReport`, the record of one server's state in a fleet."""

import dataclasses
from typing import Literal

State = Literal[
    "unknown", "serving", "paused", "asleep", "staging", "waiting", "updating", "failed", "down"
]


@dataclasses.dataclass(frozen=True)
class ServerReport:
    """One server of a `Fleet`, as it was last seen."""

    url: str
    """The server's URL, with no credentials."""
    state: State = "unknown"
    """`serving`, or `paused` or `asleep` by its owner's wish; `staging`, `waiting` for its turn or
    `updating`; `failed`, or `down` if it does not answer; and `unknown` until it is asked."""
    version: int | None = None
    """The version that it holds, or None if that is not known."""
    step: int | None = None
    """The step that its version is labelled with."""
    digest: str | None = None
    """The digest that it computed from its live weights, or that of an adapter's files."""
    error: str | None = None
    """Why the last attempt did not bring it to the version that was wanted. None if it did."""
    paused: float = 0.0
    """Seconds for which its last update kept requests waiting."""
    bytes_read: int = 0
    """The bytes that all its ranks read for its last update."""
    updates: int = 0
    """How many updates this fleet has made to it."""
    failures: int = 0
    """How many attempts failed."""
    total_paused: float = 0.0
    """The seconds for which all its updates kept requests waiting."""
    total_bytes_read: int = 0
    """The bytes that it read for all its updates."""

    def lag(self, newest: int | None) -> int | None:
        """Returns how many versions it is behind `newest`. With no version, it lacks them all."""
        if newest is None:
            return None
        return newest + 1 if self.version is None else max(newest - self.version, 0)
