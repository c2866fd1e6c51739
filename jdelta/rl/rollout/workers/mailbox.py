"""The records through which a trainer and its workers talk, under `work/` in a run's store.

work/run                     The current session. Each start of a trainer is a new one.
work/SESSION/trainer         Rewritten by the trainer every second, for as long as it trains.
work/SESSION/devices/NAME    A worker's devices and kernels, in words. It precedes its heartbeat.
work/SESSION/beats/NAME      Rewritten by a worker every second, for as long as it lives.
work/SESSION/progress/NAME   Rewritten by a worker with a heartbeat, if its sampler has moved on.
work/SESSION/orders/NAME.N   The trainer's Nth record for a worker, which deletes those it has read.
work/SESSION/results/NAME.N  That worker's Nth for the trainer, which does the same.
work/SESSION/turns/N         Created by the worker that trains the drafter at a version.
"""

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from jdelta import threads
from jdelta.drafter.online import DrafterPlan
from jdelta.errors import ConflictError, FormatError, StoreError, UsageError
from jdelta.format import envelope
from jdelta.models.lora import Lora
from jdelta.rl.rollout.backend import RolloutConfig
from jdelta.rl.rollout.sampling_loop import Answer, Order
from jdelta.store import keys
from jdelta.store.kv import DEFAULT_TIMEOUT, Store

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
PROTOCOL = 6  # The version of orders and results, which last only as long as a session.
_SESSION = "work/run"
_RECORD = re.compile(
    r"work/[0-9a-f]{32}/(trainer|(devices|beats|pulses|progress|orders|results|turns)/[^/]+)"
)

_RECORD_BYTES = envelope.MAX_BYTES // 2
# A poll waits for this share of the silence so far, within the bounds below.
_POLL_SHARE = 0.1
_LEAST_POLL_SECONDS = 0.002
_MOST_POLL_SECONDS = 0.05
_CLOSING_SECONDS = 1.0
_DISCARDED_AT_ONCE = 16  # A request for each would make reading slower than writing.


class Job(Struct, frozen=True):
    """All that a worker needs to know. It reads no model but the streams."""

    hf_config: dict[str, Any]
    rollout: RolloutConfig
    eos_token_ids: list[int]
    drafter: DrafterPlan
    adapter: Lora | None  # With one, the stream has only adapters,
    base_version: int  # and this version of the base's stream has the rest.
    keeps_cache: bool = False  # Whether cached prefixes outlast a time with no episodes.


class Session(Struct, frozen=True):
    """One start of a trainer. Every release's record has the fields other than `job`."""

    session: str
    ended: bool = False
    protocol: int = 1
    job: Job | None = None  # None if its rollouts come from no workers.


class Direction(NamedTuple):
    """The folder where one side leaves numbered records, and the type of their messages."""

    name: str
    kind: Any


ORDERS = Direction("orders", Order)
RESULTS = Direction("results", Answer)


