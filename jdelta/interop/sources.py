"""Weights from whatever kind of checkpoint a path holds."""

import os
import pathlib

import numpy as np

from jdelta.errors import UsageError
from jdelta.interop import hf, orbax_files, trl
from jdelta.interop.groups import Source
from jdelta.interop.tensor_files import Tensors
from jdelta.store import pins


def read(location: str | os.PathLike[str]) -> Source:
    """From a safetensors file, a Hugging Face folder or an Orbax checkpoint."""
    path = pathlib.Path(location).expanduser()
    if path.is_file():
        if trl.is_sparse(file := Tensors(path), path):
            raise UsageError(f"{path} is one of TRL's deltas; give the folder that has its anchors")
        return file.source
    if not path.is_dir():
        raise UsageError(f"there is no file or folder {path}")
    if hf.is_model(path):
        return hf.read(path).source
    if (path / pins.REFERENCE).exists():
        raise UsageError(f"{path} only refers to a stream; jdelta checkout makes a folder of it")
    if item := orbax_files.find(path):
        return orbax_files.read(item)
    raise UsageError(f"{path} has no model.safetensors, and is not an Orbax checkpoint")


def narrow(source: Source, select: str | None, dtype: np.dtype | None) -> Source:
    """The tensors under the name `select`, less that prefix, with floats cast to `dtype`."""
    prefix = f"{select.rstrip('.')}." if select else ""
    tensors = {
        tensor.name.removeprefix(prefix): tensor.cast(dtype)
        for tensor in source.tensors
        if tensor.name.startswith(prefix)
    }
    if not tensors:
        tops = ", ".join(sorted({tensor.name.partition(".")[0] for tensor in source.tensors})[:8])
        raise UsageError(
            f"there are no tensors under {select!r}, only {tops}"
            if tops
            else "there are no tensors"
        )

    def load(name: str) -> np.ndarray:
        array = source.load(prefix + name)
        return array if str(array.dtype) == tensors[name].dtype else array.astype(dtype)

    return Source([tensor._replace(name=name) for name, tensor in tensors.items()], load)
