"""`Server`, which brings one vLLM server to one version."""

import contextlib
import dataclasses
import pathlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jdelta import notices
from jdelta.fleet.client import Client, DownError, ServerError
from jdelta.fleet.report import ServerReport, State
from jdelta.vllm.protocol import Status, stream_name

TURN_SECONDS = 15.0  # An update that takes longer may never end, so the next server goes ahead.
_APPEAR_SECONDS = 2.0  # That a paused server may wait for a version which the fleet has seen.
_FIRST_POLL_SECONDS = 0.01  # Between looks at a staging. They double.
_MOST_POLL_SECONDS = 0.25
_LAPSE = "lapse"  # The topic of every warning that a server was lost, so that one loss gives one.
_ASLEEP = "it is asleep, and can be updated once its weights are awake"
_ASLEEP_OR_PAUSED = "it is asleep or paused, and can load an adapter once it has resumed"


class Target(NamedTuple):
    """A version that servers should hold."""

    version: int
    step: int | None
    digest: str
    stream_id: str
    adapter_path: str | None = None  # Its checkout, if the stream is an adapter's.

    def is_held(self, held: Status | str | None) -> bool:
        """Returns whether this is the version in a server's status, or in its adapter's folder."""
        if isinstance(held, Status):
            return held.holds(self.version, self.digest)
        return held is not None and held == self.adapter_path


class Settings(NamedTuple):
    """The settings that all the servers of a fleet share."""

    url: str | dict[str, Any] | list[str]
    strict: bool
    scratch: tuple[str, ...]
    keep_cache: bool
    adapter_name: str
    timeout: float


