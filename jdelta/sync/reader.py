"""Routes: the commits that lead to a version with the fewest bytes, avoiding damaged ones."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Protocol

import numpy as np

from jdelta.errors import FormatError
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.store.stream import Stream, logger
from jdelta.sync import download
from jdelta.sync.download import DamagedCommitError, StaleBaseError, Wants
from jdelta.weights.host_copy import HostCopy
from jdelta.weights.patch import Bases, Update

_MANIFEST_BYTES_PER_TENSOR = 32  # Roughly. It makes a long run of empty deltas cost something.


class Receiver(Protocol):
    def wants(self, chunk: Chunk) -> bool: ...

    def bases(self) -> Bases: ...

    def apply(self, updates: Sequence[Update]) -> None: ...


@dataclasses.dataclass
class Router:
    """Finds ways to `target` for a reader of the chunks that it `wants`."""

    stream: Stream
    head: Head
    target: Commit
    wants: Wants
    _damaged: dict[str, FormatError] = dataclasses.field(default_factory=dict)
    _routes: dict[str | None, list[Commit]] = dataclasses.field(default_factory=dict)

    def follow(self, held: Commit | None, receiver: Receiver) -> bool:
        """Takes `receiver` from `held` to the target. Returns whether it began with a snapshot."""
        while True:
            route = self.route(held)
            try:
                with contextlib.closing(self.updates(route, receiver)) as batches:
                    for batch in batches:
                        held = None  # From here on, only a snapshot gives a clean start.
                        receiver.apply(batch)
                return starts_afresh(route)
            except StaleBaseError as error:
                held = None
                logger.warning("%s; reloading from a snapshot", error)
            except DamagedCommitError as error:
                if error.commit in self._damaged:
                    raise
                self._damaged[error.commit], self._routes = error, {}
                self.route(held)  # This raises if there is no other way.
                logger.warning("%s; going around it", error)

    def updates(
        self, route: Sequence[Commit], receiver: Receiver
    ) -> Generator[list[Update], None, None]:
        store, stream = self.stream.store, self.head.id
        return download.updates(
            store, stream, route, receiver.wants, receiver.bases(), self._recall
        )

    def route(self, held: Commit | None) -> list[Commit]:
        """The commits to apply, in order."""
        start = held.id if held else None
        if start not in self._routes:
            self._routes[start] = self._search(held)
        return self._routes[start]

    def _search(self, held: Commit | None) -> list[Commit]:
        if held and held.id == self.target.id:
            return []
        if held and not self.head.oldest - 1 <= held.version < self.target.version:
            held = None
        deltas: list[Commit] = []
        best: list[Commit] | None = None
        spent, least = 0, math.inf
        problems = list(self._damaged.values())
        try:
            for commit in self.stream.history(self.head, self.target, held.version if held else -1):
                usable, cost = commit.id not in self._damaged, self._cost(commit)
                if held and commit.version == held.version + 1:
                    if usable and commit.follows(held) and spent + cost <= least:
                        return [commit, *deltas]
                    held = None
                if best is None and (snapshot := self._snapshot(commit, problems)):
                    best, least = [snapshot, *deltas], spent + self._cost(snapshot)
                spent += cost
                deltas.insert(0, commit)
                if not usable or (best and (held is None or spent > least)):
                    break
        except FormatError as error:
            problems.append(error)
        if best:
            return best
        raise problems[0] if problems else FormatError(f"no snapshot leads to {self.target}")

    def recognise(self, matches: Callable[[Commit], bool]) -> Commit | None:
        """The newest version that `matches`, of those that are a better start than a snapshot."""
        spent, least = 0, math.inf
        with contextlib.suppress(FormatError):
            for commit in self.stream.history(self.head, self.target, -1):
                if matches(commit):
                    return commit
                if least == math.inf and (snapshot := self._snapshot(commit, [])):
                    least = spent + self._cost(snapshot)
                spent += self._cost(commit)
                if spent > least:
                    break
        return None

    def _recall(self, commit: Commit, chunks: Sequence[Chunk]) -> Mapping[Chunk, np.ndarray]:
        """Replays some chunks from the store. Only a change of grid or of codec calls for it."""
        copy = HostCopy(chunks)
        try:
            before = self.stream.version(self.head.id, commit.version - 1)
            Router(self.stream, self.head, before, copy.wants).follow(None, copy)
        except FormatError as error:
            raise DamagedCommitError(
                f"cannot read the base of {commit}: {error}", commit.id
            ) from None
        return copy.words

    def _snapshot(self, commit: Commit, problems: list[FormatError]) -> Commit | None:
        try:
            snapshot = self.stream.snapshot(self.head.id, commit)
            if snapshot and snapshot.digest != commit.digest:
                raise FormatError(f"{snapshot} does not hold {commit}")
        except FormatError as error:
            problems.append(error)
            return None
        return snapshot if snapshot and snapshot.id not in self._damaged else None

    def _cost(self, commit: Commit) -> int:
        sizes = (payload.size for chunk, payload in commit.payloads.items() if self.wants(chunk))
        return sum(sizes) + _MANIFEST_BYTES_PER_TENSOR * len(commit.entries)


def starts_afresh(route: Sequence[Commit]) -> bool:
    return bool(route) and route[0].parent is None
