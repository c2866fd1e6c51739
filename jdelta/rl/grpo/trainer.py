"""The GRPO trainer: fp32 master weights here, and workers that follow them through a stream."""

import contextlib
import functools
import itertools
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jdelta.errors import DigestError, UsageError
from jdelta.interop import checkout
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl import compilation, interrupts
from jdelta.rl.grpo import batch, figure, metrics, rewards
from jdelta.rl.grpo.checkpoints import Checkpoints, Progress
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.learner import Learner
from jdelta.rl.grpo.metrics import Log, Metrics
from jdelta.rl.grpo.rewards import RewardFunction, Rewards
from jdelta.rl.grpo.rows import Row, Rows
from jdelta.rl.rollout import prompts
from jdelta.rl.workers import pool
from jdelta.rl.workers.board import Board, Order
from jdelta.rl.workers.dispatcher import Dispatcher
from jdelta.sync.publisher import Publisher
from jdelta.sync.report import PublishReport


class _Round(NamedTuple):
    """Prompts that are being sampled, and the version that samples them."""

    rows: list[Row]
    prompts: list[list[int]]
    sent: PublishReport


class GRPOTrainer:
    """Trains a model on rewards for its own completions.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        reward_funcs: Each takes the keywords `prompts`, `completions`, `completion_ids` and the
            dataset's other columns, and returns a number or None for each completion.
        args: The settings.
        train_dataset: Rows with a "prompt": a string, chat messages, or token ids.
        on_step: Called with each step's metrics.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        args: GRPOConfig | None = None,
        train_dataset: Iterable[Row] = (),
        *,
        on_step: Callable[[Metrics], None] = lambda _: None,
    ) -> None:
        self._args = args = args or GRPOConfig()
        self._rows = Rows(train_dataset, args.seed)
        self._rewards = Rewards(reward_funcs, args.reward_weights)
        self._rewards.check(self._rows.first)
        if jax.process_count() > 1:
            raise UsageError("GRPOTrainer runs on one host; a Publisher of your own can span many")
        self._mesh = layout.make_mesh(*args.mesh)
        self._checkpoint = Checkpoint(model)
        self._folder = pathlib.Path(args.output_dir).expanduser()
        self._on_step = on_step

    def train(self, resume_from_checkpoint: bool = False) -> list[Metrics]:
        """Trains to `max_steps`, writes the results, and returns every step's metrics.

        With `resume_from_checkpoint` it goes on from the latest checkpoint, if there is one.
        """
        args, log = self._args, Log(self._folder / "metrics.jsonl")
        self._claim_folder(log, resume_from_checkpoint)
        compilation.cache_on_disk()
        board = Board(args.url or str(self._folder))
        with contextlib.ExitStack() as stack:
            stack.enter_context(interrupts.never_lost())
            checkpoints = Checkpoints(self._folder / "checkpoints", args.save_total_limit)
            stack.callback(checkpoints.close)
            progress = checkpoints.progress() or Progress(args.seed)
            if progress.seed != args.seed:
                raise UsageError(f"this run has the seed {progress.seed}, not {args.seed}")
            dispatcher = stack.enter_context(pool.session(board, self._checkpoint, args))
            learner = Learner(self._checkpoint, args, self._mesh)
            if progress.step:
                learner.state = checkpoints.restore(progress.step, learner.state)
            log.rewind(progress.step)
            publisher = Publisher(
                board.stream_url,
                dtype=args.dtype,
                convert=functools.partial(layout.to_hf, self._checkpoint.config),
                files=self._checkpoint.folder,
            )
            stack.enter_context(publisher)
            self._loop(progress, learner, publisher, dispatcher, checkpoints, log)
        checkout.to_folder(board.stream_url, self._folder / "model", replace=True)
        if log.history:
            figure.save(log.history, self._folder / "run.png")
        return log.history

    def _claim_folder(self, log: Log, resume: bool) -> None:
        if not isinstance(resume, bool):
            raise UsageError("resume_from_checkpoint is True or False; the latest one is used")
        begun = (log.path.is_file() and log.path.stat().st_size) or any(
            any(self._folder.glob(f"{name}/*")) for name in ("checkpoints", "model", "drafter")
        )
        if begun and not resume:
            raise UsageError(f"{self._folder} already holds a run; resume it, or choose another")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot create {self._folder}: {error.strerror}") from None

    def _loop(
        self,
        progress: Progress,
        learner: Learner,
        publisher: Publisher,
        dispatcher: Dispatcher,
        checkpoints: Checkpoints,
        log: Log,
    ) -> None:
        args, rows = self._args, self._rows.starting_at(progress.position)
        sent = publisher.publish(learner.state.params, step=progress.step).result()
        ahead, started = None, time.perf_counter()
        while progress.step < args.max_steps:
            steps = range(progress.step, args.max_steps)[: args.num_iterations]
            try:
                current = ahead or self._submit(dispatcher, rows, progress.position, sent)
                batches, found, tokens = self._collect(dispatcher, current)
                position, ahead = progress.position + len(current.rows), None
                if args.max_staleness and steps.stop < args.max_steps:
                    ahead = self._submit(dispatcher, rows, position, sent)
            except Exception:  # A bad row or reward function, say. The steps so far are sound.
                if args.save_steps:
                    checkpoints.save(learner.state, progress)
                raise
            progress = Progress(args.seed, steps.stop, position, progress.tokens + tokens)
            for step, update in zip(steps, learner.learn(batches), strict=False):
                if step + 1 == steps.stop:
                    sent = publisher.publish(learner.state.params, step=steps.stop).result()
                found |= metrics.of_update(update, bool(args.beta))
                timing = {"num_tokens": progress.tokens, "step_time": time.perf_counter() - started}
                started = time.perf_counter()
                log.add({"step": step + 1} | found | timing)
                self._on_step(log.history[-1])
                found = {}
            every = args.save_steps
            if every and (
                steps.stop // every > steps.start // every or steps.stop == args.max_steps
            ):
                checkpoints.save(learner.state, progress)

    def _submit(
        self,
        dispatcher: Dispatcher,
        source: Iterator[tuple[int, Row]],
        position: int,
        sent: PublishReport,
    ) -> _Round:
        """A prompt's request id is its position, so any worker gives it the same completions."""
        count = self._args.completions_per_step // self._args.num_generations
        taken = list(itertools.islice(source, count))
        encoded = [
            prompts.encode(self._checkpoint, row["prompt"], f"the prompt of row {index}")
            for index, row in taken
        ]
        dispatcher.submit(Order(position, sent.version, dict(enumerate(encoded, position))))
        return _Round([row for _, row in taken], encoded, sent)

    def _collect(
        self, dispatcher: Dispatcher, current: _Round
    ) -> tuple[list[batch.Batch], Metrics, int]:
        """The micro-batches, the rollouts' metrics, and the number of their tokens."""
        args, rollouts, size = self._args, dispatcher.collect(), self._args.num_generations
        for worker, result in rollouts.results:
            if result.sync.digest != current.sent.digest:
                raise DigestError(
                    f"at version {result.sync.version}, worker {worker} has {result.sync.digest} "
                    f"and the trainer has {current.sent.digest}"
                )
        samples = [sample for group in rollouts.groups.values() for sample in group]
        ids = [sample.token_ids for sample in samples]
        texts = [prompts.decode(self._checkpoint, tokens) for tokens in ids]
        scores = self._rewards.score([row for row in current.rows for _ in range(size)], texts, ids)
        totals = self._rewards.total(scores).reshape(-1, size)
        advantages = np.ravel(rewards.advantages(totals, args.scale_rewards))
        found = metrics.of_rewards(totals, scores, self._rewards.names)
        found |= metrics.of_rollouts(rollouts) | metrics.of_sync(current.sent, rollouts)
        tokens = size * sum(map(len, current.prompts)) + sum(map(len, ids))
        return batch.collate(current.prompts, samples, advantages, args), found, tokens
