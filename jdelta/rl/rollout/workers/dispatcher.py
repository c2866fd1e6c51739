"""The backend for workers: deals episodes to them, and again if one dies, hangs or refuses."""

import asyncio
import collections
import dataclasses
import itertools
from collections.abc import Iterable

from jdelta.errors import UsageError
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
from jdelta.rl.rollout.workers.health import HealthMonitor, WorkerState
from jdelta.rl.rollout.workers.mailbox import HEARTBEAT_SECONDS

MOST_OWED = 512  # Turns, by one worker: a usual batch and as many again. The rest wait for any.
_POLL_SECONDS = HEARTBEAT_SECONDS / 2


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
            refusals = {
                worker: why for episode in group for worker, why in episode.refusals.items()
            }
            if refusals and live and live <= refusals.keys():
                worker, reason = refusals.popitem()
                self._fail(UsageError(f"no worker can sample an episode. {worker.name}: {reason}"))
                return
            willing = [x for x in ready if len(x.owed) < MOST_OWED and x not in refusals]
            if not willing:
                continue
            worker = min(willing, key=lambda worker: len(worker.held))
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
            if isinstance(answer, Refusal):
                self._take_back(worker, answer)
            elif answer.ticket in worker.owed:  # Otherwise its episode has moved, or has ended.
                worker.settle(answer.ticket)
                future = self._dealt[answer.ticket].turn
                if not future.done():
                    future.set_result(answer.turn)

    def _take_back(self, worker: WorkerState, refusal: Refusal) -> None:
        """Withdraws a refused episode. It goes to another worker after a poll, or its tools."""
        if refusal.ticket in worker.held:
            episode = self._dealt[refusal.ticket]
            episode.refusals[worker] = refusal.reason
            self._withdraw(episode)

    def _fail(self, error: Exception) -> None:
        self._error = error
        fail_all((episode.turn for episode in self._episodes.values()), error)


def _by_group(episodes: Iterable[_EpisodeHandle]) -> list[list[_EpisodeHandle]]:
    groups = collections.defaultdict(list)
    for episode in episodes:
        groups[episode.request.group].append(episode)
    return list(groups.values())
