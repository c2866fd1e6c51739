"""Hugging Face folders."""

import collections
import json
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor
from jdelta.interop import groups, tensor_files
from jdelta.interop.tensor_files import Tensors

SHARD_BYTES = 5 * 10**9
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_model(folder: pathlib.Path) -> bool:
    return any((folder / name).exists() for name in (_SINGLE, _INDEX))


def read(folder: pathlib.Path) -> Tensors:
    names = {_SINGLE}
    if (folder / _INDEX).exists() and not (folder / _SINGLE).exists():
        names = set(read_json(folder / _INDEX).get("weight_map", {}).values())
    return Tensors(*(folder / name for name in sorted(names)))


def write(
    folder: pathlib.Path,
    tensors: Sequence[Tensor],
    arrays: Iterator[np.ndarray],
) -> None:
    shards = list(groups.by_size(tensors, SHARD_BYTES)) or [[]]
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else _SINGLE
        tensor_files.write(folder / name, shard, arrays, {"format": "pt"})
        homes |= {tensor.name: name for tensor in shard}
    if shards[1:]:
        index = {"metadata": {"total_size": sum(t.nbytes for t in tensors)}, "weight_map": homes}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return found


def add_files(folder: pathlib.Path, files: Mapping[str, bytes], tensors: Sequence[Tensor]) -> None:
    """Loaders cast to the config's dtype, so that is made the dtype of `tensors`."""
    for name, data in files.items():
        (folder / name).write_bytes(data)
    if not (path := folder / "config.json").exists():
        return
    config, sizes = read_json(path), collections.Counter[str]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    dtype = max(sizes, key=sizes.__getitem__, default="")
    stated = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key, dtype) != dtype}
    if (
        stated
        and dtype in ("bfloat16", "float16", "float32")
        and "quantization_config" not in config
    ):
        path.write_text(json.dumps(config | stated, indent=2))
