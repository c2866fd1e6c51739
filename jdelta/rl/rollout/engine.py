"""Continuous batching: finished rows leave, waiting ones enter, and the shapes follow."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from jdelta.models.sampling import Sampling
from jdelta.rl.rollout import cache as caches
from jdelta.rl.rollout import steps
from jdelta.rl.rollout.cache import Cache, bucket
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.speculation import Speculation
from jdelta.rl.rollout.steps import PLAIN, Rows, Strategy

MAX_DEPTH = 8  # Of a draft. The cache always has room for one.
_LEAST_CAPACITY = 128
_LEAST_PREFILL = 64
_PREFILL_CHUNK = 512
_CATCH_UP_CHUNK = 32


@dataclasses.dataclass
class Row:
    """One sequence."""

    prompt: Sequence[int]  # The samples of a group share one object.
    key: np.ndarray
    limit: int  # Of prompt and completion together.
    tokens: list[int]
    logprobs: list[float] = dataclasses.field(default_factory=list)
    steps: int = 0
    drafted: int = 0  # Entries in the drafter's cache.
    stopped: bool = False
    features: np.ndarray | None = None

    @property
    def cached(self) -> int:
        return len(self.tokens) - 1


@dataclasses.dataclass
class Engine:
    """One call's worth of sampling. Nothing that was computed from the weights outlives it."""

    policy: Policy
    speculation: Speculation
    how: Sampling
    eos: frozenset[int]
    max_rows: int
    keep_features: bool
    _slots: list[Row | None] = dataclasses.field(init=False, default_factory=list)
    _cache: Cache = dataclasses.field(init=False)

    def run(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Draws rows as there is room for them, and yields each when it is finished."""
        waiting, prompt, prefix = iter(rows), None, None
        while True:
            live = [row for row in self._slots if row]
            entering = list(itertools.islice(waiting, self.max_rows - len(live)))
            if not live and not entering:
                return
            self._resize([*live, *entering])
            for row in entering:
                if prefix is None or row.prompt is not prompt:
                    prompt, prefix = row.prompt, self._prefill(row.prompt)
                slot = self._slots.index(None)
                self._slots[slot], self._cache = row, caches.insert(self._cache, slot, prefix)
            jax.block_until_ready(self._cache.layers[-1])  # So that the step is timed alone.
            self._step()
            self.policy.pulse += 1
            yield from (
                row for row in live + entering if row.stopped or len(row.tokens) == row.limit
            )

    def _resize(self, rows: Sequence[Row]) -> None:
        longest = max(min(len(row.tokens) + MAX_DEPTH, row.limit - 1) for row in rows)
        count, capacity = min(bucket(len(rows)), self.max_rows), bucket(longest, _LEAST_CAPACITY)
        kept = [slot for slot, row in enumerate(self._slots) if row]
        if not self._slots:
            self._slots, self._cache = [None] * count, self._empty(count, capacity)
        elif (count, capacity) != self._cache.shape:
            self._cache = caches.regroup(self._cache, kept + [0] * (count - len(kept)), capacity)
            self._slots = [self._slots[slot] for slot in kept] + [None] * (count - len(kept))

    def _empty(self, rows: int, capacity: int) -> Cache:
        eagle = self.speculation.eagle
        dtype, drafter = self.policy.dtype, eagle.config if eagle else None
        features = self.keep_features or drafter is not None
        return caches.empty(
            self.policy.config, self.policy.mesh, dtype, (rows, capacity), features, drafter
        )

    def _prefill(self, prompt: Sequence[int]) -> Cache:
        """All but the last token, which is the first step's root."""
        capacity = bucket(len(prompt) - 1, _LEAST_PREFILL)
        cache, size = self._empty(1, capacity), min(capacity, _PREFILL_CHUNK)
        for start in range(0, len(prompt) - 1, size):
            tokens = _padded([prompt[start : start + size]], size)
            cache = steps.prefill(
                self.policy.config, self.policy.params, cache, np.array([start], np.int32), tokens
            )
        self.policy.pulse += 1
        if ngrams := self.speculation.ngrams:
            ngrams.learn(prompt, 0)
        return cache

    def _step(self) -> None:
        live = [row for row in self._slots if row]
        strategy = self.speculation.tuner.choose(len(live), len(self._slots))
        if strategy.drafter == "eagle":
            self._catch_up(strategy.shape.depth + 1)
        started = time.perf_counter()
        windows = [self._window(row, strategy) if row else [0] for row in self._slots]
        used = strategy
        if strategy.drafter == "ngram" and all(len(window) == 1 for window in windows):
            used = PLAIN
        rows = Rows(
            np.array([row.cached if row else 0 for row in self._slots], np.int32),
            np.stack([row.key if row else live[0].key for row in self._slots]),
            _padded(windows, used.shape.depth + 1),
        )
        eagle = self.speculation.eagle if used.drafter == "eagle" else None
        self._cache, emitted = steps.step(
            self.policy.config, used, self.policy.params, eagle, self._cache, rows, self.how
        )
        counts = []
        for slot, (tokens, logprobs, count) in enumerate(
            zip(*(np.asarray(x).tolist() for x in emitted), strict=True)
        ):
            if row := self._slots[slot]:
                row.drafted = row.cached if eagle else row.drafted
                counts.append(count)
                self._extend(slot, row, tokens[:count], logprobs[:count])
        seconds = time.perf_counter() - started
        timed = self._has_run(used)
        self.speculation.tuner.record(
            strategy, len(self._slots), counts, seconds if timed else None
        )

    def _window(self, row: Row, strategy: Strategy) -> list[int]:
        """See `Rows.tokens`."""
        depth = strategy.shape.depth
        if strategy.drafter == "eagle":
            return row.tokens[max(row.cached - depth, 1) :] or row.tokens * (depth + 1)
        ngrams = self.speculation.ngrams
        drafts = ngrams.propose(row.tokens, depth) if ngrams and depth else []
        return [row.tokens[-1], *drafts]

    def _catch_up(self, window: int) -> None:
        """Brings the drafter's cache to within `window` entries of the policy's."""
        while any(row and row.cached - row.drafted > window for row in self._slots):
            started = time.perf_counter()
            starts = np.array([row.drafted if row else 0 for row in self._slots], np.int32)
            ahead = [row.tokens[row.drafted + 1 :] if row else [] for row in self._slots]
            tokens = _padded(ahead, _CATCH_UP_CHUNK)
            self._cache = steps.catch_up(
                self.policy.config,
                self.policy.params,
                self.speculation.eagle,
                self._cache,
                starts,
                tokens,
            )
            for row in filter(None, self._slots):
                row.drafted = min(row.drafted + _CATCH_UP_CHUNK, row.cached)
            jax.block_until_ready(self._cache.drafted)
            if self._has_run("catch up"):
                self.speculation.tuner.charge(time.perf_counter() - started)

    def _extend(self, slot: int, row: Row, tokens: list[int], logprobs: list[float]) -> None:
        before = len(row.tokens)
        row.steps += 1
        for token, logprob in zip(tokens, logprobs, strict=True):
            row.tokens.append(token)
            row.logprobs.append(logprob)
            row.stopped = token in self.eos
            if row.stopped or len(row.tokens) == row.limit:
                self._slots[slot] = None
                if self.keep_features and self._cache.features is not None:
                    features = np.asarray(self._cache.features[np.int32(slot)])[0, : row.cached]
                    row.features = features.astype(self.policy.dtype)
                break
        if ngrams := self.speculation.ngrams:
            ngrams.learn(row.tokens, before)

    def _has_run(self, program: object) -> bool:
        shape = program, self._cache.shape, self.how.truncates, self.keep_features
        known = shape in self.speculation.compiled
        self.speculation.compiled.add(shape)
        return known


def _padded(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    table = np.zeros((len(rows), width), np.int32)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row[:width]
    return table
