"""Speculative decoding: a sampler's drafters, and the switch that says how to use them."""

from typing import Any, Literal

import jax.numpy as jnp

from jdelta.drafter.eagle import Eagle, EagleConfig
from jdelta.engine.compiler import Compiler
from jdelta.engine.platform import platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.step_costs import StepCosts
from jdelta.engine.strategies import WITH_EAGLE, WITH_NGRAMS
from jdelta.engine.switch import SpeculationPolicy
from jdelta.models import sharding, spec
from jdelta.models.config import ModelConfig

# The default, "auto", speculates once completions may reach so many tokens. Shorter ones have no
# tail to speak of, and without a drafter they can be repeated bit for bit.
AUTO_TOKENS = 1024


def draft_share(drafter: EagleConfig, vocab: int, policy: ModelConfig) -> float:
    """Returns the weights that one level of a draft reads, over those that the policy does."""
    layer = spec.count_read(drafter.layer_config, drafter.layer_fields().values())
    return (layer + (vocab + 2 * policy.hidden_size) * policy.hidden_size) / spec.weights_read(
        policy
    )


class Speculator:
    """Holds the drafters. EAGLE gets n-grams beside it.

    Args:
        threshold: The most live rows with which to speculate, or None for any number.
        least_tokens: It begins with the first request that may sample so many.

    Attributes:
        ngrams: Their table, which is None until it begins.
        strategy_policy: The switch, which is None until it begins.
    """

    def __init__(
        self,
        policy: Policy,
        drafter: Eagle | Literal["ngram"] | None = None,
        threshold: int | None = None,
        least_tokens: int = 0,
    ) -> None:
        self._policy = policy
        self._threshold = threshold
        self._least_tokens = least_tokens if drafter else None
        self.compiler = Compiler()
        self.eagle: Eagle | None = None
        self.ngrams: Any = None
        self.strategy_policy: SpeculationPolicy | None = None
        if isinstance(drafter, Eagle):
            self.use(drafter)
        self.expect(0)

    def expect(self, tokens: int) -> None:
        """Notes that a request may sample so many tokens."""
        if self.ngrams is not None or self._least_tokens is None or tokens < self._least_tokens:
            return
        strategies, share = list(WITH_NGRAMS), 0.0
        if self.eagle:
            vocab = len(self.eagle.vocab)
            share = draft_share(self.eagle.config, vocab, self._policy.config)
            strategies += [x for x in WITH_EAGLE if x.shape.candidates <= vocab]
        costs = StepCosts(self._policy, self.compiler, share)
        self.strategy_policy = SpeculationPolicy(strategies, self._threshold, costs)
        self.ngrams = self._empty_ngrams()

    def use(self, eagle: Eagle) -> None:
        """Takes a copy of a drafter with the shapes of the first, which compiles nothing."""
        self.eagle = eagle.placed(self._policy.mesh, self._policy.dtype)

    def forget_ngrams(self) -> None:
        if self.ngrams is not None:
            self.ngrams = self._empty_ngrams()

    def _empty_ngrams(self) -> Any:
        mesh = self._policy.mesh
        slots = platform_of(mesh).ngram_slots
        return jnp.zeros((slots, 2), jnp.uint32, device=sharding.replicated_on(mesh))
