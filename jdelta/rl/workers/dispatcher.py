"""The trainer's side: deals a step's prompts to live workers, and again if one dies or hangs."""

import dataclasses
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from jdelta import notices
from jdelta.notices import logger
from jdelta.rl.workers.board import BEAT_SECONDS, Board, Order, Result, Run, Sample

_ORDER_TOKENS = 1 << 20  # Of completions, which keeps a result within the limit on records.
DEADLINE_TIMEOUTS = 10  # A worker that only compiles or downloads for this long is overdue.


class Rollouts(NamedTuple):
    groups: dict[int, list[Sample]]  # Exactly one for each prompt, in the order given.
    results: list[tuple[str, Result]]  # Those that gave any of them, with their worker.
    seconds: float

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups.values() for sample in group]


@dataclasses.dataclass
class _Worker:
    beat: int | None
    silent: float = 0.0  # Seconds since `beat` changed.
    order: Order | None = None
    pulse: int | None = None
    unchecked: float = 0.0  # Seconds since it got its order, or its pulse was seen to have moved.
    is_overdue: bool = False


class Dispatcher:
    """One rollout at a time: `submit`, and then `collect`.

    Args:
        timeout: Seconds without a beat after which a worker is dead.
        exited: Names the workers that are known to be dead, which saves waiting for `timeout`.
        on_overdue: Is told of a worker that beats, but has missed its order's deadline; or with
            None, that none has been ready for as long.
    """

    def __init__(
        self,
        board: Board,
        run: Run,
        timeout: float,
        exited: Callable[[], Collection[str]],
        on_overdue: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        self._board = board
        self._timeout = timeout
        self._deadline = DEADLINE_TIMEOUTS * timeout
        self._exited = exited
        self._on_overdue = on_overdue
        self._run = run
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
        delay, unattended = 0.005, notices.Wait()
        while not self._gather():
            self._deal()
            if any(not self._workers[name].is_overdue for name in self._live):
                unattended = notices.Wait()
            elif unattended.seconds > self._deadline:  # They may be frozen, beats and all.
                self._deadline *= 2
                self._on_overdue(None)
            message = f"no worker is ready; waiting for one: jdelta worker {self._board.url}"
            unattended.mention(message, is_usual=True)
            time.sleep(delay := min(1.2 * delay, 0.05))
        groups = {request: self._groups[request] for request in self._whole.prompts}
        return Rollouts(groups, self._results, time.monotonic() - self._submitted)

    def _gather(self) -> bool:
        """Takes the results that have come. The first for a prompt is the one that counts."""
        for name, worker in self._workers.items():
            if worker.order and (result := self._board.take(name, Result)):
                is_current = self._is_current(worker.order)
                worker.order, worker.is_overdue = None, False
                new = result.groups.keys() & self._whole.prompts.keys() - self._groups.keys()
                if new and is_current:
                    self._groups |= {request: result.groups[request] for request in new}
                    self._results.append((name, result))
        return len(self._groups) == len(self._whole.prompts)

    def _is_current(self, order: Order) -> bool:
        """Evaluations reuse their request ids, so those do not tell a late order apart."""
        return (order.position, order.version) == (self._whole.position, self._whole.version)

    def _deal(self) -> None:
        if time.monotonic() - self._looked > BEAT_SECONDS / 2:
            self._take_roll()
        ready = [name for name in self._live if not self._workers[name].is_overdue]
        orders = {name: self._workers[name].order for name in ready}
        dealt = {
            request
            for order in orders.values()
            if order and self._is_current(order)
            for request in order.prompts
        }
        waiting = [r for r in self._whole.prompts if r not in self._groups and r not in dealt]
        free = [name for name, order in orders.items() if not order]
        most = max(_ORDER_TOKENS // ((self._whole.n or self._run.n) * self._run.max_new_tokens), 1)
        for i, name in enumerate(free[: len(waiting)]):
            prompts = {r: self._whole.prompts[r] for r in waiting[i :: len(free)][:most]}
            order = msgspec.structs.replace(self._whole, prompts=prompts)
            self._workers[name].order = order
            self._workers[name].unchecked = 0.0
            self._board.put(name, order)

    def _take_roll(self) -> None:
        self._board.check_held()
        beats, exited, now = self._board.beats(), self._exited(), time.monotonic()
        # Time in which the store did not answer, or nobody asked, says nothing about a worker.
        watched = min(now - self._looked, 2 * BEAT_SECONDS)
        live = []
        for name, beat in beats.items():
            worker = self._workers.setdefault(name, _Worker(beat=None))
            worker.silent = worker.silent + watched if worker.beat == beat else 0.0
            worker.beat = beat
            if name in exited or worker.silent > self._timeout:
                self._board.forget(name)  # If it was only slow, its next beat brings it back.
            else:
                live.append(name)
                self._check_deadline(name, worker, watched)
        for name in set(self._live) - set(live):
            if self._workers[name].order and not self._workers[name].is_overdue:
                logger.warning("worker %s is gone; its prompts will be sampled again", name)
        self._live, self._looked = live, now

    def _check_deadline(self, name: str, worker: _Worker, watched: float) -> None:
        """An order's deadline is renewed for as long as the sampler moves, however long that is."""
        worker.unchecked += watched
        if worker.order is None or worker.is_overdue or worker.unchecked < self._deadline:
            return
        pulse = self._board.read_pulse(name)
        if pulse != worker.pulse:
            worker.pulse, worker.unchecked = pulse, 0.0
            return
        logger.warning(
            "worker %s has sampled nothing for %.0f s; its prompts will be sampled again",
            name,
            self._deadline,
        )
        worker.is_overdue = True
        self._deadline *= 2  # It may only have been slow, and then the next would be too.
        self._on_overdue(name)
