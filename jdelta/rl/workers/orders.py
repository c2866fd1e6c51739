"""What a trainer and a worker say to each other.

A **ticket** names one stay of an episode on a worker. An episode that moves gets a new one, so a
late answer is never taken for a current one.
"""

from msgspec import Struct

from jdelta.engine.request import FinishReason
from jdelta.sync.report import SyncReport


class Use(Struct, frozen=True, tag=True):
    """Episodes that begin after this order wait for the version. The others go on meanwhile."""

    version: int


class Start(Struct, frozen=True, array_like=True):
    ticket: int
    request: int  # This, `sample` and the run's seed decide the noise.
    sample: int
    limit: int  # Of prompt and completion together.
    completion: list[int]  # So far, if the episode comes from another worker.


class Begin(Struct, frozen=True, tag=True):
    """Episodes that have one prompt."""

    prompt: tuple[int, ...]
    starts: list[Start]
    has_turns: bool  # If so, the worker holds each until its `End`.


class GoOn(Struct, frozen=True, tag=True):
    """Another turn, after these tokens."""

    ticket: int
    tokens: list[int]


class End(Struct, frozen=True, tag=True):
    ticket: int


Order = Use | Begin | GoOn | End


class Sample(Struct, frozen=True, array_like=True):
    """One turn."""

    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]  # Of the weights that sampled each token.
    finish_reason: FinishReason
    steps: int


class Seconds(Struct):
    """How a worker has spent its time."""

    busy: float = 0.0
    training: float = 0.0
    idle: float = 0.0


class Result(Struct, frozen=True, tag=True):
    ticket: int
    sample: Sample
    worker: str
    sync: SyncReport | None  # The worker's latest.
    drafter_version: int | None
    seconds: Seconds  # Since the worker's result before.


class Refusal(Struct, frozen=True, tag=True):
    """A worker has dropped an episode that it cannot sample, as for lack of memory."""

    ticket: int
    reason: str


Answer = Result | Refusal
