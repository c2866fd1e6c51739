"""The records through which a trainer and its workers talk, under `work/` in a run's store.

    work/run                   The current session. Each start of a trainer is a new one.
    work/SESSION/beats/NAME    Rewritten by a worker every second, for as long as it lives.
    work/SESSION/orders/NAME   Written by the trainer, and deleted by the worker that takes it.
    work/SESSION/results/NAME  Written by that worker, and deleted by the trainer.
    work/SESSION/turns/N       Created by the worker that trains the drafter after a step.

A worker gets its next order only when its last result has been taken, so no write is ever lost.
"""

import os
from typing import Any, Literal, TypeVar

from msgspec import Struct

from jdelta.format import envelope
from jdelta.store.kv import Store
from jdelta.sync.report import SyncReport

T = TypeVar("T")

BEAT_SECONDS = 1.0
_RUN = "work/run"


class Run(Struct, frozen=True):
    """All that a worker needs to know. It reads no model but the stream."""

    session: str
    hf_config: dict[str, Any]
    dtype: str
    mesh: tuple[int, int]
    drafter: Literal["ngram", "eagle"] | None
    drafter_config: dict[str, Any]
    train_drafter: bool
    n: int
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    eos_token_ids: list[int]
    seed: int
    ended: bool = False


class Order(Struct, frozen=True):
    position: int  # Of the step's first prompt, in the whole run.
    version: int
    prompts: dict[int, list[int]]  # By request id.


class Sample(Struct, frozen=True, array_like=True):
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    steps: int


class Seconds(Struct):
    """How a worker has spent its time."""

    busy: float = 0.0
    training: float = 0.0
    idle: float = 0.0


class Result(Struct, frozen=True):
    groups: dict[int, list[Sample]]  # By request id.
    sync: SyncReport  # Of the weights that made them.
    drafter_version: int | None
    seconds: Seconds  # Since the worker's result before.


class Board:
    def __init__(self, url: str) -> None:
        self.stream_url, self.drafter_url = (
            _join(url, name) for name in ("stream", "drafter-stream")
        )
        self.url, self.session = url, ""
        self._store = Store(url)
        self._store.check_writable()

    def read_run(self) -> Run | None:
        return self._load(_RUN, Run)

    def begin(self, run: Run) -> None:
        """Replaces whatever session there was."""
        self.clear()
        self.session = run.session
        self.write_run(run)

    def write_run(self, run: Run) -> None:
        self._store.write(_RUN, envelope.dump(run))

    def clear(self) -> None:
        """Deletes the records of all sessions, whose ids are hex digits."""
        self._store.delete("work/0", "work/g")

    def beat(self, worker: str, count: int) -> None:
        self._store.write(self._key("beats", worker), envelope.dump(count))

    def beats(self) -> dict[str, int | None]:
        prefix = self._key("beats", "")
        return {key.removeprefix(prefix): self._load(key, int) for key in self._store.list(prefix)}

    def forget(self, worker: str) -> None:
        self._store.delete(self._key("beats", worker))

    def put(self, worker: str, record: Order | Result) -> None:
        self._store.write(self._slot(worker, type(record)), envelope.dump(record))

    def take(self, worker: str, kind: type[T]) -> T | None:
        key = self._slot(worker, kind)
        if (record := self._load(key, kind)) is not None:
            self._store.delete(key)
        return record

    def claim_turn(self, worker: str, position: int) -> bool:
        """Whether this worker is the first to be idle after the step at `position`."""
        key = self._key("turns", f"{position:012d}")
        if won := self._store.create(key, worker.encode()):
            self._store.delete(self._key("turns", ""), key)
        return won

    def _slot(self, worker: str, kind: type) -> str:
        return self._key("orders" if kind is Order else "results", worker)

    def _key(self, shelf: str, name: str) -> str:
        return f"work/{self.session}/{shelf}/{name}"

    def _load(self, key: str, kind: type[T]) -> T | None:
        data = self._store.read(key)
        return None if data is None else envelope.load(data, kind, f"{key} in {self._store}")


def _join(url: str, name: str) -> str:
    return f"{url.rstrip('/')}/{name}" if "://" in url else os.path.join(url, name)
