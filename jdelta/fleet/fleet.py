"""`Fleet`, which moves a set of vLLM servers along a stream."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jdelta import notices
from jdelta.errors import DigestError, FormatError, StoreError, UsageError, WaitError
from jdelta.fleet.report import ServerReport
from jdelta.fleet.server import Server, Settings, Target, UpdateLimiter
from jdelta.format.head import Head
from jdelta.format.manifest import ADAPTER_KEY, Commit
from jdelta.store import specs
from jdelta.store.kv import Store
from jdelta.store.polling import Poll
from jdelta.store.stream import Stream
from jdelta.sync import arguments
from jdelta.sync.steps import StepFinder

if TYPE_CHECKING:
    from jdelta.fleet.adapters import Checkouts

T = TypeVar("T")
Url = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str | os.PathLike[str]]

CHECK_SECONDS = 1.0  # Between looks at a server that is current, and after a first failure.
_MOST_DOWN_SECONDS = 4.0  # Between attempts to reach a server, which cost it nothing.
_MOST_FAILED_SECONDS = 60.0  # Between other attempts, which may pause it or download a model.
_CLOSING_SECONDS = 6.0  # A connection that is being opened cannot be cut, and fails within 5 s.


class Fleet:
    """Keeps vLLM servers on the versions of a stream, while they go on serving.

    Each server reads the stream itself. It downloads a version while it serves, pauses with its
    requests held, patches its weights, and resumes. Its live digest is then compared with the
    stream's. A server that fails holds up no other. If the stream is an adapter's, each version is
    checked out to a folder instead, and loaded through vLLM's route for adapters.

    Args:
        url: The stream, or a list of its relays. The servers must be able to read it too.
        servers: Their URLs. A key for them is taken from `VLLM_API_KEY`.
        at_once: How many may be paused together. By default a quarter of them, or one.
        keep_cache: Go on using the keys and values that the old weights computed. By default they
            are dropped, and running requests are computed again.
        strict: Refuse a stream if it and the model both have tensors left over.
        scratch: Patterns for the names of tensors that the model makes as it runs, from no weights.
        adapter_dir: For an adapter's stream, a folder that the servers see at the same path.
        adapter_name: The `model` by which requests ask for the adapter.
        timeout: Seconds that a server may take to download a version, and again to update.
    """

    def __init__(
        self,
        url: Url,
        servers: Sequence[str],
        *,
        at_once: int | None = None,
        keep_cache: bool = False,
        strict: bool = True,
        scratch: Sequence[str] = (),
        adapter_dir: str | os.PathLike[str] | None = None,
        adapter_name: str = "policy",
        timeout: float = 600.0,
    ) -> None:
        if isinstance(servers, str) or not servers:
            raise UsageError("servers must be a list of one or more URLs, like http://host:8000")
        if not (isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX):
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
        at_once = arguments.optional_int("at_once", at_once, least=1) or max(len(servers) // 4, 1)
        patterns = (scratch,) if isinstance(scratch, str) else tuple(scratch)
        settings = Settings(_for_servers(url), strict, patterns, keep_cache, adapter_name, timeout)
        limiter = UpdateLimiter(at_once)
        self._servers = [Server(server, settings, limiter) for server in servers]
        names = [report.url for report in self.reports]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise UsageError(f"each server is named once, and not {notices.listing(repeated)}")
        self._stream = Stream(Store(settings.url))
        self._steps = StepFinder(self._stream)
        self._adapter_dir = adapter_dir
        self._checkouts: Checkouts | None = None
        self._target: Target | None = None
        self._news = threading.Condition()  # Of a new target, or of the end of `follow`.
        self._busy = threading.Lock()  # For all of a `sync` or a `follow`.
        self._is_closed = False

    @property
    def reports(self) -> list[ServerReport]:
        """Each server as it was last seen, in the order given. Any thread may read it."""
        return [server.report for server in self._servers]

    @property
    def version(self) -> int | None:
        """The version that the servers are being moved to, or None before there is any."""
        return self._target.version if self._target else None

    def sync(
        self, version: int | None = None, timeout: float | None = None, *, step: int | None = None
    ) -> list[ServerReport]:
        """Moves every server to a version, and returns their reports.

        That is exactly `version`, or the newest with the label `step`, or else the newest of all.
        Waits up to `timeout` seconds, or forever, for it to be published. Each server gets one
        attempt. One that fails raises nothing: its report has an `error`, and the others have the
        version's digest.
        """
        version, step = arguments.version_or_step(version, step)
        with self._running() as has_ended:
            target = self._target = self._target_of(*self._find(version, step, timeout))
            for thread in self._on_each_server(lambda x: x.move(target, has_ended)):
                thread.join()
            self._check_open()
            self._prune()
            return self.reports

    def follow(self, on_update: Callable[[ServerReport], object] = lambda report: None) -> None:
        """Keeps every server on the newest version, until an interrupt or another thread's `close`.

        One that restarts catches up at once, and one that fails is tried again, less and less
        often. `on_update` is given a server's report each time that it reaches a version, on a
        thread of that server's own.
        """
        with self._running() as has_ended:
            self._target = None
            self._on_each_server(lambda server: self._keep_current(server, has_ended, on_update))
            self._watch_stream()

    def close(self) -> None:
        """Ends any `sync` or `follow`. A server that has begun an update finishes it by itself."""
        with self._news:
            self._is_closed = True
            self._news.notify_all()
        for server in self._servers:
            server.close()
        if self._checkouts:
            self._checkouts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _running(self) -> Iterator[Callable[[], bool]]:
        """Holds the fleet for one call. Yields what tells that call's threads that it is over."""
        self._check_open()
        if not self._busy.acquire(blocking=False):
            raise UsageError("the fleet is in a sync or a follow already, on another thread")
        has_left = threading.Event()
        try:
            yield lambda: has_left.is_set() or self._is_closed
        finally:
            with self._news:
                has_left.set()
                self._news.notify_all()
            self._busy.release()

    def _check_open(self) -> None:
        if self._is_closed:
            raise UsageError("the fleet is closed")

    def _on_each_server(self, work: Callable[[Server], object]) -> list[threading.Thread]:
        """Runs `work` on a daemon thread for each server, as no server depends on its thread."""
        threads = [
            threading.Thread(target=work, args=[server], name="jdelta-fleet", daemon=True)
            for server in self._servers
        ]
        for thread in threads:
            thread.start()
        return threads

    def _keep_current(
        self,
        server: Server,
        has_ended: Callable[[], bool],
        on_update: Callable[[ServerReport], object],
    ) -> None:
        with self._news:
            self._news.wait_for(lambda: self._target or has_ended())
        delay, told = CHECK_SECONDS, None
        while not has_ended() and (target := self._target):
            was_down = server.report.state == "down"
            report = server.move(target, has_ended)
            if report.state in ("down", "failed"):
                is_down = report.state == "down"
                delay = delay if is_down == was_down else CHECK_SECONDS
                with self._news:  # A new version does not cut this short, or it would not back off.
                    self._news.wait_for(has_ended, delay)
                delay = min(2 * delay, _MOST_DOWN_SECONDS if is_down else _MOST_FAILED_SECONDS)
                continue
            delay = CHECK_SECONDS
            if report.digest == target.digest and told != (target, report.updates):
                told = (target, report.updates)
                try:
                    on_update(report)
                except Exception:  # The server must not fall behind for it.
                    notices.logger.exception("on_update failed for %s", report.url)
            with self._news:
                self._news.wait_for(lambda: has_ended() or self._target is not target, delay)

    def _watch_stream(self) -> None:
        """Makes each newest version the target, until the fleet is closed."""
        seen: Head | None = None
        warnings, delay = notices.Once(), CHECK_SECONDS
        while not self._is_closed:
            try:
                head = self._await_news(seen)
                target = self._target_of(head, self._stream.version(head.id, head.newest))
            except WaitError:
                return
            except (StoreError, FormatError, DigestError, OSError) as error:
                if self._target is None:
                    raise
                warnings.warn(f"{error}; staying at version {self.version} for now", type(error))
                with self._news:
                    self._news.wait_for(lambda: self._is_closed, delay)
                delay = min(2 * delay, _MOST_FAILED_SECONDS)
                continue
            warnings.reset()
            seen, delay = head, CHECK_SECONDS
            self._set_target(target)

    def _set_target(self, target: Target) -> None:
        """Wakes the servers' threads to move to a version, and deletes adapters that none holds."""
        with self._news:
            self._target = target
            self._news.notify_all()
        self._prune()

    def _await_news(self, seen: Head | None) -> Head:
        """Waits until the newest version is not that of `seen`, as also in a new stream."""
        wait = notices.Wait(is_quiet=seen is not None)  # Only the wait for the first is news.
        poll = self._poll("a version", None, wait)
        while True:
            self._stream.store.go_back()
            head = self._stream.latest()
            if head and head.newest >= 0 and (seen is None or head[:2] != seen[:2]):
                return head
            poll.pause(head, head.newest + 1 if head else 0)

    def _find(
        self, version: int | None, step: int | None, timeout: float | None
    ) -> tuple[Head, Commit]:
        what = f"version {version or 0}" if step is None else f"a version with step {step}"
        poll = self._poll(what, timeout)
        self._stream.store.go_back()
        while True:
            head = self._stream.latest()
            if head and head.newest >= (version or 0):
                number = head.newest if step is None else self._steps.newest(head, step)
                if number is not None:
                    number = number if version is None else version
                    head = self._stream.reach(head, number)
                    return head, self._stream.version(head.id, number)
            detail = self._steps.describe(head) if head and head.newest >= 0 else ""
            poll.pause(head, head.newest + 1 if head else 0, detail)

    def _poll(self, what: str, timeout: float | None, wait: notices.Wait | None = None) -> Poll:
        store = self._stream.store
        return Poll(store, what, timeout, give_up=lambda: self._is_closed, within=wait, hold=1.0)

    def _target_of(self, head: Head, commit: Commit) -> Target:
        """Describes a version for the servers. An adapter's is checked out first."""
        target = Target(commit.version, commit.step, commit.digest, head.id)
        if ADAPTER_KEY not in commit.metadata:
            return target
        if self._adapter_dir is None:
            raise UsageError(
                f"{self._stream.store} holds a LoRA adapter, which vLLM loads from files; give "
                "--adapter-dir (adapter_dir in Python) a folder that the servers can read too"
            )
        if self._checkouts is None:
            from jdelta.fleet.adapters import Checkouts  # Only this decodes, and imports JAX.

            self._checkouts = Checkouts(self._adapter_dir)
        return target._replace(adapter_path=self._checkouts.check_out(self._stream, head, commit))

    def _prune(self) -> None:
        if self._checkouts:
            held = [server.adapter_path for server in self._servers if server.adapter_path]
            are_all_known = all(server.is_adapter_known for server in self._servers)
            self._checkouts.prune(held, are_all_known=are_all_known)


