"""The records of a rollout: an example goes in, and a batch of episodes comes out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdelta.engine.prompts import Message
from jdelta.engine.request import FinishReason
from jdelta.rl.rollout.backend import Turn
from jdelta.sync.report import PublishReport

GIVEN = -1  # The version of a token that no model sampled.


class Example(NamedTuple):
    """A row of a dataset, for which a group of episodes is sampled."""

    row: Mapping[str, Any]
    name: str  # What errors call its prompt.
    group: int = 0  # With the seed it decides the noise, so any sampler gives the same episodes.
    trail: str = ""  # If the dataset cannot be indexed: a hash of the rows up to this one.

    @property
    def is_evaluated(self) -> bool:
        """Whether it is an evaluation's. Training has the groups from 0 up."""
        return self.group < 0


class ToolUse(NamedTuple):
    """How one call of a tool went."""

    has_failed: bool
    seconds: float


@dataclasses.dataclass(eq=False)
class Episode:
    """A prompt and its completion of one or more turns. Each stage of a step fills in its part."""

    row: Mapping[str, Any]  # With the prompt as the model had it.
    prompt: tuple[int, ...]

    # From the sampler. The lists have an entry for each token after the prompt.
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)  # NaN if it gave none.
    versions: list[int] = dataclasses.field(default_factory=list)  # `GIVEN` tokens have no loss.
    finish_reason: FinishReason = "stop"
    # The experts that the sampler chose, from the prompt's first position on, as far as it said:
    # uint[positions, routed layers, top_k].
    routes: np.ndarray | None = None

    # For the rewards.
    text: str = ""  # All of those tokens, decoded.
    messages: list[Message] | None = None  # If the prompt is a chat: the model's, and its tools'.
    tool_uses: list[ToolUse] | None = None  # If it had tools.
    environment: Any = None
    environment_rewards: dict[str, Any] = dataclasses.field(default_factory=dict)  # By its class.
    columns: dict[str, Any] = dataclasses.field(default_factory=dict)  # From a `rollout_func`.

    # From the rewards. NaN stands for None.
    rewards: dict[str, float] = dataclasses.field(default_factory=dict)  # By function.
    reward: float = 0.0  # Their weighted sum.

    # For the loss. An array has an entry for each token.
    advantage: float | np.ndarray = 0.0
    weight: float = 0.0  # Each sampled token's share in the loss of the whole step.
    old_logprobs: float | np.ndarray = np.nan  # The trainer's, once it has taken a step on this.

    @property
    def length(self) -> int:
        """The number of tokens that the model sampled."""
        return len(self.versions) - self.versions.count(GIVEN)

    def add_turn(self, turn: Turn) -> None:
        self.tokens += turn.token_ids
        self.logprobs += turn.logprobs
        self.versions += turn.versions
        self.finish_reason = turn.finish_reason

    def add_routes(self, routes: np.ndarray, end: int) -> None:
        """Takes the routes of the positions before `end`. Those that it has already stay."""
        known, start = 0 if self.routes is None else len(self.routes), end - len(routes)
        if start <= known < end:
            new = routes[known - start :]
            self.routes = new if self.routes is None else np.concatenate([self.routes, new])

    def add_given(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.logprobs += [0.0] * len(tokens)
        self.versions += [GIVEN] * len(tokens)


class RolloutBatch(NamedTuple):
    """The episodes of some examples, once all have ended."""

    examples: list[Example]
    groups: list[list[Episode]]
    turns: list[Turn]  # All that were sampled for them.
    seconds: float
    published: PublishReport | None  # The newest version that they met.
    replaced: Sequence[list[Episode]] = ()  # Further groups, which dynamic sampling left out.

    @property
    def episodes(self) -> list[Episode]:
        """The episodes of each group in turn."""
        return [episode for group in self.groups for episode in group]

    @property
    def sampled(self) -> list[Episode]:
        """The groups' episodes, and any that were replaced."""
        return [episode for group in (*self.groups, *self.replaced) for episode in group]


def is_list(value: Any) -> bool:
    """Whether a value from the user's code has entries, as a list, a tuple or any array does."""
    return isinstance(value, list | tuple) or np.ndim(value) > 0
