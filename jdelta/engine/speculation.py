"""Speculative decoding: a sampler's drafters, and the policy that chooses among their strategies."""

import collections
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jdelta.drafter import ngram
from jdelta.drafter.eagle import Eagle
from jdelta.drafter.tree import TreeShape
from jdelta.engine.kv_cache import bucket
from jdelta.engine.policy import Policy
from jdelta.models import sharding, spec
from jdelta.models.layers import linear

Drafter = Literal["ngram", "eagle"]
DRAFTERS: tuple[Drafter, ...] = ("ngram", "eagle")

# In one step, over all rows. More would outgrow the scratch for logits, and an H100 is then busy
# with arithmetic, so that checking a token costs as much as sampling it.
MOST_CHECKED = 256

_LEAD = 1.1  # That a strategy must promise over plain decoding, to be compiled in its place.
_PAYBACK = 2.0  # Launches' worth of time that a further one would lately have had to save.
_MEMORY = 0.97  # Of acceptance, at each launch. The policy and the drafter both move.
_DOUBT = 2  # Wrong guesses that a drafter starts with.
_PROOF = 64  # Recent steps of one row, after which a strategy's own mean stands for it.
_FRESH = 64  # Launches for which a time holds. Rows grow, and a machine's load changes.
_BREADTH = 0.15  # A tree of 4 k nodes misses about k ** -_BREADTH times as often as a chain.

_QUERY_TILE = 64
_LEVEL_COST = 2.0  # Of a draft's level, over its products': it has many small kernels too.
_product = jax.jit(linear)


class Strategy(NamedTuple):
    drafter: Drafter | None
    shape: TreeShape


PLAIN = Strategy(None, TreeShape(depth=0, width=1, nodes=1))
NGRAM = Strategy("ngram", TreeShape(depth=3, width=1, nodes=4))
SINGLE = Strategy("eagle", TreeShape(depth=1, width=1, nodes=2))
CHAIN = Strategy("eagle", TreeShape(depth=3, width=1, nodes=4))
TREE = Strategy("eagle", TreeShape(depth=6, width=3, nodes=8))
WIDE_TREE = Strategy("eagle", TreeShape(depth=6, width=4, nodes=16))
LARGE_TREE = Strategy("eagle", TreeShape(depth=8, width=4, nodes=32))
WITH_EAGLE = (SINGLE, CHAIN, TREE, WIDE_TREE, LARGE_TREE)


class Measurement(NamedTuple):
    """Of one launch."""

    strategy: Strategy
    rows: int  # Of the program, with its padding.
    counts: np.ndarray  # The tokens of each live row in each step.
    guesses: Mapping[Drafter, np.ndarray]  # Whether each was right, for drafters not in use.
    seconds: float | None  # For a step. None if the launch compiled, or waited for a prefill.


@dataclasses.dataclass
class _MovingRatio:
    """Of two sums that fade."""

    above: float = 0.0
    below: float = 0.0

    def add(self, above: float, below: float) -> None:
        self.above += above
        self.below += below

    def fade(self) -> None:
        self.above *= _MEMORY
        self.below *= _MEMORY


class _Time(NamedTuple):
    launch: int
    seconds: float


class SpeculationPolicy:
    """Chooses among `strategies` and plain decoding, with `threshold` or fewer live rows.

    `estimate` gives the relative cost of a step, from its rows, its strategy and the live tokens.
    """

    def __init__(
        self,
        strategies: Sequence[Strategy],
        threshold: int,
        estimate: Callable[[int, Strategy, int], float],
    ) -> None:
        self._strategies = strategies
        self._threshold = threshold
        self._estimate = estimate
        self._launches = 0
        self._hits = {drafter: _MovingRatio() for drafter in DRAFTERS}  # For each guess of a chain.
        self._tokens = {
            strategy: _MovingRatio() for strategy in strategies
        }  # For each step of a row.
        # By rows and strategy, for all that have been compiled.
        self._times: dict[tuple[int, Strategy], collections.deque[_Time]] = {}
        # For those that have not: the launch at which each last led, and its savings until then.
        self._promised: dict[tuple[int, Strategy], tuple[int, float]] = {}

    def choose(self, live: int, rows: int, tokens: int) -> Strategy:
        """For `live` sequences that have `tokens` in all, in a batch of `rows`."""
        options = [s for s in self._strategies if rows * s.shape.nodes <= MOST_CHECKED]
        options = [s for s in options if self.tokens_per_step(s) > _LEAD]
        if live > self._threshold or not options:
            return PLAIN
        seconds = self._seconds(rows, [PLAIN, *options], tokens)
        rates = {s: self.tokens_per_step(s) / seconds[s] for s in seconds}
        best = max(rates, key=rates.__getitem__)
        compiled = [s for s in rates if (rows, s) in self._times]
        if not compiled:  # Something must be, whatever is chosen.
            return best if rates[best] > _LEAD * rates[PLAIN] else PLAIN
        at_hand = max(compiled, key=rates.__getitem__)
        if best != at_hand and self._has_earned(rows, best, 1 - rates[at_hand] / rates[best]):
            return best
        return at_hand

    def _has_earned(self, rows: int, strategy: Strategy, saving: float) -> bool:
        """Its compilation, by promising for a while to save this share of each launch's time."""
        last, saved = self._promised.get((rows, strategy), (0, 0.0))
        saved = saved * _MEMORY ** (self._launches - last) + saving
        self._promised[rows, strategy] = self._launches, saved
        return saved >= _PAYBACK

    def record(self, launch: Measurement) -> None:
        self._launches += 1
        for ratio in (*self._hits.values(), *self._tokens.values()):
            ratio.fade()
        for drafter, is_right in launch.guesses.items():
            self._hits[drafter].add(is_right.sum(), is_right.size)
        strategy, counts = launch.strategy, launch.counts
        if strategy.drafter:
            self._tokens[strategy].add(counts.sum(), counts.size)
            misses = (counts <= strategy.shape.depth).sum()
            guesses = (counts - 1).sum() + misses
            chain_misses = min(misses / _forgiveness(strategy), guesses)
            self._hits[strategy.drafter].add(guesses - chain_misses, guesses)
        times = self._times.setdefault((launch.rows, strategy), collections.deque(maxlen=5))
        if launch.seconds is not None:
            times.append(_Time(self._launches, launch.seconds))

    def tokens_per_step(self, strategy: Strategy) -> float:
        """For one row."""
        if strategy.drafter is None:
            return 1
        own = self._tokens[strategy]
        if own.below >= _PROOF:
            return own.above / own.below
        hits = self._hits[strategy.drafter]
        chance = hits.above / (hits.below + _DOUBT)
        # A drafter that is never right gains nothing from a second guess.
        chance = min(1 - (1 - chance) * _forgiveness(strategy), 1.5 * chance)
        return sum(chance**depth for depth in range(strategy.shape.depth + 1))

    def _seconds(
        self, rows: int, options: Sequence[Strategy], tokens: int
    ) -> dict[Strategy, float]:
        """As measured lately; or else as estimated, on the scale of those that were."""
        measured = {}
        for strategy in (PLAIN, *self._strategies):
            times = self._times.get((rows, strategy), ())
            if fresh := [t.seconds for t in times if self._launches - t.launch < _FRESH]:
                measured[strategy] = statistics.median_low(fresh)
        scales = [seconds / self._estimate(rows, s, tokens) for s, seconds in measured.items()]
        scale = statistics.median(scales or [1])
        return {s: measured.get(s) or scale * self._estimate(rows, s, tokens) for s in options}


