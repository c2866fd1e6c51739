"""The reader: takes a replica to a version of a stream, and proves that it is there.

Everything that reads a version does it through this: a subscriber, a publisher that restarts,
`checkout` and `verify`. They differ only in the replica that they give it. It needs no JAX.
"""

import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.errors import DigestError, FormatError
from jdelta.format.changes import Update
from jdelta.format.grid import Chunk
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.layout.hosts import ALONE, Hosts
from jdelta.notices import logger
from jdelta.store.stream import Stream
from jdelta.sync import download, routes
from jdelta.sync.download import DamagedCommitError, StaleBaseError
from jdelta.sync.routes import Router
from jdelta.weights import replica as replicas
from jdelta.weights.replica import HostWork, LiveSums, Replica, StagedPatches


class Prefetched(NamedTuple):
    """The way from the version with id `base` to `target`, staged for one replica."""

    head: Head
    base: str
    target: Commit
    patches: list[StagedPatches]


class StreamReader:
    """A loader of `target` into `replica`, which downloads only the chunks that the replica wants.

    Readers of one target may share a `router`.
    """

    def __init__(
        self,
        stream: Stream,
        head: Head,
        target: Commit,
        replica: Replica,
        router: Router | None = None,
    ) -> None:
        self._stream = stream
        self._head = head
        self._target = target
        self._replica = replica
        self._router = router or Router(stream, head, target, replica.share)

    def load(
        self,
        held: Commit | None,
        prefetched: Prefetched | None = None,
        meanwhile: HostWork | None = None,
    ) -> LiveSums:
        """Patches the replica and checks it. If that fails, it starts again from a snapshot.

        It is a collective of the replica's hosts.

        Args:
            held: The version that the replica is believed to hold, if any.
            prefetched: What `prefetch` returned. It is used if it lies on the way.
            meanwhile: Work for the host while the devices check the patched weights.

        Returns:
            The sums of the live weights, which are those of the target.
        """
        replica = self._replica
        while True:
            with replica.hosts.together():
                if not self._can_follow():
                    replica.renew_spares(self._target)
                    held = None
                if held and prefetched and self._leads_on(held, prefetched):
                    for staged in prefetched.patches:
                        replica.apply(staged)
                    held = prefetched.target
                is_afresh = self._follow(held)
            try:
                return self.check(meanwhile)
            except DigestError as error:
                if not replica.hosts.any(not is_afresh):
                    raise
                logger.warning("%s; reloading from a snapshot", error)
                held = None

    def prefetch(self, held: Commit) -> Prefetched | None:
        """Does all of `load` that leaves the weights as they are, unless that needs a snapshot."""
        if not self._can_follow():
            return None
        route = self._router.route(held)
        if routes.starts_afresh(route) and held.version != self._target.version - 1:
            return None  # It would be a second copy of the weights, so `load` streams it.
        by_grid: dict[str, list[Update]] = {}  # Within one grid, no chunks overlap.
        for first, updates in self._download(route):
            by_grid.setdefault(first.id, []).extend(updates)
        patches = [self._replica.stage(updates, ahead=True) for updates in by_grid.values()]
        return Prefetched(self._head, held.id, self._target, patches)

    def recognise(self) -> Commit | None:
        """Returns the version that the replica holds, if it is a good start. A collective."""
        replica = self._replica
        measured = replica.measure()
        with replica.hosts.together():
            held = self._router.recognise(lambda commit: not replica.mismatches(measured, commit))
        return None if replica.hosts.differ(held.id if held else "") else held

    def replay(self) -> None:
        """Applies the target's own commit and checks the result, with no way around a fault."""
        for _, updates in self._download([self._target]):
            self._replica.apply(self._replica.stage(updates))
        self.check()

    def check(self, meanwhile: HostWork | None = None) -> LiveSums:
        """Reads every live word, and raises unless they are the target's. A collective."""
        measured = self._replica.measure(self._target, meanwhile)
        if wrong := self._replica.mismatches(measured, self._target):
            raise DigestError(f"{wrong[0]} does not have its digest at {self._target}")
        return measured

    def _can_follow(self) -> bool:
        try:
            return self._replica.can_follow(self._target)
        except FormatError:  # Its index is damaged, but that of its snapshot has the same sums.
            snapshot = self._stream.snapshot(self._head.id, self._target)
            if snapshot is None or snapshot is self._target:
                raise
            return self._replica.can_follow(self._target, snapshot.records)

    def _leads_on(self, held: Commit, prefetched: Prefetched) -> bool:
        """Returns whether what was prefetched starts at `held` and does not pass the target."""
        return prefetched.base == held.id and prefetched.target.version <= self._target.version

    def _follow(self, held: Commit | None) -> bool:
        """Patches the replica, going around damage. Returns whether it began with a snapshot."""
        while True:
            route = self._router.route(held)
            try:
                with contextlib.closing(self._download(route)) as batches:
                    for _, updates in batches:
                        held = None  # From here on, only a snapshot gives a clean start.
                        self._replica.apply(self._replica.stage(updates))
            except StaleBaseError as error:
                held = None
                logger.warning("%s; reloading from a snapshot", error)
            except DamagedCommitError as error:
                if not self._router.avoid(error.commit, error):
                    raise
                self._router.route(held)  # This raises if there is no other way.
                logger.warning("%s; going around it", error)
            else:
                break
        if routes.starts_afresh(route):
            self._replica.write_constants()
        return routes.starts_afresh(route)

    def _download(self, route: Sequence[Commit]) -> Generator[download.UpdateBatch, None, None]:
        return download.updates(
            self._stream.store,
            self._head.id,
            route,
            share=self._replica.share,
            held=self._replica.bases,
            recall=self._recall,
        )

    def _recall(self, commit: Commit, chunks: Sequence[Chunk]) -> Mapping[Chunk, np.ndarray]:
        """Replays some chunks from the store. Only a change of grid or of codec calls for it."""
        words = replicas.blank(chunks)
        try:
            before = self._stream.version(self._head.id, commit.version - 1)
            copy = Replica.of_chunks(before.tensors, words)
            StreamReader(self._stream, self._head, before, copy)._follow(None)
        except FormatError as error:
            message = f"cannot read the base of {commit}: {error}"
            raise DamagedCommitError(message, commit.id) from None
        return words


def read_chunks(
    stream: Stream, head: Head, commit: Commit, chunks: Sequence[Chunk], hosts: Hosts = ALONE
) -> dict[Chunk, np.ndarray]:
    """Returns the checked, flat words of some chunks, on any grid.

    All hosts together must ask for each once.
    """
    words = replicas.blank(chunks)
    StreamReader(stream, head, commit, Replica.of_chunks(commit.tensors, words, hosts)).load(None)
    return words
