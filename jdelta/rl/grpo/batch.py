"""Rollouts as micro-batches: a row is one prompt, and then its completions back to back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.rollout.batches import bucket
from jdelta.rl.workers.board import Sample


class Batch(NamedTuple):
    """A prompt's last token is read with each completion, since it predicts their first."""

    tokens: Any  # int32[rows, prompt + packed]
    positions: Any  # The same.
    prompt_lengths: Any  # int32[rows]: without that token.
    places: Any  # int32[rows, completions, length]: where each token is packed, or -1.
    # The rest are [rows, packed].
    origins: Any  # int32: where each token is in `places`, flat.
    targets: Any  # int32
    weights: Any  # float32: in the loss of the whole step. 0 is padding, whatever its id.
    advantages: Any
    sampled: Any  # Log-probabilities: the sampler's,
    old: Any  # the trainer's at the first iteration, and until then NaN,
    reference: Any  # and the starting model's.


class _Item(NamedTuple):
    prompt: Sequence[int]
    sample: Sample
    length: int
    weight: float
    advantage: float


def collate(
    prompts: Sequence[Sequence[int]],
    samples: Sequence[Sample],
    advantages: np.ndarray,
    args: GRPOConfig,
) -> list[Batch]:
    """One step's micro-batches. `samples` and `advantages` have each prompt's group in turn."""
    masked = "length" if args.mask_truncated_completions else None
    lengths = np.array([len(s.token_ids) * (s.finish_reason != masked) for s in samples])
    divisors = {
        "dapo": np.full(len(samples), lengths.sum()),
        "grpo": lengths * len(samples),
        "dr_grpo": np.full(len(samples), len(samples) * args.max_completion_length),
    }
    weights = 1 / np.maximum(divisors[args.loss_type], 1)
    owners = (prompt for prompt in prompts for _ in range(args.num_generations))
    items = list(map(_Item, owners, samples, lengths.tolist(), weights, advantages))
    rows = _split(items, math.gcd(args.per_device_train_batch_size, args.num_generations))
    return list(map(_pack, _split(rows, len(rows) // args.gradient_accumulation_steps)))


def _pack(rows: Sequence[Sequence[_Item]]) -> Batch:
    prompt_lengths = np.array([len(row[0].prompt) - 1 for row in rows], np.int32)
    shared = _padded(int(prompt_lengths.max()))
    packed = _padded(max(sum(item.length for item in row) for row in rows))
    length = bucket(max(item.length for row in rows for item in row), 32)
    tokens, positions = np.zeros((2, len(rows), shared + packed), np.int32)
    places = np.full((len(rows), len(rows[0]), length), -1, np.int32)
    origins, targets = np.zeros((2, len(rows), packed), np.int32)
    weights, advantages, sampled, reference = np.zeros((4, len(rows), packed), np.float32)
    positions[:, :shared] = np.arange(shared)
    for r, row in enumerate(rows):
        *start, last = row[0].prompt
        tokens[r, : len(start)], end = start, 0
        for c, (_, sample, count, weight, advantage) in enumerate(row):
            steps = np.arange(count)
            at, end = end + steps, end + count
            tokens[r, shared + at] = [last, *sample.token_ids][:count]
            positions[r, shared + at] = len(start) + steps
            places[r, c, :count], origins[r, at] = at, c * length + steps
            targets[r, at], sampled[r, at] = sample.token_ids[:count], sample.logprobs[:count]
            weights[r, at], advantages[r, at] = weight, advantage
    columns = origins, targets, weights, advantages, sampled, np.full_like(sampled, np.nan)
    return Batch(tokens, positions, prompt_lengths, places, *columns, reference)


def _padded(size: int) -> int:
    """A power of two, or three quarters of one. Each new size is a compilation."""
    whole = bucket(size, 32)
    return whole * 3 // 4 if 32 < size <= whole * 3 // 4 else whole


def _split(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
