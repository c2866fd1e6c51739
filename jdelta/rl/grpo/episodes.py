"""Scored rollouts as the loss takes them, whatever the mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.workers.board import Sample


class Episode(NamedTuple):
    """A prompt and one completion. The arrays have an entry for each of the completion's tokens."""

    prompt: tuple[int, ...]
    tokens: np.ndarray  # int32
    sampled: np.ndarray  # float32 log-probabilities: the sampler's,
    old: np.ndarray  # and the trainer's at the first iteration, which until then are NaN.
    weight: float  # Of each token, in the loss of the whole step.
    advantage: float


def of_round(
    prompts: Sequence[Sequence[int]],
    samples: Sequence[Sample],
    advantages: np.ndarray,
    args: GRPOConfig,
) -> list[Episode]:
    """Those that are in the loss. `samples` and `advantages` have each prompt's group in turn."""
    masked = "length" if args.mask_truncated_completions else None
    lengths = np.array([len(x.token_ids) * (x.finish_reason != masked) for x in samples])
    weights = 1 / np.maximum(_divisors(lengths, args), 1)
    shared = list(map(tuple, prompts))
    return [
        Episode(
            prompt=shared[index // args.num_generations],
            tokens=np.array(samples[index].token_ids, np.int32),
            sampled=np.array(samples[index].logprobs, np.float32),
            old=np.full(lengths[index], np.nan, np.float32),
            weight=float(weights[index]),
            advantage=float(advantages[index]),
        )
        for index in np.flatnonzero(lengths).tolist()
    ]


def _divisors(lengths: np.ndarray, args: GRPOConfig) -> np.ndarray:
    """What each completion's tokens are averaged over."""
    count = len(lengths)
    if args.loss_type == "grpo":
        return lengths * count
    if args.loss_type == "dr_grpo":
        return np.full(count, count * args.max_completion_length)
    if args.loss_type == "bnpo":  # A mean of means, over batches of the size that TRL would have.
        totals = lengths.reshape(-1, args.per_device_train_batch_size).sum(1)
        return np.repeat(totals * len(totals), args.per_device_train_batch_size)
    return np.full(count, lengths.sum())
