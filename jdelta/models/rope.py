"""Rotary position embeddings, and their scaling for longer contexts."""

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
    """Rotary position embeddings. Scaling divides slow frequencies by `factor`, and keeps the rest.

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
    share: float = 1.0  # Of each head, that is rotated.

    @classmethod
    def from_hf(cls, hf: Mapping[str, Any]) -> Self:
        """Reads the rotary settings of a `config.json`."""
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

    def to_hf(self) -> dict[str, Any]:
        """Returns the `rope_parameters` of a `config.json`."""
        scaling = {"factor": self.factor, "original_max_position_embeddings": self.original}
        yarn = {"beta_slow": self.slow, "beta_fast": self.fast, "attention_factor": self.gain}
        settings: dict[str, Any] = {
            "default": {},
            "linear": scaling,
            "llama3": scaling | {"low_freq_factor": self.slow, "high_freq_factor": self.fast},
            "yarn": scaling | yarn | {"truncate": self.truncate},
        }
        return {"rope_type": self.kind, "rope_theta": self.theta, **settings[self.kind]}

    @property
    def reach(self) -> int:
        """The context that scaling is meant for, which a config's own length seldom says."""
        return int(self.original * self.factor) if self.kind in ("linear", "yarn") else 0

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns each pair's angle for one position, float32[head_dim / 2]."""
        index = np.arange(head_dim // 2)
        plain = self.theta ** (-2 * index / head_dim)
        kept = np.zeros_like(plain)
        if self.kind == "llama3":
            kept = (self.original * plain / (2 * np.pi) - self.slow) / (self.fast - self.slow)
        if self.kind == "yarn":
            first, last = (
                head_dim / 2 * math.log(self.original / (2 * np.pi * turns), self.theta)
                for turns in (self.fast, self.slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            kept = 1 - (index - first) / max(last - first, 1e-3)
        kept = kept.clip(0, 1)
        return (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, head_dim: int) -> Rotation:
        """Returns float32[batch, tokens, 1, 1, rotated pairs] for int[batch, tokens] positions."""
        frequencies = self.frequencies(int(head_dim * self.share)).reshape(1, 1, 1, 1, -1)
        angles = positions.astype(jnp.float32)[:, :, None, None, None] * frequencies
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotates the start of each head, or all of it, as far as `rotation` reaches."""
    cos, sin = rotation
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
