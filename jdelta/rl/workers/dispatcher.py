"""The trainer's side: deals episodes to live workers, and again if one dies or hangs."""

import asyncio
import collections
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jdelta import notices
from jdelta.errors import DigestError
from jdelta.notices import logger
from jdelta.rl.lanes import Lane
from jdelta.rl.workers.board import BEAT_SECONDS, ORDERS, RESULTS, Board
from jdelta.rl.workers.line import Line
from jdelta.rl.workers.orders import Begin, End, GoOn, Order, Result, Start, Use
from jdelta.sync.report import PublishReport

DEADLINE_TIMEOUTS = 10  # A worker that only compiles or downloads for this long is overdue.
_ROLL_SECONDS = BEAT_SECONDS / 2


class Opening(NamedTuple):
    """An episode to sample. Those with one `request` go to one worker, to share their prompt."""

    prompt: tuple[int, ...]
    request: int
    sample: int
    limit: int  # Of prompt and completion together.
    has_turns: bool


@dataclasses.dataclass(eq=False)
class _Worker:
    name: str
    line: Line
    beat: int | None = None
    silent: float = 0.0  # Seconds since `beat` changed.
    pulse: int | None = None
    unchecked: float = 0.0  # Seconds for which it has owed a turn, and has not been seen to move.
    is_live: bool = False
    is_overdue: bool = False
    version: int | None = None  # The last that it was told to use.
    held: dict[int, "Turns"] = dataclasses.field(default_factory=dict)  # By ticket.
    owed: set[int] = dataclasses.field(default_factory=set)  # Tickets whose turns are wanted.

    @property
    def is_ready(self) -> bool:
        return self.is_live and not self.is_overdue


@dataclasses.dataclass(eq=False)
class Turns:
    """An episode as the dispatcher knows it, which is all that another worker would need."""

    opening: Opening
    result: asyncio.Future[Result]  # Of the latest turn.
    completion: list[int] = dataclasses.field(default_factory=list)
    worker: _Worker | None = None
    ticket: int = -1


class _Roll(NamedTuple):
    beats: dict[str, int | None]
    pulses: dict[str, int | None]  # Of those that are past their deadline.


