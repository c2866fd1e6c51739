"""Recognising quantised checkpoints, whose weights mean nothing without their scales."""

import pathlib
import re
from collections.abc import Iterable

from jdelta.format.tensor import Tensor, item_bytes
from jdelta.store import model_files

_SCALE = re.compile("scale|absmax|^SCB$")


def sign_in_folder(folder: pathlib.Path) -> str | None:
    found = (name for name in model_files.QUANTIZATION if (folder / name).exists())
    return next((f"it has {name}" for name in found), None)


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
