"""The subscriber: follows a stream, patching its params in place."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from jdelta.backends import choice as backends
from jdelta.errors import ConflictError, DigestError, FormatError, JdeltaError, UsageError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.layout import aliases
from jdelta.layout.hosts import Hosts
from jdelta.layout.plan import Plan
from jdelta.layout.program import Convert
from jdelta.layout.trees import PyTree
from jdelta.store.kv import DEFAULT_TIMEOUT, Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream, logger
from jdelta.sync import arguments
from jdelta.sync.prefetch import Fetched, Prefetch
from jdelta.sync.reader import Router
from jdelta.weights.params import Like, Mirror
from jdelta.weights.replica import Replica, is_gone


@dataclasses.dataclass(frozen=True)
class SyncReport:
    """What one `Subscriber.sync` did."""

    version: int
    step: int | None
    metadata: dict[str, Any]
    digest: str
    """Of the stream's tensors at this version. The live weights were checked against it."""
    bytes_read: int
    """By this host, during the call."""
    bytes_prefetched: int
    """By this host, since the sync before."""
    paused: float
    """Seconds from finding the version to having checked it."""


class Subscriber:
    """Holds one version of a stream's weights, and moves to others bit for bit.

    Args:
        url: The stream, or a list of its relays to try in turn.
        like: A tree of arrays or `ShapeDtypeStruct`s that gives the structure and shardings of
            `params`. By default that is a flat dict on the default device. Arrays that hold a
            recent version save its download, and leaves that the stream lacks keep their values.
        convert: A JAX function from the stream's flat dict of tensors to `params`.
        donate: Patch in place. Any `sync`, even a failed one, invalidates earlier `params`.
        adopt: Take over the arrays in `like`, which then must not be used again.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
        store_timeout: Seconds after which a silent store or relay is an error.
    """

    def __init__(
        self,
        url: Url | Sequence[Url],
        *,
        like: PyTree = None,
        convert: Convert | None = None,
        donate: bool = True,
        adopt: bool = False,
        backend: str | None = None,
        store_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if adopt and like is None:
            raise UsageError("adopt=True takes over the arrays in like, and there is no like")
        self._like = None if like is None else Like.of(like)
        self._convert, self._donate, self._adopt = convert, donate, adopt
        self._backend = backends.resolve(backend)
        self._hosts = Hosts(self._like.leaves.values() if self._like else ())
        self._stream = Stream(Store(url, store_timeout))
        self._stream_id = ""
        self._mirror: Mirror | None = None
        self._held: Commit | None = None
        self._params: PyTree = None
        self._prefetch: Prefetch | None = None
        self._counted = 0
        self._lock = threading.Lock()

    @property
    def params(self) -> PyTree:
        """The weights at `version`."""
        if self._held is None:
            raise UsageError("the subscriber holds no verified version; call sync() first")
        return self._params

    @property
    def version(self) -> int | None:
        """None until a sync succeeds, and if altered weights could not be healed."""
        return self._held.version if self._held else None

    @property
    def plan(self) -> Plan:
        """How each leaf follows from the stream. Print it."""
        if self._mirror is None:
            raise UsageError("the plan depends on the stream's tensors; call sync() first")
        return self._mirror.plan

    def prefetch(self, version: int | None = None) -> Future[int | None]:
        """Starts to download, check and decode `version`, or the newest, and returns at once.

        `params` stays usable, and the next `sync` only patches and verifies. The future gives the
        version that was fetched. That is None if there was nothing to do, as before the first
        sync, which streams. A failure is not lost if nobody looks: `sync` fetches for itself.
        """
        version = arguments.optional_int("version", version, least=0)
        with self._lock:
            if self._held is None or self._mirror is None:
                nothing: Future[int | None] = Future()
                nothing.set_result(None)
                return nothing
            running = self._prefetch
            if running and running.serves(version):
                return running.future
            if running:
                running.finish()
            replica = self._mirror.replica
            self._prefetch = Prefetch(self._stream, version, self._stream_id, self._held, replica)
            return self._prefetch.future

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        """Moves to the newest version, or to exactly `version`, and checks every live weight.

        Waits up to `timeout` seconds, or forever, for that version to be published. After an
        error the previous version is whole. If `params` spans hosts, all of them must call this,
        and they all move or all stay.
        """
        version = arguments.optional_int("version", version, least=0)
        with self._lock:
            fetched = self._prefetch.finish() if self._prefetch else None
            before = self._stream.store.bytes_read
            for attempt in itertools.count(1):
                head = None
                try:
                    head, target = self._resolve(version, timeout, fetched)
                    self._prefetch, started = None, time.perf_counter()
                    self._move(head, target, fetched)
                    break
                except FormatError as error:
                    if not self._can_retry(attempt, head):
                        raise
                    logger.warning("%s; trying again from %s", error, self._stream.store)
            counted, self._counted = self._counted, self._stream.store.bytes_read
            return SyncReport(
                version=target.version,
                step=target.step,
                metadata=target.metadata,
                digest=target.digest,
                bytes_read=self._counted - before,
                bytes_prefetched=before - counted,
                paused=time.perf_counter() - started,
            )

    def _can_retry(self, attempt: int, head: Head | None) -> bool:
        """Whether retention overtook the last attempt, or another URL may have what it lacked."""
        with self._hosts.together():
            now = head and self._stream.head()
            overtaken = bool(head and now and now.oldest > head.oldest)
            again = overtaken or self._stream.store.fail_over(attempt)
        return self._hosts.any(again)

    def _resolve(
        self, version: int | None, timeout: float | None, fetched: Fetched | None
    ) -> tuple[Head, Commit]:
        """The version that all hosts will move to."""
        with self._hosts.together():
            head = fetched.head if fetched and fetched.target.version == version else None
            if head is None or not self._stream.is_still(head):
                head = self._stream.wait(version or 0, timeout)
        if version is None:
            version = int(self._hosts.gather(np.array([head.newest])).min())
        with self._hosts.together():
            known = [self._held, fetched and fetched.target] if head.id == self._stream_id else []
            target = next((c for c in known if c and c.version == version), None)
            if target is None:
                head = self._stream.reach(head, version)
                target = self._stream.version(head.id, version)
        if self._hosts.differ(target.id):
            raise ConflictError("the hosts see different streams or asked for different versions")
        return head, target

    def _move(self, head: Head, target: Commit, fetched: Fetched | None) -> None:
        mirror = self._mirror
        if mirror is None or mirror.tensors != target.tensors:
            with self._hosts.together():
                mirror = Mirror(
                    target.tensors, self._convert, self._like, self._hosts, self._backend
                )
        router = Router(self._stream, head, target, mirror.replica.wants)
        if self._mirror is None:
            self._start(mirror, router)
        previous, replica = self._held if mirror is self._mirror else None, mirror.replica
        try:
            with replica.editing(donate=self._donate, undo=previous is not None):
                self._load(
                    replica, router, previous if head.id == self._stream_id else None, fetched
                )
                mirror.refresh(target)
                replica.drop_spares(target)
        except BaseException as error:
            if previous:
                self._recheck(mirror, previous, collective=isinstance(error, Exception))
            raise
        self._mirror, self._params = mirror, mirror.params
        self._held, self._stream_id = target, head.id

    def _load(
        self, replica: Replica, router: Router, held: Commit | None, fetched: Fetched | None
    ) -> None:
        """Patches and checks. If that fails from what was held, it starts again from a snapshot."""
        target = router.target
        with self._hosts.together():
            if any(map(is_gone, replica.arrays)) or not replica.can_follow(target):
                held = None
            replica.add_spares(target)
        while True:
            with self._hosts.together():
                afresh = False
                if held and fetched and fetched.leads(held, target):
                    for batch in fetched.batches:
                        replica.apply(batch)
                    held, afresh = fetched.target, fetched.afresh
                if afresh := router.follow(held, replica) or afresh:
                    replica.write_constants()
            wrong = replica.mismatches(replica.measure(target), target)
            if not wrong:
                return
            problem = f"{wrong[0]} does not have its digest at {target}"
            if not self._hosts.any(not afresh):
                raise DigestError(problem)
            logger.warning("%s; reloading from a snapshot", problem)
            held = None

    def _start(self, mirror: Mirror, router: Router) -> None:
        """Begins with the arrays in `like`, if they hold a version that is worth starting from."""
        held, replica, like = None, mirror.replica, self._like
        if like and mirror.start_from(like.values):
            with replica.editing(donate=False):
                measured = replica.measure(router.target)
            with self._hosts.together():
                held = router.recognise(lambda commit: not replica.mismatches(measured, commit))
            if self._hosts.differ(held.id if held else ""):
                held = None
        if not self._adopt:
            replica.arrays = [
                aliases.copy(x) if held and x is not None else None for x in replica.arrays
            ]
        if held:
            with replica.editing(donate=False):
                mirror.refresh(held)
        self._like = like and like._replace(values=mirror.own)
        self._mirror, self._held, self._stream_id = mirror, held, router.head.id
        self._params = mirror.params if held else None

    def _recheck(self, mirror: Mirror, previous: Commit, collective: bool) -> None:
        """After a failure, goes on serving the previous version only if it is still whole."""
        self._held, replica = None, mirror.replica
        if collective or self._hosts.count == 1:
            try:
                with replica.editing(donate=False):
                    if replica.mismatches(replica.measure(previous), previous):
                        raise DigestError(f"the weights are no longer those of {previous}")
                    mirror.refresh(previous)
            except JdeltaError as error:
                logger.warning("%s, so they will not be served until a sync succeeds", error)
                return
            self._params, self._held = mirror.params, previous
