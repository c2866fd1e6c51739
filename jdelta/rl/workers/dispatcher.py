"""The trainer's side: deals episodes to workers, and again if one dies, hangs or refuses."""

import asyncio
import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from jdelta.errors import DigestError, UsageError
from jdelta.rl.workers.board import BEAT_SECONDS
from jdelta.rl.workers.orders import Answer, Begin, End, GoOn, Order, Refusal, Result, Start, Use
from jdelta.rl.workers.roster import Member, Roster
from jdelta.sync.report import PublishReport

MOST_OWED = 512  # Turns, by one worker: a usual batch and as many again. The rest wait for any.
_ROLL_SECONDS = BEAT_SECONDS / 2


class Opening(NamedTuple):
    """An episode to sample. Those with one `request` go to one worker, to share their prompt."""

    prompt: tuple[int, ...]
    request: int
    sample: int
    limit: int  # Of prompt and completion together.
    has_turns: bool


@dataclasses.dataclass(eq=False)
class Entrusted:
    """An episode in the dispatcher's care, with all that another worker would need of it."""

    opening: Opening
    result: asyncio.Future[Result]  # Of the latest turn.
    completion: list[int] = dataclasses.field(default_factory=list)
    worker: Member | None = None
    ticket: int = -1
    refusals: dict[Member, str] = dataclasses.field(default_factory=dict)  # With their reasons.

    @property
    def is_stranded(self) -> bool:
        """It stays with a worker that is not ready until another is, as that may yet answer."""
        return not self.result.done() and not (self.worker and self.worker.is_ready)


