"""GRPO's settings, and the schedule that follows from them. They have TRL's names and meanings."""

import copy
import dataclasses
import inspect
import math
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Self, TypeVar

from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.grpo.trl import RUNS_OWN, left_unset, taking_trl_settings
from jdelta.rl.user_code import own_copy

T = TypeVar("T")

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
Loss = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo"]
Scheduler = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_min_lr"]
Strategy = Literal["no", "steps", "epoch"]
_STEPS_WITHOUT_EPOCHS = 100

_USUAL_EPOCHS = 3  # TRL's default.


def _setting(default: T, meaning: str, least: float | None = None, above: bool = False) -> T:
    """Declares a setting. Its meaning is also the help of the command's flag."""
    metadata = {"help": meaning, "least": least, "above": above}
    return dataclasses.field(default=default, metadata=metadata)


def _positive(default: T, meaning: str) -> T:
    return _setting(default, meaning, 0, above=True)


@taking_trl_settings
@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOConfig:
    """The settings of a run, as keywords. Each is also a flag of `jdelta train`.

    Those that TRL has too have its meanings, and `docs/trl.md` says what becomes of its others.
    A setting in steps may also be a share of the run, between 0 and 1.

    If its length, its schedule or `max_completion_length` is not set, a resumed run keeps its own.
    A dataset that has no length then gets 100 steps.
    """

    output_dir: str = _setting("runs/grpo", "The folder for checkpoints, metrics and results.")
    url: str | None = _setting(None, "The store shared with workers. By default, output_dir.")
    max_steps: int = _setting(-1, "Optimiser steps. -1: as many as the epochs take.", -1)
    num_train_epochs: float | None = _positive(
        None, "Passes over the data, unless max_steps is set. By default, 3."
    )
    shuffle_dataset: bool = _setting(True, "Shuffle for each epoch, if the dataset can be indexed.")
    seed: int = _setting(42, "The seed for the order of prompts and for sampling.", -math.inf)
    save_strategy: Strategy = _setting("steps", "When to save checkpoints. The last step gets one.")
    save_steps: float = _setting(500, "Steps between checkpoints. 0: none at all.", 0)
    save_total_limit: int | None = _setting(
        None, "Checkpoints to keep, with their weights in the stream.", 1
    )

    eval_strategy: Strategy = _setting("no", "When to evaluate.")
    eval_steps: float | None = _positive(
        None, "Steps between evaluations. By default, logging_steps."
    )
    eval_on_start: bool = _setting(False, "Evaluate before the first step too.")
    num_generations_eval: int | None = _setting(
        None, "Completions for each evaluated prompt. By default, num_generations.", 1
    )

    logging_strategy: Strategy = _setting("steps", "When to show and report the means of metrics.")
    logging_steps: float = _positive(1, "Steps between those times. metrics.jsonl has every step.")
    log_completions: bool = _setting(False, "Show and keep the latest completions at those times.")
    num_completions_to_print: int | None = _setting(
        None, "How many of those completions to show. By default, all.", 0
    )
    report_to: tuple[str, ...] = _setting(
        (), "Trackers: 'tensorboard' or 'wandb'. Repeat it for both."
    )
    run_name: str | None = _setting(None, "The run's name in Weights & Biases.")
    disable_tqdm: bool = _setting(False, "Show no progress.")

    learning_rate: float = _positive(1e-6, "AdamW's peak learning rate.")
    lr_scheduler_type: Scheduler = _setting("linear", "How the rate changes.")
    lr_scheduler_kwargs: dict[str, Any] | None = _setting(None, "min_lr or min_lr_rate, in JSON.")
    warmup_steps: float = _setting(0, "Steps in which the rate rises from 0.", 0)
    adam_beta1: float = _setting(0.9, "The decay of Adam's first moment.", 0)
    adam_beta2: float = _setting(0.999, "The decay of Adam's second moment.", 0)
    adam_epsilon: float = _positive(
        1e-8, "Adam's epsilon, added to the square root of the second moment."
    )
    weight_decay: float = _setting(0.0, "AdamW's weight decay, of all but norms and biases.", 0)
    max_grad_norm: float = _setting(1.0, "The norm to which gradients are clipped. 0: never.", 0)
    per_device_train_batch_size: int = _setting(
        8, "The most completions that one device trains on at once.", 1
    )
    gradient_accumulation_steps: int = _setting(1, "The number of such batches in a step.", 1)
    gradient_checkpointing: bool = _setting(True, "Recompute each layer in the backward pass.")
    bf16: bool | None = _setting(None, "Multiply in bf16. By default, on accelerators.")
    disable_dropout: bool = _setting(False, "Override the model's dropout, and LoRA's.")

    loss_type: Loss = _setting("dapo", "How tokens are clipped and averaged.")
    importance_sampling_level: Literal["token", "sequence"] = _setting(
        "token", "What has a ratio to clip. 'sequence' is GSPO."
    )
    epsilon: float = _setting(0.2, "How far below 1 the ratio is clipped.", 0)
    epsilon_high: float | None = _setting(
        None, "How far above 1 it is clipped: by default, epsilon. cispo's cap: by default, 5.", 0
    )
    beta: float = _setting(0.0, "The weight of the KL divergence from the starting model.", 0)
    num_iterations: int = _setting(1, "Steps taken on each batch of rollouts.", 1)
    scale_rewards: Literal["group", "batch", "none"] = _setting(
        "group", "Whose standard deviation divides the advantages."
    )
    reward_weights: tuple[float, ...] | None = _setting(None, "A weight for each reward function.")
    mask_truncated_completions: bool = _setting(False, "Leave cut-off completions out of the loss.")
    vllm_importance_sampling_correction: bool = _setting(
        True, "Weight by the trainer's probability over the sampler's."
    )
    vllm_importance_sampling_mode: Correction = _setting(
        "token_truncate", "How that weight is bounded."
    )
    vllm_importance_sampling_clip_max: float = _positive(3.0, "The bound on that weight.")
    routing_replay: bool = _setting(True, "Train each token on the experts that the sampler chose.")

    num_generations: int = _setting(8, "Completions for each prompt. 1 needs an advantage_fn.", 1)
    max_prompt_length: int | None = _setting(
        None, "The most tokens in a prompt. A longer one loses its first.", 1
    )
    chat_template_kwargs: dict[str, Any] | None = _setting(
        None, "Variables for the chat template, in JSON."
    )
    max_completion_length: int = _setting(
        512, "The most tokens in all of an episode's turns and tools' results.", 1
    )
    stop: tuple[str, ...] = _setting(
        (), "Strings, any of which ends a turn. Repeat it for several. A shell's newline is $'\\n'."
    )
    dynamic_sampling: bool = _setting(False, "Replace groups whose rewards are all equal.")
    temperature: float = _positive(1.0, "The temperature, for sampling and for the loss.")
    top_k: int | None = _setting(None, "Sample from this many likeliest tokens.", 0)
    top_p: float = _positive(1.0, "Sample from this much of the probability.")
    min_p: float | None = _setting(None, "Skip tokens below this share of the top probability.", 0)
    repetition_penalty: float = _positive(
        1.0, "Above 1, tokens that have appeared are less likely."
    )
    max_tool_calling_iterations: int | None = _setting(
        None, "The most turns whose tool calls are made.", 0
    )
    tool_timeout: float = _positive(300.0, "Seconds after which a tool call counts as failed.")
    max_inflight_tasks: int = _setting(1024, "Most episodes with tools or environments at once.", 1)

    in_process: bool | None = _setting(
        None, "Sample in the trainer's process. By default, only where workers cannot, as on a TPU."
    )
    vllm_servers: tuple[str, ...] = _setting((), "URLs of vLLM servers to sample on. Repeat it.")
    workers: int = _setting(1, "Workers to start here. Others may join with `jdelta worker`.", 0)
    worker_timeout: float = _setting(
        30.0, "Seconds of silence that mean a worker or a server is dead.", 2
    )
    store_timeout: float = _positive(600.0, "Seconds for which a busy or silent store is tried.")
    max_staleness: int = _setting(
        0, "Versions by which sampling may lag. Above 1, weights change in mid-episode.", 0
    )
    drafter: str | None = _setting(
        "auto",
        "The drafter: 'ngram', 'mtp', 'eagle' for a new one, an EAGLE folder, or 'none'. 'auto' "
        "speculates if completions may reach 1,024 tokens.",
    )
    train_drafter: bool = _setting(True, "Have the samplers train the EAGLE drafter.")
    dtype: Literal["bfloat16", "float32"] = _setting(
        "bfloat16", "The dtype of the stream and the samplers."
    )
    quantize: Literal["fp8"] | None = _setting(
        None, "Sample in fp8. The trainer and the saved model keep their precision."
    )
    mesh: tuple[int, int] = _setting((1, 1), "The trainer's devices: FSDP by tensor-parallel.")
    sampler_mesh: tuple[int, int] = _setting((1, 1), "Each sampler's devices, likewise.")
    vllm_gpu_memory_utilization: float = _positive(
        0.3, "The samplers' share of a device that the trainer is on too."
    )

    _unset: dataclasses.InitVar[tuple[str, ...]] = ()  # Those of `RUNS_OWN` that were left out.

    def __post_init__(self, _unset: tuple[str, ...]) -> None:
        object.__setattr__(self, "_unset", _unset)
        for field in dataclasses.fields(self):
            _check(field, getattr(self, field.name))
        least_rate(self)
        if not self.max_steps:
            raise UsageError("max_steps must be at least 1, or -1 to count epochs, not 0")
        for name in ("save_steps", "eval_steps", "logging_steps", "warmup_steps"):
            if (steps := getattr(self, name) or 0) > 1 and steps % 1:
                raise UsageError(f"{name} must be a whole number or a share below 1, not {steps}")
        for name in ("adam_beta1", "adam_beta2"):
            if getattr(self, name) >= 1:
                raise UsageError(f"{name} must be below 1, not {getattr(self, name)}")
        for name in ("top_p", "min_p"):
            if (getattr(self, name) or 0) > 1:
                raise UsageError(f"{name} must be at most 1, not {getattr(self, name)}")
        _check_backend(self)
        if self.quantize not in (None, "fp8"):
            raise UsageError(f"quantize is 'fp8' or None, not {self.quantize!r}")
        if self.vllm_gpu_memory_utilization > 0.9:
            raise UsageError(
                "vllm_gpu_memory_utilization must be at most 0.9, to leave the trainer some, not "
                f"{self.vllm_gpu_memory_utilization}"
            )
        if self.completions_per_step % self.num_generations:
            raise UsageError(
                f"the {self.completions_per_step} completions in a step (per_device_train_batch_"
                "size x gradient_accumulation_steps x FSDP devices) must be a multiple of "
                f"num_generations ({self.num_generations})"
            )

    @property
    def completions_per_step(self) -> int:
        """`per_device_train_batch_size` x `gradient_accumulation_steps` x FSDP devices."""
        return self.mesh[0] * self.per_device_train_batch_size * self.gradient_accumulation_steps


