"""The steps of a run: sample, score, update, publish, evaluate and save."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.agent.transcript import Transcript
from jdelta.rl.grpo import checkpoints, episodes, metrics, rewards
from jdelta.rl.grpo.config import GRPOConfig, prompts_per_step
from jdelta.rl.grpo.core import Core
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.evaluation import Evaluation
from jdelta.rl.grpo.metrics import Metrics
from jdelta.rl.grpo.rollouts import Rolled, Rollouts
from jdelta.rl.grpo.rows import Drawn, Rows
from jdelta.rl.grpo.saved import Progress
from jdelta.rl.grpo.saving import Saver
from jdelta.rl.grpo.schedule import Schedule
from jdelta.rl.grpo.team import Team
from jdelta.rl.grpo.watch.audience import Audience
from jdelta.rl.interrupts import Interrupts
from jdelta.sync.report import PublishReport

_FLAT_ROUNDS = 10  # In a row with no advantage at all, which is then no accident.
_MOST_SKIPPED_ROUNDS = 3  # In a row. Then the fault is not in the rollouts.
_CLOCK_CHECK_SECONDS = 1.0

_Rounds = Iterator[list[tuple[int, Drawn]]]  # Each one's rows, with their positions in the run.


class _Ordered(NamedTuple):
    """A round that is being played."""

    rows: list[Drawn]
    rolled: Future[Rolled]


class _Round(NamedTuple):
    """Scored rollouts, on which one or more steps are taken."""

    transcripts: list[Transcript]
    episodes: list[Episode]
    metrics: Metrics  # Of the rollouts. They go with the first step.
    progress: Progress  # With these rollouts counted, and no step on them.


@dataclasses.dataclass
class Loop:
    """Takes a run from `progress` to its last step, on the first host.

    The learner's state, `progress` and the log move together, between two steps.
    """

    args: GRPOConfig
    schedule: Schedule
    rows: Rows
    rollouts: Rollouts
    evaluation: Callable[[], Metrics] | None  # Of the run's own rows. It comes back to `evaluate`.
    team: Team
    saver: Saver
    audience: Audience
    interrupts: Interrupts
    progress: Progress
    _upload: Future[PublishReport] | None = dataclasses.field(init=False, default=None)
    _ahead: deque[_Ordered] = dataclasses.field(init=False, default_factory=deque)
    _lead: int = dataclasses.field(init=False, default=0)  # Rounds in flight beyond the next.
    _warnings: notices.Once = dataclasses.field(init=False, default_factory=notices.Once)
    _flat_rounds: int = dataclasses.field(init=False, default=0)
    _skipped_in_a_row: int = dataclasses.field(init=False, default=0)
    _last_step_at: float = dataclasses.field(init=False, default=0.0)

    def run(self, unfinished: list[Episode]) -> None:
        """Whatever ends it early, the last whole step is saved.

        Args:
            unfinished: The episodes on which `progress` has iterations left.
        """
        if self.progress.iterations_left:
            self.team.run(Core.begin, unfinished)
        try:
            self._run()
        except BaseException as error:
            with self.interrupts.held():
                self._save_on_stopping(error)
            raise

    def sent(self) -> PublishReport:
        """Waits for the latest version's upload, which until now went on beside other work."""
        if self._upload is None:
            raise UsageError("nothing has been published yet")
        return self._upload.result()

    def evaluate(self, evaluation: Evaluation) -> Metrics:
        """Of the latest version, on the workers."""
        started = time.perf_counter()
        self.audience.phase("evaluating")
        if not self._is_in_flight:  # The workers must not leave the version that a round has.
            for ordered in self._ahead:
                self._wait(ordered.rolled)
        found = evaluation.run(self.rollouts, self._upload, self._wait)
        self._last_step_at += time.perf_counter() - started
        return found

    def _run(self) -> None:
        args = self.args
        steps = self.schedule.steps
        if self.progress.step >= steps:
            say = logger.warning if self.progress.step > steps else logger.info
            say("this run is at step %d of %d; raise max_steps to go on", self.progress.step, steps)
        self.audience.phase("publishing the first weights")
        self.saver.pin_versions()
        self._publish()
        self.sent()
        self._last_step_at = time.perf_counter()
        self.audience.begin(self.progress, will_evaluate=self.evaluation is not None)
        if self.evaluation and args.eval_on_start and not self.progress.step:
            self.audience.evaluated(self.evaluation())
        if self.progress.iterations_left and self.progress.step < steps:
            self._learn(self.progress, None)
        rounds = self._rounds_left()
        while self.progress.step < steps and not self.audience.wants_stop:
            current = self._score(*self._next_round(rounds))
            self.team.run(Core.begin, current.episodes)
            self._learn(current.progress, current)
        self.sent()
        if self.saver.finish() is not None:  # There may be room for it by now.
            self.saver.save(self.progress)

    def _wait(self, rolled: Future[Rolled]) -> Rolled:
        """Waits for episodes. That may take hours, so the last step is saved when that is due."""
        while not rolled.done():
            self._save_by_the_clock()
            with contextlib.suppress(TimeoutError):
                rolled.exception(_CLOCK_CHECK_SECONDS)
        return rolled.result()

    @property
    def _is_in_flight(self) -> bool:
        return self.args.max_staleness > 1

    def _rounds_left(self) -> _Rounds:
        position = self.progress.position
        source = self.rows.starting_at(max(position - 1, 0))
        if position and next(source).trail != self.progress.trail and self.progress.trail:
            logger.warning("the dataset's first %d rows are not those that this run had", position)
        numbered = enumerate(source, position)
        starts = range(self.progress.step, self.schedule.steps, self.args.num_iterations)
        return (list(itertools.islice(numbered, prompts_per_step(self.args))) for _ in starts)

    def _next_round(self, rounds: _Rounds) -> tuple[list[Drawn], Rolled]:
        """Waits for it, and sees to it that the workers have others to go on with."""
        self._order(rounds, 1)
        if self._is_in_flight:
            self._lead = self._lead_needed()
            self._order(rounds, 1 + self._lead)
        self.audience.sampling()
        ordered = self._ahead.popleft()
        rolled = self._wait(ordered.rolled)
        if self.args.max_staleness == 1:
            self._order(rounds, 1)
        return ordered.rows, rolled

    def _lead_needed(self) -> int:
        """One more round if the trainer must wait, and one fewer if a spare one is only ageing."""
        are_over = [ordered.rolled.done() for ordered in self._ahead]
        if not are_over[0]:
            return min(self._lead + 1, self.args.max_staleness)
        has_spare = are_over[1:2] == [True]
        return max(self._lead - has_spare, 1)

    def _order(self, rounds: _Rounds, count: int) -> None:
        """Begins rounds with the latest weights, until `count` have yet to be taken.

        They are taken in order, and each makes one version. That is what bounds their staleness.
        """
        for rows in itertools.islice(rounds, max(count - len(self._ahead), 0)):
            groups = [drawn.group(position, self.args.num_generations) for position, drawn in rows]
            rolled = self.rollouts.begin(groups, self._upload, at_once=len(groups))
            self._ahead.append(_Ordered([drawn for _, drawn in rows], rolled))

    def _score(self, rows: list[Drawn], rolled: Rolled) -> _Round:
        args = self.args
        self._save_by_the_clock()
        self.audience.phase("scoring")
        scored = self.rollouts.score(rolled)
        transcripts = scored.transcripts
        advantages = np.ravel(rewards.advantages(scored.totals, args.scale_rewards))
        self.audience.scored(scored, advantages)
        self._flat_rounds = 0 if advantages.any() else self._flat_rounds + 1
        if self._flat_rounds == _FLAT_ROUNDS:
            self._warnings.warn(
                f"for {_FLAT_ROUNDS} steps, all completions of each prompt have had the same "
                "reward, so nothing is being learnt; check the reward and max_completion_length"
            )
        found = metrics.of_rewards(scored) | metrics.of_episodes(transcripts)
        found |= metrics.of_rollouts(rolled) | metrics.of_sync(rolled)
        progress = dataclasses.replace(
            self.progress,
            position=self.progress.position + len(rows),
            tokens=self.progress.tokens + sum(len(x.prompt) + x.length for x in transcripts),
            trail=rows[-1].trail,
            iterations_left=args.num_iterations,
        )
        return _Round(
            transcripts, episodes.of_round(transcripts, advantages, args), found, progress
        )

    def _learn(self, start: Progress, new: _Round | None) -> None:
        """Takes the steps of the round that the learner has, and then does what is due.

        Args:
            new: That round, unless it came from a checkpoint.
        """
        last = min(start.step + start.iterations_left, self.schedule.steps)
        for step in range(start.step + 1, last + 1):
            self.audience.learning()
            update = self.team.run(Core.differentiate, step)
            found = metrics.of_update(update, self.args)
            if new and step == start.step + 1:
                staleness = metrics.of_staleness(new.transcripts, self.sent().version)
                found = new.metrics | staleness | found
            self._take_step(
                dataclasses.replace(start, step=step, iterations_left=last - step), found
            )
            if step == last:
                self._publish()
            if self.audience.wants_versions:
                self.sent()
            self.audience.stepped(self.progress)
            if step < last:
                self._save_by_the_clock()
        self._evaluate_and_save(start.step)

    def _take_step(self, after: Progress, found: Metrics) -> None:
        """Applies the learner's gradient, or skips one that is not finite, and logs the step."""
        is_finite = math.isfinite(found["grad_norm"])
        with self.interrupts.held():
            if is_finite:
                self.team.run(Core.apply, self.schedule.rate(after.step))
            skipped = self.progress.skipped + (not is_finite)
            self.progress = dataclasses.replace(after, skipped=skipped)
            self._record(found)
        self._skipped_in_a_row = 0 if is_finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row == _MOST_SKIPPED_ROUNDS * self.args.num_iterations:
            raise UsageError(
                f"the gradient was not finite for {self._skipped_in_a_row} steps in a row, which "
                "were skipped; check the rewards' scale and any logprobs from a rollout_func, or "
                "go back to an earlier checkpoint"
            )
        if not is_finite:
            logger.warning("the gradient of step %d is not finite, so it is skipped", after.step)

    def _evaluate_and_save(self, before: int) -> None:
        schedule = self.schedule
        audience = self.audience
        step = self.progress.step
        is_due = audience.take_request("evaluate")
        is_due |= schedule.is_due(schedule.evaluate_every, before, step)
        if is_due and self.evaluation:
            audience.evaluated(self.evaluation())
        is_due = audience.take_request("save") or schedule.is_due(schedule.save_every, before, step)
        if is_due or (audience.wants_stop and schedule.save_every):
            self._save(is_provisional=False)
            if audience.wants_checkpoints and self.saver.finish() is None:
                audience.saved()
        self._save_by_the_clock()

    def _save_by_the_clock(self) -> None:
        if self.schedule.save_every and self.saver.is_due(self.progress.step):
            self._save(is_provisional=True)

    def _save(self, is_provisional: bool) -> None:
        self.saver.save(self.progress, is_provisional)
        if self.args.save_total_limit:
            self.sent()
            self.saver.pin_versions()

    def _publish(self) -> None:
        self._upload = self.team.run(Core.publish, self.progress.step)
        if self._is_in_flight:
            self.rollouts.follow(self._upload)

    def _record(self, found: Metrics) -> None:
        step = self.progress.step
        before, self._last_step_at = self._last_step_at, time.perf_counter()
        counts = {
            "learning_rate": self.schedule.rate(step),
            "epoch": self.schedule.epoch(step),
            "skipped_steps": self.progress.skipped,
            "num_tokens": self.progress.tokens,
            "step_time": self._last_step_at - before,
        }
        self.audience.log.add({"step": step} | found | counts)

    def _save_on_stopping(self, cause: BaseException) -> None:
        step = self.progress.step
        if not step:
            return
        if not self.schedule.save_every:
            logger.warning("stopping after step %d with no checkpoint, as saving is off", step)
            return
        logger.warning("stopping after step %d, and saving it; Ctrl-C twice skips that", step)
        try:
            self.saver.save(self.progress)
            self.saver.finish()
        except Exception as error:  # It must not hide the one that ended the run.
            logger.warning("step %d could not be saved: %.300s", step, error)
        if saved := checkpoints.steps(self.saver.folder):
            advice = (
                f"{self.saver.folder} has step {saved[-1]}. To go on, run the same command with "
                "--resume, or call train(resume_from_checkpoint=True)"
            )
            logger.warning("%s", advice)
            cause.add_note(advice)  # A long traceback would push the warning out of sight.
