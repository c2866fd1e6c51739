"""Calling reward functions as TRL does, and turning rewards into advantages."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.rl import lanes, messages
from jdelta.rl.agent.transcript import Transcript
from jdelta.rl.grpo import sources
from jdelta.rl.messages import Message

RewardFunction = Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]]

_STATE = "trainer_state"


class Scored(NamedTuple):
    """Groups of episodes, with their rewards."""

    transcripts: list[Transcript]
    scores: dict[str, np.ndarray]  # By function: one for each completion, with NaN for None.
    totals: np.ndarray  # [groups, size]


class Rewards:
    """Weighted reward functions, and then the rewards of the environments named in `own`."""

    def __init__(
        self,
        functions: RewardFunction | Sequence[RewardFunction] | None,
        weights: Sequence[float] | None,
        own: Sequence[str] = (),
    ) -> None:
        listed: Any = () if functions is None else functions
        self._functions: list[Any] = list(listed) if isinstance(listed, list | tuple) else [listed]
        self._own = own
        if not (self._functions or own) or not all(map(callable, self._functions)):
            raise UsageError(
                "reward_funcs must be a function or a list of functions, unless there is an "
                "environment with get_reward"
            )
        self._weights = np.array([1] * len(self._functions) if weights is None else weights, float)
        if self._weights.shape != (len(self._functions),) or not np.isfinite(self._weights).all():
            raise UsageError(
                f"reward_weights must be {len(self._functions)} numbers, one for each function"
            )
        self._weights = np.append(self._weights, np.ones(len(own)))
        self._warnings = notices.Once()
        names = [*map(sources.name, self._functions), *own]
        self.names = [n if names.count(n) == 1 else f"{n}_{i}" for i, n in enumerate(names)]

    @property
    def functions(self) -> dict[str, RewardFunction]:
        return dict(zip(self.names, self._functions, strict=False))

    def check(self, row: Mapping[str, Any]) -> None:
        """Raises if a function needs a column that rows like this one lack."""
        for fn in self._functions:
            _bind(fn, _arguments([row], [""], [[]]), None)

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        completions: Sequence[Any],
        ids: Sequence[list[int]],
        state: Any = None,
    ) -> np.ndarray:
        """[completions, functions], with NaN for None. `rows` has each completion's.

        Async functions run together, and beside the others.
        """
        arguments = _arguments(rows, completions, ids)
        with contextlib.ExitStack() as unfinished:
            results = []
            for fn in self._functions:
                with self._patience(fn):
                    result: Any = fn(**_bind(fn, arguments, state))
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, lanes.shared_loop())
                    unfinished.callback(result.cancel)
                results.append(result)
            scores = []
            for fn, result in zip(self._functions, results, strict=True):
                with self._patience(fn):
                    values = result.result() if isinstance(result, Future) else result
                    scores.append(_checked(sources.name(fn), values, len(rows)))
        return np.reshape(scores, (len(scores), len(rows))).T

    def score_episodes(self, transcripts: Sequence[Transcript], state: Any) -> np.ndarray:
        """[episodes, names], with NaN for None."""
        scores = self.score(
            rows=[transcript.row for transcript in transcripts],
            completions=list(map(_completion, transcripts)),
            ids=[transcript.tokens for transcript in transcripts],
            state=state,
        )
        own = [
            _checked(
                f"{name}.get_reward", [x.own_rewards.get(name) for x in transcripts], len(scores)
            )
            for name in self._own
        ]
        return np.column_stack([scores, *own])

    def total(self, scores: np.ndarray) -> np.ndarray:
        """NaN where no function gave a number."""
        return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, 1))

    def _patience(self, fn: RewardFunction) -> contextlib.AbstractContextManager[None]:
        return notices.if_slow(
            self._warnings, f"waiting for the reward function {sources.name(fn)}"
        )


def advantages(rewards: np.ndarray, scale: str = "group") -> np.ndarray:
    """Each reward against its group's, for [groups, size]. A NaN is left out, and gets 0."""
    found = np.zeros(rewards.shape, np.float32)
    for group, out in zip(rewards, found, strict=True):
        if spread(group):
            divisor = (
                1 if scale == "none" else spread(group if scale == "group" else rewards) + 1e-4
            )
            out[:] = np.nan_to_num(group - np.nanmean(group)) / divisor
    return found


def spread(rewards: np.ndarray) -> float:
    """The standard deviation without NaNs. For equal rewards it is 0, though their mean rounds."""
    known = rewards[~np.isnan(rewards)]
    return float(known.std(ddof=1)) if known.size and known.min() < known.max() else 0.0


def _arguments(
    rows: Sequence[Mapping[str, Any]], completions: Sequence[Any], ids: Sequence[list[int]]
) -> dict[str, Any]:
    columns = dict.fromkeys(key for row in rows for key in row if key != "prompt")
    return {key: [row.get(key) for row in rows] for key in columns} | {
        "prompts": [row["prompt"] for row in rows],
        "completion_ids": list(ids),
        "completions": list(completions),
    }


def _completion(transcript: Transcript) -> str | list[Message]:
    if transcript.messages is not None:
        return transcript.messages
    if messages.is_chat(transcript.row["prompt"]):
        return [{"role": "assistant", "content": transcript.text}]
    return transcript.text


def _bind(fn: RewardFunction, arguments: dict[str, Any], state: Any) -> dict[str, Any]:
    """What the function takes. A column called `Answer` serves for the parameter `answer`."""
    parameters = inspect.signature(fn).parameters.values()
    loose = {"_".join(key.lower().split()): value for key, value in arguments.items()}
    loose = {_STATE: state} | loose | arguments
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
    bound = {_STATE: state} | arguments if takes_all else {}
    for p in parameters:
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        if p.name in loose:
            bound[p.name] = loose[p.name]
        elif p.default is p.empty:
            raise UsageError(
                f"the reward function {sources.name(fn)} needs {p.name!r}, and there are only "
                f"{', '.join(arguments)}"
            )
    return bound


def _checked(name: str, result: Any, count: int) -> list[float]:
    try:
        values = [math.nan if value is None else float(value) for value in result]
        if len(values) == count and not any(map(math.isinf, values)):
            return values
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"the reward function {name} must return a finite number or None for each of the "
        f"{count} completions, not {str(result)[:100]}"
    )
