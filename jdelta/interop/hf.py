"""Hugging Face folders."""

import collections
import json
import pathlib
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor
from jdelta.interop import groups, tensor_files
from jdelta.interop.locations import Location
from jdelta.interop.tensor_files import SafetensorsFiles
from jdelta.notices import logger
from jdelta.store import model_files

SHARD_BYTES = 5 * 10**9
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WEIGHTS = ("safetensors", "bin", "pt", "pth", "gguf", "msgpack")
HOW_TO_CONVERT = (
    'convert it by running, in that folder: python -c "import torch, safetensors.torch as s; '
    "t = torch.load('pytorch_model.bin', map_location='cpu', weights_only=True); "
    "s.save_file({k: x.contiguous().clone() for k, x in t.items()}, 'model.safetensors')\""
)


def is_model(folder: Location) -> bool:
    return any((folder / name).exists() for name in (_SINGLE, _INDEX))


def weight_files(folder: Location) -> list[str]:
    """Returns the names of the files that hold a model's weights, whether or not they are there."""
    if not (folder / _INDEX).exists():
        return [_SINGLE]
    shards = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    if not (shards or (folder / _SINGLE).exists()):
        raise UsageError(f"{folder / _INDEX} has no weight_map, so it names no shards")
    if not (folder / _SINGLE).exists() or _SINGLE in shards:
        return shards
    if any((folder / name).exists() for name in shards):
        raise UsageError(
            f"{folder} has two sets of weights, {_SINGLE} and the shards that {_INDEX} lists; "
            "remove the one that is out of date"
        )
    return [_SINGLE]


def read(folder: Location) -> SafetensorsFiles:
    """Opens a model's weights. Any others in its folder are named in a warning."""
    if not is_model(folder):
        raise UsageError(f"{folder} {lack_of_weights(folder)}")
    if (folder / ADAPTER_CONFIG).exists():
        raise UsageError(
            f"{folder} has both a model and an adapter, which may or may not have been merged into "
            f"it. If it has been, remove {ADAPTER_CONFIG}; if not, give each a folder of its own"
        )
    names = weight_files(folder)
    tensors = SafetensorsFiles(*(folder / name for name in names))
    present = _names(folder, "model-*-of-*.safetensors")
    unread = [name for name in present if name not in map(posixpath.normpath, names)]
    if (folder / _INDEX).exists():
        listed = read_json(folder / _INDEX).get("weight_map", {})
        if sorted(set(listed.values())) != names:
            unread.append(_INDEX)
        elif missing := [name for name in listed if name not in tensors]:
            raise UsageError(f"the shards in {folder} lack {notices.listing(missing)}")
    if unread:
        logger.warning("in %s, jdelta leaves out %s", folder, notices.listing(unread))
    model_files.name_others(folder, used=frozenset(names))
    return tensors


def lack_of_weights(folder: Location) -> str:
    """Returns the end of a sentence that says what a folder holds in place of a model."""
    if (folder / ADAPTER_CONFIG).exists():
        return (
            "holds only an adapter; merge it into its base, as with save_model(merge=True) or "
            "PEFT's merge_and_unload"
        )
    others = [name for suffix in _WEIGHTS for name in _names(folder, f"*.{suffix}")]
    lack = f"has no {_SINGLE} or index" + (f", only {notices.listing(others)}" if others else "")
    return f"{lack}; {HOW_TO_CONVERT}" if "pytorch_model.bin" in others else lack


def write(
    folder: pathlib.Path,
    tensors: Sequence[Tensor],
    arrays: Iterator[np.ndarray],
) -> None:
    """Writes `model.safetensors`, or shards of up to `SHARD_BYTES` and their index."""
    shards = list(groups.by_size(tensors, SHARD_BYTES)) or [[]]
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else _SINGLE
        tensor_files.write(folder / name, shard, arrays, {"format": "pt"})
        homes |= {tensor.name: name for tensor in shard}
    if shards[1:]:
        index = {"metadata": {"total_size": sum(t.nbytes for t in tensors)}, "weight_map": homes}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def write_adapter(
    folder: pathlib.Path, tensors: Sequence[Tensor], arrays: Iterator[np.ndarray], config: object
) -> None:
    """Writes an adapter's weights and config, as PEFT does."""
    tensor_files.write(folder / ADAPTER_WEIGHTS, tensors, arrays, {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def read_json(path: Location) -> dict[str, Any]:
    try:
        parsed = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(parsed, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return parsed


def add_files(folder: pathlib.Path, files: Mapping[str, bytes], tensors: Sequence[Tensor]) -> None:
    """Writes a model's other files, with the config's dtype made that of most of `tensors`.

    Loaders cast to the config's dtype. That of a quantised model is left as it is.
    """
    for name, data in files.items():
        (folder / name).write_bytes(data)
    if not (path := folder / "config.json").exists():
        return
    try:
        config = read_json(path)
    except UsageError:
        logger.warning("the stream's config.json is not a JSON object, and is written as it is")
        return
    sizes = collections.Counter[str]()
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


def _names(folder: Location, pattern: str) -> list[str]:
    return sorted(path.name for path in folder.glob(pattern))
