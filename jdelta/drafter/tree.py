"""Trees of draft tokens, and which path through one the target accepts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Shape(NamedTuple):
    """Of a draft: `width` nodes grow at each of `depth` levels, and the best `nodes` are kept."""

    depth: int
    width: int
    nodes: int  # With the root.


class Tree(NamedTuple):
    """Node 0 is the root: the last token that was sampled. It is its own parent."""

    tokens: jax.Array  # int[batch, nodes]
    parents: jax.Array  # int[batch, nodes]

    def ancestors(self, depth: int) -> jax.Array:
        """bool[batch, nodes, nodes]: each node's path from the root, itself included."""
        nodes = jnp.arange(self.tokens.shape[1])
        at = jnp.broadcast_to(nodes, self.parents.shape)
        found = at[:, :, None] == nodes[None, None]
        for _ in range(depth):
            at = take(self.parents, at)
            found |= at[:, :, None] == nodes[None, None]
        return found


def chain(tokens: jax.Array) -> Tree:
    parents = jnp.maximum(jnp.arange(tokens.shape[1]) - 1, 0)
    return Tree(tokens, jnp.broadcast_to(parents, tokens.shape))


def accept(
    tree: Tree, ancestors: jax.Array, sampled: jax.Array, depth: int
) -> tuple[jax.Array, jax.Array]:
    """The longest path on which each token is what the target `sampled` at its parent.

    Returns its nodes, int[batch, depth + 1], and how many of those count, which is at least one.
    """
    right = (tree.tokens == take(sampled, tree.parents)).at[:, 0].set(True)
    sizes = ancestors.sum(-1)
    best = jnp.where((right[:, None] | ~ancestors).all(-1), sizes, 0).argmax(-1)[:, None]
    at_level = sizes[:, None] == jnp.arange(1, depth + 2)[None, :, None]
    return (at_level & take(ancestors, best)).argmax(-1), take(sizes, best)[:, 0]


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[b, index[b, i]]` for each row `b`."""
    return jax.vmap(lambda row, chosen: row[chosen])(x, index)