def pick(args: GRPOConfig, record: type[T]) -> T:
    """Makes a small record of the settings whose names its fields have."""
    return record(**{name: getattr(args, name) for name in inspect.get_annotations(record)})


def are_set(args: GRPOConfig, names: Iterable[str]) -> list[str]:
    """Picks the settings that are not at their defaults."""
    return [name for name in names if getattr(args, name) != getattr(GRPOConfig, name)]


def over_defaults(defaults: Mapping[str, Any], settings: Mapping[str, Any]) -> GRPOConfig:
    """Makes settings with other defaults, in place of which a resumed run also keeps its own."""
    args = GRPOConfig(**{**defaults, **settings})
    return changed(args, {"_unset": left_unset(settings, GRPOConfig, before=())})


def changed(args: GRPOConfig, changes: Mapping[str, Any]) -> GRPOConfig:
    """Returns a copy that shares no dict with `args`. Unlike `replace`, it keeps ignored ones."""
    twin = copy.copy(args)
    vars(twin).update(own_copy(vars(args)), **changes)
    return twin


def runs_own(args: GRPOConfig) -> dict[str, Any]:
    """Returns the settings that a checkpoint records: those that may be kept, and `beta`."""
    return {name: getattr(args, name) for names in (*RUNS_OWN, ["beta"]) for name in names}


