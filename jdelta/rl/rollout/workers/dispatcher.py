"""The backend for workers: it deals episodes to them, and again if one dies, hangs or refuses."""

import asyncio
import collections
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from jdelta import notices, threads
from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.rollout.backend import Turn, TurnRequest, fail_all
from jdelta.rl.rollout.sampling_loop import (
    Answer,
    Cancel,
    Continue,
    Generate,
    LoadWeights,
    Order,
    Refusal,
    Start,
)
from jdelta.rl.rollout.workers.mailbox import HEARTBEAT_SECONDS, ORDERS, RESULTS, Channel, Mailbox
from jdelta.rl.user_code import SerialExecutor

DEADLINE_TIMEOUTS = 10  # A worker that only compiles or downloads for this long is overdue.
_MOST_DOUBLINGS = 3
MOST_OWED = 512  # Turns, by one worker: a usual batch and as many again. The rest wait for any.
_AFFINITY = 32  # How many more episodes a worker may hold, and still get one that it has cached.
_POLL_SECONDS = HEARTBEAT_SECONDS / 2


@dataclasses.dataclass(eq=False)
class WorkerState:
    """A worker, as its trainer sees it."""

    name: str
    channel: Channel
    version: int | None = None  # The last that it was told to use.
    held: set[int] = dataclasses.field(default_factory=set)  # Its episodes' tickets,
    owed: set[int] = dataclasses.field(default_factory=set)  # and those whose turns are wanted.
    has_answered: bool = False

    heartbeat: int | None = None
    silent: float = 0.0  # Seconds since `heartbeat` changed.
    progress: int | None = None
    unchecked: float = 0.0  # Seconds for which it has owed a turn, and has not been seen to move.
    is_live: bool = False
    is_overdue: bool = False

    @property
    def is_ready(self) -> bool:
        return self.is_live and not self.is_overdue

    def expect(self, ticket: int) -> None:
        if not self.owed:
            self.unchecked = 0.0
        self.owed.add(ticket)
        self.channel.listen(True)

    def settle(self, ticket: int) -> None:
        self.owed.discard(ticket)
        if not self.owed:
            self.channel.listen(False)

    def note_progress(self) -> None:
        self.unchecked = 0.0
        self.is_overdue = False


class _Poll(NamedTuple):
    """What one look at the store has shown."""

    heartbeats: dict[str, int | None]
    progress: dict[str, int | None]  # For workers that are past their deadline.
    devices: list[str]  # Descriptions of the workers that are new.


