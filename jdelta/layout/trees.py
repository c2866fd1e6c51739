"""Pytrees as named tensors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jdelta.backends.base import Array
from jdelta.errors import UsageError
from jdelta.format.manifest import MAX_RANK
from jdelta.format.tensor import Tensor, dtype_name, item_bytes

PyTree = Any


class Tree(NamedTuple):
    """A flattened pytree. A leaf's name is its path, joined with dots."""

    leaves: dict[str, Any]
    unflatten: Callable[[Any], PyTree]

    def rebuild(self, leaves: Mapping[str, Any]) -> PyTree:
        return self.unflatten([leaves[name] for name in self.leaves])

    def skeleton(self) -> "Tree":
        """The structure alone, which keeps no array alive."""
        return self._replace(leaves=dict.fromkeys(self.leaves))


def flatten(tree: PyTree) -> Tree:
    leaves: dict[str, Any] = {}
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_flax_box):
        inside = jax.tree.leaves_with_path(node) if _is_flax_box(node) else [((), node)]
        for rest, leaf in inside:
            # A box around one array is not a level of the model, so it adds nothing to the name.
            keys = (*path, *rest) if len(inside) > 1 else path
            name = jax.tree_util.keystr(keys, simple=True, separator=".")
            if name in leaves:
                raise UsageError(f"two leaves are both named {name!r}; rename one")
            leaves[name] = leaf
    return Tree(leaves, functools.partial(jax.tree.unflatten, jax.tree.structure(tree)))


def arrays(tree: Tree) -> dict[str, Array]:
    return {name: as_array(name, leaf) for name, leaf in tree.leaves.items()}


def as_array(name: str, leaf: Any) -> Array:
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


def describe(name: str, leaf: Any) -> Tensor:
    """The tensor of anything with a dtype and a shape."""
    tensor = Tensor(name, dtype_name(leaf.dtype), tuple(leaf.shape))
    try:
        item_bytes(tensor.dtype)
    except UsageError as error:
        raise UsageError(f"tensor {name!r}: {error}") from None
    if len(tensor.shape) > MAX_RANK:
        raise UsageError(f"tensor {name!r} has more than {MAX_RANK} axes")
    return tensor


def _is_flax_box(node: Any) -> bool:
    cls: type = type(node)
    return _is_box_type(cls)


@functools.lru_cache(256)
def _is_box_type(cls: type) -> bool:
    """Whether this is an NNX variable or a Linen partitioning box, without importing Flax."""
    return any(
        kind.__name__ in ("Variable", "AxisMetadata") and kind.__module__.startswith("flax.")
        for kind in cls.__mro__
    )
