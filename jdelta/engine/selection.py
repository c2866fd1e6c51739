"""The draft tokens that one pass checks: the most promising of the whole batch.

A row that is drafted well gets many, and a row that has ended gets none. So one program serves any
number of live rows, and the places that would have been padding hold drafts.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jdelta.drafter.ngrams import NO_TOKEN
from jdelta.drafter.proposers import Tree
from jdelta.models.delta_rule import DeltaInputs, Recurrence


class Selection(NamedTuple):
    """Maps arrays of [rows, nodes] to those of [checked, 1], and back. The default changes nothing.

    Layers work on the second form. Only what mixes a sequence's tokens needs the first.
    """

    rows: Any = None  # int32[checked]: the row of each token that is checked.
    nodes: Any = None  # int32[checked]: its node.
    places: Any = None  # int32[rows, nodes]: each node's place among them, or 0 if it has none.

    @classmethod
    def best(cls, tree: Tree, values: jax.Array, checked: int) -> tuple[Self, Tree]:
        """Selects every live root, and the drafts with the highest expected value.

        Args:
            values: float32[rows]: what a token of each row is worth, or 0 if it is not live.

        Returns:
            The selection, and the tree with `NO_TOKEN` for the nodes that it leaves out.
        """
        if checked >= tree.tokens.size:
            return cls(), tree
        is_root = jnp.arange(tree.tokens.shape[1])[None] == 0
        priorities = jnp.where(is_root, jnp.inf, tree.scores + jnp.log(values)[:, None])
        _, best = jax.lax.top_k(
            jnp.where(values[:, None] > 0, priorities, -jnp.inf).ravel(), checked
        )
        rows, nodes = jnp.divmod(best, tree.tokens.shape[1])
        places = jnp.full_like(tree.tokens, -1).at[rows, nodes].set(jnp.arange(checked, dtype="i4"))
        tokens = jnp.where(places < 0, NO_TOKEN, tree.tokens)
        return cls(rows, nodes, jnp.maximum(places, 0)), tree._replace(tokens=tokens)

    def gather(self, x: jax.Array, axis: int = 1) -> jax.Array:
        """Returns the checked tokens' part of an array whose nodes are along `axis`."""
        if self.places is None:
            return x
        return jnp.expand_dims(jnp.moveaxis(x, axis, 1)[self.rows, self.nodes], axis)

    def spread(self, x: jax.Array, axis: int = 1) -> jax.Array:
        """Undoes `gather`. A node that is not checked gets another's values, which nothing uses."""
        if self.places is None:
            return x
        return jnp.moveaxis(x.squeeze(axis)[self.places], 1, axis)

    def of_rows(self, tree: Any) -> Any:
        """Returns arrays that have an entry for each row, with one for each checked token."""
        return tree if self.places is None else jax.tree.map(lambda x: x[self.rows], tree)


@dataclasses.dataclass
class SelectedRecurrence:
    """A `Recurrence` over rows, for a layer that has only the checked tokens."""

    by_row: Recurrence
    selection: Selection

    def convolve(self, x: jax.Array, taps: jax.Array) -> jax.Array:
        return self.selection.gather(self.by_row.convolve(self.selection.spread(x), taps))

    def delta_rule(self, inputs: DeltaInputs) -> jax.Array:
        spread = jax.tree.map(self.selection.spread, inputs)
        return self.selection.gather(self.by_row.delta_rule(spread))
