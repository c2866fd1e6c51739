"""A request, which is one sequence to sample, with its settings and the rules for its end."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import Literal, NamedTuple

import numpy as np

from jdelta.drafter.training import RecordedSequence
from jdelta.errors import UsageError
from jdelta.models import sampling
from jdelta.models.sampling import SamplingMetadata

FinishReason = Literal["stop", "length"]


class StopStrings(NamedTuple):
    """Strings that end a completion, with the token that completes any of them."""

    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]

    def end(self, completion: Sequence[int], start: int, checked: int) -> int | None:
        """Returns the length at which `completion` stops. The arguments are `end_of_turn`'s."""
        first = max(checked - self.reach, start)

        def stops_at(length: int) -> bool:
            text = self.decode(completion[first:length])
            return any(string in text for string in self.strings)

        if not stops_at(len(completion)):
            return None
        return next(filter(stops_at, range(checked + 1, len(completion) + 1)))

    def is_completed_by_last(self, tokens: Sequence[int]) -> bool:
        """Whether the last token completes a string, whatever strings came before it."""
        window = tokens[-1 - self.reach :]
        before, after = self.decode(window[:-1]), self.decode(window)
        return any(after.count(string) > before.count(string) for string in self.strings)

    @property
    def reach(self) -> int:
        """The most tokens that a match spans, at a byte each, and one to shield a first space."""
        return max(len(string.encode(errors="replace")) for string in self.strings) + 1


def end_of_turn(
    completion: Sequence[int], start: int, checked: int, eos: Set[int], stop: StopStrings | None
) -> int | None:
    """Returns the length at which an EOS token or a stop string ends a completion, if one does.

    Args:
        start: Where the turn began. Earlier turns and tools' results are not searched.
        checked: A length up to which it is known not to end.
    """
    ends = [i for i, token in enumerate(completion[checked:], checked + 1) if token in eos]
    if stop and (end := stop.end(completion, start, checked)):
        ends.append(end)
    return min(ends, default=None)


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """How to sample, and when to stop."""

    sampling: SamplingMetadata
    eos: frozenset[int]
    stop: StopStrings | None = None


class Recording(NamedTuple):
    """Which hidden states leave the device. It is part of a program's shape."""

    taps: tuple[int, ...]  # Indices into the states that `Decoder.decode` returns.
    rows: int  # The most running requests that may want them.


class RouteLog:
    """The experts that each position of a sequence went to, from the first."""

    def __init__(self) -> None:
        self._runs: list[np.ndarray] = []  # Each is [tokens, routed layers, top_k].
        self._length = 0
        self._taken = 0

    def __len__(self) -> int:
        return self._length

    def array(self) -> np.ndarray:
        """Returns them all. There must be some."""
        if len(self._runs) > 1:
            self._runs = [np.concatenate(self._runs)]
        return self._runs[0]

    def add(self, start: int, routes: np.ndarray) -> None:
        """Keeps the routes of positions from `start` on. Those that it has already stay."""
        if start <= self._length < start + len(routes):
            self._runs.append(routes[self._length - start :].copy())
            self._length = start + len(routes)

    def take(self) -> bytes:
        """Returns those that are new since the last call. A dense model has none."""
        first, self._taken = self._taken, self._length
        return self.array()[first:].tobytes() if self._length else b""


