"""Weights from whatever kind of checkpoint a path or a bucket holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jdelta.errors import UsageError
from jdelta.format import outline, quantized
from jdelta.format.tensor import Tensor, dtype_name
from jdelta.interop import groups, hf, orbax_files, trl
from jdelta.interop.groups import Source
from jdelta.interop.locations import Location
from jdelta.interop.tensor_files import Tensors
from jdelta.layout import equivalents
from jdelta.store import pins


def read(path: Location) -> Source:
    """From a safetensors file, a Hugging Face folder or an Orbax item, plain or of deltas."""
    if path.is_file():
        if path.name.endswith(".json"):
            raise UsageError(f"{path} holds no weights; give the folder that it is in")
        file = Tensors(path)
        if trl.is_sparse(path, file.metadata, file):
            raise UsageError(f"{path} is one of TRL's deltas; give the folder that has its anchors")
        return file.source
    if not path.is_dir():
        raise UsageError(f"there is no file or folder {path}")
    if hf.is_model(path):
        return hf.read(path).source
    item = orbax_files.find(path)
    if item is None:
        raise UsageError(f"{path} is not an Orbax checkpoint, and {hf.lack_of_weights(path)}")
    if (item / pins.REFERENCE).is_file() and (reference := pins.read_reference(str(item))):
        stream, head, commit = pins.follow(str(item), reference)
        return groups.as_source(stream, stream.reach(head, commit.version), commit)
    return orbax_files.read(item)


def conform(source: Source, tensors: Iterable[Tensor]) -> Source:
    """With each tensor in the form that it has in `tensors`, if that is an equivalent one."""
    return source.in_forms(equivalents.match(source.tensors, tensors))


def narrow(source: Source, select: str | None, dtype: np.dtype | None) -> Source:
    """The tensors under the name `select`, less that prefix, with floats cast to `dtype`."""
    prefix = f"{select.rstrip('.')}." if select else ""
    chosen = [tensor for tensor in source.tensors if tensor.name.startswith(prefix)]
    if not chosen:
        tops = ", ".join(sorted({tensor.name.partition(".")[0] for tensor in source.tensors})[:8])
        raise UsageError(
            f"there are no tensors under {select!r}, only {tops}"
            if tops
            else "there are no tensors"
        )
    quantized.check_cast(chosen, dtype)
    tensors = {tensor.name.removeprefix(prefix): tensor.cast(dtype) for tensor in chosen}

    def load(names: Sequence[str]) -> list[Any]:
        arrays = source.load([prefix + name for name in names])
        return [
            array if dtype_name(array.dtype) == tensors[name].dtype else array.astype(dtype)
            for name, array in zip(names, arrays, strict=True)
        ]

    renamed = [tensor._replace(name=name) for name, tensor in tensors.items()]
    return Source(renamed, load, source.outline and outline.under(source.outline, prefix))