class UpdateLimiter:
    """A semaphore that lets a few servers update at a time."""

    def __init__(self, count: int) -> None:
        self._free = threading.Semaphore(count)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Waits for a turn. It ends with the block, or after `TURN_SECONDS` if that is sooner."""
        has_ended = threading.Event()

        def give_back() -> None:
            has_ended.wait(TURN_SECONDS)
            self._free.release()

        self._free.acquire()
        threading.Thread(target=give_back, name="jdelta-turn", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()


class Server:
    """Updates one of a fleet's servers, and records its state.

    Any thread may read its attributes, and call `look` and `fail`.

    Attributes:
        confirmed: The version that all its engines were last found to hold, if it still may.
        lapses: How often it was out of reach, or had weights that this fleet did not give it.
            What it samples between two looks is of the fleet's versions if this stays the same.
        refusals: How many attempts in a row it has answered and failed.
        consequence: Ends each warning, with what a failure means for the fleet's owner.
    """

    def __init__(self, url: str, settings: Settings, limiter: UpdateLimiter) -> None:
        self.client = Client(url, settings.timeout)
        self._settings = settings
        self._limiter = limiter
        self._given: list[Target] = []  # The last that was confirmed, and those sent since.
        self._refused: tuple[str, str] | None = None  # The id of a stream, and why.
        self._warnings = notices.Once()
        self._moving = threading.Lock()  # A call that was interrupted may still be running.
        self._recording = threading.RLock()
        self._is_closed = False
        self.report = ServerReport(self.client.name)
        self.confirmed: Target | None = None
        self.lapses = 0
        self.refusals = 0
        self.consequence = ""
        self.adapter_path: str | None = None  # As it was last seen.
        self.is_adapter_known = False

    def move(self, target: Target, is_stopped: Callable[[], bool]) -> ServerReport:
        """Makes one attempt to bring the server to `target`. A failure is told in the report."""
        with self._moving:
            failures = self.report.failures
            try:
                if target.adapter_path:
                    self._load_adapter(target, target.adapter_path, is_stopped)
                else:
                    self._update_weights(target, is_stopped)
            except Exception as error:  # Whatever it is, the other servers go on.
                self.fail(error)
            else:
                if self.report.error is None and self.report.failures == failures:
                    self.refusals = 0
                    self._warnings.reset()
            return self.report

    def look(self, seconds: float) -> Target | None:
        """Asks the server which of the versions that it was given it holds, even during a `move`.

        Returns None, and counts a lapse, if it holds none or does not answer within `seconds`.
        """
        given = self._given
        held: Status | str | None
        try:
            if any(target.adapter_path for target in given):
                held = self.client.adapter_path(self._settings.adapter_name, seconds)
            else:
                held = self.client.status(seconds)
        except ServerError as error:
            self.fail(DownError(str(error)))
            return None
        return self._recognise(held, given + self._given)

    def fail(self, error: Exception) -> None:
        """Records a failure and warns of it, unless it is the same trouble as before."""
        if self._is_closed:
            return
        message = str(error) if isinstance(error, ServerError) else notices.printable(repr(error))
        is_down = isinstance(error, DownError)
        with self._recording:
            self.confirmed = None
            self.lapses += is_down
            self.refusals = 0 if is_down else self.refusals + 1
            state = "down" if is_down else "failed"
            self._set(state=state, error=message, failures=self.report.failures + 1)
            self._warn(message, _LAPSE if is_down else None)

    def close(self) -> None:
        """Ends the calls in progress. The server finishes any update by itself."""
        self._is_closed = True
        self.client.close()

    def _recognise(self, held: Status | str | None, given: list[Target]) -> Target | None:
        """Returns the version in `given` that the server holds, or else counts a lapse."""
        target = next((target for target in given if target.is_held(held)), None)
        if target is None:
            with self._recording:
                if self.confirmed:
                    lost = f"it no longer holds version {self.confirmed.version}"
                    self._warn(f"{lost}, as after a restart or somebody else's update", _LAPSE)
                self.confirmed = None
                self.lapses += 1
        return target

    def _give(self, target: Target) -> None:
        """Notes a version that the server may hold from now on."""
        if target not in self._given:
            self._given = [*self._given, target]

    def _confirm(self, target: Target) -> None:
        self._given = [target]
        self.confirmed = target

    def _update_weights(self, target: Target, is_stopped: Callable[[], bool]) -> None:
        client, settings = self.client, self._settings
        status = client.status()
        self._see(status)
        self._recognise(status, self._given)
        is_ours = (status.stream, status.scratch) == (stream_name(settings.url), settings.scratch)
        is_held = is_ours and status.holds(target.version, target.digest)
        if status.is_asleep:
            self._set(state="asleep", error=None if is_held else _ASLEEP)
            return
        # With data parallelism a status is only the first engine's, so it does not do alone.
        if is_held and self.confirmed == target:
            self._set(state=_resting_state(status), error=None)
            return
        # Another attempt would pause it and drop its caches, to be refused again.
        if is_ours and status.is_refused and self._refused and self._refused[0] == target.stream_id:
            raise ServerError(self._refused[1])
        if not is_ours or status.version is None:
            options = {"strict": settings.strict, "scratch": settings.scratch}
            client.init({"url": settings.url, "prefetch": False, **options})
        elif not is_held:
            self._stage(target.version, is_stopped)
        info = {
            "version": target.version,
            "digest": target.digest,
            "keep_cache": settings.keep_cache,
            "timeout": _APPEAR_SECONDS,
        }
        self._set(state="waiting")
        with contextlib.nullcontext() if status.is_paused else self._limiter.take():
            if is_stopped():
                return
            self._set(state="updating")
            self._give(target)
            status = self._send_update(info, target)
        if not status.holds(target.version, target.digest):
            raise ServerError(
                f"after an update it has version {status.version} with digest {status.digest}, "
                f"and the stream's version {target.version} has {target.digest}"
            )
        if not is_held:
            self._count_update(status.paused_seconds, status.bytes_read)
        self._set(state=_resting_state(status), error=None)
        self._confirm(target)

    def _stage(self, version: int, is_stopped: Callable[[], bool]) -> None:
        """Has the server download what it can of a version while it serves, and waits for that."""
        self._set(state="staging")
        deadline = time.monotonic() + self._settings.timeout
        delay = _FIRST_POLL_SECONDS
        status = self.client.stage(version)
        while status.is_staging and not is_stopped():
            if time.monotonic() > deadline:
                raise ServerError(
                    f"it did not download version {version} within {self._settings.timeout:g} s; "
                    f"check that it can read {stream_name(self._settings.url)}"
                )
            time.sleep(delay)
            delay = min(2 * delay, _MOST_POLL_SECONDS)
            status = self.client.status()
        if status.staging_error:  # An update would wait for the same store, with requests held.
            raise ServerError(status.staging_error)

    def _send_update(self, info: dict[str, Any], target: Target) -> Status:
        try:
            status = self.client.update(info)
        except DownError:
            raise
        except ServerError as error:
            status = self.client.status()
            self._see(status)
            self._refused = (target.stream_id, str(error)) if status.is_refused else None
            if not status.is_damaged:
                raise
            raise ServerError(f"{error}. It serves nothing until an update succeeds") from None
        self._see(status)
        return status

    def _load_adapter(self, target: Target, path: str, is_stopped: Callable[[], bool]) -> None:
        name = self._settings.adapter_name
        held = self._find_adapter()
        self._recognise(held, self._given)
        if held != path:
            if self.client.is_sleeping():  # Loading writes to the device's memory.
                self._set(state="asleep", error=_ASLEEP_OR_PAUSED)
                return
            self._set(state="waiting")
            with self._limiter.take():  # The engine takes no step while it reads the files.
                if is_stopped():
                    return
                self._set(state="updating")
                self._give(target)
                started = time.perf_counter()
                self.client.load_adapter(name, path)
                paused = time.perf_counter() - started
            if self._find_adapter() != path:
                raise ServerError(f"it loaded {path}, and yet does not list it as {name!r}")
            self._count_update(paused, sum(x.stat().st_size for x in pathlib.Path(path).iterdir()))
        self._set(
            state="serving",
            error=None,
            version=target.version,
            step=target.step,
            digest=target.digest,
        )
        self._confirm(target)

    def _find_adapter(self) -> str | None:
        path = self.client.adapter_path(self._settings.adapter_name)
        if path != self.adapter_path:  # As after a restart.
            self._set(version=None, step=None, digest=None)
        self.adapter_path, self.is_adapter_known = path, True
        return path

    def _see(self, status: Status) -> None:
        if status.is_damaged or status.stream != stream_name(self._settings.url):
            status = Status()
        self._set(version=status.version, step=status.step, digest=status.digest)

    def _count_update(self, paused: float, bytes_read: int) -> None:
        report = self.report
        self._set(
            paused=paused,
            bytes_read=bytes_read,
            updates=report.updates + 1,
            total_paused=report.total_paused + paused,
            total_bytes_read=report.total_bytes_read + bytes_read,
        )

    def _warn(self, message: str, topic: str | None) -> None:
        self._warnings.warn(f"{self.report.url}: {message}{self.consequence}", topic)

    def _set(self, **changes: Any) -> None:
        with self._recording:
            self.report = dataclasses.replace(self.report, **changes)


def _resting_state(status: Status) -> State:
    return "paused" if status.is_paused else "serving"
