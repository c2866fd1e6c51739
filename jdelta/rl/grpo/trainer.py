"""The GRPO trainer: fp32 master weights here, and workers that follow them through a stream."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence

import jax
import xxhash

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.interop import checkout
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.notices import logger
from jdelta.rl import compilation
from jdelta.rl.grpo import loop, origins, rows
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.checkpoints import Checkpoints, Progress
from jdelta.rl.grpo.config import GRPOConfig, prompts_per_step
from jdelta.rl.grpo.folder import RunFolder
from jdelta.rl.grpo.learner import Learner
from jdelta.rl.grpo.metrics import Log, Metrics
from jdelta.rl.grpo.rewards import RewardFunction, Rewards
from jdelta.rl.grpo.rows import Row, Rows
from jdelta.rl.grpo.watch import figure
from jdelta.rl.interrupts import Interrupts
from jdelta.rl.rollout.prompts import Encoder
from jdelta.rl.workers import gpus, pool
from jdelta.rl.workers.board import Board
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync.publisher import Publisher


class GRPOTrainer:
    """Trains a model on rewards for its own completions.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        reward_funcs: Each takes the keywords `prompts`, `completions`, `completion_ids` and the
            dataset's other columns, and returns a number or None for each completion.
        args: The settings.
        train_dataset: Rows with a "prompt": a string, chat messages, or token ids.
        on_step: Called with each step's metrics.
        revision: The model's branch, tag or commit on the Hub.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        reward_funcs: RewardFunction | Sequence[RewardFunction],
        args: GRPOConfig | None = None,
        train_dataset: Iterable[Row] = (),
        *,
        on_step: Callable[[Metrics], None] = lambda _: None,
        revision: str | None = None,
    ) -> None:
        self._args = args = args or GRPOConfig()
        self._rows = Rows(train_dataset, args.seed)
        self._rewards = Rewards(reward_funcs, args.reward_weights)
        self._rewards.check(self._rows.first)
        gpus.start_trainer(args)
        if jax.process_count() > 1:
            raise UsageError("GRPOTrainer runs on one host; a Publisher of your own can span many")
        self._mesh = layout.make_mesh(*args.mesh)
        self._checkpoint = Checkpoint(model, revision)
        self._on_step = on_step

    def train(self, resume_from_checkpoint: bool = False) -> list[Metrics]:
        """Trains to `max_steps`, writes the results, and returns every step's metrics.

        With `resume_from_checkpoint` it goes on from the latest checkpoint, if there is one.
        Ctrl-C, SIGTERM or an error first saves the last whole step, unless `save_steps` is 0.
        """
        if not isinstance(resume_from_checkpoint, bool):
            raise UsageError("resume_from_checkpoint is True or False; the latest one is used")
        args = self._args
        folder = RunFolder(args.output_dir, resume_from_checkpoint)
        encoder = Encoder(self._checkpoint, today=folder.began)
        made_from = origins.gather(self._checkpoint, self._check_rows(encoder), self._rewards, args)
        compilation.cache_on_disk()
        board = Board(args.url or str(folder.path), args.store_timeout)
        board.check_free()
        folder.open()
        log = Log(folder.metrics)
        with contextlib.ExitStack() as stack:
            interrupts = stack.enter_context(Interrupts())
            checkpoints = Checkpoints(folder.checkpoints, args.save_total_limit)
            stack.callback(checkpoints.close)
            progress = checkpoints.progress() or Progress(args.seed)
            if progress.seed != args.seed:
                raise UsageError(f"this run has the seed {progress.seed}, not {args.seed}")
            dispatcher = stack.enter_context(pool.session(board, self._checkpoint, args, folder))
            learner = Learner(self._checkpoint, args, self._mesh)
            if progress.step:
                learner.state = checkpoints.restore(progress.step, learner.state)
            folder.note_start(progress.step, made_from)
            log.rewind(progress.step)
            publisher = Publisher(
                board.stream_url,
                dtype=args.dtype,
                convert=functools.partial(layout.to_hf, self._checkpoint.config),
                files=stack.enter_context(self._checkpoint.files()),
                store_timeout=args.store_timeout,
            )
            last = loop.Loop(
                args=args,
                rows=self._rows,
                encoder=encoder,
                rewards=self._rewards,
                dispatcher=dispatcher,
                learner=learner,
                publisher=stack.enter_context(publisher),
                checkpoints=checkpoints,
                log=log,
                interrupts=interrupts,
                on_step=self._on_step,
                progress=progress,
                unfinished=self._fitting(checkpoints.unfinished(progress)),
            ).run()
        stream = Stream(Store(board.stream_url, args.store_timeout))
        head = stream.existing()
        with folder.replacing("model") as path:
            checkout.write(stream, head, stream.version(head.id, last.version), path, "hf")
        if log.history:
            with folder.replacing("run.png") as path:
                figure.save(log.history, path)
        return log.history

    def _check_rows(self, encoder: Encoder) -> origins.Dataset:
        """Raises for a prompt that would stop the run later. Returns what identifies the rows."""
        args, hashed, wait = self._args, xxhash.xxh3_128(), notices.Wait()
        refused: list[str] = []
        for drawn in self._rows.survey():
            hashed.update(rows.serialised(drawn.row))
            wait.mention("checking the dataset's prompts before the first step")
            try:
                loop.encode(encoder, drawn)
            except UsageError as error:
                refused.append(str(error))
        if refused or self._rows.is_sampled:
            rounds = -(-args.max_steps // args.num_iterations)
            count = min(rounds * prompts_per_step(args), self._rows.size or 1)
            for drawn in itertools.islice(self._rows.starting_at(0), count):
                loop.encode(encoder, drawn)
        if refused:
            logger.warning(
                "%s. This run will not draw it, but a longer one would stop at it (rows like "
                "this: %d)",
                refused[0],
                len(refused),
            )
        return origins.Dataset(self._rows.size, hashed.hexdigest())

    def _fitting(self, unfinished: list[Batch]) -> list[Batch]:
        if any(len(batch.tokens) % self._args.mesh[0] for batch in unfinished):
            logger.warning("the checkpoint's last rollouts do not fit this mesh, and are dropped")
            return []
        return unfinished
