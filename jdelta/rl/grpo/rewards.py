"""Calling reward functions as TRL does, and turning rewards into advantages."""

import asyncio
import contextlib
import functools
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.rl import messages
from jdelta.rl.rollout.prompts import Encoder
from jdelta.rl.workers.board import Sample

RewardFunction = Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]]

_STATE = "trainer_state"


class Scored(NamedTuple):
    """Groups of completions, with their rewards."""

    texts: list[str]
    scores: dict[str, np.ndarray]  # By function: one for each completion, with NaN for None.
    totals: np.ndarray  # [groups, size]


class Rewards:
    """Weighted reward functions."""

    def __init__(
        self, functions: RewardFunction | Sequence[RewardFunction], weights: Sequence[float] | None
    ) -> None:
        self._functions: list[Any] = (
            list(functions) if isinstance(functions, list | tuple) else [functions]
        )
        if not self._functions or not all(map(callable, self._functions)):
            raise UsageError("reward_funcs must be a function or a list of functions")
        self._weights = np.array([1] * len(self._functions) if weights is None else weights, float)
        if self._weights.shape != (len(self._functions),) or not np.isfinite(self._weights).all():
            raise UsageError(
                f"reward_weights must be {len(self._functions)} numbers, one for each function"
            )
        self._warnings = notices.Once()
        names = list(map(_name, self._functions))
        self.names = [n if names.count(n) == 1 else f"{n}_{i}" for i, n in enumerate(names)]

    def describe(self) -> dict[str, str]:
        """Each function's source by its name, where Python has it."""
        return {name: _source(fn) for name, fn in zip(self.names, self._functions, strict=True)}

    def check(self, row: Mapping[str, Any]) -> None:
        """Raises if a function needs a column that rows like this one lack."""
        for fn in self._functions:
            _bind(fn, _arguments([row], [""], [[]]), None)

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: Any = None,
    ) -> np.ndarray:
        """[completions, functions], with NaN for None. `rows` has each completion's.

        Async functions run together, and beside the others.
        """
        arguments = _arguments(rows, texts, ids)
        with contextlib.ExitStack() as unfinished:
            results = []
            for fn in self._functions:
                with self._patience(fn):
                    result: Any = fn(**_bind(fn, arguments, state))
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, _event_loop())
                    unfinished.callback(result.cancel)
                results.append(result)
            scores = []
            for fn, result in zip(self._functions, results, strict=True):
                with self._patience(fn):
                    values = result.result() if isinstance(result, Future) else result
                    scores.append(_checked(fn, values, len(rows)))
        return np.transpose(scores)

    def score_groups(
        self,
        rows: Sequence[Mapping[str, Any]],
        samples: Sequence[Sample],
        encoder: Encoder,
        state: Any,
    ) -> Scored:
        """`samples` has each row's group in turn."""
        size = len(samples) // len(rows)
        ids = [sample.token_ids for sample in samples]
        texts = list(map(encoder.decode, ids))
        scores = self.score([row for row in rows for _ in range(size)], texts, ids, state)
        by_name = dict(zip(self.names, scores.T, strict=True))
        return Scored(texts, by_name, self.total(scores).reshape(-1, size))

    def total(self, scores: np.ndarray) -> np.ndarray:
        """NaN where no function gave a number."""
        return np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, 1))

    def _patience(self, fn: RewardFunction) -> contextlib.AbstractContextManager[None]:
        return notices.if_slow(self._warnings, f"waiting for the reward function {_name(fn)}")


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


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good, since a client keeps to its first call's loop. A notebook's own is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jdelta-rewards", daemon=True).start()
    return loop


def _arguments(
    rows: Sequence[Mapping[str, Any]], texts: Sequence[str], ids: Sequence[list[int]]
) -> dict[str, Any]:
    columns = dict.fromkeys(key for row in rows for key in row if key != "prompt")
    return {key: [row.get(key) for row in rows] for key in columns} | {
        "prompts": [row["prompt"] for row in rows],
        "completion_ids": list(ids),
        "completions": [
            [{"role": "assistant", "content": text}] if messages.is_chat(row["prompt"]) else text
            for row, text in zip(rows, texts, strict=True)
        ],
    }


def _bind(fn: RewardFunction, arguments: dict[str, Any], state: Any) -> dict[str, Any]:
    """What the function takes. A column called `Answer` serves for the parameter `answer`."""
    parameters = inspect.signature(fn).parameters.values()
    loose = {"_".join(key.lower().split()): value for key, value in arguments.items()}
    loose = {_STATE: state} | loose | arguments
    bound = {}
    if any(p.kind == p.VAR_KEYWORD for p in parameters):
        # A function that has not heard of the state may take all of its keywords for columns.
        bound = ({_STATE: state} if _mentions_state(fn) else {}) | arguments
    for p in parameters:
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        if p.name in loose:
            bound[p.name] = loose[p.name]
        elif p.default is p.empty:
            raise UsageError(
                f"the reward function {_name(fn)} needs {p.name!r}, and there are only "
                f"{', '.join(arguments)}"
            )
    return bound


def _mentions_state(fn: Any) -> bool:
    inner = inspect.unwrap(getattr(fn, "func", fn))
    code = getattr(inner if inspect.isroutine(inner) else inner.__call__, "__code__", None)
    return _STATE in getattr(code, "co_consts", ()) or _STATE in _source(fn)


def _name(fn: Any) -> str:
    fn = getattr(fn, "func", fn)
    return getattr(fn, "__name__", type(fn).__name__)


def _source(fn: Any) -> str:
    """With its file's helpers and constants, unless that is the script, with all its settings."""
    fn = getattr(fn, "func", fn)
    try:
        is_scripts = getattr(fn, "__module__", "__main__") == "__main__"
        return inspect.getsource(fn if is_scripts else sys.modules.get(fn.__module__, fn))
    except (OSError, TypeError):
        return ""


def _checked(fn: RewardFunction, result: Any, count: int) -> list[float]:
    try:
        values = [math.nan if value is None else float(value) for value in result]
        if len(values) == count and not any(map(math.isinf, values)):
            return values
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"the reward function {_name(fn)} must return a finite number or None for each of the "
        f"{count} completions, not {str(result)[:100]}"
    )
