"""What a sampler keeps between calls in order to speculate: its drafters, and what they earn."""

import dataclasses
from typing import Literal

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jdelta.drafter.eagle import Eagle, Shape
from jdelta.drafter.ngram import Ngrams
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.steps import Strategy
from jdelta.rl.rollout.tuner import Tuner

NGRAM = Strategy("ngram", Shape(depth=3, width=1, nodes=4))
CHAIN = Strategy("eagle", Shape(depth=3, width=1, nodes=4))
TREE = Strategy("eagle", Shape(depth=5, width=2, nodes=8))
# An accelerator checks many tokens in the time of one, so there a large tree pays.
LARGE_TREE = Strategy("eagle", Shape(depth=8, width=4, nodes=32))


class Speculation:
    """An EAGLE drafter gets n-grams beside it. Neither is used above `threshold` live rows."""

    def __init__(
        self, policy: Policy, drafter: Eagle | Literal["ngram"] | None = None, threshold: int = 32
    ) -> None:
        self._dtype, self._everywhere = policy.dtype, NamedSharding(policy.mesh, PartitionSpec())
        self.eagle: Eagle | None = None
        self.ngrams = Ngrams() if drafter else None
        self.compiled: set[object] = set()  # The steps that have run before, and so can be timed.
        strategies = [NGRAM] if drafter else []
        if isinstance(drafter, Eagle):
            self.use(drafter)
            on_cpu = policy.mesh.devices.flat[0].platform == "cpu"
            shapes = [CHAIN, TREE] if on_cpu else [TREE, LARGE_TREE, CHAIN]
            strategies = [s for s in shapes if s.shape.width <= len(drafter.vocab)] + strategies
        self.tuner = Tuner(strategies, threshold)

    def use(self, eagle: Eagle) -> None:
        """Takes a copy of a drafter with the shapes of the first, which compiles nothing."""
        params = jax.tree.map(lambda x: x.astype(self._dtype), eagle.params)
        copy = dataclasses.replace(eagle, params=params)
        self.eagle = jax.device_put(copy, self._everywhere, may_alias=False)
