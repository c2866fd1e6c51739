"""The n-gram drafter: guesses that what followed the last few tokens before will follow again.

Its memory is a hash table on the device, from a context to the token that followed it last. A new
context takes the slot of an old one, so the table never grows.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.models.sampling import scramble

_ORDERS = (2, 3, 4, 6)  # Lengths of context. The longest that is known decides.
CONTEXT = _ORDERS[-1]
NO_TOKEN = -1  # Before a sequence's start, and for no guess.


def empty(slots: int = 1 << 19) -> np.ndarray:
    """Returns an empty table, uint32[slots, 2]: a context's hash, and its token."""
    return np.zeros((slots, 2), np.uint32)


def learn(table: jax.Array, tokens: jax.Array, counts: jax.Array) -> jax.Array:
    """Notes the first `counts` tokens that follow the context in int[rows, CONTEXT + new]."""
    new = tokens.shape[1] - CONTEXT
    contexts = jnp.stack([tokens[:, i : i + new] for i in range(CONTEXT)], -1)
    hashes = _hashes(contexts)  # [rows, new, orders]
    is_real = jnp.arange(new)[None] < counts[:, None]
    slots = jnp.where(is_real[..., None], hashes % len(table), len(table))
    following = jnp.broadcast_to(tokens[:, CONTEXT:, None].astype(jnp.uint32), hashes.shape)
    return table.at[slots].set(jnp.stack([hashes, following], -1), mode="drop")


def propose(table: jax.Array, context: jax.Array, count: int) -> jax.Array:
    """Guesses int32[rows, count] tokens to follow int[rows, CONTEXT]."""
    guesses = []
    for _ in range(count):
        hashes = _hashes(context)
        entries = table[hashes % len(table)]
        guess = jnp.full(len(context), NO_TOKEN, jnp.int32)
        for order in range(len(_ORDERS)):
            is_known = entries[:, order, 0] == hashes[:, order]
            guess = jnp.where(is_known, entries[:, order, 1].astype(jnp.int32), guess)
        guesses.append(guess)
        context = jnp.concatenate([context[:, 1:], guess[:, None]], 1)
    return jnp.stack(guesses, 1)


def _hashes(contexts: jax.Array) -> jax.Array:
    """Hashes the last tokens of int[..., CONTEXT] at each order, into uint32[..., orders]."""
    running = jnp.ones(contexts.shape[:-1], jnp.uint32)
    hashes = []
    for order in range(1, CONTEXT + 1):
        running = scramble(scramble(running) + contexts[..., -order].astype(jnp.uint32))
        if order in _ORDERS:
            hashes.append(running)
    return jnp.stack(hashes, -1)
