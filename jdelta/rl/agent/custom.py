"""A `rollout_func`: the user's own way to play, which may ask the run's workers for completions."""

import asyncio
import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from jdelta import notices
from jdelta.engine.sampler import Completion
from jdelta.errors import UsageError
from jdelta.rl import lanes
from jdelta.rl.agent.player import Player
from jdelta.rl.agent.transcript import GIVEN, Group, Played, Transcript
from jdelta.rl.copies import own_copy
from jdelta.rl.workers.dispatcher import Dispatcher, Opening
from jdelta.rl.workers.orders import Result

RolloutFunction = Callable[[list[Any], Any], Mapping[str, Any]]

ONLY_INSIDE = "generate is for a rollout_func, while the trainer is calling it; use a Sampler"
_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")
_MASK = "env_mask"


@dataclasses.dataclass
class _Calling:
    """One call of the function."""

    first: Group
    results: list[Result] = dataclasses.field(default_factory=list)
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def noise(self, prompt: Sequence[int]) -> tuple[int, int]:
        """A request id and a sample's number, which do not depend on the order of other prompts."""
        key = xxhash.xxh3_64_intdigest(np.array([self.first.request, *prompt], np.int64).tobytes())
        group, sample = divmod(self.counts[key], self.first.size)
        self.counts[key] += 1
        return (key + group) % 2**63, sample


class Custom:
    """Calls the function on a thread of its own, for one batch at a time."""

    def __init__(
        self, function: Callable[[list[Any]], Any], player: Player, dispatcher: Dispatcher
    ) -> None:
        self._function = function
        self._player = player
        self._checkpoint = player.checkpoint
        self._dispatcher = dispatcher
        self._warnings = notices.Once()
        self._lane = lanes.Lane()
        self._lock = asyncio.Lock()
        self._calling: _Calling | None = None

    @property
    def is_evaluating(self) -> bool:
        """Whether the function is playing an evaluation's batch."""
        calling = self._calling
        return calling is not None and calling.first.is_evaluated

    async def play(self, groups: Sequence[Group]) -> Played:
        rows = [group.row for group in groups for _ in range(group.size)]
        async with self._lock:
            version = self._dispatcher.version or 0  # The oldest that it can have used.
            self._calling = calling = _Calling(groups[0])
            try:
                prompts = [own_copy(row["prompt"]) for row in rows]
                with notices.if_slow(self._warnings, "waiting for rollout_func"):
                    output = await self._lane.call(self._function, prompts)
            finally:
                self._calling = None
        _check_keys(output, len(rows))
        transcripts = [self._transcript(row, output, i, version) for i, row in enumerate(rows)]
        return Played(transcripts, calling.results)

    async def generate(self, prompts: Sequence[Any], max_new_tokens: int) -> list[Completion]:
        calling = self._calling
        if calling is None:
            raise UsageError(ONLY_INSIDE)
        encode = self._player.encoder.encode
        encoded = [tuple(encode(x, f"prompt {i}")) for i, x in enumerate(prompts)]
        openings = []
        for prompt in encoded:
            request, sample = calling.noise(prompt)
            limit = min(
                len(prompt) + max_new_tokens, self._checkpoint.config.max_position_embeddings
            )
            openings.append(Opening(prompt, request, sample, limit=limit, has_turns=False))
        episodes = self._dispatcher.begin(openings)
        try:
            results = [await episode.result for episode in episodes]
        finally:
            for episode in episodes:
                self._dispatcher.end(episode)
        calling.results += results
        return list(map(self._completion, encoded, results))

    def _completion(self, prompt: tuple[int, ...], result: Result) -> Completion:
        sample = result.sample
        return Completion(
            text=self._checkpoint.decode(sample.token_ids),
            token_ids=list(sample.token_ids),
            logprobs=list(sample.logprobs),
            finish_reason=sample.finish_reason,
            prompt_ids=list(prompt),
            version=sample.versions[0] if result.sync else None,
            steps=sample.steps,
            hidden_states=None,
        )

    def _transcript(
        self, row: Mapping[str, Any], output: Mapping[str, Any], index: int, version: int
    ) -> Transcript:
        config = self._checkpoint.config
        prompt = _integers(output, "prompt_ids", index, below=config.vocab_size)
        tokens = _integers(output, "completion_ids", index, below=config.vocab_size)
        mask = [1] * len(tokens)
        if output.get(_MASK) is not None:
            mask = _integers(output, _MASK, index, below=2)
        logprobs = [math.nan] * len(tokens)  # The trainer then takes its own for the sampler's.
        if output["logprobs"] is not None:
            logprobs = _numbers(output, "logprobs", index).astype(float).tolist()
        if not len(tokens) == len(mask) == len(logprobs):
            raise UsageError(
                f"rollout_func's episode {index} has {len(tokens)} completion_ids, {len(logprobs)} "
                f"logprobs and a mask of {len(mask)}; each token needs one of each"
            )
        if not prompt or len(prompt) + len(tokens) > config.max_position_embeddings:
            raise UsageError(
                f"rollout_func's episode {index} has {len(prompt)} prompt_ids and {len(tokens)} "
                f"completion_ids; it needs a prompt, and at most {config.max_position_embeddings} tokens in all"
            )
        columns = {
            key: own_copy(values[index] if _is_column(values) else values)
            for key, values in output.items()
            if key not in (*_REQUIRED, _MASK)
        }
        if "prompt" in columns:  # As in a dataset's row.
            columns.setdefault("prompts", columns.pop("prompt"))
        transcript = Transcript(
            row=row,
            prompt=tuple(prompt),
            tokens=tokens,
            logprobs=logprobs,
            versions=[version if is_sampled else GIVEN for is_sampled in mask],
            finish_reason="stop" if set(tokens[-1:]) & self._checkpoint.eos_ids else "length",
            columns=columns,
        )
        self._player.finish(transcript)
        return transcript


def _check_keys(output: Any, count: int) -> None:
    if not (isinstance(output, Mapping) and all(key in output for key in _REQUIRED)):
        found = list(output) if isinstance(output, Mapping) else type(output).__name__
        raise UsageError(
            f"rollout_func must return a dict with {', '.join(_REQUIRED)}, not {found}"
        )
    for key, values in output.items():
        is_needed = key in _REQUIRED[:2] or (key in ("logprobs", _MASK) and values is not None)
        is_right = len(values) == count if _is_column(values) else not is_needed
        if not is_right:
            raise UsageError(
                f"rollout_func's {key} must have an entry for each of the {count} prompts, which "
                "come already repeated num_generations times"
            )


def _is_column(values: Any) -> bool:
    return isinstance(values, list | tuple) or np.ndim(values) > 0


def _numbers(output: Mapping[str, Any], key: str, index: int) -> np.ndarray:
    try:
        values = np.array(output[key][index], float)
        if values.ndim == 1:
            return values
    except (TypeError, ValueError):
        pass
    raise UsageError(f"rollout_func's {key}[{index}] must be a flat list of numbers")


def _integers(output: Mapping[str, Any], key: str, index: int, below: int) -> list[int]:
    values = _numbers(output, key, index)
    if not ((values >= 0) & (values < below) & (values == values.round())).all():
        raise UsageError(
            f"rollout_func's {key}[{index}] must be whole numbers from 0 to {below - 1}"
        )
    return values.astype(int).tolist()
