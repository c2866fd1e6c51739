"""The steps of a run: sample, score, update, publish, and save."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jdelta import notices
from jdelta.errors import DigestError
from jdelta.notices import logger
from jdelta.rl.grpo import batch, metrics, rewards
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.checkpoints import Checkpoints, Progress
from jdelta.rl.grpo.config import GRPOConfig, prompts_per_step
from jdelta.rl.grpo.learner import Learner
from jdelta.rl.grpo.metrics import Log, Metrics
from jdelta.rl.grpo.rewards import Rewards
from jdelta.rl.grpo.rows import Drawn, Rows
from jdelta.rl.interrupts import Interrupts
from jdelta.rl.rollout.prompts import Encoder
from jdelta.rl.workers.board import Order
from jdelta.rl.workers.dispatcher import Dispatcher
from jdelta.sync.publisher import Publisher
from jdelta.sync.report import PublishReport

_FLAT_ROUNDS = 10  # In a row with no advantage at all, which is then no accident.


class _Ordered(NamedTuple):
    """Prompts that are being sampled, and the version that samples them."""

    rows: list[Drawn]
    prompts: list[list[int]]
    sent: PublishReport


class _Round(NamedTuple):
    """Scored rollouts, on which one or more steps are taken."""

    batches: list[Batch]
    metrics: Metrics  # Of the rollouts. They go with the first step.
    progress: Progress  # With these rollouts counted, and no step on them.


@dataclasses.dataclass
class Loop:
    """Takes a run from `progress` to its last step.

    The learner's state, `progress`, `unfinished` and the log move together, between two steps.
    """

    args: GRPOConfig
    rows: Rows
    encoder: Encoder
    rewards: Rewards
    dispatcher: Dispatcher
    learner: Learner
    publisher: Publisher
    checkpoints: Checkpoints
    log: Log
    interrupts: Interrupts
    on_step: Callable[[Metrics], None]
    progress: Progress
    unfinished: list[Batch]  # The micro-batches of a round that has iterations left.
    _warnings: notices.Once = dataclasses.field(init=False, default_factory=notices.Once)
    _flat_rounds: int = dataclasses.field(init=False, default=0)
    _last_step_at: float = dataclasses.field(init=False, default=0.0)

    def run(self) -> PublishReport:
        """Returns the last version. Whatever ends it early, the last whole step is saved."""
        try:
            return self._run()
        except BaseException as error:
            with self.interrupts.held():
                self._save_on_stopping(error)
            raise

    def _run(self) -> PublishReport:
        args, source = self.args, self._remaining_rows()
        if self.progress.step > args.max_steps:
            logger.warning("this run is at step %d already, past max_steps", self.progress.step)
        sent = self._publish()
        self._last_step_at = time.perf_counter()
        if self.unfinished and self.progress.step < args.max_steps:
            sent = self._learn(_Round(self.unfinished, {}, self.progress))
        ahead = None
        while self.progress.step < args.max_steps:
            current = self._collect(ahead or self._order(source, self.progress.position, sent))
            is_last = self.progress.step + args.num_iterations >= args.max_steps
            ahead = None
            if args.max_staleness and not is_last:
                ahead = self._order(source, current.progress.position, sent)
            sent = self._learn(current)
        with self.interrupts.held():
            self.checkpoints.wait()
        return sent

    def _remaining_rows(self) -> Iterator[Drawn]:
        position = self.progress.position
        source = self.rows.starting_at(max(position - 1, 0))
        if position and next(source).trail != self.progress.trail and self.progress.trail:
            logger.warning("the dataset's first %d rows are not those that this run had", position)
        return source

    def _order(self, source: Iterator[Drawn], position: int, sent: PublishReport) -> _Ordered:
        """A prompt's request id is its position, so any worker gives it the same completions."""
        taken = list(itertools.islice(source, prompts_per_step(self.args)))
        encoded = [encode(self.encoder, drawn) for drawn in taken]
        self.dispatcher.submit(Order(position, sent.version, dict(enumerate(encoded, position))))
        return _Ordered(taken, encoded, sent)

    def _collect(self, ordered: _Ordered) -> _Round:
        args, rollouts, size = self.args, self.dispatcher.collect(), self.args.num_generations
        for worker, result in rollouts.results:
            if result.sync.digest != ordered.sent.digest:
                raise DigestError(
                    f"at version {result.sync.version}, worker {worker} has {result.sync.digest} "
                    f"and the trainer has {ordered.sent.digest}"
                )
        samples = [sample for group in rollouts.groups.values() for sample in group]
        ids = [sample.token_ids for sample in samples]
        rows = [drawn.row for drawn in ordered.rows for _ in range(size)]
        scores = self.rewards.score(rows, list(map(self.encoder.decode, ids)), ids)
        totals = self.rewards.total(scores).reshape(-1, size)
        advantages = np.ravel(rewards.advantages(totals, args.scale_rewards))
        self._flat_rounds = 0 if advantages.any() else self._flat_rounds + 1
        if self._flat_rounds == _FLAT_ROUNDS:
            self._warnings.warn(
                f"for {_FLAT_ROUNDS} steps, all completions of each prompt have had the same "
                "reward, so nothing is being learnt; check the reward and max_completion_length"
            )
        found = metrics.of_rewards(totals, scores, self.rewards.names)
        found |= metrics.of_rollouts(rollouts) | metrics.of_sync(ordered.sent, rollouts)
        tokens = size * sum(map(len, ordered.prompts)) + sum(map(len, ids))
        progress = dataclasses.replace(
            self.progress,
            position=self.progress.position + len(ordered.rows),
            tokens=self.progress.tokens + tokens,
            trail=ordered.rows[-1].trail,
            iterations_left=args.num_iterations,
        )
        return _Round(batch.collate(ordered.prompts, samples, advantages, args), found, progress)

    def _learn(self, current: _Round) -> PublishReport:
        """Takes a round's steps, and returns the version that they lead to."""
        args, first = self.args, current.progress.step
        last = min(first + current.progress.iterations_left, args.max_steps)
        batches, found = self.learner.prepare(current.batches), current.metrics
        for step in range(first + 1, last + 1):
            gradients, update, batches = self.learner.gradients(batches)
            with self.interrupts.held():
                self.learner.apply(gradients)
                self.progress = dataclasses.replace(
                    current.progress, step=step, iterations_left=last - step
                )
                self.unfinished = batches if step < last else []
                self._log(found | metrics.of_update(update, bool(args.beta)))
            del gradients
            if step == last:
                sent = self._publish()
            self.on_step(self.log.history[-1])
            found = {}
        every = args.save_steps
        if every and (last // every > first // every or last == args.max_steps):
            with self.interrupts.held():
                self.checkpoints.save(self.learner.state, self.progress, self.unfinished)
        return sent

    def _publish(self) -> PublishReport:
        return self.publisher.publish(self.learner.state.params, step=self.progress.step).result()

    def _log(self, found: Metrics) -> None:
        before, self._last_step_at = self._last_step_at, time.perf_counter()
        timing = {"num_tokens": self.progress.tokens, "step_time": self._last_step_at - before}
        self.log.add({"step": self.progress.step} | found | timing)

    def _save_on_stopping(self, cause: BaseException) -> None:
        step = self.progress.step
        if not step:
            return
        if not self.args.save_steps:
            logger.warning("stopping after step %d with no checkpoint, as save_steps is 0", step)
            return
        logger.warning("stopping after step %d, and saving it; Ctrl-C twice skips that", step)
        try:
            self.checkpoints.save(self.learner.state, self.progress, self.unfinished)
            self.checkpoints.wait()
        except Exception as error:  # It must not hide the one that ended the run.
            logger.warning("step %d could not be saved: %.300s", step, error)
        if saved := self.checkpoints.latest():
            advice = (
                f"{self.checkpoints.folder} has step {saved}. To go on, run the same command with "
                "--resume, or call train(resume_from_checkpoint=True)"
            )
            logger.warning("%s", advice)
            cause.add_note(advice)  # A long traceback would push the warning out of sight.


def encode(encoder: Encoder, drawn: Drawn) -> list[int]:
    return encoder.encode(drawn.row["prompt"], f"the prompt of row {drawn.number}")
