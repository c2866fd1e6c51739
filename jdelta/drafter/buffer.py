"""Recent rollouts with their hidden states, and batches packed from them."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Rollout(NamedTuple):
    tokens: np.ndarray  # int32[length]
    features: np.ndarray  # [length - 1, width]: the policy's hidden states, up to the last token.
    prompt_length: int


class Batch(NamedTuple):
    """Entry t of a rollout has its feature t and token t + 1, and should give feature t + 1."""

    tokens: np.ndarray  # int32[rows, length]
    features: np.ndarray  # float32[rows, length, width]
    targets: np.ndarray  # The same.
    positions: np.ndarray  # int32[rows, length]
    segments: np.ndarray  # int32[rows, length]: attention stays within one. 0 is padding.
    weights: np.ndarray  # float32[rows, length]: 1 where the token to draft was sampled.


class Buffer:
    """Holds at most `capacity` tokens, dropping the oldest rollouts first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._rollouts: collections.deque[Rollout] = collections.deque()

    def add(self, prompt: Sequence[int], completion: Sequence[int], features: np.ndarray) -> None:
        tokens = np.array([*prompt, *completion], np.int32)[: self.capacity]
        if len(tokens) > max(len(prompt), 2):
            self._rollouts.append(Rollout(tokens, features[: len(tokens) - 1], len(prompt)))
            self.size += len(tokens)
        while self.size > self.capacity:
            self.size -= len(self._rollouts.popleft().tokens)

    def commonest(self, count: int, vocab: int, known: np.ndarray | None = None) -> np.ndarray:
        """The ids seen most; then the `known`; then low ids, which tokenizers give common words."""
        seen = 2 * np.bincount(np.concatenate([r.tokens for r in self._rollouts]), minlength=vocab)
        if known is not None:
            seen[known] += 1
        return np.sort(np.argsort(-seen, kind="stable")[:count]).astype(np.int32)

    def batch(self, rng: np.random.Generator, rows: int, length: int) -> Batch:
        """Fills each row with random rollouts. One that is too long gives a random window."""
        width = self._rollouts[0].features.shape[1]
        tokens, positions, segments = np.zeros((3, rows, length), np.int32)
        features, targets = np.zeros((2, rows, length, width), np.float32)
        weights = np.zeros((rows, length), np.float32)
        for row in range(rows):
            at = 0
            while at < length:
                rollout = self._rollouts[rng.integers(len(self._rollouts))]
                entries = len(rollout.features) - 1
                start = int(rng.integers(max(entries - length, 0) + 1))
                t = np.arange(start, min(entries, start + length - at))
                place = row, slice(at, at + len(t))
                tokens[place], positions[place], segments[place] = rollout.tokens[t + 1], t, at + 1
                features[place], targets[place] = rollout.features[t], rollout.features[t + 1]
                weights[place] = t + 2 >= rollout.prompt_length
                at += len(t)
        return Batch(tokens, features, targets, positions, segments, weights)