class PinnedFleet(Fleet):
    """Keeps vLLM servers on the version that a trainer names, whatever else its stream holds.

    They all update at once, since the trainer's next requests are waiting for them.
    """

    def __init__(
        self,
        url: Url,
        servers: Sequence[str],
        adapter_dir: os.PathLike[str] | None,
        store_timeout: float,
    ) -> None:
        super().__init__(url, servers, at_once=max(len(servers), 1), adapter_dir=adapter_dir)
        self._stream = Stream(Store(_for_servers(url), store_timeout))
        self.adapter_name = None if adapter_dir is None else "policy"
        self._pinned: int | None = None
        self._threads: set[threading.Thread] = set()  # Those of `in_thread` that are running.
        for server in self._servers:
            server.consequence = "; it gets no episodes until it is back"

    @property
    def servers(self) -> list[Server]:
        return self._servers

    def pin(self, version: int) -> None:
        """Has `follow` move the servers to a version, and keep them there. It does not block."""
        with self._news:
            self._pinned = version
            self._news.notify_all()

    def follow(self, on_update: Callable[[ServerReport], object] = lambda report: None) -> None:
        """Keeps every server on the pinned version until `close`, and leaves no thread behind."""
        threads: list[threading.Thread] = []
        try:
            with self._running() as has_ended:
                threads = self._on_each_server(
                    lambda server: self._keep_current(server, has_ended, on_update)
                )
                while self._await_pin():
                    self._set_target(self._target_of(*self._find(self._pinned, None, None)))
        finally:
            self.close()
            for thread in threads:
                thread.join()

    async def in_thread(self, call: Callable[[], T]) -> T:
        """Makes a call that blocks until `close` at the latest, for an event loop.

        An executor would not do, since Python waits for its threads at exit.
        """
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

        thread = threading.Thread(target=run, name="jdelta-fleet", daemon=True)
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}
        thread.start()
        return await asyncio.wrap_future(result)

    def shut_down(self) -> None:
        """Closes the fleet, and waits for the calls of `in_thread` to end."""
        self.close()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _await_pin(self) -> bool:
        """Waits for a version that is not yet the target. Returns False if the fleet is closed."""
        with self._news:
            self._news.wait_for(lambda: self._is_closed or self._pinned != self.version)
        return not self._is_closed


def _for_servers(url: Url) -> Any:
    """Returns the stream's URL as JSON for the servers, with any path made absolute."""
    if isinstance(url, list | tuple):
        return [_for_servers(each) for each in url]
    if isinstance(url, Mapping):
        return dict(url)
    if not isinstance(url, str | os.PathLike):
        raise UsageError(f"servers need a path, a URL or a spec's dict, not a {type(url).__name__}")
    spec = specs.make(url)
    return os.path.normpath(spec["path"]) if spec["driver"] == "file" else os.fspath(url)
