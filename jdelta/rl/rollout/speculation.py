"""What a sampler keeps between calls in order to speculate: its drafters, and what they earn."""

import math
import time
from typing import Any, Literal

import jax
import numpy as np

from jdelta.drafter import ngram
from jdelta.drafter.eagle import Eagle
from jdelta.models import layout
from jdelta.models.decoder import linear
from jdelta.rl.rollout.batches import bucket
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.strategies import NGRAM, WITH_EAGLE, Strategy
from jdelta.rl.rollout.tuner import Tuner

_QUERY_TILE = 64
_LEVEL_COST = 2.0  # Of a draft's level, over its products': it has many small kernels too.
_product = jax.jit(linear)


class Speculation:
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
                layout.size(drafter.design.layer_fields())
                + len(drafter.vocab) * policy.config.width
            )
            draft_share = level / layout.weights_read(policy.config)
            strategies += [s for s in WITH_EAGLE if s.shape.width <= len(drafter.vocab)]
        self.tuner = Tuner(strategies, threshold, _Estimate(policy, draft_share))

    def use(self, eagle: Eagle) -> None:
        """Takes a copy of a drafter with the shapes of the first, which compiles nothing."""
        self.eagle = eagle.placed(self._policy.mesh, self._policy.dtype)

    def forget_ngrams(self) -> None:
        self.ngrams = jax.device_put(ngram.empty(), layout.everywhere(self._policy.mesh))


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
        entries = tokens * config.layers * 2 * config.kv_heads * config.head_width
        tiles = math.ceil(config.group * nodes / _QUERY_TILE)
        attending = tiles * entries / layout.weights_read(config) * self._time_products(1)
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
            everywhere = layout.everywhere(self._policy.mesh)
            x = jax.device_put(np.ones((tokens, self._policy.config.width), np.float32), everywhere)
            times = []
            for _ in range(5):
                started = time.perf_counter()
                for weight in weights:
                    y = _product(x, weight)
                y.block_until_ready()
                times.append(time.perf_counter() - started)
            self._product_seconds[tokens] = min(times)
        return self._product_seconds[tokens]
