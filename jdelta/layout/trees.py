"""Pytrees as named tensors."""

import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import KeyPath
from msgspec import Struct

from jdelta.backends.base import Array
from jdelta.errors import UsageError
from jdelta.format.catalog import MAX_RANK
from jdelta.format.outline import Branch, Empty, Outline
from jdelta.format.tensor import Tensor, dtype_name, item_bytes

PyTree = Any


class Tree(NamedTuple):
    """A flattened pytree. A leaf's name is its path, joined with dots."""

    leaves: dict[str, Any]
    unflatten: Callable[[Any], PyTree]

    def rebuild(self, leaves: Mapping[str, Any]) -> PyTree:
        """Returns a pytree of this structure that has `leaves`, which are by name."""
        return self.unflatten([leaves[name] for name in self.leaves])

    def skeleton(self) -> "Tree":
        """Returns the structure alone, which keeps no array alive."""
        return self._replace(leaves=dict.fromkeys(self.leaves))


class _Leaf(Struct, gc=False):
    """A pytree's leaf and its key path."""

    path: KeyPath
    value: Any


def flatten(tree: PyTree) -> Tree:
    """Flattens a pytree into named leaves.

    Functions and a module's settings count as structure, so `rebuild` gives them back.
    """
    all_leaves: list[_Leaf] = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_flax_box):
        if not _is_flax_box(node):
            all_leaves.append(_Leaf(path, node))
            continue
        inside = jax.tree.leaves_with_path(node)
        # A box around one array is not a level of the model, so it adds nothing to the name.
        all_leaves += [_Leaf((*path, *rest) if len(inside) > 1 else path, x) for rest, x in inside]
    static = {place: leaf.value for place, leaf in enumerate(all_leaves) if _is_static(leaf)}
    if len(static) == len(all_leaves):  # This is no model, so let `as_array` say what it is.
        static = {}
    leaves: dict[str, Any] = {}
    for place, leaf in enumerate(all_leaves):
        if place not in static:
            name = jax.tree_util.keystr(leaf.path, simple=True, separator=".")
            if name in leaves:
                raise UsageError(f"two leaves are both named {name!r}; rename one")
            leaves[name] = leaf.value
    return Tree(leaves, functools.partial(_unflatten, jax.tree.structure(tree), static))


class Flattener:
    """A `flatten` for loops, which reuses the last tree's names, since naming takes most time."""

    def __init__(self) -> None:
        self._last: tuple[Any, Tree] | None = None

    def __call__(self, tree: PyTree) -> Tree:
        """Returns the flattened tree, with each of its leaves as an array."""
        values, structure = jax.tree.flatten(tree)
        is_plain = all(issubclass(kind, jax.Array | np.ndarray) for kind in set(map(type, values)))
        if not (is_plain and self._last and _is_same(structure, self._last[0])):
            flat = flatten(tree)
            self._last = (structure, flat.skeleton()) if is_plain else None
            return flat._replace(leaves=arrays(flat))
        names = self._last[1].leaves
        return self._last[1]._replace(
            leaves=dict(zip(names, map(as_array, names, values), strict=True))
        )


def outline(tree: PyTree, flat: Tree) -> Outline:
    """Returns a tree's nodes as Orbax would save them, with its leaves' names from `flat`."""
    names = iter(flat.leaves)
    empties: dict[type, Empty] = {dict: "Dict", list: "List", tuple: "Tuple"}

    def is_end(node: Any) -> bool:
        structure: Any = jax.tree.structure(node)
        return structure.num_nodes == 1

    branches = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_end):
        is_tensor = bool(jax.tree.leaves(node)) and not _is_static(_Leaf(path, node))
        branch = Branch(
            path=tuple(map(_plain_key, path)),
            tensor=next(names) if is_tensor else None,
            empty=empties.get(type(node), "None"),
        )
        branches.append(branch)
    return tuple(branches)


