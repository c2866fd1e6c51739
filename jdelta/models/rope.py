"""Rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.errors import UsageError

Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines.


@dataclasses.dataclass(frozen=True)
class Rope:
    """Slow frequencies are divided by `factor`, and fast ones are kept.

    A frequency is slow if it turns fewer than `slow` times in the `original` context, and fast if
    it turns more than `fast` times. The kinds differ in how they blend what lies between.
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0
    original: int = 1
    slow: float = 1.0
    fast: float = 1.0
    gain: float = 1.0
    truncate: bool = True

    @classmethod
    def from_hf(cls, hf: Mapping[str, Any]) -> Self:
        given = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
        rope = {key: value for key, value in given.items() if value is not None}
        theta = rope.get("rope_theta", hf.get("rope_theta", 10_000.0))
        kind = rope.get("rope_type", rope.get("type", "default"))
        original = rope.get("original_max_position_embeddings", hf["max_position_embeddings"])
        if kind in ("llama3", "yarn"):  # Transformers lets the top of the config overrule that.
            original = hf.get("original_max_position_embeddings") or original
        if any(isinstance(value, Mapping) for value in rope.values()):
            raise UsageError(
                f"the rope settings {dict(given)} are by layer, which is not supported"
            )
        if rope.get("partial_rotary_factor", 1) != 1:
            raise UsageError(f"the rope settings {dict(given)} rotate only part of each head")
        if kind == "default":
            return cls(theta)
        if kind == "linear":
            return cls(theta, kind, rope.get("factor", 1.0), original)
        if kind == "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            return cls(theta, kind, rope["factor"], original, *turns)
        if kind == "yarn" and "mscale" not in rope:
            turns = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
            gain = rope.get("attention_factor", 1 + 0.1 * math.log(max(rope["factor"], 1)))
            truncate = bool(given.get("truncate", True))
            return cls(theta, kind, rope["factor"], original, *turns, gain, truncate)
        raise UsageError(f"the rope scaling {dict(given)} is not supported")

    @property
    def reach(self) -> int:
        """The positions that scaling is for. Those who add it seldom raise the config's length."""
        return int(self.original * self.factor) if self.kind in ("linear", "yarn") else 0

    def frequencies(self, head_width: int) -> np.ndarray:
        index = np.arange(head_width // 2)
        plain = self.theta ** (-2 * index / head_width)
        kept = np.zeros_like(plain)
        if self.kind == "llama3":
            kept = (self.original * plain / (2 * np.pi) - self.slow) / (self.fast - self.slow)
        if self.kind == "yarn":
            first, last = (
                head_width / 2 * math.log(self.original / (2 * np.pi * turns), self.theta)
                for turns in (self.fast, self.slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_width - 1)
            kept = 1 - (index - first) / max(last - first, 1e-3)
        kept = kept.clip(0, 1)
        return (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, head_width: int) -> Rotation:
        """For int[batch, tokens] positions: float32[batch, tokens, 1, 1, head_width / 2]."""
        frequencies = self.frequencies(head_width).reshape(1, 1, 1, 1, -1)
        angles = positions.astype(jnp.float32)[:, :, None, None, None] * frequencies
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
