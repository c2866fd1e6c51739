"""Speculative decoding: a sampler's drafters, and the policy that chooses how to use them."""

import collections
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jdelta.drafter import proposers
from jdelta.drafter.eagle import Eagle
from jdelta.drafter.proposers import TreeShape
from jdelta.engine.kv_cache import bucket
from jdelta.engine.policy import Policy
from jdelta.models import sharding, spec
from jdelta.models.config import ModelConfig
from jdelta.models.layers import Layer, LayerContext
from jdelta.models.matmul import Matmuls
from jdelta.models.spec import Params

Drafter = Literal["ngram", "eagle"]
DRAFTERS: tuple[Drafter, ...] = ("ngram", "eagle")

# The most tokens that one step verifies. More would outgrow the scratch for logits, and an H100 is
# then busy with arithmetic, so that checking a token costs as much as sampling it.
MOST_CHECKED = 256

_MIN_GAIN = 1.1  # The speed-up that a strategy must promise, to be compiled in place of `PLAIN`.
_PAYBACK = 2.0  # Launches' worth of time that a further one would lately have had to save.
_DECAY = 0.97  # The decay of acceptance rates at each launch. The policy and the drafter both move.
_PRIOR_MISSES = 2  # Wrong guesses that a drafter starts with.
_MIN_STEPS = 64  # Recent steps of one row, after which a strategy's own mean stands for it.
_MAX_AGE = 64  # Launches for which a time holds. Rows grow, and a machine's load changes.
_BREADTH = 0.15  # A tree of 4 k nodes misses about k ** -_BREADTH times as often as a chain.
_QUERY_TILE = 64
_LEVEL_COST = 2.0  # A draft level's time over that of its products: it has many small kernels too.


class Strategy(NamedTuple):
    """How a step drafts: with which drafter, if any, and in a tree of which shape."""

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
    """The acceptance and the time that one launch showed."""

    strategy: Strategy
    rows: int  # The batch's size, with its padding.
    counts: np.ndarray  # The tokens of each live row in each step.
    guesses: Mapping[Drafter, np.ndarray]  # Whether each was right, for drafters not in use.
    seconds: float | None  # One step's. None if the launch compiled, or waited for a prefill.


@dataclasses.dataclass
class _MovingRatio:
    """An exponential moving average of a ratio."""

    numerator: float = 0.0
    denominator: float = 0.0

    def add(self, numerator: float, denominator: float) -> None:
        self.numerator += numerator
        self.denominator += denominator

    def decay(self) -> None:
        self.numerator *= _DECAY
        self.denominator *= _DECAY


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
        self._hits = {drafter: _MovingRatio() for drafter in DRAFTERS}  # Per guess of a chain.
        self._tokens = {strategy: _MovingRatio() for strategy in strategies}  # Per step of a row.
        # By rows and strategy, for all that have been compiled.
        self._times: dict[tuple[int, Strategy], collections.deque[_Time]] = {}
        # For those that have not: the launch at which each last led, and its savings until then.
        self._savings: dict[tuple[int, Strategy], tuple[int, float]] = {}

    def choose(self, live: int, rows: int, tokens: int) -> Strategy:
        """Returns the strategy for `live` sequences with `tokens` in all, in a batch of `rows`."""
        options = [s for s in self._strategies if rows * s.shape.nodes <= MOST_CHECKED]
        options = [s for s in options if self.tokens_per_step(s) > _MIN_GAIN]
        if live > self._threshold or not options:
            return PLAIN
        seconds = self._seconds(rows, [PLAIN, *options], tokens)
        rates = {s: self.tokens_per_step(s) / seconds[s] for s in seconds}
        best = max(rates, key=rates.__getitem__)
        compiled = [s for s in rates if (rows, s) in self._times]
        if not compiled:  # Something must be, whatever is chosen.
            return best if rates[best] > _MIN_GAIN * rates[PLAIN] else PLAIN
        current = max(compiled, key=rates.__getitem__)
        if best != current and self._has_earned(rows, best, 1 - rates[current] / rates[best]):
            return best
        return current

    def _has_earned(self, rows: int, strategy: Strategy, saving: float) -> bool:
        """Notes the share of a launch that it would save. Returns whether it is worth compiling."""
        last, saved = self._savings.get((rows, strategy), (0, 0.0))
        saved = saved * _DECAY ** (self._launches - last) + saving
        self._savings[rows, strategy] = self._launches, saved
        return saved >= _PAYBACK

    def record(self, launch: Measurement) -> None:
        """Learns acceptance rates and step times from a launch."""
        self._launches += 1
        for ratio in (*self._hits.values(), *self._tokens.values()):
            ratio.decay()
        for drafter, is_right in launch.guesses.items():
            self._hits[drafter].add(is_right.sum(), is_right.size)
        strategy, counts = launch.strategy, launch.counts
        if strategy.drafter:
            self._tokens[strategy].add(counts.sum(), counts.size)
            misses = (counts <= strategy.shape.depth).sum()
            guesses = (counts - 1).sum() + misses
            chain_misses = min(misses / _miss_ratio(strategy), guesses)
            self._hits[strategy.drafter].add(guesses - chain_misses, guesses)
        times = self._times.setdefault((launch.rows, strategy), collections.deque(maxlen=5))
        if launch.seconds is not None:
            times.append(_Time(self._launches, launch.seconds))

    def tokens_per_step(self, strategy: Strategy) -> float:
        """Returns the tokens that one row can expect from a step."""
        if strategy.drafter is None:
            return 1
        own = self._tokens[strategy]
        if own.denominator >= _MIN_STEPS:
            return own.numerator / own.denominator
        hits = self._hits[strategy.drafter]
        chance = hits.numerator / (hits.denominator + _PRIOR_MISSES)
        # A drafter that is never right gains nothing from a second guess.
        chance = min(1 - (1 - chance) * _miss_ratio(strategy), 1.5 * chance)
        return sum(chance**depth for depth in range(strategy.shape.depth + 1))

    def _seconds(
        self, rows: int, options: Sequence[Strategy], tokens: int
    ) -> dict[Strategy, float]:
        """Returns each option's step time: as measured lately, or estimated on the same scale."""
        measured = {}
        for strategy in (PLAIN, *self._strategies):
            times = self._times.get((rows, strategy), ())
            fresh = [t.seconds for t in times if self._launches - t.launch < _MAX_AGE]
            if fresh:
                measured[strategy] = statistics.median_low(fresh)
        scales = [seconds / self._estimate(rows, s, tokens) for s, seconds in measured.items()]
        scale = statistics.median(scales or [1])
        return {s: measured.get(s) or scale * self._estimate(rows, s, tokens) for s in options}


