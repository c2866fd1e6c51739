"""Estimates of a decoding step's time, from timing the model's own products on its devices."""

import collections
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jdelta.engine.compiler import Compiler, abstract
from jdelta.engine.platform import platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.strategies import Load, Program
from jdelta.models import sharding, spec
from jdelta.models.config import ModelConfig
from jdelta.models.layers import Layer, LayerContext
from jdelta.models.matmul import Matmuls
from jdelta.models.spec import Params

_KEY = "MLPs", None  # The compiler's name for their programs.
_QUERY_TILE = 64  # Attention reads the live cache once for so many queries.
_LEVEL_COST = 2.0  # A draft level's time over that of its products: it has many small kernels too.
_NGRAM_LEVEL = 0.01  # A level of n-grams alone, as a share of reading the weights.


@functools.cache
def _mlp_program(config: ModelConfig, matmuls: Matmuls) -> Callable[..., jax.Array]:
    def mlp(params: Params, x: jax.Array) -> jax.Array:
        return (config.layer_class or Layer)(config, params, LayerContext(matmuls)).mlp(x)

    return jax.jit(mlp, compiler_options=matmuls.compiler_options)


class StepCosts:
    """The switch's `Costs`. How the MLPs' time grows with the tokens is most of how a step's does.

    Args:
        draft_share: What a level of EAGLE reads, over what the policy does.
    """

    def __init__(self, policy: Policy, compiler: Compiler, draft_share: float) -> None:
        self._policy = policy
        self._compiler = compiler
        self._draft_share = draft_share
        self._platform = platform_of(policy.mesh)
        config = policy.config
        self._windows = collections.Counter(x.window for x in config.kinds if not x.delta_net)
        self._entry_share = 2 * config.num_kv_heads * config.head_dim / spec.weights_read(config)
        self._seconds: list[float] = []  # For each of the platform's `timed_sizes`.
        self._failed: set[Program] = set()

    def prepare(self) -> bool:
        self._failed = {program for _, program in self._compiler.failed}
        if not self._seconds and _KEY in self._compiler.ready:
            self._seconds = list(map(self._time_mlps, self._platform.timed_sizes))
        elif not (self._seconds or self._compiler.is_busy):
            mlps = dict(zip(self._mlps(), abstract(self._policy.params["layers"]), strict=True))
            inputs = abstract(list(map(self._input, self._platform.timed_sizes)))
            self._compiler.start(
                _KEY,
                lambda: [f.lower(layer, x).compile() for f, layer in mlps.items() for x in inputs],
            )
        return bool(self._seconds)

    def compilation(self) -> float:
        # On the host's cores, compiling and decoding each go at about half their speed.
        return self._compiler.seconds / 2 if self._platform.computes_on_host else 0

    def step(self, program: Program, load: Load) -> float:
        config, (depth, width, nodes) = self._policy.config, program.strategy.shape
        is_too_large = depth and program.checked * config.vocab_size > self._platform.most_logits
        if is_too_large or program in self._failed:
            return math.inf
        entries = sum(
            layers * min(load.tokens, load.live * (window or load.tokens))
            for window, layers in self._windows.items()
        )
        reading = math.ceil(config.group * nodes / _QUERY_TILE) * self._products(1)
        # Unlike the weights' products, those of attention are made for every node of a live row.
        multiplying = config.group * nodes * self._products(1 << 20) / (1 << 20)
        attending = entries * self._entry_share * max(reading, multiplying)
        level = _NGRAM_LEVEL * self._products(1)
        if program.strategy.drafter == "eagle":
            level += _LEVEL_COST * self._draft_share * self._products(program.rows * width)
        return self._products(program.checked) + attending + depth * level

    def _products(self, tokens: int) -> float:
        """Returns the MLPs' seconds. Beyond the sizes that were timed they are proportional."""
        sizes = self._platform.timed_sizes
        return float(np.interp(tokens, sizes, self._seconds)) * max(tokens / sizes[-1], 1)

    def _time_mlps(self, tokens: int) -> float:
        x, times = self._input(tokens), []
        layers = list(zip(self._mlps(), self._policy.params["layers"], strict=True))
        for _ in range(3):
            started = time.perf_counter()
            for mlp, layer in layers:
                y = mlp(layer, x)
            y.block_until_ready()
            times.append(time.perf_counter() - started)
        return min(times)

    def _mlps(self) -> list[Any]:
        config = self._policy.config
        return [_mlp_program(config.of_kind(kind), self._policy.matmuls) for kind in config.kinds]

    def _input(self, tokens: int) -> jax.Array:
        shape = 1, tokens, self._policy.config.hidden_size
        noise = np.random.default_rng(0).standard_normal(shape, np.float32)  # To spread routes.
        return jax.device_put(noise, sharding.replicated_on(self._policy.mesh))