def _forgiveness(strategy: Strategy) -> float:
    return (strategy.shape.nodes / 4) ** -_BREADTH if strategy.shape.width > 1 else 1


class Speculator:
    """An EAGLE drafter gets n-grams beside it. Neither is used above `threshold` live rows."""

    def __init__(
        self, policy: Policy, drafter: Eagle | Literal["ngram"] | None = None, threshold: int = 32
    ) -> None:
        self._policy = policy
        draft_share = 0.0
        self.eagle: Eagle | None = None
        self.ngrams: Any = None
        strategies = []
        if drafter:
            self.forget_ngrams()
            strategies.append(NGRAM)
        if isinstance(drafter, Eagle):
            self.use(drafter)
            level = (
                spec.count_weights(drafter.config.layer_fields())
                + len(drafter.vocab) * policy.config.hidden_size
            )
            draft_share = level / spec.weights_read(policy.config)
            strategies += [s for s in WITH_EAGLE if s.shape.width <= len(drafter.vocab)]
        self.tuner = SpeculationPolicy(strategies, threshold, _Estimate(policy, draft_share))

    def use(self, eagle: Eagle) -> None:
        """Takes a copy of a drafter with the shapes of the first, which compiles nothing."""
        self.eagle = eagle.placed(self._policy.mesh, self._policy.dtype)

    def forget_ngrams(self) -> None:
        self.ngrams = jax.device_put(ngram.empty(), sharding.replicated_on(self._policy.mesh))


class _Estimate:
    """Of a step's time. It stands apart so that no cycle keeps the policy's weights in memory."""

    def __init__(self, policy: Policy, draft_share: float) -> None:
        self._policy = policy
        self._draft_share = draft_share  # Of the policy's weights, that a draft's level reads.
        self._product_seconds: dict[int, float] = {}  # By tokens.

    def __call__(self, rows: int, strategy: Strategy, tokens: int) -> float:
        """Attention reads the live keys and values once for each tile of queries."""
        config = self._policy.config
        depth, width, nodes = strategy.shape
        entries = tokens * config.num_layers * 2 * config.num_kv_heads * config.head_dim
        tiles = math.ceil(config.group * nodes / _QUERY_TILE)
        attending = tiles * entries / spec.weights_read(config) * self._time_products(1)
        checking = self._time_products(rows * nodes) + attending
        if strategy.drafter != "eagle":
            return checking
        return checking + depth * _LEVEL_COST * self._draft_share * self._time_products(
            rows * width
        )

    def _time_products(self, tokens: int) -> float:
        """Seconds for each layer's largest product, measured once for each power of two.

        How that grows with the tokens is most of how a step's time does, and it compiles at once.
        """
        tokens = bucket(tokens)
        if tokens not in self._product_seconds:
            weights = [layer["gate_up"] for layer in self._policy.params["layers"]]
            everywhere = sharding.replicated_on(self._policy.mesh)
            x = jax.device_put(
                np.ones((tokens, self._policy.config.hidden_size), np.float32), everywhere
            )
            times = []
            for _ in range(5):
                started = time.perf_counter()
                for weight in weights:
                    y = _product(x, weight)
                y.block_until_ready()
                times.append(time.perf_counter() - started)
            self._product_seconds[tokens] = min(times)
        return self._product_seconds[tokens]
