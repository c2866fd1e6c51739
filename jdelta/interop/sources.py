"""Weights from whatever kind of checkpoint a path or a bucket holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jdelta.errors import UsageError
from jdelta.format import fp8, outline, quantized
from jdelta.format.fp8_checkpoint import Recipe
from jdelta.format.tensor import Tensor, dtype_name
from jdelta.interop import groups, hf, orbax_files, trl
from jdelta.interop.groups import Source
from jdelta.interop.locations import Location
from jdelta.interop.tensor_files import SafetensorsFiles
from jdelta.layout import equivalents
from jdelta.store import pins


def read(path: Location) -> Source:
    """Opens a safetensors file, a Hugging Face folder or an Orbax item, plain or of deltas."""
    if path.is_file():
        if path.name.endswith(".json"):
            raise UsageError(f"{path} holds no weights; give the folder that it is in")
        file = SafetensorsFiles(path)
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
    """Returns the source with each tensor in its form in `tensors`, if that is equivalent."""
    return source.in_forms(equivalents.match(source.tensors, tensors))


def narrow(source: Source, select: str | None, dtype: np.dtype | None) -> Source:
    """Returns the tensors under the name `select`, less that prefix, floats cast to `dtype`."""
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
        return [_cast(array, tensors[name]) for name, array in zip(names, arrays, strict=True)]

    renamed = [tensor._replace(name=name) for name, tensor in tensors.items()]
    return Source(renamed, load, source.outline and outline.under(source.outline, prefix))


def quantize(source: Source, recipe: Recipe) -> Source:
    """Returns the fp8 checkpoint of a source. Each weight is quantised as it is read."""
    origins = {stored: tensor for tensor in source.tensors for stored in recipe.stored(tensor)}
    by_name = {stored.name: tensor for stored, tensor in origins.items()}
    waiting: dict[str, np.ndarray] = {}  # Scales, which may be asked for after their codes.

    def load(names: Sequence[str]) -> list[Any]:
        arrays = {name: waiting.pop(name) for name in names if name in waiting}
        for group in groups.of({by_name[name] for name in names if name not in arrays}):
            for tensor, array in source.load_group(group).items():
                arrays[tensor.name] = _cast(array, recipe.cast(tensor))
                if scale := recipe.scales.get(tensor.name):
                    arrays[tensor.name], scales = fp8.quantize(arrays[tensor.name])
                    (arrays if scale.name in names else waiting)[scale.name] = scales
        return [arrays[name] for name in names]

    return Source(list(origins), load)


def _cast(array: Any, tensor: Tensor) -> Any:
    return array if dtype_name(array.dtype) == tensor.dtype else array.astype(tensor.dtype)
