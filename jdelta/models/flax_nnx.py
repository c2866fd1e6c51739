"""Flax's NNX, in a way that imports on every supported jax.

Flax 0.12.12 imports the private `jax._src.tree_util._registry`, which jax 0.12.2 removed. It only
asks whether a type is in it. This module can go once jdelta requires a Flax that does not.
"""

import jax
from jax._src import tree_util

__all__ = ["nnx"]


class _PytreeTypes:
    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402
