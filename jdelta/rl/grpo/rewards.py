"""Calling reward functions as TRL does, and turning rewards into advantages."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.rl import lanes
from jdelta.rl.agent.transcript import Transcript
from jdelta.rl.copies import own_copy
from jdelta.rl.grpo import sources

RewardFunction = Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]]

_STATE = "trainer_state"
_ENVIRONMENTS = "environments"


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
        if not (self._functions or own):
            raise UsageError(
                "reward_funcs must be a function or a list of functions, unless there is an "
                "environment with get_reward"
            )
        for fn in self._functions:
            _check_kind(fn)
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

    def check(self, row: Mapping[str, Any], has_environments: bool = False) -> None:
        """Raises if a function needs a column that rows like this one lack."""
        example = Transcript(row, prompt=(), environment=has_environments or None)
        for fn in self._functions:
            _bind(fn, _arguments([example]), lambda: None)

    def score(self, transcripts: Sequence[Transcript], state: Callable[[], Any]) -> np.ndarray:
        """Calls the functions, and returns [episodes, names], with NaN for None.

        Each gets its own copies. Async functions run together, and beside the others.

        Args:
            state: Makes a `trainer_state`.
        """
        arguments = _arguments(transcripts)
        count = len(transcripts)
        scores: list[Any] = []
        with contextlib.ExitStack() as unfinished:
            for fn in self._functions:
                with self._patience(fn):
                    result = fn(**_bind(fn, arguments, state))
                    if inspect.iscoroutine(result):
                        scores.append(asyncio.run_coroutine_threadsafe(result, lanes.shared_loop()))
                        unfinished.callback(scores[-1].cancel)
                    else:
                        scores.append(_checked(sources.name(fn), result, count))
            for index, fn in enumerate(self._functions):
                if isinstance(scores[index], Future):
                    with self._patience(fn):
                        scores[index] = _checked(sources.name(fn), scores[index].result(), count)
        for name in self._own:
            own = [transcript.own_rewards.get(name) for transcript in transcripts]
            scores.append(_checked(f"{name}.get_reward", own, count))
        return np.transpose(scores)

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


def _check_kind(fn: Any) -> None:
    """Raises at once for what TRL takes as a reward model, and for what keywords cannot call."""
    if isinstance(fn, str) or hasattr(fn, "save_pretrained"):
        name = repr(fn) if isinstance(fn, str) else f"a {sources.name(fn)}"
        raise UsageError(
            f"reward_funcs has {name}, and jdelta runs no reward models; call it from a function "
            "that takes completions"
        )
    if not callable(fn) or isinstance(fn, type):
        raise UsageError(f"reward_funcs must be a function or a list of them, not {fn!r:.80}")
    parameters = inspect.signature(fn).parameters.values()
    if any(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
        raise UsageError(f"the reward function {sources.name(fn)} must take keywords")


def _arguments(transcripts: Sequence[Transcript]) -> dict[str, list[Any]]:
    """Each keyword that a function may take, with an entry for each episode."""
    each = [
        {
            **{key: value for key, value in x.row.items() if key != "prompt"},
            "prompts": x.row["prompt"],
            "completion_ids": x.tokens,
            "completions": x.text if x.messages is None else x.messages,
            **({} if x.environment is None else {_ENVIRONMENTS: x.environment}),
            **x.columns,
        }
        for x in transcripts
    ]
    keys = dict.fromkeys(key for entries in each for key in entries)
    return {key: [entries.get(key) for entries in each] for key in keys}


def _bind(
    fn: RewardFunction, arguments: dict[str, list[Any]], state: Callable[[], Any]
) -> dict[str, Any]:
    """Copies of what the function takes. A column called `Answer` serves for `answer`."""
    parameters = inspect.signature(fn).parameters.values()
    exact = {key: key for key in (_STATE, *arguments)}
    loose = {"_".join(str(key).lower().split()): key for key in arguments} | exact
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
    keys = exact if takes_all else {}
    for p in parameters:
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        if p.name in loose:
            keys[p.name] = loose[p.name]
        elif p.default is p.empty:
            raise UsageError(
                f"the reward function {sources.name(fn)} needs {p.name!r}, and there are only "
                f"{', '.join(map(str, arguments))}"
            )

    def value(key: str) -> Any:
        if key not in arguments:
            return state()
        # An environment is the episode's own already, and a reward may know it by its identity.
        return list(arguments[key]) if key == _ENVIRONMENTS else own_copy(arguments[key])

    return {name: value(key) for name, key in keys.items()}


def _checked(name: str, result: Any, count: int) -> list[float]:
    try:
        values = [math.nan if value is None else float(value) for value in result]
        is_sequence = not isinstance(result, Mapping | Set | str)
        if is_sequence and len(values) == count and not any(map(math.isinf, values)):
            return values
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"the reward function {name} must return a finite number or None for each of the "
        f"{count} completions, not {str(result)[:100]}"
    )
