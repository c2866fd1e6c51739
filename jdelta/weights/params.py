"""A subscriber's params: its affine leaves, its residual leaves, and those that are its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jdelta import notices
from jdelta.backends.base import Array
from jdelta.errors import MismatchError
from jdelta.format.manifest import Manifest
from jdelta.format.tensor import Tensor
from jdelta.layout import aliases, equivalents, plan, shards, slots, trees
from jdelta.layout.processes import Processes
from jdelta.layout.program import Convert
from jdelta.layout.shards import PlacedTensor
from jdelta.layout.trees import PyTree, Tree
from jdelta.weights.leaves import Leaves
from jdelta.weights.residual import Residuals


class Like(NamedTuple):
    """The `like` argument: a structure, each leaf's place, and the values that it gave."""

    tree: Tree
    leaves: dict[str, PlacedTensor]
    values: dict[str, Array]
    numbers: dict[str, Any]  # The leaves that were Python's own numbers,
    fields: dict[str, Any]  # and those of them that stay so even when the stream gives them.

    @classmethod
    def of(cls, like: PyTree) -> "Like":
        tree = trees.flatten(like)
        values = {
            name: trees.as_array(name, leaf)
            for name, leaf in tree.leaves.items()
            if not isinstance(leaf, jax.ShapeDtypeStruct) and not shards.is_gone(leaf)
        }
        leaves = {name: shards.placed(name, x) for name, x in (tree.leaves | values).items()}
        numbers = {name: x for name, x in tree.leaves.items() if trees.is_number(x)}
        fields = {name: numbers[name] for name in trees.number_fields(like)}
        return cls(tree.skeleton(), leaves, values, numbers, fields)

    def named_as(self, stream: Sequence[Tensor]) -> "Like":
        """Returns a copy with the stream's name for each leaf that it has under another."""
        forms = equivalents.match((leaf.tensor for leaf in self.leaves.values()), stream)

        def renamed(items: Mapping[str, Any]) -> dict[str, Any]:
            return {forms[name].name if name in forms else name: x for name, x in items.items()}

        leaves = {
            name: leaf._replace(tensor=leaf.tensor._replace(name=name))
            for name, leaf in renamed(self.leaves).items()
        }
        tree = self.tree._replace(leaves=renamed(self.tree.leaves))
        return Like(tree, leaves, *map(renamed, (self.values, self.numbers, self.fields)))


