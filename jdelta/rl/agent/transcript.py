"""What has happened in an episode."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdelta.engine.prompts import Message
from jdelta.engine.request import FinishReason
from jdelta.rl.workers.orders import Result, Sample

GIVEN = -1  # The version of a token that no model sampled.


class Group(NamedTuple):
    """A row, for which some episodes are to be played."""

    row: Mapping[str, Any]
    request: int  # With the seed it decides the noise, so any worker gives the same episodes.
    size: int
    what: str  # Names its prompt in errors.
    is_evaluated: bool = False  # Rather than trained on.


class ToolUse(NamedTuple):
    has_failed: bool
    seconds: float


@dataclasses.dataclass(eq=False)
class Transcript:
    """An episode's tokens, and what its rewards get. A plain completion is one of a single turn."""

    row: Mapping[str, Any]  # With the prompt as the model had it.
    prompt: tuple[int, ...]
    # These three have an entry for each token after the prompt.
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    versions: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason = "stop"

    text: str = ""  # All of those tokens, decoded.
    messages: list[Message] | None = None  # If the prompt is a chat: the model's, and its tools'.
    tool_uses: list[ToolUse] | None = None  # If it had tools.
    environment: Any = None
    own_rewards: dict[str, Any] = dataclasses.field(default_factory=dict)  # By environment class.
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # From a `rollout_func`.

    @property
    def length(self) -> int:
        """The tokens that the model sampled."""
        return len(self.versions) - self.versions.count(GIVEN)

    def sampled_versions(self) -> np.ndarray:
        versions = np.array(self.versions, np.int64)
        return versions[versions != GIVEN]

    def add_turn(self, sample: Sample) -> None:
        self.tokens += sample.token_ids
        self.logprobs += sample.logprobs
        self.versions += sample.versions
        self.finish_reason = sample.finish_reason

    def add_given(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.versions += [GIVEN] * len(tokens)


class Played(NamedTuple):
    transcripts: list[Transcript]  # Each group's in turn.
    results: list[Result]  # Of every turn that a worker sampled for them.
