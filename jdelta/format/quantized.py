"""Recognising quantised checkpoints, whose weights mean nothing without their scales."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor, item_bytes

_SCALE = re.compile("scale|absmax|^SCB$")


def sign_in_tensors(tensors: Iterable[Tensor]) -> str | None:
    """Names a matrix of narrow or packed values that has a scale beside it, if there is one."""
    scales: dict[str, str] = {}  # By module.
    matrices = []
    for tensor in tensors:
        module, _, last = tensor.name.rpartition(".")
        is_packed = "int" in tensor.dtype and "weight" in last
        if _SCALE.search(last):
            scales[module] = tensor.name
        elif len(tensor.shape) > 1 and tensor.dtype != "bool":
            matrices += [tensor] if item_bytes(tensor.dtype) == 1 or is_packed else []
    for name, dtype, _ in matrices:
        if scale := scales.get(name) or scales.get(name.rpartition(".")[0]):
            return f"{name!r} is {dtype}, with the scale {scale!r}"
    return None


def check_cast(tensors: Collection[Tensor], dtype: np.dtype | None) -> None:
    """Raises if casting the floats among `tensors` would widen codes, or round their scales."""
    cast = [tensor for tensor in tensors if tensor.cast(dtype) != tensor]
    if cast and (sign := sign_in_tensors(tensors) or _sign_by_any_name(tensors, cast)):
        raise UsageError(
            f"the weights are quantised: {sign}. Casting them to {dtype} would not apply their "
            "scales, so leave out the dtype"
        )


def _sign_by_any_name(tensors: Collection[Tensor], cast: Collection[Tensor]) -> str | None:
    """Finds codes whose scales may be among those that are `cast`, wherever the tree has them.

    Floats of 8 bits or fewer are always codes. Integers are if a tree of scales mirrors theirs.
    """
    wide = [tensor.name for tensor in cast if item_bytes(tensor.dtype) > 1]
    mirrored = {_below_top(name): name for name in wide if _SCALE.search(name.partition(".")[0])}
    for name, dtype, shape in tensors:
        if wide and dtype.startswith("float") and item_bytes(dtype) == 1:
            return f"{name!r} is {dtype}, beside wider floats such as {wide[0]!r}"
        if "int" in dtype and len(shape) > 1 and (scale := mirrored.get(_below_top(name))):
            return f"{name!r} is {dtype}, with the scale {scale!r}"
    return None


def _below_top(name: str) -> str:
    return name.split(".", 1)[-1]
