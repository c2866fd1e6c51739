"""Calling reward functions as TRL does, and turning rewards into advantages."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jdelta.errors import UsageError
from jdelta.rl.rollout import prompts
from jdelta.rl.rollout.sampler import Completion

RewardFunction = Callable[..., Sequence[float | None]]


def score(
    functions: Sequence[RewardFunction],
    rows: Sequence[Mapping[str, Any]],
    completions: Sequence[Completion],
) -> np.ndarray:
    """The sum of the functions for each completion and its row; NaN if none gave a number."""
    columns = dict.fromkeys(key for row in rows for key in row if key != "prompt")
    arguments = {key: [row.get(key) for row in rows] for key in columns} | {
        "prompts": [row["prompt"] for row in rows],
        "completion_ids": [completion.token_ids for completion in completions],
        "completions": [
            [{"role": "assistant", "content": c.text}] if prompts.is_chat(row["prompt"]) else c.text
            for row, c in zip(rows, completions, strict=True)
        ],
    }
    table = np.array([_checked(fn, fn(**arguments), len(rows)) for fn in functions])
    return np.where(np.isnan(table).all(0), np.nan, np.nansum(table, 0))


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Each reward against its group's, for [groups, size]. A NaN is left out, and gets 0."""
    found = np.zeros(rewards.shape, np.float32)
    for group, out in zip(rewards, found, strict=True):
        known = group[~np.isnan(group)]
        if known.size and known.min() < known.max():  # The mean of equal rewards can round.
            out[~np.isnan(group)] = (known - known.mean()) / (known.std(ddof=1) + 1e-4)
    return found


def _checked(fn: RewardFunction, result: Any, count: int) -> list[float]:
    try:
        values = [math.nan if value is None else float(value) for value in result]
        if len(values) == count and not any(map(math.isinf, values)):
            return values
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"the reward function {getattr(fn, '__name__', fn)} must return a finite number or None "
        f"for each of the {count} completions, not {str(result)[:100]}"
    )
