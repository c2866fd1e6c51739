"""Episodes as micro-batches, cut by tokens: each device has one row, of one of a few sizes.

In a row, a prompt is followed by some of its completions, and then comes the next prompt.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jax.sharding import Mesh

from jdelta.models import sharding
from jdelta.models.attention import packed_row_size
from jdelta.rl.agent.transcript import GIVEN
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.episodes import Episode

# More in a row would take more memory and be no faster.
_ENOUGH_TOKENS = 32768
_ENOUGH_TOKENS_ON_CPU = 2048
_LEAST_TOKENS = 128
_SIZES = 4  # Each is a compilation.


class Batch(NamedTuple):
    """Each array is [rows, size].

    A prompt's last token is read with each completion, since it predicts their first.
    """

    tokens: Any  # int32
    positions: Any  # int32
    ends: Any  # int32: the mask, as `packed_reference` means it. It also tells completions apart.
    targets: Any  # int32
    weights: Any  # float32: in the loss of the whole step. 0 for prompts, tools and padding.
    advantages: Any
    sampled: Any  # Log-probabilities: the sampler's, or NaN if it gave none,
    old: Any  # the trainer's at the first iteration, and until then NaN,
    reference: Any  # and the starting model's.


class Place(NamedTuple):
    """Where an episode's completion is."""

    batch: int
    row: int
    tokens: slice


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The micro-batches of a run. They follow from its settings, and not from what it samples."""

    mesh: Mesh
    sizes: tuple[int, ...]  # Ascending, in even steps.

    @classmethod
    def of(cls, args: GRPOConfig, mesh: Mesh, prompt: int, context: int) -> Self:
        """For prompts of up to `prompt` tokens."""
        completion = min(args.max_completion_length, context)
        count = args.per_device_train_batch_size
        allowed = count * completion + -(-count // args.num_generations) * prompt
        enough = _ENOUGH_TOKENS_ON_CPU if sharding.is_on_cpu(mesh) else _ENOUGH_TOKENS
        most = max(min(allowed, enough), min(prompt + completion, context))
        even = (max(most * (part + 1) // _SIZES, _LEAST_TOKENS) for part in range(_SIZES))
        return cls(mesh, tuple(sorted({packed_row_size(size, mesh) for size in even})))

    @property
    def rows(self) -> int:
        return self.mesh.shape["fsdp"]

    def holding(self, tokens: int) -> int:
        """The least size that does. A prompt that was not foreseen may need a further one."""
        largest = self.sizes[-1]
        while largest < tokens:
            largest = packed_row_size(largest + largest // 4, self.mesh)
        return next(size for size in (*self.sizes, largest) if size >= tokens)


def collate(episodes: Sequence[Episode], shapes: Shapes) -> tuple[list[Batch], list[Place]]:
    """At least one micro-batch, and each episode's place."""
    batches: list[Batch] = []
    places: dict[int, Place] = {}
    waiting = dict(enumerate(episodes))
    while waiting or not batches:
        size = _next_size(waiting, shapes)
        batch = _blank(shapes.rows, size)
        for row, groups in enumerate(_deal(waiting, shapes.rows, size)):
            start = 0
            for group in groups.values():
                spans = _write(Batch(*(x[row] for x in batch)), start, [episodes[i] for i in group])
                for index, span in zip(group, spans, strict=True):
                    places[index] = Place(len(batches), row, span)
                    del waiting[index]
                start = spans[-1].stop
        batches.append(batch)
    return batches, [places[index] for index in range(len(episodes))]


_Row = dict[tuple[int, ...], list[int]]  # For each prompt, the indices of some of its episodes.


def _next_size(waiting: dict[int, Episode], shapes: Shapes) -> int:
    """The least that takes all that is left, or else the largest."""
    prompts = {episode.prompt for episode in waiting.values()}
    total = sum(len(x) - 1 for x in prompts) + sum(len(x.tokens) for x in waiting.values())
    each = min(-(-total // shapes.rows), shapes.sizes[-1])
    longest = max((len(x.prompt) - 1 + len(x.tokens) for x in waiting.values()), default=0)
    return shapes.holding(max(each, longest))


def _deal(waiting: dict[int, Episode], rows: int, size: int) -> list[_Row]:
    """As many as fit. The groups with the longest go first, and stay together where they can."""
    groups = collections.defaultdict(list)
    for index in sorted(waiting, key=lambda i: -len(waiting[i].prompt) - len(waiting[i].tokens)):
        groups[waiting[index].prompt].append(index)
    dealt: list[_Row] = [{} for _ in range(rows)]
    room = np.full(rows, size)
    for prompt, group in groups.items():
        prompt_cost = np.full(rows, len(prompt) - 1)
        for index in group:
            costs = prompt_cost + len(waiting[index].tokens)
            if (fitting := np.flatnonzero(costs <= room)).size:
                row = fitting[costs[fitting].argmin()]
                dealt[row].setdefault(prompt, []).append(index)
                room[row] -= costs[row]
                prompt_cost[row] = 0
    return dealt


def _blank(rows: int, size: int) -> Batch:
    """Padding sees only itself."""
    tokens, positions, targets = np.zeros((3, rows, size), np.int32)
    weights, advantages, sampled, old, reference = np.zeros((5, rows, size), np.float32)
    return Batch(
        tokens=tokens,
        positions=positions,
        ends=np.tile(np.arange(1, size + 1, dtype=np.int32), (rows, 1)),
        targets=targets,
        weights=weights,
        advantages=advantages,
        sampled=sampled,
        old=old,
        reference=reference,
    )


def _write(row: Batch, start: int, group: Sequence[Episode]) -> list[slice]:
    """Writes episodes that have one prompt into a row, and returns their completions' places."""
    *shared, last = group[0].prompt
    prompt = slice(start, start + len(shared))
    spans = [prompt]
    for episode in group:
        span = slice(spans[-1].stop, spans[-1].stop + len(episode.tokens))
        row.tokens[span] = np.append(last, episode.tokens[:-1])
        row.positions[span] = len(shared) + np.arange(len(episode.tokens))
        row.ends[span] = span.stop
        row.targets[span] = episode.tokens
        row.weights[span] = np.where(episode.versions == GIVEN, 0, episode.weight)
        row.advantages[span] = episode.advantage
        row.sampled[span] = episode.sampled
        row.old[span] = episode.old
        spans.append(span)
    row.tokens[prompt] = shared
    row.positions[prompt] = np.arange(len(shared))
    row.ends[prompt] = spans[-1].stop
    return spans[1:]
