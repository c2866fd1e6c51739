"""The GRPO trainer: fp32 master weights here, and workers that follow them through a stream."""

import asyncio
import contextlib
import datetime
import functools
import os
import pathlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from jdelta import compilation
from jdelta.engine.platform import describe_devices, warn_if_gpu_is_unused
from jdelta.engine.policy import AdaptedPolicy, Policy
from jdelta.engine.prompts import Prompt, PromptEncoder, prompt_list
from jdelta.engine.sampler import Completion
from jdelta.errors import JdeltaError, UsageError
from jdelta.models import lora, sharding
from jdelta.models.attention import packed_kernel_obstacle
from jdelta.models.huggingface import HFCheckpoint
from jdelta.notices import logger
from jdelta.rl.agent import custom
from jdelta.rl.agent.custom import Custom, RolloutFunction
from jdelta.rl.agent.environments import Factory
from jdelta.rl.agent.player import Player
from jdelta.rl.agent.toolbox import Tool
from jdelta.rl.grpo import (
    checkpoints,
    config,
    evaluation,
    origins,
    preflight,
    resuming,
    schedule,
    survey,
    team,
    trl,
)
from jdelta.rl.grpo.agent import Agent
from jdelta.rl.grpo.config import GRPOConfig, groups_in_flight
from jdelta.rl.grpo.core import Core
from jdelta.rl.grpo.evaluation import Datasets, Evaluation, Named
from jdelta.rl.grpo.loop import Loop
from jdelta.rl.grpo.metrics import Metrics
from jdelta.rl.grpo.objective import product_dtype
from jdelta.rl.grpo.results import Result
from jdelta.rl.grpo.resuming import Resume, Resumed
from jdelta.rl.grpo.rewards import RewardFunction, Rewards
from jdelta.rl.grpo.rollouts import Rollouts
from jdelta.rl.grpo.rows import Row
from jdelta.rl.grpo.saved import Progress
from jdelta.rl.grpo.saving import Saver
from jdelta.rl.grpo.schedule import Schedule
from jdelta.rl.grpo.team import Team
from jdelta.rl.grpo.watch import trackers
from jdelta.rl.grpo.watch.audience import Audience
from jdelta.rl.grpo.watch.callbacks import Callbacks
from jdelta.rl.grpo.watch.view import View
from jdelta.rl.interrupts import Interrupts
from jdelta.rl.workers import gpus, pool
from jdelta.rl.workers.board import Board
from jdelta.rl.workers.dispatcher import Dispatcher
from jdelta.store.kv import Store
from jdelta.store.stream import Stream
from jdelta.sync import arguments