class Dispatcher:
    """All of its methods are for one event loop, in which `watch` must be running.

    Args:
        timeout: Seconds without a beat after which a worker is dead.
        exited: Names the workers that are known to be dead, which saves waiting for `timeout`.
        on_overdue: Is told of a worker that beats, but has missed its deadline; or with None, that
            none has been ready for as long.

    Attributes:
        published: The versions that it has been told to use.
        version: The latest of them.
    """

    def __init__(
        self,
        board: Board,
        timeout: float,
        exited: Callable[[], Collection[str]],
        on_overdue: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        self.published: dict[int, PublishReport] = {}
        self.version: int | None = None
        self._board = board
        self._timeout = timeout
        self._deadline = DEADLINE_TIMEOUTS * timeout
        self._exited = exited
        self._on_overdue = on_overdue
        self._workers: dict[str, _Worker] = {}
        self._episodes: dict[Turns, None] = {}  # Those that are open, oldest first.
        self._has_episodes = asyncio.Event()
        self._tickets = itertools.count()
        self._looked = 0.0
        self._unattended = notices.Wait()
        self._error: Exception | None = None

    def use(self, sent: PublishReport) -> None:
        """New episodes get this version, and those in flight move to it as soon as they can."""
        if self.version is not None and sent.version <= self.version:
            return
        self.published[sent.version] = sent
        self.version = sent.version
        for worker in self._workers.values():
            if worker.held:
                worker.line.send(self._news_for(worker))

    def begin(self, openings: Iterable[Opening]) -> list[Turns]:
        """A worker gets its share of them at once, so a step's batches are the same every time."""
        if self._error:
            raise self._error
        new = [Turns(opening, asyncio.Future()) for opening in openings]
        self._episodes |= dict.fromkeys(new)
        self._has_episodes.set()
        self._deal(new)
        return new

    def go_on(self, episode: Turns, tokens: list[int]) -> None:
        """Asks for another turn, after the last one and these tokens."""
        if self._error:
            raise self._error
        episode.completion += episode.result.result().sample.token_ids + tokens
        episode.result = asyncio.Future()
        worker = episode.worker
        if worker and worker.is_ready:
            worker.line.send([GoOn(episode.ticket, tokens)])
            _expect(worker, episode.ticket)
        else:
            self._withdraw(episode)
            self._deal([episode])

    def end(self, episode: Turns) -> None:
        """Frees its pages, whether or not its turn is over."""
        self._withdraw(episode)
        self._episodes.pop(episode, None)
        if not self._episodes:
            self._has_episodes.clear()

    async def watch(self) -> None:
        """Takes the roll while there are episodes, until it is cancelled. They get any error."""
        lane = Lane()
        try:
            while True:
                if not self._episodes:
                    await self._has_episodes.wait()
                    self._unattended = notices.Wait()
                late = [w.name for w in self._workers.values() if self._is_late(w)]
                roll = await lane.call(self._read_roll, late)
                self._take_roll(roll)
                self._deal([episode for episode in self._episodes if _is_stranded(episode)])
                self._check_attendance()
                for name in roll.beats:
                    if not self._workers[name].is_live:  # If it was only slow, it will beat again.
                        await lane.call(self._board.forget, name)
                await asyncio.sleep(_ROLL_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            for worker in self._workers.values():
                worker.line.close()

    def _deal(self, episodes: Sequence[Turns]) -> None:
        """Each group goes to the worker that holds the fewest, or else waits for a roll."""
        ready = [worker for worker in self._workers.values() if worker.is_ready]
        if not ready or time.monotonic() - self._looked > 2 * BEAT_SECONDS:
            return
        groups = collections.defaultdict(list)
        for episode in episodes:
            self._withdraw(episode)
            groups[episode.opening.request].append(episode)
        orders: dict[_Worker, list[Order]] = collections.defaultdict(list)
        for group in groups.values():
            worker = min(ready, key=lambda worker: len(worker.held))
            orders[worker] += self._news_for(worker)
            for prompt, alike in itertools.groupby(group, lambda episode: episode.opening.prompt):
                starts = [self._hand_over(episode, worker) for episode in alike]
                orders[worker].append(Begin(prompt, starts, group[0].opening.has_turns))
        for worker, own in orders.items():
            worker.line.send(own)

    def _news_for(self, worker: _Worker) -> list[Order]:
        if self.version is None or worker.version == self.version:
            return []
        worker.version = self.version
        return [Use(self.version)]

    def _hand_over(self, episode: Turns, worker: _Worker) -> Start:
        episode.worker = worker
        episode.ticket = next(self._tickets)
        worker.held[episode.ticket] = episode
        _expect(worker, episode.ticket)
        return Start(
            ticket=episode.ticket,
            request=episode.opening.request,
            sample=episode.opening.sample,
            limit=episode.opening.limit,
            completion=list(episode.completion),
        )

    def _withdraw(self, episode: Turns) -> None:
        worker = episode.worker
        if worker is None:
            return
        if episode.opening.has_turns or episode.ticket in worker.owed:
            worker.line.send([End(episode.ticket)])
        del worker.held[episode.ticket]
        _settle(worker, episode.ticket)
        episode.worker = None

    def _receive(self, name: str, results: list[Result] | Exception) -> None:
        if isinstance(results, Exception):
            self._fail(results)
            return
        worker = self._workers[name]
        worker.is_overdue = False
        worker.unchecked = 0.0
        for result in results:
            if result.ticket in worker.owed:  # Otherwise its episode has moved, or has ended.
                _settle(worker, result.ticket)
                self._check_digest(result)
                if not (future := worker.held[result.ticket].result).done():
                    future.set_result(result)

    def _check_digest(self, result: Result) -> None:
        sync = result.sync
        if sync and sync.digest != (digest := self.published[sync.version].digest):
            self._fail(
                DigestError(
                    f"at version {sync.version}, worker {result.worker} has {sync.digest} and the "
                    f"trainer has {digest}"
                )
            )

    def _fail(self, error: Exception) -> None:
        self._error = error
        for episode in self._episodes:
            if not episode.result.done():
                episode.result.set_exception(error)
                episode.result.exception()  # One report of it is enough, and asyncio would log all.

    def _read_roll(self, late: list[str]) -> _Roll:
        self._board.check_held()
        return _Roll(self._board.beats(), {name: self._board.read_pulse(name) for name in late})

    def _take_roll(self, roll: _Roll) -> None:
        exited = self._exited()
        now = time.monotonic()
        # Time in which the store did not answer, or nobody asked, says nothing about a worker.
        watched = min(now - self._looked, 2 * BEAT_SECONDS)
        self._looked = now
        for name in sorted(roll.beats.keys() - self._workers.keys()):
            self._workers[name] = _Worker(name, self._connect(name))
        for name, worker in self._workers.items():
            beat = roll.beats.get(name, worker.beat)
            worker.silent = worker.silent + watched if worker.beat == beat else 0.0
            worker.beat = beat
            was_ready = worker.is_ready
            worker.is_live = (
                name in roll.beats and name not in exited and worker.silent <= self._timeout
            )
            if was_ready and worker.held and not worker.is_live:
                logger.warning("worker %s is gone; its episodes will go on elsewhere", name)
            if worker.owed and worker.is_live:
                worker.unchecked += watched
            if name in roll.pulses and self._is_late(worker):
                self._check_deadline(worker, roll.pulses[name])

    def _connect(self, name: str) -> Line:
        loop = asyncio.get_running_loop()

        def deliver(results: list[Result] | Exception) -> None:
            loop.call_soon_threadsafe(self._receive, name, results)

        return Line(self._board, name, sends=ORDERS, receives=RESULTS, deliver=deliver)

    def _is_late(self, worker: _Worker) -> bool:
        is_due = bool(worker.owed) and worker.unchecked > self._deadline
        return worker.is_live and (is_due or worker.is_overdue)

    def _check_deadline(self, worker: _Worker, pulse: int | None) -> None:
        """A deadline is renewed for as long as the sampler moves, however long that is."""
        if pulse != worker.pulse:
            worker.pulse = pulse
            worker.unchecked = 0.0
            worker.is_overdue = False
        elif not worker.is_overdue:
            logger.warning(
                "worker %s has sampled nothing for %.0f s; its episodes will go on elsewhere",
                worker.name,
                self._deadline,
            )
            worker.is_overdue = True
            self._deadline *= 2  # It may only have been slow, and then the next would be too.
            self._on_overdue(worker.name)

    def _check_attendance(self) -> None:
        if any(worker.is_ready for worker in self._workers.values()):
            self._unattended = notices.Wait()
        elif self._unattended.seconds > self._deadline:  # They may be frozen, beats and all.
            self._deadline *= 2
            self._on_overdue(None)
        message = f"no worker is ready; waiting for one: jdelta worker {self._board.url}"
        self._unattended.mention(message, is_usual=True)


def _is_stranded(episode: Turns) -> bool:
    """It stays with a worker that is not ready until another is, since that one may yet answer."""
    return not episode.result.done() and not (episode.worker and episode.worker.is_ready)


def _expect(worker: _Worker, ticket: int) -> None:
    if not worker.owed:
        worker.unchecked = 0.0
    worker.owed.add(ticket)
    worker.line.is_listening.set()


def _settle(worker: _Worker, ticket: int) -> None:
    worker.owed.discard(ticket)
    if not worker.owed:
        worker.line.is_listening.clear()
