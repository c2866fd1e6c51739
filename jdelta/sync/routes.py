"""Routes: the commits that lead to a version with the fewest bytes, avoiding damaged ones."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from jdelta.errors import FormatError
from jdelta.format.catalog import Catalog, ChunkSubset
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.store.stream import Stream

_MANIFEST_BYTES_PER_TENSOR = 32  # Roughly. It makes a long run of empty deltas cost something.


class Router:
    """A planner of routes to `target`, for a reader of a `share` of the chunks or of all."""

    def __init__(
        self,
        stream: Stream,
        head: Head,
        target: Commit,
        share: Callable[[Catalog], ChunkSubset] | None = None,
    ) -> None:
        self._stream = stream
        self._head = head
        self._target = target
        self._share = share
        self._damaged: dict[str, FormatError] = {}
        self._routes: dict[str | None, list[Commit]] = {}

    def route(self, held: Commit | None) -> list[Commit]:
        """Returns the commits to apply to `held`, in order. The first may be a snapshot."""
        start = held.id if held else None
        if start not in self._routes:
            self._routes[start] = self._search(held)
        return self._routes[start]

    def avoid(self, commit_id: str, error: FormatError) -> bool:
        """Keeps later routes off a damaged commit. Returns whether that is news."""
        if commit_id in self._damaged:
            return False
        self._damaged[commit_id] = error
        self._routes.clear()
        return True

    def recognise(self, matches: Callable[[Commit], bool]) -> Commit | None:
        """Returns the newest version that `matches`, of those that beat a snapshot as a start."""
        spent = 0
        least = math.inf
        with contextlib.suppress(FormatError):
            for commit in self._stream.history(self._head, self._target, -1):
                if matches(commit):
                    return commit
                if least == math.inf and (snapshot := self._snapshot(commit, [])):
                    least = spent + self._cost(snapshot)
                spent += self._cost(commit)
                if spent > least:
                    break
        return None

    def _search(self, held: Commit | None) -> list[Commit]:
        """Walks back from the target, until it meets `held` or a snapshot is the cheaper way."""
        if held and held.id == self._target.id:
            return []
        if held and not self._head.oldest - 1 <= held.version < self._target.version:
            held = None
        deltas: list[Commit] = []  # From where the walk is, to the target.
        spent = 0  # On those.
        by_snapshot: list[Commit] | None = None
        least = math.inf  # What the way by a snapshot costs.
        problems = list(self._damaged.values())
        try:
            for commit in self._stream.history(
                self._head, self._target, held.version if held else -1
            ):
                is_usable = commit.id not in self._damaged
                cost = self._cost(commit)
                if held and commit.version == held.version + 1:
                    if is_usable and commit.follows(held) and spent + cost <= least:
                        return [commit, *deltas]
                    held = None
                if by_snapshot is None and (snapshot := self._snapshot(commit, problems)):
                    by_snapshot = [snapshot, *deltas]
                    least = spent + self._cost(snapshot)
                spent += cost
                deltas.insert(0, commit)
                if not is_usable or (by_snapshot and (held is None or spent > least)):
                    break
        except FormatError as error:
            problems.append(error)
        if by_snapshot:
            return by_snapshot
        raise problems[0] if problems else FormatError(f"no snapshot leads to {self._target}")

    def _snapshot(self, commit: Commit, problems: list[FormatError]) -> Commit | None:
        """Returns a version's usable snapshot, if any. An error goes into `problems`."""
        try:
            snapshot = self._stream.snapshot(self._head.id, commit)
        except FormatError as error:
            problems.append(error)
            return None
        return snapshot if snapshot and snapshot.id not in self._damaged else None

    def _cost(self, commit: Commit) -> int:
        """Estimates the bytes to read, counting wanted tensors whole, which takes no index."""
        rows = np.unique(self._share(commit.catalog).rows) if self._share else slice(None)
        return int(commit.sizes[rows].sum()) + _MANIFEST_BYTES_PER_TENSOR * len(commit.sizes)


def starts_afresh(route: list[Commit]) -> bool:
    """Returns whether a route begins with a commit that holds all its values."""
    return bool(route) and route[0].parent is None
