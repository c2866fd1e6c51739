"""Recognising quantised checkpoints, whose weights mean nothing without their scales."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor, item_bytes

_SCALE = re.compile("scale|absmax|^SCB$")
_WEIGHT = re.compile("weight|kernel")


def sign_in_tensors(tensors: Iterable[Tensor]) -> str | None:
    """Names a matrix of narrow or packed values that has a scale beside it, if there is one."""
    scales: dict[str, str] = {}  # By module.
    matrices = []
    for tensor in tensors:
        module, _, last = tensor.name.rpartition(".")
        if _SCALE.search(last):
            scales[module] = tensor.name
        elif _holds_codes(tensor):
            matrices.append(tensor)
    for name, dtype, _ in matrices:
        if scale := scales.get(name) or scales.get(name.rpartition(".")[0]):
            return f"{name!r} is {dtype}, with the scale {scale!r}"
    return None


def check_cast(tensors: Collection[Tensor], dtype: np.dtype | None) -> None:
    """Raises if casting the floats among `tensors` would widen codes, or round their scales."""
    is_cast = any(tensor.cast(dtype) != tensor for tensor in tensors)
    if is_cast and (sign := sign_in_tensors(tensors) or _sign_in_dtypes(tensors)):
        raise UsageError(
            f"the weights are quantised: {sign}. Casting them to {dtype} would not apply their "
            "scales, so leave out the dtype. A Publisher's convert can cast some tensors alone"
        )


def _sign_in_dtypes(tensors: Collection[Tensor]) -> str | None:
    """Names codes that have wider floats beside them, of which any may be their scales."""
    wide = (t for t in tensors if "float" in t.dtype and item_bytes(t.dtype) > 1)
    if scale := next(wide, None):
        for tensor in filter(_holds_codes, tensors):
            return f"{tensor.name!r} is {tensor.dtype}, beside floats such as {scale.name!r}"
    return None


def _holds_codes(tensor: Tensor) -> bool:
    """Returns whether it is a matrix of values of at most 8 bits, or an integer-packed weight."""
    is_packed = "int" in tensor.dtype and _WEIGHT.search(tensor.name.rpartition(".")[2])
    is_narrow = tensor.dtype != "bool" and item_bytes(tensor.dtype) == 1
    return len(tensor.shape) > 1 and bool(is_narrow or is_packed)