def _miss_ratio(strategy: Strategy) -> float:
    """Returns how often a strategy's tree misses, relative to a chain."""
    return (strategy.shape.nodes / 4) ** -_BREADTH if strategy.shape.width > 1 else 1


class Speculator:
    """Holds the drafters, for `threshold` or fewer live rows. EAGLE gets n-grams beside it."""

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
            layer = spec.count_read(
                drafter.config.layer_config, drafter.config.layer_fields().values()
            )
            head = len(drafter.vocab) * policy.config.hidden_size
            draft_share = (layer + head) / spec.weights_read(policy.config)
            strategies += [s for s in WITH_EAGLE if s.shape.width <= len(drafter.vocab)]
        estimate = _StepCost(policy, draft_share)
        self.strategy_policy = SpeculationPolicy(strategies, threshold, estimate)

    def use(self, eagle: Eagle) -> None:
        """Takes a copy of a drafter with the shapes of the first, which compiles nothing."""
        self.eagle = eagle.placed(self._policy.mesh, self._policy.dtype)

    def forget_ngrams(self) -> None:
        self.ngrams = jax.device_put(
            proposers.empty_ngrams(), sharding.replicated_on(self._policy.mesh)
        )


@functools.cache
def _mlp_program(config: ModelConfig, matmuls: Matmuls) -> Callable[..., jax.Array]:
    def mlp(params: Params, x: jax.Array) -> jax.Array:
        return (config.layer_class or Layer)(config, params, LayerContext(matmuls)).mlp(x)

    return jax.jit(mlp, compiler_options=matmuls.compiler_options)


class _StepCost:
    """Estimates a step's time. It stands apart so that no cycle keeps the weights in memory."""

    def __init__(self, policy: Policy, draft_share: float) -> None:
        self._policy = policy
        self._draft_share = draft_share  # What a draft's level reads, over what the policy does.
        self._product_seconds: dict[int, float] = {}  # By tokens.

    def __call__(self, rows: int, strategy: Strategy, tokens: int) -> float:
        """Returns the estimate. Attention reads the live cache once for each tile of queries."""
        config = self._policy.config
        depth, width, nodes = strategy.shape
        seen = sum(
            min(tokens, rows * (x.window or tokens)) for x in config.kinds if not x.delta_net
        )
        entries = seen * 2 * config.num_kv_heads * config.head_dim
        tiles = math.ceil(config.group * nodes / _QUERY_TILE)
        attending = tiles * entries / spec.weights_read(config) * self._time_products(1)
        checking = self._time_products(rows * nodes) + attending
        if strategy.drafter != "eagle":
            return checking
        level = _LEVEL_COST * self._draft_share * self._time_products(rows * width)
        return checking + depth * level

    def _time_products(self, tokens: int) -> float:
        """Returns the seconds for the layers' MLPs, measured once for a power of two.

        How that grows with the tokens is most of how a step's time does, and it compiles at once.
        """
        tokens = bucket(tokens)
        if tokens not in self._product_seconds:
            policy, config = self._policy, self._policy.config
            mlps = [_mlp_program(config.of_kind(kind), policy.matmuls) for kind in config.kinds]
            shape = 1, tokens, config.hidden_size
            noise = np.random.default_rng(0).standard_normal(shape, np.float32)  # To spread routes.
            x = jax.device_put(noise, sharding.replicated_on(policy.mesh))
            times = []
            for _ in range(5):
                started = time.perf_counter()
                for mlp, layer in zip(mlps, policy.params["layers"], strict=True):
                    y = mlp(layer, x)
                y.block_until_ready()
                times.append(time.perf_counter() - started)
            self._product_seconds[tokens] = min(times)
        return self._product_seconds[tokens]
