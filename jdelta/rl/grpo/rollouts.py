"""From rows to scored episodes, in the background, so that they go on while steps are taken."""

import asyncio
import contextlib
import contextvars
import dataclasses
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jdelta.engine.sampler import Completion
from jdelta.errors import UsageError
from jdelta.rl import lanes
from jdelta.rl.agent.custom import ONLY_INSIDE, Custom
from jdelta.rl.agent.player import Player
from jdelta.rl.agent.transcript import Group, Played
from jdelta.rl.grpo.rewards import Rewards, Scored
from jdelta.rl.workers.dispatcher import Dispatcher
from jdelta.sync.report import PublishReport

Upload = Future[PublishReport]

# It follows each call of the user's code, since an evaluation may go on beside training's episodes.
_IS_EVALUATED = contextvars.ContextVar[bool]("is_evaluated")


class Rolled(NamedTuple):
    """Episodes that have all ended."""

    played: Played
    size: int  # Of each group.
    scores: np.ndarray | None  # [episodes, rewards], if they were scored as their groups ended.
    seconds: float
    sent: PublishReport | None  # The newest version that they met.
    is_evaluated: bool


@dataclasses.dataclass
class Rollouts:
    """Its methods are for any thread, within `running`.

    With tools or environments, each group begins, and is scored, as soon as it can be. Otherwise a
    batch begins at once, so that it is the same every time, and `score` calls the rewards on all of
    it in the caller's thread.
    """

    player: Player
    custom: Custom | None
    rewards: Rewards
    dispatcher: Dispatcher
    state: Callable[[], Any]  # Makes a reward's `trainer_state`.
    places: asyncio.Semaphore  # For groups that hold tools or environments.
    _start: Callable[[Coroutine[Any, Any, Any]], Future[Any]] = dataclasses.field(init=False)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Whatever is unfinished when the block ends is cancelled."""
        with lanes.background(self.dispatcher.watch) as self._start:
            yield

    @property
    def is_evaluating(self) -> bool:
        """Whether the caller works for an evaluation. A `rollout_func` may ask from any thread."""
        return _IS_EVALUATED.get(self.custom is not None and self.custom.is_evaluating)

    def begin(self, groups: Sequence[Group], upload: Upload | None, at_once: int) -> Future[Rolled]:
        """Plays the groups, with the weights of `upload` or later ones.

        Args:
            at_once: The most of them that may have `places` at a time.
        """
        return self._start(self._roll(groups, upload, asyncio.Semaphore(at_once)))

    def follow(self, upload: Upload) -> None:
        """Has the episodes that are in flight move to these weights."""
        self._start(self._use(upload))

    def score(self, rolled: Rolled) -> Scored:
        transcripts = rolled.played.transcripts
        scores = rolled.scores
        if scores is None:
            context = contextvars.copy_context()
            context.run(_IS_EVALUATED.set, rolled.is_evaluated)
            scores = context.run(self.rewards.score, transcripts, self.state)
        by_name = dict(zip(self.rewards.names, scores.T, strict=True))
        return Scored(transcripts, by_name, self.rewards.total(scores).reshape(-1, rolled.size))

    def generate(self, prompts: Sequence[Any], max_new_tokens: int) -> list[Completion]:
        if self.custom is None:
            raise UsageError(ONLY_INSIDE)
        return self._start(self.custom.generate(prompts, max_new_tokens)).result()

    async def _use(self, upload: Upload) -> None:
        self.dispatcher.use(await asyncio.wrap_future(upload))

    async def _roll(
        self, groups: Sequence[Group], upload: Upload | None, share: asyncio.Semaphore
    ) -> Rolled:
        _IS_EVALUATED.set(groups[0].is_evaluated)
        if upload:
            await self._use(upload)
        first = self.dispatcher.version
        started = time.monotonic()
        scores = None
        if self.custom:
            played = await self.custom.play(groups)
        elif self.player.environments:
            parts = await lanes.together(self._play_and_score(group, share) for group in groups)
            played = Played(
                transcripts=[x for part, _ in parts for x in part.transcripts],
                results=[x for part, _ in parts for x in part.results],
            )
            scores = np.concatenate([own for _, own in parts])
        else:
            async with self.player.play(self.dispatcher, groups) as played:
                pass
        newest = max((x.sync.version for x in played.results if x.sync), default=first)
        return Rolled(
            played=played,
            size=groups[0].size,
            scores=scores,
            seconds=time.monotonic() - started,
            sent=None if newest is None else self.dispatcher.published[newest],
            is_evaluated=groups[0].is_evaluated,
        )

    async def _play_and_score(
        self, group: Group, share: asyncio.Semaphore
    ) -> tuple[Played, np.ndarray]:
        async with share, self.places, self.player.play(self.dispatcher, [group]) as played:
            return played, await lanes.Lane().call(
                self.rewards.score, played.transcripts, self.state
            )