class GRPOTrainer:
    """Trains a model on rewards for its own completions.

    After `jax.distributed.initialize`, every host makes the same trainer and calls `train`.

    Rewards, tools, environments, callbacks and a `rollout_func` get their own copies of all data.
    A subclass that overrides one of TRL's hooks, such as `compute_loss`, is refused.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        reward_funcs: Each takes the keywords `prompts`, `completions`, `completion_ids`, the
            dataset's other columns and `trainer_state`, or those of them that it names. It returns
            a number or None for each completion, and may be async. None is allowed if an
            environment has `get_reward`.
        args: The settings.
        train_dataset: Rows with a "prompt": a string, chat messages, or token ids. They are
            optional if an environment's `reset` gives the prompt.
        eval_dataset: More such rows, or a dict of datasets by name.
        processing_class: A Transformers tokenizer, in place of the model's own.
        callbacks: Transformers' `TrainerCallback`s.
        peft_config: PEFT's `LoraConfig` or jdelta's. Only adapters are then trained and synced.
        tools: Plain or async functions that the model may call, with type hints and docstrings.
        environment_factory: Makes an object for one episode at a time, with `reset(**row)` and
            perhaps `get_reward()`. Its other public methods are tools. In a dict of factories, a
            row's "environment" chooses.
        rollout_func: Plays the episodes in place of all that. From a list of prompts and this
            trainer, it returns a dict of `prompt_ids`, `completion_ids`, `logprobs`, perhaps
            `env_mask`, and any columns for the rewards.
        on_step: Called with each step's metrics, once any version that it made is in the stream.
        revision: The model's branch, tag or commit on the Hub.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Iterable[Row] | None = None,
        eval_dataset: Datasets | None = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        rollout_func: RolloutFunction | None = None,
        on_step: Callable[[Metrics], None] | None = None,
        revision: str | None = None,
    ) -> None:
        trl.refuse_hooks(self)
        args = args or GRPOConfig()
        preflight.check_kinds(model, args, processing_class)
        if eval_dataset is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise UsageError("eval_strategy and eval_on_start need an eval_dataset")
        trackers.check_installed(args)
        schedule.warn_of_overruled(args)
        self._agent = agent = Agent(tools, environment_factory, rollout_func)
        self._rows = agent.rows(train_dataset, args)
        if train_dataset is None or self._rows.size is None:
            args = config.without_epochs(args)
        if train_dataset is None and args.max_steps < 0:
            raise UsageError("with no train_dataset there are no epochs; set max_steps")
        self._shown_args = args  # The user's code gets these, and the run goes by copies.
        self._given_args = self._args = config.changed(args, {})
        self._schedule = Schedule.of(self._args, self._rows.size)
        self._rewards = Rewards(reward_funcs, args.reward_weights, agent.reward_names)
        agent.check_rewards(self._rewards, self._rows.first)
        self._eval_rows = None if eval_dataset is None else self._read(eval_dataset)
        gpus.start_trainer(args)
        warn_if_gpu_is_unused()
        self._mesh = sharding.make_global_mesh(*args.mesh)
        self._checkpoint = HFCheckpoint(model, revision)
        preflight.check_dropout(self._checkpoint, args)
        if processing_class is not None:
            self._checkpoint.use_tokenizer(processing_class)
        self._adapter = None
        if peft_config is not None:
            settings = lora.peft_settings(peft_config)
            self._adapter = lora.parse_peft(settings, self._checkpoint.config, "peft_config")
        self._callbacks = Callbacks(callbacks or (), args, self._schedule, self._checkpoint)
        self._on_step = on_step
        self._loop: Loop | None = None  # While it trains.
        self._rollouts: Rollouts | None = None  # While it trains or evaluates.
        self._version: int | None = None  # Of the stream, once it has trained.
        self._own_evaluation: Evaluation | None = None  # While it trains.
        self._callbacks.call("on_init_end")

    @property
    def args(self) -> GRPOConfig:
        """The run's settings."""
        return self._shown_args

    @property
    def processing_class(self) -> Any:
        """The tokenizer."""
        return self._checkpoint.tokenizer

    @property
    def state(self) -> Any:
        """Transformers' `TrainerState`, with `global_step` and `log_history`. It is host 0's."""
        return self._callbacks.state

    @property
    def is_evaluating(self) -> bool:
        """Whether the `rollout_func`, reward, tool or environment that asks is evaluating."""
        return self._rollouts is not None and self._rollouts.is_evaluating

    def add_callback(self, callback: Any) -> None:
        """Adds one of Transformers' `TrainerCallback`s, as a class or an instance."""
        self._callbacks.add(callback)

    def train(self, resume_from_checkpoint: Resume = False) -> list[Metrics]:
        """Trains to the last step, writes the results, and returns every step's metrics.

        Ctrl-C, SIGTERM or an error first saves the last whole step, unless saving is off.

        Args:
            resume_from_checkpoint: True goes on from the latest checkpoint, if there is one. A
                path is a checkpoint of this run or another, or a run's folder for its latest.
        """
        trl.refuse_hooks(self)
        compilation.cache_on_disk()
        core = Core(self._checkpoint, self._given_args, self._mesh, self._adapter)
        with Interrupts() as interrupts, core, contextlib.closing(self._agent):
            hosts = Team(core, interrupts)
            work = functools.partial(self._lead, hosts, interrupts, resume_from_checkpoint)
            history, self._version = hosts.lead(work)
        return history

    def evaluate(
        self,
        eval_dataset: Datasets | None = None,
        ignore_keys: object = None,
        metric_key_prefix: str = "eval",
    ) -> Metrics:
        """Samples for every prompt, and returns the metrics of rewards and lengths as `eval_*`.

        It uses the last weights that `train` published, and before that the starting model.

        Args:
            eval_dataset: Rows, or a dict of datasets by name. By default, the trainer's.
            ignore_keys: As in TRL, it names outputs of the model to leave out, and there are none.
            metric_key_prefix: In place of "eval" in the metrics' names.
        """
        found = self._run_evaluation(eval_dataset)
        return {metric_key_prefix + name.removeprefix("eval"): x for name, x in found.items()}

    def generate(
        self, prompts: Sequence[Prompt] | Prompt, *, max_new_tokens: int | None = None
    ) -> list[Completion]:
        """For a `rollout_func`: one completion for each prompt, from the run's workers.

        It has the run's settings, and may be called from many threads. A prompt that is repeated
        gets a different completion each time.

        Args:
            prompts: Each is a string, a list of chat messages, or token ids.
            max_new_tokens: By default, `max_completion_length`.
        """
        most = self._args.max_completion_length if max_new_tokens is None else max_new_tokens
        most = arguments.whole("max_new_tokens", most, least=1)
        if self._rollouts is None:
            raise UsageError(custom.ONLY_INSIDE)
        return self._rollouts.generate(prompt_list(prompts), most)

    def save_model(
        self, output_dir: str | os.PathLike[str] | None = None, *, merge: bool = False
    ) -> None:
        """Writes a Hugging Face folder, or with LoRA an adapter that PEFT loads. Host 0 does it.

        Args:
            output_dir: By default, the run's.
            merge: Add the adapters into their base, and write the whole model.
        """
        version = self._loop.sent().version if self._loop else self._version
        if version is None:
            raise UsageError("nothing has been trained yet; call train first")
        if team.is_leader():
            path = pathlib.Path(output_dir or self._args.output_dir).expanduser()
            self._result(version).install(path, merge)

    def _lead(
        self, hosts: Team, interrupts: Interrupts, resume: Resume
    ) -> tuple[list[Metrics], int]:
        """The first host's part. Returns the metrics and the last version."""
        run, resumed = resuming.find(self._args.output_dir, resume)
        kept = self._take_up_settings(resumed)
        args = self._args
        progress = resumed.saved.progress if resumed else Progress(args.seed)
        if self._eval_rows:
            run.check_evaluations()
        with View(self._schedule.steps, self._lines(), args.disable_tqdm) as view:
            view.name_devices("trainer", self._describe_devices())
            view.phase("checking the prompts")
            player = self._player(run.began)
            check = functools.partial(self._agent.check_prompt, player)
            dataset = survey.take(self._rows, check, self._schedule)
            if self._eval_rows:
                self._own_evaluation = self._evaluation(self._eval_rows, player)
            view.phase("loading the model")
            made_from = origins.gather(
                model=self._checkpoint.name,
                hashes=preflight.check_model(hosts, self._checkpoint, self._adapter, args, resumed),
                dataset=dataset.identity,
                rewards=self._rewards.functions,
                tools=self._agent.functions,
                args=args,
                adapter=self._adapter,
            )
            board = self._board()
            board.check_free()
            run.open()
            audience = Audience(self._schedule, run, view, self._callbacks, self._on_step)
            session = pool.session(
                board,
                self._checkpoint,
                args,
                run,
                self._adapter,
                on_join=functools.partial(view.name_devices, "worker"),
                keeps_drafter=bool(resumed) and not run.has_changed("drafter", made_from),
            )
            with contextlib.closing(audience):
                with session as dispatcher, self._rolling(player, dispatcher) as rollouts:
                    preflight.load_checked(hosts, kept, dataset.longest_prompt, resumed)
                    checkpoints.rewind(run.checkpoints, progress.step)
                    hosts.run(Core.open, board.stream_url, run.checkpoints)
                    run.note_start(progress.step, made_from)
                    trimmed = self._stream() if args.save_total_limit else None
                    saver = Saver(hosts, interrupts, run.checkpoints, progress.step, trimmed)
                    loop = Loop(
                        args=args,
                        schedule=self._schedule,
                        rows=self._rows,
                        rollouts=rollouts,
                        evaluation=self._scheduled_evaluation if self._eval_rows else None,
                        team=hosts,
                        saver=saver,
                        audience=audience,
                        interrupts=interrupts,
                        progress=progress,
                    )
                    with self._running(loop):
                        loop.run(resumed.episodes if resumed else [])
                    failure = saver.finish()
                    hosts.run(Core.close)
                view.phase("writing the model")
                version = loop.sent().version
                with run.replacing("model") as path:
                    self._result(version).write(path)
                saver.trim_stream()
                audience.end()
        if failure is not None:
            raise UsageError(f"{run.path} has the model, but not its last checkpoint: {failure}")
        return audience.log.history, version

    def _take_up_settings(self, resumed: Resumed | None) -> dict[str, Any]:
        """Settles the run's settings and schedule. Returns those that it keeps from before."""
        own = config.kept(self._given_args, resumed.model.settings) if resumed else {}
        kept = {name: x for name, x in own.items() if x != getattr(self._given_args, name)}
        self._args = config.changed(self._given_args, kept)
        self._schedule = Schedule.of(self._args, self._rows.size)
        if kept:
            logger.info(
                "this run keeps its own %s", ", ".join(f"{k}={x!r}" for k, x in kept.items())
            )
        if self._shown_args != self._args:
            self._shown_args = config.changed(self._args, {})
        if resumed:
            at = resumed.saved.progress
            self._schedule = self._schedule.resumed_at(at.step + at.iterations_left, at.position)
        self._callbacks.reset(self._shown_args, self._schedule)
        return kept

    def _run_evaluation(self, eval_dataset: Datasets | None) -> Metrics:
        rows = self._eval_rows if eval_dataset is None else self._read(eval_dataset)
        if rows is None:
            raise UsageError("there is no eval_dataset")
        if self._loop:
            own = self._own_evaluation if eval_dataset is None else None
            return self._loop.evaluate(own or self._evaluation(rows, self._loop.rollouts.player))
        player = self._player()
        wanted = self._evaluation(rows, player)
        with (
            contextlib.closing(self._agent),
            pool.here(self._policy(), self._args) as dispatcher,
            self._rolling(player, dispatcher) as rollouts,
        ):
            return wanted.run(rollouts, None)

    def _scheduled_evaluation(self) -> Metrics:
        """Runs an evaluation that is due, through `evaluate`, which a subclass may override."""
        found = self.evaluate()
        if not isinstance(found, Mapping):
            raise UsageError(f"{type(self).__name__}.evaluate must return a dict of metrics")
        return {name: x.item() if hasattr(x, "item") else x for name, x in found.items()}

    @contextlib.contextmanager
    def _rolling(self, player: Player, dispatcher: Dispatcher) -> Iterator[Rollouts]:
        own = None
        if function := self._agent.rollout_func:
            own = Custom(lambda x: function(x, self), player, dispatcher)
        self._rollouts = Rollouts(
            player=player,
            custom=own,
            rewards=self._rewards,
            dispatcher=dispatcher,
            state=self._callbacks.copy_of_state,
            places=asyncio.Semaphore(groups_in_flight(self._args)),
        )
        try:
            with self._rollouts.running():
                yield self._rollouts
        finally:
            self._rollouts = None

    @contextlib.contextmanager
    def _running(self, loop: Loop) -> Iterator[None]:
        self._loop = loop
        try:
            yield
        finally:
            self._loop = None
            with contextlib.suppress(JdeltaError):  # If the upload failed, that ended the run.
                self._version = loop.sent().version

    def _policy(self) -> Policy:
        """On this host's first devices, which are the trainer's. The last are the workers'."""
        args = self._args
        mesh = sharding.make_mesh(*args.sampler_mesh)
        if self._version is None:
            return Policy(self._checkpoint, args.dtype, mesh)
        stream = self._board().stream_url, args.store_timeout
        if self._adapter:
            base = Policy(self._checkpoint, args.dtype, mesh)
            policy: Policy = AdaptedPolicy(base, self._adapter, None, *stream)
        else:
            policy = Policy(self._checkpoint, args.dtype, mesh, *stream)
        policy.sync(self._version, timeout=0)
        return policy

    def _describe_devices(self) -> str:
        mesh, head_dim = self._mesh, self._checkpoint.config.head_dim
        dtype = product_dtype(self._args, mesh)
        obstacle = packed_kernel_obstacle(mesh.local_devices[0], head_dim, dtype)
        return describe_devices(mesh, obstacle)

    def _lines(self) -> TextIO:
        """Where each step's line goes. Standard output is the program's own."""
        return sys.stderr

    def _board(self) -> Board:
        url = self._args.url or os.path.expanduser(self._args.output_dir)
        return Board(url, self._args.store_timeout)

    def _stream(self) -> Stream:
        return Stream(Store(self._board().stream_url, self._args.store_timeout))

    def _read(self, datasets: Datasets) -> Named:
        named = evaluation.read(datasets, needs_prompts=not self._agent.has_environments)
        for rows in named.values():
            self._agent.check_rewards(self._rewards, rows[0])
        return named

    def _evaluation(self, rows: Named, player: Player) -> Evaluation:
        return Evaluation(rows, functools.partial(self._agent.check_prompt, player), self._args)

    def _player(self, today: datetime.datetime | None = None) -> Player:
        args = self._args
        checkpoint = self._checkpoint.with_private_tokenizer()
        encoder = PromptEncoder(
            checkpoint, today, args.chat_template_kwargs, args.max_prompt_length
        )
        return Player(checkpoint, encoder, self._agent.environments, args)

    def _result(self, version: int) -> Result:
        url = self._board().stream_url
        return Result(url, version, self._checkpoint, self._adapter, self._args)