class Dispatcher:
    """All of its methods are for one event loop, in which `watch` must be running.

    Attributes:
        published: The versions that it has been told to use.
        version: The latest of them.
    """

    def __init__(self, roster: Roster) -> None:
        self.published: dict[int, PublishReport] = {}
        self.version: int | None = None
        self._roster = roster
        self._episodes: dict[Entrusted, None] = {}  # Those that are open, oldest first.
        self._dealt: dict[int, Entrusted] = {}  # By ticket.
        self._has_episodes = asyncio.Event()
        self._tickets = itertools.count()
        self._error: Exception | None = None

    def use(self, sent: PublishReport) -> None:
        """New episodes get this version, and those in flight move to it as soon as they can."""
        if self.version is not None and sent.version <= self.version:
            return
        self.published[sent.version] = sent
        self.version = sent.version
        for worker in self._roster.members.values():
            if worker.held:
                worker.line.send(self._news_for(worker))

    def begin(self, openings: Iterable[Opening]) -> list[Entrusted]:
        """A worker gets its share of them at once, so a step's batches are the same every time."""
        if self._error:
            raise self._error
        new = [Entrusted(opening, asyncio.Future()) for opening in openings]
        self._episodes |= dict.fromkeys(new)
        self._has_episodes.set()
        self._deal(new)
        return new

    def go_on(self, episode: Entrusted, tokens: list[int]) -> None:
        """Asks for another turn, after the last one and these tokens."""
        if self._error:
            raise self._error
        episode.completion += episode.result.result().sample.token_ids + tokens
        episode.result = asyncio.Future()
        worker = episode.worker
        if worker and worker.is_ready:
            worker.line.send([GoOn(episode.ticket, tokens)])
            worker.expect(episode.ticket)
        else:
            self._withdraw(episode)
            self._deal([episode])

    def end(self, episode: Entrusted) -> None:
        """Frees its pages, whether or not its turn is over."""
        self._withdraw(episode)
        self._episodes.pop(episode, None)

    async def watch(self) -> None:
        """Takes the roll while there are episodes, until it is cancelled. They get any error."""
        try:
            while True:
                if not self._episodes:
                    self._has_episodes.clear()
                    await self._has_episodes.wait()
                known = len(self._roster.members)
                await self._roster.take_roll(self._receive)
                if len(self._roster.members) > known:
                    self._take_back_for_newcomers()
                self._deal(episode for episode in self._episodes if episode.is_stranded)
                await asyncio.sleep(_ROLL_SECONDS)
        except Exception as error:
            self._fail(error)
        finally:
            self._roster.close()

    def _take_back_for_newcomers(self) -> None:
        """Or the first worker to start would keep all of the first steps.

        One that has answered keeps its own, since a long turn might be nearly over.
        """
        ready = self._roster.ready()
        share = sum(len(worker.held) for worker in ready) / max(len(ready), 1)
        for worker in ready:
            groups = _by_request(self._dealt[ticket] for ticket in sorted(worker.held))
            while (
                groups and not worker.has_answered and len(worker.held) - len(groups[-1]) >= share
            ):
                for episode in groups.pop():
                    self._withdraw(episode)

    def _deal(self, episodes: Iterable[Entrusted]) -> None:
        """Each group goes to the worker that holds the fewest, or else waits for a roll."""
        ready = self._roster.ready()
        live = self._roster.live()
        orders: dict[Member, list[Order]] = collections.defaultdict(list)
        for group in _by_request(episodes):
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
            for prompt, alike in itertools.groupby(group, lambda episode: episode.opening.prompt):
                starts = [self._hand_over(episode, worker) for episode in alike]
                orders[worker].append(Begin(prompt, starts, group[0].opening.has_turns))
        for worker, own in orders.items():
            worker.line.send(own)

    def _news_for(self, worker: Member) -> list[Order]:
        if self.version is None or worker.version == self.version:
            return []
        worker.version = self.version
        return [Use(self.version)]

    def _hand_over(self, episode: Entrusted, worker: Member) -> Start:
        self._withdraw(episode)
        episode.worker = worker
        episode.ticket = next(self._tickets)
        self._dealt[episode.ticket] = episode
        worker.held.add(episode.ticket)
        worker.expect(episode.ticket)
        return Start(
            ticket=episode.ticket,
            request=episode.opening.request,
            sample=episode.opening.sample,
            limit=episode.opening.limit,
            completion=list(episode.completion),
        )

    def _withdraw(self, episode: Entrusted) -> None:
        worker = episode.worker
        if worker is None:
            return
        if episode.opening.has_turns or episode.ticket in worker.owed:
            worker.line.send([End(episode.ticket)])
        del self._dealt[episode.ticket]
        worker.held.remove(episode.ticket)
        worker.settle(episode.ticket)
        episode.worker = None

    def _receive(self, worker: Member, answers: list[Answer] | Exception) -> None:
        if isinstance(answers, Exception):
            self._fail(answers)
            return
        self._roster.note_answer(worker)
        for answer in answers:
            if isinstance(answer, Refusal):
                self._take_back(worker, answer)
            elif answer.ticket in worker.owed:  # Otherwise its episode has moved, or has ended.
                worker.settle(answer.ticket)
                self._check_digest(answer)
                future = self._dealt[answer.ticket].result
                if not future.done():
                    future.set_result(answer)

    def _take_back(self, worker: Member, refusal: Refusal) -> None:
        """Withdraws a refused episode. It goes to another worker after a roll, or its tools."""
        if refusal.ticket in worker.held:
            episode = self._dealt[refusal.ticket]
            episode.refusals[worker] = refusal.reason
            self._withdraw(episode)

    def _check_digest(self, result: Result) -> None:
        if result.sync is None:
            return
        sent = self.published[result.sync.version]
        if result.sync.digest != sent.digest:
            message = (
                f"at version {sent.version}, worker {result.worker} has {result.sync.digest} and "
                f"the trainer has {sent.digest}"
            )
            self._fail(DigestError(message))

    def _fail(self, error: Exception) -> None:
        self._error = error
        for episode in self._episodes:
            if not episode.result.done():
                episode.result.set_exception(error)
                episode.result.exception()  # One report of it is enough, and asyncio would log all.


def _by_request(episodes: Iterable[Entrusted]) -> list[list[Entrusted]]:
    groups = collections.defaultdict(list)
    for episode in episodes:
        groups[episode.opening.request].append(episode)
    return list(groups.values())