class Params:
    """The pytree that a subscriber serves, around the replica that a reader patches.

    It is planned for one set of the stream's tensors. The replica holds the affine leaves, and
    after them the sources from which the residual leaves are computed.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        *,
        convert: Convert | None,
        like: Like | None,
        hosts: Processes,
        backend: str | None,
        donate: bool,
        strict: bool,
    ) -> None:
        self.tensors = tuple(tensors)
        self.plan = plan.make(tensors, convert, like.leaves if like else None)
        self.own = _own_leaves(self.plan, like) if like else {}
        numbers = like.numbers if like else {}
        self._own_numbers = {name: numbers[name] for name in self.own if name in numbers}
        self._fields = [name for name in (like.fields if like else ()) if name not in self.own]
        planned = [leaf for items in (self.plan.affine, self.plan.residual) for leaf, _ in items]
        self._held = {leaf.tensor.name: leaf.tensor for leaf in planned}
        # The leaves that are served in another form than they are held in.
        self._recast = {
            name: like.leaves[name]
            for name, tensor in self._held.items()
            if like and like.leaves[name].tensor != tensor
        }
        self._donate = donate
        self._names = [leaf.tensor.name for leaf, _ in self.plan.affine]
        if like:
            self._tree = like.tree
        elif self.plan.program:
            self._tree = self.plan.program.outputs
        else:
            self._tree = trees.flatten(dict.fromkeys(self._names, 0))
        self._residuals = Residuals(self.plan, hosts, backend)
        held = [*self.plan.affine, *map(plan.copy_of, self._residuals.sources)]
        cut = slots.cut(held, tensors, hosts)
        self._leaves = Leaves(cut, hosts, backend, self.plan.constants)
        self.replica = self._leaves.replica
        if strict and self.own:
            self._check_leftovers()

    def start_from(self, values: Mapping[str, Array], *, adopt: bool) -> bool:
        """Holds the caller's arrays, if they are to be adopted or may be a whole version.

        Returns:
            Whether they are all that the replica holds.
        """
        given = {name: values[name] for name in self._names if not shards.is_gone(values.get(name))}
        for name in given.keys() & self._recast.keys():
            given[name] = equivalents.recast(given[name], self._held[name], rounding=True)
        sources = [None] * len(self._residuals.sources)
        is_whole = len(given) == len(self._names) and not sources
        if adopt:  # The leaves that are left alone may be tied to ones that are not.
            apart = aliases.separate(self.own | given)
            self.own = {name: apart[name] for name in self.own}
            given = {name: apart[name] for name in given}
        if adopt or is_whole:
            self._leaves.hold([*map(given.get, self._names), *sources], donated=self._donate)
        return is_whole

    def part_from_caller(self, *, keep: bool) -> None:
        """Lets go of the caller's arrays, and holds copies of them or else blanks."""
        arrays = self._leaves.arrays(donated=False)
        self._leaves.hold(aliases.copies(arrays) if keep else [None] * len(arrays), donated=True)

    def has_lost_leaves(self) -> bool:
        """Returns whether the caller has deleted or donated any leaf."""
        return any(map(shards.is_gone, self._leaves.latest))

    def reopen(self) -> None:
        """Prepares for a load that cannot be undone. Leaves that are lost begin blank."""
        self.replica.keep()
        self._leaves.hold(self._leaves.latest, donated=self._donate)

    def join(self) -> list[Array]:
        """Returns the replica's leaves, each as one array. Until a patch, asking again is cheap."""
        return self._leaves.arrays(donated=self._donate)

    def assemble(self, manifest: Manifest) -> PyTree:
        """Returns the pytree, once the replica holds `manifest`. Residuals make it a collective."""
        arrays = self.join()
        affine = dict(zip(self._names, arrays, strict=False))
        sources = dict(zip(self._residuals.sources, arrays[len(self._names) :], strict=True))
        leaves: dict[str, Any] = self.own | affine | self._residuals.refresh(sources, manifest)
        for name, (tensor, sharding, _) in self._recast.items():
            leaves[name] = equivalents.recast(leaves[name], tensor, sharding, rounding=True)
        fields = {name: leaves[name].item() for name in self._fields}
        return self._tree.rebuild(leaves | fields | self._own_numbers)

    def _check_leftovers(self) -> None:
        """Raises if a leaf that is never updated might be meant for what the stream has spare."""
        unused = self.replica.partly_held()
        has_scalar = any(not tensor.shape for tensor in unused)
        stale = [name for name in self.own if has_scalar or name not in self._own_numbers]
        if stale and unused:
            raise MismatchError(
                f"like has {notices.listing(stale, most=3)}, which would never be updated, while "
                f"nothing uses all of the stream's {notices.listing([t.name for t in unused], 3)}. "
                "Match them with convert, or give strict=False if that is meant"
            )


def _own_leaves(made: plan.Plan, like: Like) -> dict[str, Any]:
    """Returns the leaves of `like` that the stream does not give, which keep their values."""
    given = {leaf.tensor.name for items in (made.affine, made.residual) for leaf, _ in items}
    own = [name for name in like.leaves if name not in given]
    origin = "convert's result" if made.program else "the stream"
    for name in own:
        if name not in like.values or not given:
            other = "or give its value in like if it is not meant to be synced"
            if name in like.values:
                other = f"since no name matches. The stream has {notices.listing(made.sources, 3)}"
            raise MismatchError(
                f"tensor {name!r} is in like but not in {origin}; rename it with convert, {other}"
                + trees.hint(name, made.sources)
            )
    return {name: like.values[name] for name in own}
