"""A subscriber's params: its affine leaves, its residual leaves, and those that are its own."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jdelta.backends.base import Array
from jdelta.errors import MismatchError
from jdelta.format.manifest import Manifest
from jdelta.format.tensor import Tensor
from jdelta.layout import aliases, plan, shards, trees
from jdelta.layout.hosts import Hosts
from jdelta.layout.program import Convert
from jdelta.layout.shards import Placed
from jdelta.layout.trees import PyTree, Tree
from jdelta.weights.replica import Replica, is_gone
from jdelta.weights.residual import Residuals


class Like(NamedTuple):
    """The `like` argument: a structure, each leaf's place, and the values that it gave."""

    tree: Tree
    leaves: dict[str, Placed]
    values: dict[str, Array]

    @classmethod
    def of(cls, like: PyTree) -> "Like":
        tree = trees.flatten(like)
        values = {
            name: trees.as_array(name, leaf)
            for name, leaf in tree.leaves.items()
            if not isinstance(leaf, jax.ShapeDtypeStruct) and not is_gone(leaf)
        }
        leaves = {name: shards.placed(name, x) for name, x in (tree.leaves | values).items()}
        return cls(tree.skeleton(), leaves, values)


class Mirror:
    """Planned for one set of stream tensors."""

    def __init__(
        self,
        stream: Sequence[Tensor],
        convert: Convert | None,
        like: Like | None,
        hosts: Hosts,
        backend: str | None,
    ) -> None:
        self.tensors = tuple(stream)
        self.plan = made = plan.make(stream, convert, like.leaves if like else None)
        self._names = [leaf.tensor.name for leaf, _ in made.affine]
        self.own: dict[str, Array] = {}
        if like:
            self._tree = like.tree
            self.own = _own_leaves(made, like)
        else:
            flat = trees.flatten(dict.fromkeys(self._names, 0))
            self._tree = made.program.outputs if made.program else flat
        self._residuals = Residuals(made, hosts, backend)
        leaves = [*made.affine, *map(plan.copy_of, self._residuals.sources)]
        self.replica = Replica(made, leaves, [None] * len(leaves), hosts, backend)

    @property
    def params(self) -> PyTree:
        affine = dict(zip(self._names, self.replica.arrays, strict=False))
        return self._tree.rebuild(self.own | affine | self._residuals.arrays)

    def start_from(self, values: Mapping[str, Array]) -> bool:
        """Takes the caller's arrays as the affine leaves. Returns whether that is all of them."""
        given = {name: values[name] for name in self._names if not is_gone(values.get(name))}
        # The leaves that are left alone may be tied to ones that are not.
        apart = aliases.separate(self.own | given)
        self.own = {name: apart[name] for name in self.own}
        self.replica.arrays[: len(self._names)] = [apart.get(name) for name in self._names]
        return all(array is not None for array in self.replica.arrays)

    def refresh(self, manifest: Manifest) -> None:
        """Brings the residual leaves up to date with the replica, which is being edited."""
        if self.plan.residual:
            sources = self.replica.current()[len(self._names) :]
            self._residuals.refresh(
                dict(zip(self._residuals.sources, sources, strict=True)), manifest
            )


def _own_leaves(made: plan.Plan, like: Like) -> dict[str, Any]:
    """The leaves of `like` that the stream does not give, which keep their values."""
    given = {leaf.tensor.name for items in (made.affine, made.residual) for leaf, _ in items}
    own = [name for name in like.leaves if name not in given]
    origin = "convert's result" if made.program else "the stream"
    for name in own:
        if name not in like.values or not given:
            raise MismatchError(
                f"tensor {name!r} is in like but not in {origin}; rename it with convert, or give "
                "its value in like if it is not meant to be synced"
            )
    unused = [] if made.program else [name for name in made.sources if name not in given]
    if own and unused:
        warnings.warn(
            f"{own[0]!r} is in like but not in the stream, so it will never be updated, while the "
            f"stream's {unused[0]!r} is not used. If they are the same, rename it with convert.",
            stacklevel=2,
        )
    return {name: like.values[name] for name in own}
