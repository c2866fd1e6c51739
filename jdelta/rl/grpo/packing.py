"""Packs episodes into micro-batches, cut by tokens: each device has one row, of one of a few sizes.

In a row, a prompt is followed by some of its completions, and then comes the next prompt.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from jax.sharding import Mesh

from jdelta.models import sharding
from jdelta.models.attention import packed_row_size
from jdelta.models.config import ModelConfig
from jdelta.models.layers import NO_EXPERT
from jdelta.rl.rollout.episodes import GIVEN, Episode

# More in a row would take more memory and be no faster.
_ENOUGH_TOKENS = 32768
_ENOUGH_TOKENS_ON_CPU = 2048
_LEAST_TOKENS = 128
_SIZES = 4  # Each is a compilation.


class BatchConfig(NamedTuple):
    """The settings of `GRPOConfig` that size a micro-batch, and say how its tokens are averaged."""

    per_device_train_batch_size: int
    num_generations: int
    max_completion_length: int
    loss_type: str
    mask_truncated_completions: bool


class PackedBatch(NamedTuple):
    """A micro-batch. Each array is [rows, length].

    A prompt's last token is read with each completion, since it predicts their first.
    """

    tokens: Any  # int32
    positions: Any  # int32
    ends: Any  # int32: the mask, as `packed_reference` means it. It also tells completions apart.
    targets: Any  # int32
    weights: Any  # float32: in the loss of the whole step. 0 for prompts, tools and padding.
    advantages: Any
    sampler_logprobs: Any  # NaN if it gave none.
    old_logprobs: Any  # The trainer's at the first iteration, and until then NaN.
    ref_logprobs: Any  # The starting model's, once the learner has computed them.
    # int16[rows, length, routed layers, top_k]: the sampler's experts, or `NO_EXPERT`. It is None
    # for a dense model.
    routes: Any = None

    def rows(self, index: int | slice) -> "PackedBatch":
        return PackedBatch(*(None if x is None else x[index] for x in self))


class Span(NamedTuple):
    """The place of an episode's completion among a step's micro-batches."""

    batch: int
    row: int
    tokens: slice


class _Size(NamedTuple):
    """The tokens that an episode takes in a row."""

    prompt_id: int  # Equal for episodes that can share their prompt.
    prompt: int
    completion: int


_Row = dict[int, list[int]]  # For each `prompt_id`, the indices of some of its episodes.


@dataclasses.dataclass(frozen=True)
class BatchShapes:
    """The shapes of a run's micro-batches. They follow from its settings, not from its samples."""

    mesh: Mesh
    sizes: tuple[int, ...]  # Ascending, in even steps.
    routes: tuple[int, ...] = (0, 0)  # The routed layers, and the experts of a token in each.

    @classmethod
    def of(cls, config: BatchConfig, mesh: Mesh, prompt: int, model: ModelConfig) -> Self:
        """Chooses the sizes for prompts of up to `prompt` tokens."""
        context = model.max_position_embeddings
        completion = min(config.max_completion_length, context)
        count = config.per_device_train_batch_size
        allowed = count * completion + -(-count // config.num_generations) * prompt
        enough = _ENOUGH_TOKENS_ON_CPU if sharding.is_on_cpu(mesh) else _ENOUGH_TOKENS
        most = max(min(allowed, enough), min(prompt + completion, context))
        even = (max(most * (part + 1) // _SIZES, _LEAST_TOKENS) for part in range(_SIZES))
        sizes = tuple(sorted({packed_row_size(size, mesh) for size in even}))
        return cls(mesh, sizes, model.blank_routes(0).shape[1:])

    @property
    def rows(self) -> int:
        return self.mesh.shape["fsdp"]

    def holding(self, tokens: int) -> int:
        """Returns the least size that holds the tokens. An unforeseen prompt may need a new one."""
        largest = self.sizes[-1]
        while largest < tokens:
            largest = packed_row_size(largest + largest // 4, self.mesh)
        return next(size for size in (*self.sizes, largest) if size >= tokens)


def weigh(episodes: Sequence[Episode], config: BatchConfig) -> list[Episode]:
    """Gives each of a step's episodes its weight, and returns those that are in the loss."""
    masked = "length" if config.mask_truncated_completions else None
    lengths = np.array([x.length * (x.finish_reason != masked) for x in episodes])
    for episode, divisor in zip(episodes, _divisors(lengths, config), strict=True):
        episode.weight = 1 / max(int(divisor), 1)
    return list(itertools.compress(episodes, lengths))


def pack(episodes: Sequence[Episode], shapes: BatchShapes) -> tuple[list[PackedBatch], list[Span]]:
    """Returns at least one micro-batch, and where each episode is in them."""
    batches: list[PackedBatch] = []
    placed: dict[int, Span] = {}
    waiting = _longest_first(episodes)
    while waiting or not batches:
        size = _next_size(waiting, shapes)
        batch = _blank(shapes, size)
        for row, groups in enumerate(_assign_rows(waiting, shapes.rows, size)):
            start = 0
            for group in groups.values():
                spans = _write(batch.rows(row), start, [episodes[i] for i in group])
                for index, span in zip(group, spans, strict=True):
                    placed[index] = Span(len(batches), row, span)
                    del waiting[index]
                start = spans[-1].stop
        batches.append(batch)
    return batches, [placed[index] for index in range(len(episodes))]


def rows_of_host(mesh: Mesh, host: int) -> slice:
    """Returns the rows of a micro-batch that a host's devices hold."""
    rows = [i for i, row in enumerate(mesh.devices) if any(x.process_index == host for x in row)]
    return slice(rows[0], rows[-1] + 1)


def _longest_first(episodes: Sequence[Episode]) -> dict[int, _Size]:
    """Returns each episode's size, by its index."""
    ids: dict[object, int] = {}
    sizes = [
        _Size(
            ids.setdefault((x.prompt, _prompt_routes(x)), len(ids)),
            len(x.prompt) - 1,
            len(x.tokens),
        )
        for x in episodes
    ]
    return dict(sorted(enumerate(sizes), key=lambda item: -item[1].prompt - item[1].completion))


def _prompt_routes(episode: Episode) -> int | None:
    """Hashes the experts of a prompt, which may differ if it was prefilled more than once."""
    if episode.routes is None:
        return None
    return xxhash.xxh3_128_intdigest(episode.routes[: len(episode.prompt) - 1].tobytes())


def _next_size(waiting: dict[int, _Size], shapes: BatchShapes) -> int:
    """Returns the least size that takes all that is left, or else the largest."""
    prompts = {x.prompt_id: x.prompt for x in waiting.values()}
    total = sum(prompts.values()) + sum(x.completion for x in waiting.values())
    each = min(-(-total // shapes.rows), shapes.sizes[-1])
    longest = next((x.prompt + x.completion for x in waiting.values()), 0)
    return shapes.holding(max(each, longest))


def _assign_rows(waiting: dict[int, _Size], rows: int, size: int) -> list[_Row]:
    """Fills rows with episodes. The groups with the longest go first, and stay together."""
    groups = collections.defaultdict(list)
    for index, needed in waiting.items():
        groups[needed.prompt_id].append(index)
    dealt: list[_Row] = [{} for _ in range(rows)]
    room, most_room = np.full(rows, size), size
    for prompt_id, group in groups.items():
        prompt_cost = np.full(rows, waiting[group[0]].prompt)
        for index in group:
            if waiting[index].completion > most_room:  # Most are, once the rows fill.
                continue
            costs = prompt_cost + waiting[index].completion
            if (fitting := np.flatnonzero(costs <= room)).size:
                row = fitting[costs[fitting].argmin()]
                dealt[row].setdefault(prompt_id, []).append(index)
                room[row] -= costs[row]
                prompt_cost[row], most_room = 0, int(room.max())
    return dealt


def _blank(shapes: BatchShapes, size: int) -> PackedBatch:
    """Makes a micro-batch of padding, in which each token sees only itself."""
    rows, routes = shapes.rows, shapes.routes
    tokens, positions, targets = np.zeros((3, rows, size), np.int32)
    weights, advantages, sampler, old, reference = np.zeros((5, rows, size), np.float32)
    return PackedBatch(
        tokens=tokens,
        positions=positions,
        ends=np.tile(np.arange(1, size + 1, dtype=np.int32), (rows, 1)),
        targets=targets,
        weights=weights,
        advantages=advantages,
        sampler_logprobs=sampler,
        old_logprobs=old,
        ref_logprobs=reference,
        routes=np.full((rows, size, *routes), NO_EXPERT, np.int16) if all(routes) else None,
    )


def _write(row: PackedBatch, start: int, group: Sequence[Episode]) -> list[slice]:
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
        row.weights[span] = np.where(np.equal(episode.versions, GIVEN), 0, episode.weight)
        row.advantages[span] = episode.advantage
        row.sampler_logprobs[span] = episode.logprobs
        row.old_logprobs[span] = episode.old_logprobs
        if episode.routes is not None:
            for place, known in zip(
                (prompt, span), np.split(episode.routes, [len(shared)]), strict=True
            ):
                row.routes[place][: len(known)] = known
        spans.append(span)
    row.tokens[prompt] = shared
    row.positions[prompt] = np.arange(len(shared))
    row.ends[prompt] = spans[-1].stop
    return spans[1:]


def _divisors(lengths: np.ndarray, config: BatchConfig) -> np.ndarray:
    """Returns what each completion's tokens are averaged over, as `loss_type` has it in TRL."""
    count = len(lengths)
    if config.loss_type == "grpo":
        return lengths * count
    if config.loss_type == "dr_grpo":
        return np.full(count, count * config.max_completion_length)
    if config.loss_type == "bnpo":  # A mean of means, over batches of the size that TRL would have.
        totals = lengths.reshape(-1, config.per_device_train_batch_size).sum(1)
        return np.repeat(totals * len(totals), config.per_device_train_batch_size)
    return np.full(count, lengths.sum())
