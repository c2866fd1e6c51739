"""Recent rollouts with their hidden states, and batches packed from them."""

import collections
from typing import NamedTuple

import numpy as np


class Rollout(NamedTuple):
    tokens: np.ndarray  # int32[length]
    states: np.ndarray  # [length - 1, width]: a design's training taps, up to the last token.
    prompt_length: int


class Batch(NamedTuple):
    """Entry t of a rollout has its states at t and token t + 1, and should give token t + 2."""

    tokens: np.ndarray  # int32[rows, length]
    states: np.ndarray  # [rows, length, width]
    targets: np.ndarray  # [rows, length, the policy's width]: its features at t + 1.
    positions: np.ndarray  # int32[rows, length]
    segments: np.ndarray  # int32[rows, length]: where each token's rollout begins in its row.
    weights: np.ndarray  # float32[rows, length]: 1 where the token to draft was sampled.


class Buffer:
    """Holds at most `capacity` tokens, dropping the oldest rollouts first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._rollouts: collections.deque[Rollout] = collections.deque()

    def add(self, rollout: Rollout) -> None:
        """Of one that is longer than the whole buffer, it keeps the end."""
        skipped = max(len(rollout.tokens) - self.capacity, 0)
        tokens, prompt_length = rollout.tokens[skipped:], max(rollout.prompt_length - skipped, 0)
        if len(tokens) > max(prompt_length, 2):
            self._rollouts.append(Rollout(tokens, rollout.states[skipped:], prompt_length))
            self.size += len(tokens)
        while self.size > self.capacity:
            self.size -= len(self._rollouts.popleft().tokens)

    def token_counts(self, vocab: int) -> np.ndarray:
        return np.bincount(np.concatenate([r.tokens for r in self._rollouts]), minlength=vocab)

    def commonest(self, count: int, vocab: int, known: np.ndarray | None = None) -> np.ndarray:
        """The ids seen most; then the `known`; then low ids, which tokenizers give common words."""
        seen = 2 * self.token_counts(vocab)
        if known is not None:
            seen[known] += 1
        return np.sort(np.argsort(-seen, kind="stable")[:count]).astype(np.int32)

    def batch(self, rng: np.random.Generator, rows: int, length: int, width: int) -> Batch:
        """Fills each row with random rollouts. One that is too long gives a random window.

        `width` is the policy's.
        """
        like = self._rollouts[0].states
        tokens, positions, segments = np.zeros((3, rows, length), np.int32)
        states = np.empty((rows, length, like.shape[1]), like.dtype)
        targets = np.empty((rows, length, width), like.dtype)
        weights = np.zeros((rows, length), np.float32)
        for row in range(rows):
            at = 0
            while at < length:
                rollout = self._rollouts[rng.integers(len(self._rollouts))]
                entries = len(rollout.states) - 1
                latest = max(entries - length, 0)
                # A window that is mostly prompt would teach little.
                earliest = min(max(rollout.prompt_length - length // 2, 0), latest)
                start = int(rng.integers(earliest, latest + 1))
                t = np.arange(start, min(entries, start + length - at))
                place = row, slice(at, at + len(t))
                tokens[place] = rollout.tokens[t + 1]
                states[place] = rollout.states[t]
                targets[place] = rollout.states[t + 1, -width:]
                positions[place] = t
                segments[place] = at
                weights[place] = t + 2 >= rollout.prompt_length
                at += len(t)
        return Batch(tokens, states, targets, positions, segments, weights)