@dataclasses.dataclass(eq=False)
class Request:
    """One sequence to sample. Its completion has all its turns, and the tokens given between."""

    prompt: tuple[int, ...]
    key: np.ndarray
    limit: int  # The most tokens in prompt and completion together.
    params: SamplingParams
    recorded: int = 0  # Hidden states are kept for the prompt and up to this many more tokens.
    records_cached: bool = True  # Whether that means all of the prompt, even what is cached.
    has_turns: bool = False  # When it stops it is paused, to be given more tokens or cancelled.
    # If it is a list, the given completion is only scored: this gets runs of log-probabilities.
    scores: list[np.ndarray] | None = None

    arrival: int = dataclasses.field(init=False, default_factory=itertools.count().__next__)
    completion: list[int] = dataclasses.field(init=False, default_factory=list)
    # These four are of the latest turn.
    logprobs: list[float] = dataclasses.field(init=False, default_factory=list)
    versions: list[int | None] = dataclasses.field(init=False, default_factory=list)
    steps: int = dataclasses.field(init=False, default=0)
    finish_reason: FinishReason | None = dataclasses.field(init=False, default=None)

    # A table for each group of layers, or none while it holds nothing. A page that has left its
    # window is the spare one.
    pages: list[list[int]] = dataclasses.field(init=False, default_factory=list)
    state: int = dataclasses.field(init=False, default=0)  # Its recurrent state, or the spare one.
    routes: RouteLog = dataclasses.field(init=False, default_factory=RouteLog)
    unfilled: int = dataclasses.field(init=False, default=0)  # Tokens given since it last entered.
    # Stands for the weights with which its pages were first filled.
    filled_by: Hashable = dataclasses.field(init=False, default=None)
    first_recorded: int = dataclasses.field(init=False, default=0)  # The position of `states`.
    # Runs of [tokens, width]. A group shares the prompt's list, which is None until it enters.
    prompt_states: list[np.ndarray] | None = dataclasses.field(init=False, default=None)
    later_states: list[np.ndarray] = dataclasses.field(init=False, default_factory=list)

    @functools.cached_property
    def prompt_hash(self) -> int:
        return hash(self.prompt) % 2**31

    @property
    def cached(self) -> int:
        """The tokens in its pages while it runs: all but the last, the next step's input."""
        return len(self.prompt) + len(self.completion) - 1

    @property
    def remaining(self) -> int:
        """The tokens that its limit still allows."""
        return self.limit - self.cached - 1

    @property
    def is_recording(self) -> bool:
        return len(self.completion) < self.recorded

    def tokens(self) -> list[int]:
        return [*self.prompt, *self.completion]

    def states(self) -> np.ndarray:
        """Returns the recorded hidden states, [positions, width], from `first_recorded` on."""
        joined = np.concatenate([*(self.prompt_states or ()), *self.later_states])
        end = min(self.cached, len(self.prompt) - 1 + self.recorded)
        return joined[: end - self.first_recorded]

    def rollout(self) -> RecordedSequence:
        """Returns what was recorded, for a drafter to train on."""
        states, first = self.states(), self.first_recorded
        tokens = np.array(self.tokens()[first : first + len(states) + 1], np.int32)
        return RecordedSequence(tokens, states, len(self.prompt) - first)

    def give(self, tokens: Sequence[int]) -> None:
        """Adds tokens that are not to be sampled, and begins a turn after them."""
        self.completion += tokens
        self.unfilled += len(tokens)
        self.logprobs, self.versions = [], []
        self.steps, self.finish_reason = 0, None

    def extend(
        self, ids: list[int], logprobs: list[float], steps: np.ndarray, version: int | None = None
    ) -> None:
        """Adds sampled tokens, up to the first that ends it. `steps` says which step gave each."""
        before = len(self.completion)
        self.completion += ids
        start = before - len(self.logprobs)
        end = end_of_turn(self.completion, start, before, self.params.eos, self.params.stop)
        if end:
            del self.completion[end:]
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"
        kept = len(self.completion) - before
        self.logprobs += logprobs[:kept]
        self.versions += [version] * kept
        self.steps += int(steps[kept - 1]) + 1


def make_requests(
    prompts: Iterable[tuple[int, Sequence[int]]],
    params: SamplingParams,
    *,
    n: int,
    seed: int,
    max_new_tokens: int,
    context: int,
) -> list[Request]:
    """Returns `n` requests for each pair of a request id and a prompt, in order."""
    requests = []
    for request_id, ids in prompts:
        prompt = tuple(ids)
        limit = min(len(prompt) + max_new_tokens, context)
        keys = (sampling.sequence_key(seed, request_id, sample) for sample in range(n))
        requests += [Request(prompt, key, limit, params) for key in keys]
    return requests


def check_logprobs(*logprobs: np.ndarray) -> None:
    """Raises unless all are finite."""
    if not all(np.isfinite(x).all() for x in logprobs):
        raise UsageError("the model's logits are NaN or infinite; have its weights diverged?")
