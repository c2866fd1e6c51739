"""The subscriber: follows a stream, patching its params in place."""

import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self

import numpy as np

from jdelta.backends import choice
from jdelta.errors import ConflictError, FormatError, UsageError, WaitError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.layout.plan import Plan
from jdelta.layout.processes import Processes
from jdelta.layout.program import Convert
from jdelta.layout.trees import PyTree
from jdelta.notices import logger
from jdelta.store.kv import DEFAULT_TIMEOUT, Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream
from jdelta.sync import arguments
from jdelta.sync.prefetch import Prefetch
from jdelta.sync.reader import Prefetched, Reader
from jdelta.sync.report import SyncReport
from jdelta.weights.params import Like, Params


class _Served(NamedTuple):
    """A checked version and its weights. They change together, in one assignment."""

    head: Head
    commit: Commit
    params: Params
    tree: PyTree


class _Found(NamedTuple):
    """The version that a sync moves to."""

    head: Head
    target: Commit
    waited: float  # Seconds, for it to exist.


class Subscriber:
    """Holds one version of a stream's weights, and moves to others bit for bit.

    Use it in a `with` block, or `close` it, to end a `prefetch` that is still waiting.

    Args:
        url: The stream, or a list of its relays to try in turn.
        like: A tree of arrays or `ShapeDtypeStruct`s that gives the structure and shardings of
            `params`. By default that is a flat dict on the default device. Arrays that hold a
            recent version save its download, and leaves that the stream lacks keep their values.
        convert: A JAX function from the stream's flat dict of tensors to `params`.
        donate: Patch in place. Any `sync`, even a failed one, invalidates earlier `params`.
        adopt: Take over the arrays in `like`, which then must not be used again.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
        store_timeout: Seconds for which a store or relay that is silent or busy is tried.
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
        self._convert = convert
        self._donate = donate
        self._adopt = adopt
        self._backend = choice.resolve(backend)
        self._hosts = Processes(self._like.leaves.values() if self._like else ())
        self._stream = Stream(Store(url, store_timeout))
        self._params: Params | None = None  # Until the stream's tensors are known.
        self._served: _Served | None = None
        self._prefetch: Prefetch | None = None  # The latest that was asked for.
        self._prefetched: Prefetched | None = None
        self._bytes_reported = 0
        self._closed = False
        self._syncing = threading.Lock()  # For all of a sync, with any wait for its version.
        self._using_weights = threading.Lock()  # To patch them, or to stage against them.
        self._asking = threading.Lock()  # For `_prefetch`. It is never held for long.

    @property
    def params(self) -> PyTree:
        """The weights at `version`."""
        served = self._served
        if served is None:
            raise UsageError("the subscriber holds no verified version; call sync() first")
        return served.tree

    @property
    def version(self) -> int | None:
        """None until a sync succeeds, and if altered weights could not be healed."""
        served = self._served
        return served.commit.version if served else None

    @property
    def plan(self) -> Plan:
        """How each leaf follows from the stream. Print it."""
        params = self._served.params if self._served else self._params
        if params is None:
            raise UsageError("the plan depends on the stream's tensors; call sync() first")
        return params.plan

    def prefetch(self, version: int | None = None) -> Future[int | None]:
        """Starts to download `version`, or the newest, and to stage it on the devices.

        It returns at once. `params` stays usable, and the next `sync` only patches and verifies.
        The future gives the version that was fetched. That is None if there was nothing to do, as
        before the first sync, which streams. A failure is not lost if nobody looks: `sync` fetches
        for itself.
        """
        version = arguments.optional_int("version", version, least=0)
        with self._asking:
            self._check_open()
            if self._served is None:
                nothing: Future[int | None] = Future()
                nothing.set_result(None)
                return nothing
            running = self._prefetch
            if running and running.serves(version):
                return running.future
            if running:
                running.is_stopped = True
            self._prefetch = Prefetch(self._stream, version, self._fetch)
            return self._prefetch.future

    def sync(self, version: int | None = None, timeout: float | None = None) -> SyncReport:
        """Moves to the newest version, or to exactly `version`, and checks every live weight.

        Waits up to `timeout` seconds, or forever, for that version to be published. After an
        error or an interrupt, `params` is whole at `version`. If `params` spans hosts, all of them
        must call this, and they all move or all stay.
        """
        started = time.perf_counter()
        version = arguments.optional_int("version", version, least=0)
        store = self._stream.store
        with self._syncing:
            self._check_open()
            self._finish_prefetch()
            bytes_before = store.bytes_read
            waited = 0.0
            for attempt in itertools.count(1):
                found = None
                try:
                    found = self._find(version, timeout)
                    waited += found.waited
                    with self._using_weights:
                        digest = self._move(found.head, found.target)
                    break
                except FormatError as error:
                    if not self._can_retry(attempt, found.head if found else None):
                        raise
                    logger.warning("%s; trying again from %s", error, store)
            assert found is not None
            bytes_prefetched = bytes_before - self._bytes_reported
            self._bytes_reported = store.bytes_read
            return SyncReport(
                version=found.target.version,
                step=found.target.step,
                metadata=found.target.metadata,
                digest=digest,
                bytes_read=self._bytes_reported - bytes_before,
                bytes_prefetched=bytes_prefetched,
                paused=time.perf_counter() - started - waited,
            )

    def close(self) -> None:
        """Ends any prefetch, and frees what it staged. `params` stays usable.

        A `sync` that is waiting on another thread raises a `UsageError`, as do later calls.
        """
        with self._asking:
            self._closed = True
            running = self._prefetch
        if running:
            running.is_stopped = True
            running.future.ended.wait()
        with self._using_weights:
            self._prefetched = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("the subscriber is closed")

    def _fetch(self, prefetch: Prefetch, head: Head) -> int | None:
        """Runs on a prefetch's thread, once its version exists."""
        version = head.newest if prefetch.version is None else prefetch.version
        with self._using_weights:
            served = self._served
            if prefetch.is_stopped or served is None or served.head.id != head.id:
                return None
            if self._prefetched and self._prefetched.target.version == version:
                return version
            self._prefetched = None
            if version == served.commit.version:
                return None
            target = self._stream.version(head.id, version)
            if target.tensors == served.params.tensors:
                reader = Reader(self._stream, head, target, served.params.replica)
                self._prefetched = reader.prefetch(served.commit)
            return version if self._prefetched else None

    def _finish_prefetch(self) -> None:
        """Waits for a download that has begun, but not for a version that has yet to appear."""
        with self._asking:
            running = self._prefetch
        if running:
            if running.version is None:
                running.future.ended.wait()
            running.is_stopped = True
        with self._using_weights:
            pass

    def _find(self, version: int | None, timeout: float | None) -> _Found:
        """The version that all hosts will move to."""
        served = self._served
        prefetched = self._prefetched
        known = [(served.head, served.commit)] if served else []
        known += [(prefetched.head, prefetched.target)] if prefetched else []
        waited = 0.0
        with self._hosts.together():
            head = prefetched.head if prefetched and prefetched.target.version == version else None
            if head is None or not self._stream.is_still(head):
                head, waited = self._wait(version or 0, timeout)
        if version is None:
            version = int(self._hosts.gather(np.array([head.newest])).min())
        with self._hosts.together():
            commits = (commit for seen, commit in known if seen.id == head.id)
            target = next((commit for commit in commits if commit.version == version), None)
            if target is None:
                head = self._stream.reach(head, version)
                target = self._stream.version(head.id, version)
        if self._hosts.differ(target.id):
            raise ConflictError("the hosts see different streams or asked for different versions")
        return _Found(head, target, waited)

    def _wait(self, version: int, timeout: float | None) -> tuple[Head, float]:
        """The head once `version` exists, and the seconds for which it did not."""
        head = self._stream.latest()
        if head and head.newest >= version:
            return head, 0.0
        started = time.perf_counter()
        try:
            head = self._stream.wait(version, timeout, give_up=lambda: self._closed)
        except WaitError:
            self._check_open()
            raise
        return head, time.perf_counter() - started

    def _can_retry(self, attempt: int, head: Head | None) -> bool:
        """Whether retention overtook the last attempt, or another may get what it lacked."""
        store = self._stream.store
        with self._hosts.together():
            now = self._stream.head() if head else None
            overtaken = bool(head and now and now.oldest > head.oldest)
            # A relay has been told of the damage, and will now fetch those bytes again.
            again = overtaken or store.fail_over(attempt) or (store.is_relay and attempt == 1)
        return self._hosts.any(again)

    def _move(self, head: Head, target: Commit) -> str:
        """Serves `target` and returns its live digest; or raises, and serves what it did before."""
        prefetched = self._prefetched
        self._prefetched = None
        params = self._params_for(head, target)
        replica = params.replica
        previous = self._served if self._served and self._served.params is params else None
        held = previous.commit if previous and previous.head.id == head.id else None
        try:
            with self._hosts.together():
                if previous is None or params.has_lost_leaves():
                    held = None
                    params.reopen()
                else:
                    replica.begin()
            reader = Reader(self._stream, head, target, replica)
            measured = reader.load(held, prefetched, meanwhile=params.join)
            digest = replica.digest(measured, target)
            self._served = _Served(head, target, params, params.assemble(target))
        except BaseException as error:
            if previous:
                self._go_back(previous, is_collective=isinstance(error, Exception))
            raise
        self._params = params
        replica.keep(target)
        return digest

    def _params_for(self, head: Head, target: Commit) -> Params:
        """The params so far, or new ones if this is the first sync or the stream was replaced."""
        params = self._served.params if self._served else self._params
        if params and params.tensors == target.tensors:
            return params
        if self._like and not self._convert:
            self._like = self._like.named_as(target.tensors)
        with self._hosts.together():
            new = Params(
                target.tensors,
                convert=self._convert,
                like=self._like,
                hosts=self._hosts,
                backend=self._backend,
                donate=self._donate,
            )
        if params is None:
            self._start(new, head, target)
        return new

    def _start(self, params: Params, head: Head, target: Commit) -> None:
        """Begins with the arrays in `like`, if they hold a version that is worth starting from."""
        held = None
        if self._like and params.start_from(self._like.values, adopt=self._adopt):
            held = Reader(self._stream, head, target, params.replica).recognise()
            if not self._adopt:
                params.part_from_caller(keep=held is not None)
        self._served = _Served(head, held, params, params.assemble(held)) if held else None
        self._params = params
        self._like = self._like._replace(values=params.own) if self._like else None

    def _go_back(self, previous: _Served, is_collective: bool) -> None:
        """Undoes a failed sync, and goes on serving the previous version only if it is whole."""
        self._served = None
        head, commit, params, _ = previous
        if not is_collective and self._hosts.count > 1:
            params.replica.undo()
            return  # The other hosts are elsewhere, and checking needs them.
        try:
            with self._hosts.together():
                params.replica.undo()
            Reader(self._stream, head, commit, params.replica).check()
            self._served = previous._replace(tree=params.assemble(commit))
        except Exception as error:  # It must not hide the one that ended the sync.
            logger.warning("%s, so no weights will be served until a sync succeeds", error)
