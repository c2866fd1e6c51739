"""Drafter folders, in the layout that SGLang and vLLM load.

`config.json` is the policy's with one layer, and `model.safetensors` has `fc.weight` and
`layers.0.*`. `jdelta.json` adds the draft vocabulary; a folder without it drafts from all tokens.
"""

import json
import os
import pathlib
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jdelta.drafter import eagle
from jdelta.drafter.eagle import Eagle
from jdelta.errors import FormatError, UsageError
from jdelta.interop.hf import read_json
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.config import Config

FORMAT_VERSION = 1
Engine = Literal["sglang", "vllm"]

_LAYER = "layers.0."
_OURS = "jdelta.json"


def save(
    drafter: Eagle,
    hf_config: Mapping[str, Any],
    folder: str | os.PathLike[str],
    engine: Engine | None = None,
) -> None:
    """Writes a new folder, whole or not at all. For an `engine` the weights are bf16."""
    folder, params = check_free(folder), drafter.params
    tensors = {"fc.weight": params["fc"]}
    for name, field in eagle.fields(drafter.config).items():
        tensors |= field.split(np.asarray(params["layer"][name]), _LAYER)
    bias = np.asarray(params.get("fc_bias", np.zeros(drafter.config.width, np.float32)))
    if bias.any() and engine == "vllm":
        raise UsageError("this drafter has an fc.bias, which vLLM's EAGLE layer lacks")
    if bias.any() or engine == "sglang":  # SGLang leaves a missing bias random.
        tensors["fc.bias"] = bias
    dtype = jnp.bfloat16 if engine else np.float32
    ours = {"format": FORMAT_VERSION, "vocab": np.asarray(drafter.vocab).tolist()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (new := pathlib.Path(scratch, "drafter")).mkdir()
        arrays = {name: np.array(x, dtype, order="C") for name, x in tensors.items()}
        safetensors.numpy.save_file(arrays, new / "model.safetensors", {"format": "pt"})
        (new / "config.json").write_text(json.dumps(hf_config_for(drafter, hf_config), indent=2))
        (new / _OURS).write_text(json.dumps(ours))
        shutil.copymode(new / _OURS, new / "model.safetensors")
        new.replace(folder)


def hf_config_for(drafter: Eagle, policy: Mapping[str, Any]) -> dict[str, Any]:
    """A drafter's `config.json`, from its policy's."""
    family = "Qwen2" if policy["model_type"] == "qwen2" else "Llama"
    return {key: value for key, value in policy.items() if key != "layer_types"} | {
        "architectures": [f"{family}ForCausalLMEagle"],
        "model_type": family.lower(),
        "num_hidden_layers": 1,
        "head_dim": drafter.config.head_width,
    }


def load(
    name: str | os.PathLike[str], policy: Config | None = None
) -> tuple[Eagle, dict[str, Any]]:
    """A drafter and its `config.json`, checked against the policy that it will draft for."""
    checkpoint = Checkpoint(name)
    config, folder = checkpoint.config, checkpoint.folder
    if config.layers != 1:
        raise UsageError(f"{name} has {config.layers} layers, so it is not an EAGLE drafter")
    if policy and (config.width, config.vocab) != (policy.width, policy.vocab):
        raise UsageError(
            f"the drafter {name} is for a model of width {config.width} with {config.vocab} "
            f"tokens, and this one has width {policy.width} and {policy.vocab}"
        )
    tensors, fields = checkpoint.tensors(), eagle.fields(config)
    shapes = {_LAYER + n: field.source_shape(n) for field in fields.values() for n in field.sources}
    bias = {"fc.bias": (config.width,)} if "fc.bias" in tensors else {}
    shapes |= bias | {"fc.weight": (config.width, 2 * config.width)}
    layout.check_tensors(tensors.headers, shapes, str(name))
    layer = {key: field.fuse(tensors, _LAYER) for key, field in fields.items()}
    params = {"fc": tensors["fc.weight"], "layer": layer} | (
        {"fc_bias": tensors["fc.bias"]} if bias else {}
    )
    return Eagle(
        params, jnp.asarray(_vocab(folder / _OURS, config.vocab)), config
    ), checkpoint.hf_config


def check_free(folder: str | os.PathLike[str]) -> pathlib.Path:
    path = pathlib.Path(folder).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{folder} already exists; choose a new folder")
    return path


def _vocab(path: pathlib.Path, size: int) -> np.ndarray:
    if not path.exists():
        return np.arange(size, dtype=np.int32)
    ours = read_json(path)
    if ours.get("format") != FORMAT_VERSION:
        raise FormatError(
            f"{path} has format {ours.get('format')}, not {FORMAT_VERSION}: upgrade jdelta"
        )
    ids = ours.get("vocab")
    if (
        not isinstance(ids, list)
        or not ids
        or not all(type(i) is int and 0 <= i < size for i in ids)
    ):
        raise FormatError(f"the vocab in {path} is not a list of token ids below {size}")
    return np.array(ids, np.int32)