class Mailbox:
    """Reads and writes those records, and knows where the run's streams are."""

    def __init__(self, url: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.stream_url = _join(url, "stream")
        self.base_url = _join(url, "base-stream")
        self.unquantized_url = _join(url, "unquantized-stream")
        self.drafter_url = _join(url, "drafter-stream")
        self.url, self.session = url, ""
        self._store = Store(url, timeout)
        self._store.check_writable()

    def read_session(self) -> Session | None:
        return self._load(_SESSION, Session)

    def check_free(self) -> None:
        """Raises if a trainer is at work here, or if the records' place is somebody else's."""
        try:
            other = self.read_session()
        except FormatError as error:
            raise UsageError(f"{error}; move it away, or choose another folder or url") from None
        key = f"work/{other.session}/trainer" if other and not other.ended else None
        if key is None or (beat := self._load(key, int)) is None:
            return
        for _ in range(3):  # A trainer that was killed leaves its last beat behind.
            time.sleep(HEARTBEAT_SECONDS)
            if self._load(key, int) not in (beat, None):
                raise ConflictError(f"another run is going on in {self.url}; choose another place")

    @contextlib.contextmanager
    def held(self, job: Job | None) -> Iterator[None]:
        """Replaces whatever session there was, and shows other trainers that this one is live."""
        self.clear()
        self.session = keys.new_id()
        key, over = f"work/{self.session}/trainer", threading.Event()

        def beat() -> None:
            counts = itertools.count(1)
            while not over.wait(HEARTBEAT_SECONDS):
                with contextlib.suppress(StoreError):  # The trainer's own requests will report it.
                    self._store.write(key, envelope.dump(next(counts)))
            with contextlib.suppress(StoreError):
                self._store.delete(key)

        self._store.write(key, envelope.dump(0))
        self._store.write(_SESSION, envelope.dump(Session(self.session, False, PROTOCOL, job)))
        thread = threading.Thread(target=beat, name="jdelta-beat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(HEARTBEAT_SECONDS)

    def check_held(self) -> None:
        """Raises if another trainer has begun a session, as it may if this one seemed dead."""
        latest = self.read_session()
        if latest and latest.session != self.session:
            raise ConflictError(f"another run has taken over {self.url} and its workers")

    def end_session(self) -> None:
        """Tells the workers that the run is over."""
        self.check_held()
        self._store.write(_SESSION, envelope.dump(Session(self.session, True, PROTOCOL)))

    def clear(self) -> None:
        """Deletes the records of all sessions, and nothing else that is under `work/`."""
        # A session's id begins with the time, whose first digits are zeros until 2106.
        listed = self._store.list("work/00")
        others = [key for key in listed if not _RECORD.fullmatch(key)]
        for session in {key.split("/")[1] for key in listed if _RECORD.fullmatch(key)}:
            self._store.delete(f"work/{session}", sparing=others)

    def write_devices(self, worker: str, description: str) -> None:
        self._store.write(self._key("devices", worker), envelope.dump(description))

    def read_devices(self, worker: str) -> str | None:
        return self._load(self._key("devices", worker), str)

    def write_heartbeat(self, worker: str, count: int) -> None:
        self._store.write(self._key("beats", worker), envelope.dump(count))

    def heartbeats(self) -> dict[str, int | None]:
        prefix = self._key("beats", "")
        names = self._store.list(prefix)
        counts = threads.transfer(lambda key: self._load(key, int), names)
        return {key.removeprefix(prefix): count for key, count in zip(names, counts, strict=True)}

    def write_progress(self, worker: str, progress: int) -> None:
        self._store.write(self._key("progress", worker), envelope.dump(progress))

    def read_progress(self, worker: str) -> int | None:
        return self._load(self._key("progress", worker), int)

    def forget(self, worker: str) -> None:
        self._store.delete(self._key("beats", worker))

    def post(self, direction: Direction, worker: str, number: int, messages: Sequence[Any]) -> None:
        self._store.write(self._numbered(direction, worker, number), envelope.dump(messages))

    def fetch(self, direction: Direction, worker: str, number: int) -> list[Any] | None:
        return self._load(self._numbered(direction, worker, number), list[direction.kind])  # type: ignore[name-defined]

    def discard(self, direction: Direction, worker: str, before: int) -> None:
        self._store.delete(
            self._numbered(direction, worker, 0), self._numbered(direction, worker, before)
        )

    def claim_training(self, worker: str, version: int) -> bool:
        """Returns whether this worker is the first to be idle at `version`."""
        key = self._key("turns", f"{version:012d}")
        if won := self._store.create(key, worker.encode()):
            self._store.delete(self._key("turns", ""), key)
        return won

    def _numbered(self, direction: Direction, worker: str, number: int) -> str:
        return self._key(direction.name, f"{worker}.{number:012d}")

    def _key(self, folder: str, name: str) -> str:
        return f"work/{self.session}/{folder}/{name}"

    def _load(self, key: str, kind: type[T]) -> T | None:
        data = self._store.read(key)
        return None if data is None else envelope.load(data, kind, f"{key} in {self._store}")


def _join(url: str, name: str) -> str:
    return f"{url.rstrip('/')}/{name}" if "://" in url else os.path.join(url, name)


class Channel:
    """One end of the talk between a trainer and a worker. Messages arrive once, and in order.

    A thread writes while any are unsent, and another reads while this end listens. So the channel
    to a worker that has gone holds none.

    Args:
        sends: The direction that this end writes to.
        receives: The one that it reads.
        deliver: Gets each record's messages, or the error that ended a thread, on that thread.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        worker: str,
        *,
        sends: Direction,
        receives: Direction,
        deliver: Callable[[list[Any] | Exception], object],
    ) -> None:
        self._mailbox = mailbox
        self._worker = worker
        self._sends = sends
        self._receives = receives
        self._deliver = deliver
        self._written = 0  # Records.
        self._read = 0
        self._last_active = time.monotonic()
        self._lock = threading.Lock()  # Over the rest.
        self._unsent: list[Any] = []
        self._is_listening = False
        self._is_closed = False
        self._threads: dict[str, threading.Thread] = {}

    def send(self, messages: Sequence[Any]) -> None:
        """Queues messages. They arrive together, unless they are more than a record holds."""
        with self._lock:
            self._unsent += messages
            self._start("write", self._write_unsent, lambda: bool(self._unsent))

    def listen(self, is_wanted: bool) -> None:
        """Starts or stops polling the store."""
        with self._lock:
            self._is_listening = is_wanted
            self._start("read", self._poll, lambda: self._is_listening)

    def close(self) -> None:
        """Drops what is unsent. It waits a moment, so that no record lands after a clean-up."""
        with self._lock:
            self._is_closed = True
            running = list(self._threads.values())
        for thread in running:
            thread.join(_CLOSING_SECONDS)

    def _start(self, name: str, work: Callable[[], None], is_due: Callable[[], bool]) -> None:
        """Has one thread repeat `work` for as long as it is due. The caller holds the lock."""

        def goes_on() -> bool:
            with self._lock:
                if self._is_closed or not is_due():
                    del self._threads[name]
                    return False
                return True

        def repeat() -> None:
            try:
                while goes_on():
                    work()
            except Exception as error:  # It stays among the threads, so no other follows it.
                if not self._is_closed:
                    self._deliver(error)

        if name not in self._threads and is_due():
            self._threads[name] = threading.Thread(
                target=repeat, name="jdelta-channel", daemon=True
            )
            self._threads[name].start()

    def _write_unsent(self) -> None:
        with self._lock:
            messages, self._unsent = self._unsent, []
        for record in _records(messages):
            self._mailbox.post(self._sends, self._worker, self._written, record)
            self._written += 1
            self._last_active = time.monotonic()

    def _poll(self) -> None:
        messages = self._mailbox.fetch(self._receives, self._worker, self._read)
        if messages is None:
            delay = _POLL_SHARE * (time.monotonic() - self._last_active)
            time.sleep(min(max(delay, _LEAST_POLL_SECONDS), _MOST_POLL_SECONDS))
            return
        self._deliver(messages)
        self._last_active = time.monotonic()
        self._read += 1
        if not self._read % _DISCARDED_AT_ONCE:
            self._mailbox.discard(self._receives, self._worker, before=self._read)


def _records(messages: Sequence[Any]) -> Iterator[list[msgspec.Raw]]:
    record: list[msgspec.Raw] = []
    size = 0
    for encoded in map(msgspec.json.encode, messages):
        if record and size + len(encoded) > _RECORD_BYTES:
            yield record
            record = []
            size = 0
        record.append(msgspec.Raw(encoded))
        size += len(encoded)
    if record:
        yield record
