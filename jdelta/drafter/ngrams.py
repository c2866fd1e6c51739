"""N-grams, which guess that what followed the last few tokens before will follow again.

Their memory is a hash table on the device, from a context to the token that followed it last. A new
context takes the slot of an old one, so the table never grows.

Some contexts include a hash of the prompt. Those find what the sequence itself, its siblings and
its prompt's earlier epochs wrote, such as the problem's own numbers. The others find any rollout's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.models.sampling import scramble

NO_TOKEN = -1  # Before a sequence's start, and for no guess.


class _Order(NamedTuple):
    """One kind of context."""

    length: int
    is_own: bool  # Whether only sequences with the same prompt match.
    evidence: float  # What a match adds to the logit of the token that it found.


_ORDERS = (
    _Order(2, is_own=True, evidence=1.2),
    _Order(4, is_own=True, evidence=0.4),
    _Order(7, is_own=True, evidence=1.8),
    _Order(3, is_own=False, evidence=0.2),
    _Order(6, is_own=False, evidence=0.5),
)
CONTEXT = max(order.length for order in _ORDERS)
EVIDENCE = np.array([order.evidence for order in _ORDERS], np.float32)


class Ngrams(NamedTuple):
    """The table, as some rows see it."""

    table: jax.Array  # uint32[slots, 2]: a context's hash, and its token. It starts as zeros.
    prompts: jax.Array  # int32[rows]: a hash of each row's prompt.

    def learn(self, tokens: jax.Array, counts: jax.Array) -> jax.Array:
        """Returns the table with the first `counts` new tokens of int[rows, CONTEXT + new]."""
        new, size = tokens.shape[1] - CONTEXT, len(self.table)
        hashes = self._hashes(jnp.stack([tokens[:, i : i + new] for i in range(CONTEXT)], -1))
        is_real = jnp.arange(new)[None] < counts[:, None]
        slots = jnp.where(is_real[..., None], hashes % size, size)
        following = jnp.broadcast_to(tokens[:, CONTEXT:, None].astype(jnp.uint32), hashes.shape)
        return self.table.at[slots].set(jnp.stack([hashes, following], -1), mode="drop")

    def look_up(self, contexts: jax.Array) -> jax.Array:
        """Returns int32[rows, nodes, orders]: the guesses after int[rows, nodes, CONTEXT]."""
        hashes = self._hashes(contexts)
        entries = self.table[hashes % len(self.table)]
        return jnp.where(entries[..., 0] == hashes, entries[..., 1].astype(jnp.int32), NO_TOKEN)

    def _hashes(self, contexts: jax.Array) -> jax.Array:
        running = [jnp.ones(contexts.shape[:-1], jnp.uint32)]  # Of each number of last tokens.
        for length in range(1, CONTEXT + 1):
            token = contexts[..., -length].astype(jnp.uint32)
            running.append(scramble(scramble(running[-1]) + token))
        prompts = self.prompts.astype(jnp.uint32)[:, None]
        return jnp.stack([running[x.length] ^ (prompts if x.is_own else 0) for x in _ORDERS], -1)