def kept(args: GRPOConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the settings that a resumed run keeps: those of its `own` that `args` leaves unset."""
    return {name: own[name] for name in vars(args)["_unset"] if name in own}


def without_epochs(args: GRPOConfig) -> GRPOConfig:
    """Returns the settings for a dataset that has no length, or for none."""
    return changed(args, kept(args, {"max_steps": _STEPS_WITHOUT_EPOCHS}))


def prompts_per_step(args: GRPOConfig) -> int:
    return args.completions_per_step // args.num_generations


def least_rate(args: GRPOConfig) -> float:
    """Returns the rate at which a cosine schedule ends."""
    match args.lr_scheduler_type, list((args.lr_scheduler_kwargs or {}).items()):
        case "cosine_with_min_lr", [("min_lr", int() | float() as rate)] if rate >= 0:
            return rate
        case "cosine_with_min_lr", [("min_lr_rate", int() | float() as share)] if share >= 0:
            return share * args.learning_rate
        case kind, [] if kind != "cosine_with_min_lr":
            return 0.0
    raise UsageError(
        f"lr_scheduler_kwargs cannot be {args.lr_scheduler_kwargs!r}: cosine_with_min_lr takes a "
        "number for either min_lr or min_lr_rate, and the other schedules take nothing"
    )


def _check_backend(args: GRPOConfig) -> None:
    """Raises for settings that the chosen place of sampling would leave unused."""
    if args.in_process and (args.vllm_servers or args.workers > 1):
        raise UsageError("in_process samples here, so it cannot go with vllm_servers or workers")
    if args.vllm_servers and (args.workers > 1 or args.drafter not in (None, "none", "auto")):
        raise UsageError(
            "with vllm_servers there are no workers and no drafter; to speculate, start the "
            "servers with vLLM's --speculative-config"
        )


def _check(field: dataclasses.Field, value: typing.Any) -> None:
    name, least, above = field.name, field.metadata["least"], field.metadata["above"]
    kinds = typing.get_args(field.type) or (field.type,)
    if typing.get_origin(field.type) is Literal and value not in kinds:
        raise UsageError(f"{name} must be one of {', '.join(kinds)}, not {value!r}")
    if typing.get_origin(kinds[0]) is dict and not isinstance(value, dict | None):
        raise UsageError(f"{name} must be a dict, not {value!r}")
    is_text = isinstance(value, tuple) and all(isinstance(x, str) and x for x in value)
    if name in ("stop", "vllm_servers") and not is_text:  # A URL may hold a password.
        raise UsageError(f"{name} must be a list of strings, none of them empty")
    if name.endswith("mesh") and not (isinstance(value, Collection) and len(value) == 2):
        raise UsageError(f"{name} must be a pair, (fsdp, tp), not {value!r}")
    if bool in kinds and value not in (True, False, None):
        raise UsageError(f"{name} must be True or False, not {value!r}")
    if least is None or (value is None and type(None) in kinds):
        return
    if not isinstance(value, int if int in kinds else int | float):
        raise UsageError(f"{name} must be a {'whole ' * (int in kinds)}number, not {value!r}")
    if not least <= value < math.inf or (above and value == least):
        raise UsageError(
            f"{name} must be {'positive' if above else f'at least {least}'}, not {value}"
        )


def warn_of_overruled(args: GRPOConfig) -> None:
    """Names the settings that, as in TRL, give way to others."""
    if args.max_steps > 0 and args.num_train_epochs:
        logger.warning("max_steps=%d overrides num_train_epochs", args.max_steps)
    if args.lr_scheduler_type == "constant" and args.warmup_steps:
        logger.warning("as in TRL, 'constant' has no warm-up; use 'constant_with_warmup'")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A run's length, its learning rate, and when it logs, evaluates and saves.

    Steps count from 1. An interval of 0 means never.
    """

    args: GRPOConfig
    steps: int
    steps_per_epoch: int | None  # None if the dataset has no length.
    # Steps taken, beyond those that the prompts used so far would take. A run has some if it has
    # resumed with another batch size.
    extra_steps: int = 0

    @classmethod
    def of(cls, args: GRPOConfig, rows: int | None) -> Self:
        """Works out the schedule from the settings and the dataset's size."""
        per_epoch = rows and max(rows // prompts_per_step(args), 1) * args.num_iterations
        strategies = args.save_strategy, args.eval_strategy, args.logging_strategy
        if not per_epoch and (args.max_steps < 0 or "epoch" in strategies):
            raise UsageError(
                "train_dataset has no length, so there are no epochs; set max_steps, and save, "
                "evaluate and log by steps"
            )
        steps = args.max_steps
        if steps < 0:
            steps = math.ceil((args.num_train_epochs or _USUAL_EPOCHS) * (per_epoch or 0))
        return cls(args, steps, per_epoch)

    def resumed_at(self, step: int, prompts: int) -> Self:
        """Returns the schedule of a run that has trained on so many prompts in so many steps."""
        extra = step - round(prompts / prompts_per_step(self.args) * self.args.num_iterations)
        steps = self.steps + extra if self.args.max_steps < 0 else self.steps
        return dataclasses.replace(self, steps=steps, extra_steps=extra)

    @property
    def save_every(self) -> int:
        return self._interval(self.args.save_strategy, self.args.save_steps)

    @property
    def log_every(self) -> int:
        return self._interval(self.args.logging_strategy, self.args.logging_steps)

    @property
    def evaluate_every(self) -> int:
        steps = self.args.eval_steps or self.args.logging_steps
        return self._interval(self.args.eval_strategy, steps)

    def is_due(self, interval: int, before: int, now: int) -> bool:
        """Whether the steps after `before` reach a multiple of `interval`, or the run's end."""
        return bool(interval) and (now // interval > before // interval or now == self.steps)

    def epoch(self, step: int) -> float | None:
        return (step - self.extra_steps) / self.steps_per_epoch if self.steps_per_epoch else None

    def rate(self, step: int) -> float:
        """Returns a step's learning rate. As in Transformers, a warm-up's first is 0."""
        kind = self.args.lr_scheduler_type
        peak = self.args.learning_rate
        warm_up = 0 if kind == "constant" else self._in_steps(self.args.warmup_steps)
        taken = step - 1
        if taken < warm_up:
            return peak * taken / warm_up
        done = (taken - warm_up) / max(self.steps - warm_up, 1)
        if kind == "linear":
            return peak * (1 - done)
        if kind in ("cosine", "cosine_with_min_lr"):
            least = least_rate(self.args)
            return least + (peak - least) * (1 + math.cos(math.pi * done)) / 2
        return peak

    def _interval(self, strategy: Strategy, steps: float) -> int:
        return {"no": 0, "steps": self._in_steps(steps), "epoch": self.steps_per_epoch or 0}[
            strategy
        ]

    def _in_steps(self, setting: float) -> int:
        return math.ceil(setting * self.steps) if setting < 1 else int(setting)