def number_fields(tree: PyTree) -> set[str]:
    """Returns the names of the Python numbers in modules and dataclasses.

    Their code may branch on those.
    """
    return {
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_flax_box)
        if is_number(leaf) and _is_field(path)
    }


def arrays(tree: Tree) -> dict[str, Array]:
    return {name: as_array(name, leaf) for name, leaf in tree.leaves.items()}


def as_array(name: str, leaf: Any) -> Array:
    """Returns a leaf as a JAX or NumPy array, and raises if it is traced, deleted or no array."""
    if isinstance(leaf, jax.core.Tracer):
        raise UsageError(f"tensor {name!r} is being traced; call jdelta outside jit")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise UsageError(f"tensor {name!r} was donated or deleted")
        return leaf
    if not isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        raise UsageError(f"leaf {name!r} is a {type(leaf).__name__}, not an array")
    array = np.asarray(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def hint(missing: str, names: Iterable[str]) -> str:
    """Returns a hint for an error, if one of `names` is `missing` under some prefix, or nothing."""
    return next((f" (there is {name!r})" for name in names if name.endswith(f".{missing}")), "")


def is_number(leaf: Any) -> bool:
    """Returns whether a leaf is one of Python's own numbers, and not NumPy's."""
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)


def describe(name: str, leaf: Any) -> Tensor:
    """Returns the `Tensor` of anything with a dtype and a shape, if a stream can hold it."""
    tensor = Tensor(name, dtype_name(leaf.dtype), tuple(leaf.shape))
    try:
        item_bytes(tensor.dtype)
    except UsageError as error:
        raise UsageError(f"tensor {name!r}: {error}") from None
    if len(tensor.shape) > MAX_RANK:
        raise UsageError(f"tensor {name!r} has more than {MAX_RANK} axes")
    return tensor


def _is_same(structure: Any, other: Any) -> bool:
    try:
        return structure == other
    except ValueError:  # A node keeps something like an array among its settings.
        return False


def _is_static(leaf: _Leaf) -> bool:
    """Returns whether a leaf is part of a model's structure, and not a weight.

    Equinox keeps activations, options and markers among a module's leaves. A callable with no name
    may be a layer that is not a pytree, whose weights must not be lost.
    """
    value = leaf.value
    if isinstance(value, jax.Array):
        return False
    if isinstance(value, functools.partial):
        bound = jax.tree.leaves((value.args, value.keywords))
        return not any(isinstance(x, jax.Array | np.ndarray) for x in bound)
    if callable(value):
        return hasattr(value, "__name__")
    is_option = isinstance(value, str | enum.Enum | np.dtype) and not isinstance(value, int | float)
    is_marker = type(value).__module__.startswith("equinox.") or type(value) is object
    return (is_option or is_marker) and _is_field(leaf.path)


def _is_field(path: KeyPath) -> bool:
    """Returns whether a path enters a module or a dataclass, and not only dicts and lists."""
    return any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)


def _unflatten(structure: Any, static: Mapping[int, Any], leaves: Iterable[Any]) -> PyTree:
    leaves = list(leaves)
    for place, value in static.items():
        leaves.insert(place, value)
    return jax.tree.unflatten(structure, leaves)


def _plain_key(key: Any) -> int | str:
    text = jax.tree_util.keystr((key,), simple=True)
    is_place = isinstance(key, jax.tree_util.SequenceKey | jax.tree_util.FlattenedIndexKey)
    return int(text) if is_place else text


def _is_flax_box(node: Any) -> bool:
    cls: type = type(node)
    return _is_box_type(cls)


@functools.lru_cache(256)
def _is_box_type(cls: type) -> bool:
    """Returns whether a type is an NNX variable or a Linen partitioning box, without Flax."""
    return any(
        kind.__name__ in ("Variable", "AxisMetadata") and kind.__module__.startswith("flax.")
        for kind in cls.__mro__
    )
