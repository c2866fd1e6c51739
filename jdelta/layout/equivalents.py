"""Tensors that are the same to their owner, in forms that differ in a stream.

- A Python number is stored with 64 bits, and comes out of `jit` with 32: a `TrainState`'s step.
- A PRNG key that has been through a file is its `uint32` data.
- Orbax adds `.value` to the name of an NNX variable.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from jax.sharding import Sharding

from jdelta.backends import words
from jdelta.backends.base import Array
from jdelta.errors import MismatchError
from jdelta.format.tensor import KEY_DTYPES, Tensor, numpy_dtype
from jdelta.layout import shards, trees
from jdelta.layout.shards import PlacedTensor
from jdelta.layout.trees import Tree

BOXED = ".value"


def match(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> dict[str, Tensor]:
    """Returns the form of each of our tensors that they have in another form, by our name."""
    own = {tensor.name: tensor for tensor in ours}
    others = {tensor.name: tensor for tensor in theirs}
    forms = {}
    for name, tensor in own.items():
        other = others.get(name)
        if other is None:
            aliases = {name + BOXED, name.removesuffix(BOXED)} - own.keys()
            other = next((others[alias] for alias in sorted(aliases) if alias in others), None)
        if other and other != tensor and is_interchangeable(tensor, other):
            forms[name] = other
    return forms


def is_interchangeable(a: Tensor, b: Tensor) -> bool:
    """Returns whether two tensors can hold the same value, whatever their names."""
    dtypes = {a.dtype, b.dtype}
    if len(dtypes) == 1:
        return a.shape == b.shape
    if "uint32" in dtypes and dtypes & KEY_DTYPES.keys():
        return a.word_shape == b.word_shape
    kinds = {"int64": "int", "float64": "float"}
    is_number = any(
        wide in dtypes and all(kind in x for x in dtypes) for wide, kind in kinds.items()
    )
    return is_number and a.shape == b.shape == ()


def as_data(tensor: Tensor) -> Tensor:
    """Returns a PRNG key's tensor as that of its data, and any other tensor as it is."""
    is_key = tensor.dtype in KEY_DTYPES
    return Tensor(tensor.name, "uint32", tensor.word_shape) if is_key else tensor


def conform(tree: Tree, forms: Mapping[str, Tensor]) -> Tree:
    """Returns a tree with its leaves recast to the `forms` from `match`, if they still fit."""
    leaves = {}
    for name, leaf in tree.leaves.items():
        if name in forms and is_interchangeable(trees.describe(name, leaf), forms[name]):
            leaves[forms[name].name] = recast(leaf, forms[name])
        else:
            leaves[name] = leaf
    return tree._replace(leaves=leaves)


def recast(
    array: Array, form: Tensor, sharding: Sharding | None = None, *, rounding: bool = False
) -> Array:
    """Returns `array` in another form: on the host unless it is a key, or else with `sharding`.

    A number that would change is an error, except for a float with `rounding`.
    """
    tensor = trees.describe(form.name, array)
    if tensor == form:
        return array
    if form.dtype in KEY_DTYPES:
        return shards.reshard(array, PlacedTensor(form, sharding or shards.default_sharding()))
    if tensor.dtype not in KEY_DTYPES:
        value = words.fetch(array)
        with np.errstate(over="ignore"):
            array = value.astype(numpy_dtype(form.dtype))
        is_kept = array.item() == value.item() or np.isnan(value)
        if not (is_kept or (rounding and "float" in form.dtype)):
            raise MismatchError(f"tensor {form.name!r} is {value}, which {form.dtype} cannot hold")
    return shards.reshard(array, PlacedTensor(form, sharding))
