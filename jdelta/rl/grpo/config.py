"""Settings for GRPO. Those that TRL has too have its names and meanings."""

import dataclasses
import math
import typing
from typing import Literal, TypeVar

from jdelta.errors import UsageError

T = TypeVar("T")

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


def _setting(default: T, meaning: str, least: float | None = None, above: bool = False) -> T:
    """The meaning is also the help of the command's flag."""
    metadata = {"help": meaning, "least": least, "above": above}
    return dataclasses.field(default=default, metadata=metadata)


def _positive(default: T, meaning: str) -> T:
    return _setting(default, meaning, 0, above=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOConfig:
    """`docs/training.md` lists the settings, and so does `jdelta train --help`."""

    output_dir: str = _setting("runs/grpo", "The folder for checkpoints, metrics and results.")
    url: str | None = _setting(None, "The store shared with workers. By default, output_dir.")
    max_steps: int = _setting(100, "Optimiser steps.", 1)
    seed: int = _setting(42, "For the order of prompts and for sampling.")
    save_steps: int = _setting(500, "Steps between checkpoints; the last gets one. 0: none.", 0)
    save_total_limit: int | None = _setting(None, "Checkpoints to keep.", 1)

    learning_rate: float = _positive(1e-6, "Constant, for AdamW.")
    weight_decay: float = _setting(0.0, "Of all but norms and biases.", 0)
    max_grad_norm: float = _positive(1.0, "Gradients are clipped to this.")
    per_device_train_batch_size: int = _setting(8, "Completions at once, on each FSDP device.", 1)
    gradient_accumulation_steps: int = _setting(1, "Micro-batches in a step.", 1)
    gradient_checkpointing: bool = _setting(True, "Recompute each layer in the backward pass.")

    loss_type: Literal["dapo", "grpo", "dr_grpo"] = _setting("dapo", "How tokens are averaged.")
    epsilon: float = _setting(0.2, "How far below 1 the ratio is clipped.", 0)
    epsilon_high: float | None = _setting(None, "How far above. By default, epsilon.", 0)
    beta: float = _setting(0.0, "The weight of the KL divergence from the starting model.", 0)
    num_iterations: int = _setting(1, "Steps taken on each batch of rollouts.", 1)
    scale_rewards: Literal["group", "batch", "none"] = _setting(
        "group", "Whose standard deviation divides the advantages."
    )
    reward_weights: tuple[float, ...] | None = _setting(None, "One for each reward.")
    mask_truncated_completions: bool = _setting(False, "Leave cut-off completions out of the loss.")
    vllm_importance_sampling_correction: bool = _setting(
        True, "Weight by the trainer's probability over the sampler's."
    )
    vllm_importance_sampling_mode: Correction = _setting("sequence_mask", "How that is bounded.")
    vllm_importance_sampling_clip_max: float = _positive(3.0, "The bound.")

    num_generations: int = _setting(8, "Completions for each prompt.", 2)
    max_completion_length: int = _setting(256, "In tokens.", 1)
    temperature: float = _positive(1.0, "For sampling and for the loss.")
    top_k: int | None = _setting(None, "Sample from this many likeliest tokens.", 0)
    top_p: float = _positive(1.0, "Sample from this much of the probability.")

    workers: int = _setting(1, "Workers to start here. Others may join with `jdelta worker`.", 0)
    worker_timeout: float = _setting(30.0, "Seconds of silence that mean a worker is dead.", 2)
    store_timeout: float = _positive(600.0, "Seconds for which a busy or silent store is tried.")
    max_staleness: int = _setting(0, "1 samples the next rollouts during the update.", 0)
    drafter: str | None = _setting(None, "'ngram', 'eagle' for a new one, or an EAGLE folder.")
    train_drafter: bool = _setting(True, "Idle workers train the EAGLE drafter.")
    dtype: Literal["bfloat16", "float32"] = _setting("bfloat16", "Of the stream and the workers.")
    mesh: tuple[int, int] = _setting((1, 1), "The trainer's devices: FSDP by tensor-parallel.")
    sampler_mesh: tuple[int, int] = _setting((1, 1), "Each worker's.")
    vllm_gpu_memory_utilization: float = _positive(
        0.3, "The workers' share of a GPU that the trainer is on too."
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check(field, getattr(self, field.name))
        for name in ("top_p", "max_staleness"):
            if getattr(self, name) > 1:
                raise UsageError(f"{name} must be at most 1, not {getattr(self, name)}")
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
        return self.mesh[0] * self.per_device_train_batch_size * self.gradient_accumulation_steps


def prompts_per_step(args: GRPOConfig) -> int:
    return args.completions_per_step // args.num_generations


def _check(field: dataclasses.Field, value: typing.Any) -> None:
    name, least, above = field.name, field.metadata["least"], field.metadata["above"]
    kinds = typing.get_args(field.type) or (field.type,)
    if typing.get_origin(field.type) is Literal and value not in kinds:
        raise UsageError(f"{name} must be one of {', '.join(kinds)}, not {value!r}")
    if least is None or (value is None and type(None) in kinds):
        return
    if not isinstance(value, int if int in kinds else int | float):
        raise UsageError(f"{name} must be a {'whole ' * (int in kinds)}number, not {value!r}")
    if not least <= value < math.inf or (above and value == least):
        raise UsageError(
            f"{name} must be {'positive' if above else f'at least {least}'}, not {value}"
        )