class HealthMonitor:
    """Polls the workers' heartbeats and progress. Its methods are for one event loop.

    Args:
        timeout: Seconds without a heartbeat after which a worker is dead.
        exited: Names the workers that are known to be dead, which saves waiting for `timeout`.
        on_overdue: Is told of a worker that beats, but has missed its deadline; or with None, that
            none has been ready for as long.
        on_join: Is given each new worker's description of its devices.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        timeout: float,
        exited: Callable[[], Collection[str]],
        on_overdue: Callable[[str | None], None] = lambda _: None,
        on_join: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.workers: dict[str, WorkerState] = {}
        self._mailbox = mailbox
        self._timeout = timeout
        self._doublings = 0  # How often the deadline has doubled.
        self._doubled_at = 0.0
        self._exited = exited
        self._on_overdue = on_overdue
        self._on_join = on_join
        self._executor = SerialExecutor()
        self._looked = 0.0
        self._unattended = 0.0  # Seconds for which none has been ready.
        self._wait = notices.Wait()

    def live(self) -> set[WorkerState]:
        return {worker for worker in self.workers.values() if worker.is_live}

    def ready(self) -> list[WorkerState]:
        """Lists the workers that can take episodes: none, if the last poll was too long ago."""
        if time.monotonic() - self._looked > 2 * HEARTBEAT_SECONDS:
            return []
        return [worker for worker in self.workers.values() if worker.is_ready]

    async def poll(self, receive: Callable[[WorkerState, list[Answer] | Exception], None]) -> None:
        """Updates every worker's state. `receive` will get what each new one sends."""
        late = [worker.name for worker in self.workers.values() if self._is_late(worker)]
        poll = await self._executor.call(self._read, late, set(self.workers))
        for description in poll.devices:
            self._on_join(description)
        exited = self._exited()
        # Time in which the store did not answer, or nobody asked, says nothing about a worker.
        watched = min(time.monotonic() - self._looked, 2 * HEARTBEAT_SECONDS)
        for name in sorted(poll.heartbeats.keys() - self.workers.keys()):
            self._add(name, receive)
        for worker in self.workers.values():
            self._mark(worker, poll, watched, has_exited=worker.name in exited)
        self._check_any_ready(watched)
        self._looked = time.monotonic()
        for name in poll.heartbeats:
            if not self.workers[name].is_live:  # If it was only slow, it will beat again.
                await self._executor.call(self._mailbox.forget, name)
            if name in exited:
                await self._executor.call(self.workers[name].channel.close)

    def note_answer(self, worker: WorkerState) -> None:
        """Records that a worker has sampled. Long after trouble, the deadline is as at first."""
        worker.has_answered = True
        worker.note_progress()
        if time.monotonic() - self._doubled_at > 2 * self._deadline:
            self._doublings = 0

    def close(self) -> None:
        for worker in self.workers.values():
            worker.channel.close()

    @property
    def _deadline(self) -> float:
        return DEADLINE_TIMEOUTS * self._timeout * 2**self._doublings

    def _double_deadline(self) -> None:
        """Doubles the deadline, up to a limit, since a worker may only have been slow."""
        self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)
        self._doubled_at = time.monotonic()

    def _read(self, late: list[str], known: set[str]) -> _Poll:
        self._mailbox.check_held()
        heartbeats = self._mailbox.heartbeats()
        progress = {name: self._mailbox.read_progress(name) for name in late}
        devices = threads.transfer(self._mailbox.read_devices, sorted(heartbeats.keys() - known))
        return _Poll(heartbeats, progress, list(filter(None, devices)))

    def _add(
        self, name: str, receive: Callable[[WorkerState, list[Answer] | Exception], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def deliver(results: list[Answer] | Exception) -> None:
            loop.call_soon_threadsafe(receive, self.workers[name], results)

        channel = Channel(self._mailbox, name, sends=ORDERS, receives=RESULTS, deliver=deliver)
        self.workers[name] = WorkerState(name, channel)

    def _mark(self, worker: WorkerState, poll: _Poll, watched: float, has_exited: bool) -> None:
        heartbeat = poll.heartbeats.get(worker.name, worker.heartbeat)
        worker.silent = worker.silent + watched if worker.heartbeat == heartbeat else 0.0
        worker.heartbeat = heartbeat
        was_ready = worker.is_ready
        is_beating = worker.name in poll.heartbeats and worker.silent <= self._timeout
        worker.is_live = is_beating and not has_exited
        if was_ready and worker.held and not worker.is_live:
            logger.warning("worker %s is gone; its episodes will go on elsewhere", worker.name)
        if worker.owed and worker.is_live:
            worker.unchecked += watched
        if worker.name in poll.progress and self._is_late(worker):
            self._check_deadline(worker, poll.progress[worker.name])

    def _is_late(self, worker: WorkerState) -> bool:
        is_due = bool(worker.owed) and worker.unchecked > self._deadline
        return worker.is_live and (is_due or worker.is_overdue)

    def _check_deadline(self, worker: WorkerState, progress: int | None) -> None:
        """Marks a worker as overdue, unless its sampler has moved, which renews its deadline."""
        if progress != worker.progress:
            worker.progress = progress
            worker.note_progress()
        elif not worker.is_overdue:
            logger.warning(
                "worker %s has sampled nothing for %.0f s; its episodes will go on elsewhere",
                worker.name,
                self._deadline,
            )
            worker.is_overdue = True
            self._double_deadline()
            self._on_overdue(worker.name)

    def _check_any_ready(self, watched: float) -> None:
        if not self._unattended:
            self._wait = notices.Wait()
        is_attended = any(worker.is_ready for worker in self.workers.values())
        self._unattended = 0.0 if is_attended else self._unattended + watched
        if self._unattended > self._deadline:  # They may be frozen, beats and all.
            self._double_deadline()
            self._unattended = watched
            self._on_overdue(None)
        if not is_attended:
            message = f"no worker is ready; waiting for one: jdelta worker {self._mailbox.url}"
            self._wait.mention(message, is_usual=True)


@dataclasses.dataclass(eq=False)
class _EpisodeHandle:
    """An open episode, with all that another worker would need to take it over."""

    request: TurnRequest  # The latest,
    turn: asyncio.Future[Turn]  # and its answer.
    worker: WorkerState | None = None
    ticket: int = -1
    refusals: dict[WorkerState, str] = dataclasses.field(default_factory=dict)  # With reasons.

    @property
    def is_stranded(self) -> bool:
        """Whether it needs a worker. It leaves one that is not ready only once another is."""
        return not self.turn.done() and not (self.worker and self.worker.is_ready)


class WorkerBackend:
    """The `RolloutBackend` whose samplers are workers, which share only a store with it."""

    def __init__(self, health: HealthMonitor) -> None:
        self._health = health
        self._version: int | None = None
        self._episodes: dict[int, _EpisodeHandle] = {}  # Those that are open, oldest first.
        self._new: list[_EpisodeHandle] = []  # To be dealt in the event loop's next pass.
        self._dealt: dict[int, _EpisodeHandle] = {}  # By ticket.
        self._has_episodes = asyncio.Event()
        self._tickets = itertools.count()
        self._error: Exception | None = None

    def load_weights(self, version: int) -> None:
        self._version = version
        for worker in self._health.workers.values():
            if worker.held:
                worker.channel.send(self._news_for(worker))

    async def generate(self, request: TurnRequest) -> Turn:
        """Samples a turn on a worker, and on another if that one is lost."""
        if self._error:
            raise self._error
        turn: asyncio.Future[Turn] = asyncio.Future()
        episode = self._episodes.setdefault(request.episode, _EpisodeHandle(request, turn))
        worker = episode.worker
        if worker and worker.is_ready:
            held = len(episode.request.completion) + len(episode.turn.result().token_ids)
            worker.channel.send([Continue(episode.ticket, request.completion[held:])])
            worker.expect(episode.ticket)
        else:
            self._withdraw(episode)
            if not self._new:
                asyncio.get_running_loop().call_soon(self._deal_new)
            self._new.append(episode)
        episode.request, episode.turn = request, turn
        self._has_episodes.set()
        return await turn

    def release(self, episode: int) -> None:
        if handle := self._episodes.pop(episode, None):
            handle.turn.cancel()
            self._withdraw(handle)

    async def serve(self) -> None:
        """Polls the workers while there are episodes, and deals again those that need it."""
        try:
            while True:
                if not self._episodes:
                    self._has_episodes.clear()
                    await self._has_episodes.wait()
                known = len(self._health.workers)
                await self._health.poll(self._receive)
                if len(self._health.workers) > known:
                    self._take_back_for_newcomers()
                self._deal(episode for episode in self._episodes.values() if episode.is_stranded)
                await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            self._health.close()

    def _deal_new(self) -> None:
        """Deals a whole pass's requests at once, so that a step's batches are always the same."""
        new, self._new = self._new, []
        self._deal(episode for episode in new if episode.is_stranded)

    def _take_back_for_newcomers(self) -> None:
        """Shares out episodes again, or the first worker to start would keep all of a step.

        One that has answered keeps its own, since a long turn might be nearly over.
        """
        ready = self._health.ready()
        share = sum(len(worker.held) for worker in ready) / max(len(ready), 1)
        for worker in ready:
            groups = _by_group(self._dealt[ticket] for ticket in sorted(worker.held))
            while (
                groups and not worker.has_answered and len(worker.held) - len(groups[-1]) >= share
            ):
                for episode in groups.pop():
                    self._withdraw(episode)

    def _deal(self, episodes: Iterable[_EpisodeHandle]) -> None:
        """Gives each group to the worker that holds the fewest. With none, it waits for a poll."""
        ready = self._health.ready()
        live = self._health.live()
        orders: dict[WorkerState, list[Order]] = collections.defaultdict(list)
        for group in _by_group(episodes):
            refusals = {x: why for episode in group for x, why in episode.refusals.items()}
            if refusals and live and live <= refusals.keys():
                worker, reason = refusals.popitem()
                self._fail(UsageError(f"no worker can sample an episode. {worker.name}: {reason}"))
                return
            willing = [x for x in ready if len(x.owed) < MOST_OWED and x not in refusals]
            if not willing:
                continue
            home = group[0].request.cached_by
            worker = min(willing, key=lambda x: len(x.held) - _AFFINITY * (x.name == home))
            orders[worker] += self._news_for(worker)
            for prompt, alike in itertools.groupby(group, lambda episode: episode.request.prompt):
                starts = [self._hand_over(episode, worker) for episode in alike]
                orders[worker].append(Generate(prompt, starts, group[0].request.has_turns))
        for worker, own in orders.items():
            worker.channel.send(own)

    def _news_for(self, worker: WorkerState) -> list[Order]:
        if self._version is None or worker.version == self._version:
            return []
        worker.version = self._version
        return [LoadWeights(self._version)]

    def _hand_over(self, episode: _EpisodeHandle, worker: WorkerState) -> Start:
        self._withdraw(episode)
        episode.worker = worker
        episode.ticket = next(self._tickets)
        self._dealt[episode.ticket] = episode
        worker.held.add(episode.ticket)
        worker.expect(episode.ticket)
        return Start.of(episode.request, episode.ticket)

    def _withdraw(self, episode: _EpisodeHandle) -> None:
        worker = episode.worker
        if worker is None:
            return
        if episode.request.has_turns or episode.ticket in worker.owed:
            worker.channel.send([Cancel(episode.ticket)])
        del self._dealt[episode.ticket]
        worker.held.remove(episode.ticket)
        worker.settle(episode.ticket)
        episode.worker = None

    def _receive(self, worker: WorkerState, answers: list[Answer] | Exception) -> None:
        if isinstance(answers, Exception):
            self._fail(answers)
            return
        self._health.note_answer(worker)
        for answer in answers:
            if answer.ticket not in worker.held:  # Its episode has moved, or has ended.
                continue
            episode = self._dealt[answer.ticket]
            worker.settle(answer.ticket)
            if isinstance(answer, Refusal):  # It goes elsewhere after a poll, or after its tools.
                episode.refusals[worker] = answer.reason
                self._withdraw(episode)
            elif not episode.turn.done():
                episode.turn.set_result(answer.turn)

    def _fail(self, error: Exception) -> None:
        self._error = error
        fail_all((episode.turn for episode in self._episodes.values()), error)


def _by_group(episodes: Iterable[_EpisodeHandle]) -> list[list[_EpisodeHandle]]:
    groups = collections.defaultdict(list)
    for episode in episodes:
        groups[episode.request.group].append(episode)
    return list(groups.values())
