"""The records through which a trainer and its workers talk, under `work/` in a run's store.

work/run                     The current session. Each start of a trainer is a new one.
work/SESSION/trainer         Rewritten by the trainer every second, for as long as it trains.
work/SESSION/devices/NAME    A worker's devices and kernels, in words. It precedes its first beat.
work/SESSION/beats/NAME      Rewritten by a worker every second, for as long as it lives.
work/SESSION/pulses/NAME     Rewritten by a worker with a beat, if its sampler has moved on.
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
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct

from jdelta import threads
from jdelta.errors import ConflictError, FormatError, StoreError, UsageError
from jdelta.format import envelope
from jdelta.models.lora import Lora
from jdelta.rl.workers.orders import Answer, Order
from jdelta.store.kv import DEFAULT_TIMEOUT, Store

T = TypeVar("T")

BEAT_SECONDS = 1.0
PROTOCOL = 3  # Of orders and results, which last only as long as a session.
_RUN = "work/run"
_RECORD = re.compile(
    r"work/[0-9a-f]{32}/(trainer|(devices|beats|pulses|orders|results|turns)/[^/]+)"
)


class Run(Struct, frozen=True):
    """All that a worker needs to know. It reads no model but the streams."""

    session: str
    hf_config: dict[str, Any]
    dtype: str
    mesh: tuple[int, int]
    drafter: Literal["ngram", "eagle"] | None
    drafter_config: dict[str, Any]
    train_drafter: bool
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    eos_token_ids: list[int]
    seed: int
    ended: bool = False
    store_timeout: float = DEFAULT_TIMEOUT
    adapter: Lora | None = None  # With one, the stream has only adapters,
    base_version: int = 0  # and this version of the base's stream has the rest.
    protocol: int = 1


class Shelf(NamedTuple):
    """Where one side leaves numbered records for the other, and the type of their messages."""

    name: str
    kind: Any


ORDERS = Shelf("orders", Order)
RESULTS = Shelf("results", Answer)


class Board:
    def __init__(self, url: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.stream_url = _join(url, "stream")
        self.base_url = _join(url, "base-stream")
        self.drafter_url = _join(url, "drafter-stream")
        self.url, self.session = url, ""
        self._store = Store(url, timeout)
        self._store.check_writable()

    def read_run(self) -> Run | None:
        return self._load(_RUN, Run)

    def check_free(self) -> None:
        """Raises if a trainer is at work here, or if the records' place is somebody else's."""
        try:
            run = self.read_run()
        except FormatError as error:
            raise UsageError(f"{error}; move it away, or choose another folder or url") from None
        key = f"work/{run.session}/trainer" if run and not run.ended else None
        if key is None or (beat := self._load(key, int)) is None:
            return
        for _ in range(3):  # A trainer that was killed leaves its last beat behind.
            time.sleep(BEAT_SECONDS)
            if self._load(key, int) not in (beat, None):
                raise ConflictError(f"another run is going on in {self.url}; choose another place")

    @contextlib.contextmanager
    def held(self, run: Run) -> Iterator[None]:
        """Replaces whatever session there was, and shows other trainers that this one is live."""
        self.clear()
        self.session = run.session
        key, over = f"work/{run.session}/trainer", threading.Event()

        def beat() -> None:
            counts = itertools.count(1)
            while not over.wait(BEAT_SECONDS):
                with contextlib.suppress(StoreError):  # The trainer's own requests will report it.
                    self._store.write(key, envelope.dump(next(counts)))
            with contextlib.suppress(StoreError):
                self._store.delete(key)

        self._store.write(key, envelope.dump(0))
        self.write_run(run)
        thread = threading.Thread(target=beat, name="jdelta-beat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(BEAT_SECONDS)

    def check_held(self) -> None:
        """Raises if another trainer has begun a session, as it may if this one seemed dead."""
        run = self.read_run()
        if run and run.session != self.session:
            raise ConflictError(f"another run has taken over {self.url} and its workers")

    def write_run(self, run: Run) -> None:
        self._store.write(_RUN, envelope.dump(run))

    def clear(self) -> None:
        """Deletes the records of all sessions, and nothing else that is under `work/`."""
        # A session's id begins with the time, whose first digits are zeros until 2106.
        found = self._store.list("work/00")
        others = [key for key in found if not _RECORD.fullmatch(key)]
        for session in {key.split("/")[1] for key in found if _RECORD.fullmatch(key)}:
            self._store.delete(f"work/{session}", sparing=others)

    def write_devices(self, worker: str, description: str) -> None:
        self._store.write(self._key("devices", worker), envelope.dump(description))

    def read_devices(self, worker: str) -> str | None:
        return self._load(self._key("devices", worker), str)

    def beat(self, worker: str, count: int) -> None:
        self._store.write(self._key("beats", worker), envelope.dump(count))

    def beats(self) -> dict[str, int | None]:
        prefix = self._key("beats", "")
        keys = self._store.list(prefix)
        counts = threads.transfer(lambda key: self._load(key, int), keys)
        return {key.removeprefix(prefix): count for key, count in zip(keys, counts, strict=True)}

    def write_pulse(self, worker: str, pulse: int) -> None:
        self._store.write(self._key("pulses", worker), envelope.dump(pulse))

    def read_pulse(self, worker: str) -> int | None:
        return self._load(self._key("pulses", worker), int)

    def forget(self, worker: str) -> None:
        self._store.delete(self._key("beats", worker))

    def post(self, shelf: Shelf, worker: str, number: int, messages: Sequence[Any]) -> None:
        self._store.write(self._numbered(shelf, worker, number), envelope.dump(messages))

    def look(self, shelf: Shelf, worker: str, number: int) -> list[Any] | None:
        return self._load(self._numbered(shelf, worker, number), list[shelf.kind])  # type: ignore[name-defined]

    def discard(self, shelf: Shelf, worker: str, before: int) -> None:
        self._store.delete(self._numbered(shelf, worker, 0), self._numbered(shelf, worker, before))

    def claim_turn(self, worker: str, version: int) -> bool:
        """Whether this worker is the first to be idle at `version`."""
        key = self._key("turns", f"{version:012d}")
        if won := self._store.create(key, worker.encode()):
            self._store.delete(self._key("turns", ""), key)
        return won

    def _numbered(self, shelf: Shelf, worker: str, number: int) -> str:
        return self._key(shelf.name, f"{worker}.{number:012d}")

    def _key(self, shelf: str, name: str) -> str:
        return f"work/{self.session}/{shelf}/{name}"

    def _load(self, key: str, kind: type[T]) -> T | None:
        data = self._store.read(key)
        return None if data is None else envelope.load(data, kind, f"{key} in {self._store}")


def _join(url: str, name: str) -> str:
    return f"{url.rstrip('/')}/{name}" if "://" in url else os.path.join(url, name)
