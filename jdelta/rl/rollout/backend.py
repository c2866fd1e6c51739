"""`RolloutBackend`, the interface to whatever samples a run's turns, and the records that cross it.

`local.py`, `workers/` and `vllm.py` each implement it.
"""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from jdelta.engine.engine import Savings
from jdelta.engine.request import FinishReason


class RolloutConfig(Struct, frozen=True, kw_only=True):
    """The settings of `GRPOConfig` that say how to sample, under the same names."""

    seed: int
    max_completion_length: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float | None
    repetition_penalty: float
    stop: tuple[str, ...]
    dtype: str
    quantize: str | None
    routing_replay: bool
    sampler_mesh: tuple[int, int]
    store_timeout: float
    worker_timeout: float
    vllm_importance_sampling_correction: bool


class TurnRequest(NamedTuple):
    """Asks for an episode's next turn. It has all that a sampler needs, so any one can take it."""

    episode: int  # The same for each of its turns, and for no other episode of the run.
    group: int  # With `sample` and the run's seed, it decides the noise.
    sample: int  # The episode's place in its group, whose episodes mostly share their prompt.
    prompt: tuple[int, ...]
    completion: tuple[int, ...]  # Its earlier turns, each followed by its tools' results.
    limit: int  # The most tokens, in prompt and completion together.
    has_turns: bool  # Whether another turn may follow, for which its KV cache is worth keeping.
    cached_by: str | None = None  # A sampler that probably has much of the prompt cached.


class LiveWeights(Struct, frozen=True):
    """The version of the stream that a sampler holds."""

    version: int
    digest: str  # Computed by the sampler, from the weights that it samples with.
    paused: float  # Seconds for which taking this version stopped it.


class TimeSpent(Struct):
    """The seconds that a sampler has spent on each activity."""

    busy: float = 0.0
    training: float = 0.0
    idle: float = 0.0


class Turn(Struct, frozen=True):
    """The tokens that were sampled for one request."""

    token_ids: list[int]  # With the EOS token, or the one that completed a stop string.
    logprobs: list[float]  # After temperature, and before any penalty or truncation.
    versions: list[int]  # For each token, the oldest version that can have sampled it.
    finish_reason: FinishReason
    steps: int  # Passes of the model. Speculation makes them fewer than the tokens.
    sampler: str  # Its name in metrics and errors, with no "/" in it.
    weights: LiveWeights | None  # The sampler's latest. None if they came from no stream.
    drafter_version: int | None = None
    seconds: TimeSpent = field(default_factory=TimeSpent)  # Since the sampler's turn before.
    savings: Savings = field(default_factory=Savings)  # Likewise.
    # The experts of the latest positions, up to the one that gave the last token, as the bytes of
    # `ModelConfig.blank_routes`. They reach back to this sampler's turn before, or to the start.
    routes: bytes = b""


class TurnSampler(Protocol):
    """The part of a backend that episodes call."""

    async def generate(self, request: TurnRequest) -> Turn:
        """Samples one turn, or raises the sampler's own error.

        Requests that are made in one pass of the event loop reach a sampler together.
        """

    def release(self, episode: int) -> None:
        """Frees all that is held for an episode, and stops any turn of it that is in flight."""


class RolloutBackend(TurnSampler, Protocol):
    """Samples turns with the weights of a stream. All its methods are for one event loop.

    Samplers may join and die at any time, so no one digest can vouch for a backend. Each turn
    carries its own sampler's, and the caller compares that with the trainer's.
    """

    async def serve(self) -> None:
        """Does the backend's own background work until it is cancelled, and then lets go of it.

        It runs for as long as the other methods are called. It raises nothing: an error that ends
        the backend is raised by every `generate` that is waiting, and by every later one.
        """

    def load_weights(self, version: int) -> None:
        """Has later requests wait for a version, which is in the stream. Versions only go up.

        Turns that are in flight go on, and move to it as soon as they can.
        """


def fail_all(turns: Iterable[asyncio.Future[Turn]], error: Exception) -> None:
    """Raises an error in whoever awaits each unfinished turn."""
    for turn in turns:
        if not turn.done():
            turn.set_exception(error)
            turn.exception()  # One report of it is enough, and asyncio would log all.
