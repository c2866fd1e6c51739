"""Scored rollouts as the loss takes them, whatever the mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jdelta.rl.agent.transcript import Transcript
from jdelta.rl.grpo.config import GRPOConfig


class Episode(NamedTuple):
    """A prompt and one completion of any number of turns. The arrays are of the completion."""

    prompt: tuple[int, ...]
    tokens: np.ndarray  # int32
    versions: np.ndarray  # int32: those that sampled them. Tokens that were `GIVEN` have no loss.
    sampled: np.ndarray  # float32 log-probabilities: the sampler's,
    old: np.ndarray  # and the trainer's at the first iteration, which until then are NaN.
    weight: float  # Of each sampled token, in the loss of the whole step.
    advantage: float


def of_round(
    transcripts: Sequence[Transcript], advantages: np.ndarray, args: GRPOConfig
) -> list[Episode]:
    """Those that are in the loss."""
    masked = "length" if args.mask_truncated_completions else None
    lengths = np.array([x.length * (x.finish_reason != masked) for x in transcripts])
    weights = 1 / np.maximum(_divisors(lengths, args), 1)
    return [
        Episode(
            prompt=transcript.prompt,
            tokens=np.array(transcript.tokens, np.int32),
            versions=np.array(transcript.versions, np.int32),
            sampled=np.array(transcript.logprobs, np.float32),
            old=np.full(len(transcript.tokens), np.nan, np.float32),
            weight=float(weights[index]),
            advantage=float(advantages[index]),
        )
        for index, transcript in enumerate(transcripts)
        if lengths[index]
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
