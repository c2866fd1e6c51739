"""The trainer's side: deals a step's prompts to live workers, and again if one of them dies."""

import dataclasses
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from jdelta.notices import logger
from jdelta.rl.workers.board import BEAT_SECONDS, Board, Order, Result, Run, Sample

_ORDER_TOKENS = 1 << 20  # Of completions, which keeps a result within the limit on records.
_PATIENCE_SECONDS = 60.0


class Rollouts(NamedTuple):
    groups: dict[int, list[Sample]]  # Exactly one for each prompt, in the order given.
    results: list[tuple[str, Result]]  # Those that gave any of them, with their worker.
    seconds: float


@dataclasses.dataclass
class _Worker:
    beat: int | None
    heard: float  # When `beat` last changed, by this machine's clock.
    order: Order | None = None


class Dispatcher:
    """One rollout at a time: `submit`, and then `collect`.

    `exited` names the workers that are known to be dead, which saves waiting for `timeout`.
    """

    def __init__(
        self, board: Board, run: Run, timeout: float, exited: Callable[[], Collection[str]]
    ) -> None:
        self._board, self._timeout, self._exited = board, timeout, exited
        self._most = max(_ORDER_TOKENS // (run.n * run.max_new_tokens), 1)
        self._workers: dict[str, _Worker] = {}
        self._live: list[str] = []
        self._looked = self._submitted = 0.0
        self._whole = Order(-1, -1, {})
        self._groups: dict[int, list[Sample]] = {}
        self._results: list[tuple[str, Result]] = []

    def submit(self, whole: Order) -> None:
        self._whole, self._groups, self._results = whole, {}, []
        self._submitted = time.monotonic()
        self._deal()

    def collect(self) -> Rollouts:
        delay, last_attended = 0.005, time.monotonic()
        while not self._gather():
            self._deal()
            if self._live:
                last_attended = time.monotonic()
            elif time.monotonic() - last_attended > _PATIENCE_SECONDS:
                logger.warning("no worker is live; waiting for one to join")
                last_attended = float("inf")
            time.sleep(delay := min(1.2 * delay, 0.05))
        groups = {request: self._groups[request] for request in self._whole.prompts}
        return Rollouts(groups, self._results, time.monotonic() - self._submitted)

    def _gather(self) -> bool:
        """Takes the results that have come. The first for a prompt is the one that counts."""
        for name, worker in self._workers.items():
            if worker.order and (result := self._board.take(name, Result)):
                worker.order = None
                if new := result.groups.keys() & self._whole.prompts.keys() - self._groups.keys():
                    self._groups |= {request: result.groups[request] for request in new}
                    self._results.append((name, result))
        return len(self._groups) == len(self._whole.prompts)

    def _deal(self) -> None:
        if time.monotonic() - self._looked > BEAT_SECONDS / 2:
            self._take_roll()
        orders = {name: self._workers[name].order for name in self._live}
        dealt = {request for order in orders.values() if order for request in order.prompts}
        waiting = [r for r in self._whole.prompts if r not in self._groups and r not in dealt]
        free = [name for name, order in orders.items() if not order]
        for i, name in enumerate(free[: len(waiting)]):
            prompts = {r: self._whole.prompts[r] for r in waiting[i :: len(free)][: self._most]}
            order = Order(self._whole.position, self._whole.version, prompts)
            self._workers[name].order = order
            self._board.put(name, order)

    def _take_roll(self) -> None:
        beats, exited, now = self._board.beats(), self._exited(), time.monotonic()
        live = []
        for name, beat in beats.items():
            worker = self._workers.setdefault(name, _Worker(beat, now))
            if worker.beat != beat:
                worker.beat, worker.heard = beat, now
            if name in exited or now - worker.heard > self._timeout:
                self._board.forget(name)  # If it was only slow, its next beat brings it back.
            else:
                live.append(name)
        for name in set(self._live) - set(live):
            if self._workers[name].order:
                logger.warning("worker %s is gone; its prompts will be sampled again", name)
        self._live, self._looked = live, now
