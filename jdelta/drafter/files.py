"""Drafter folders, in the layout that SGLang and vLLM load.

`EagleConfig` has the `config.json` and the tensors' names. EAGLE-3 keeps its draft vocabulary in
tensors `d2t` and `t2d`. The first EAGLE keeps it in `jdelta.json`, or else drafts from all tokens.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jdelta import notices
from jdelta.drafter.eagle import Eagle, EagleConfig, ServingEngine
from jdelta.errors import FormatError, UsageError
from jdelta.interop.hf import read_json
from jdelta.interop.tensor_files import SafetensorsFiles
from jdelta.models import checks, spec
from jdelta.models.config import ModelConfig
from jdelta.models.huggingface import HFCheckpoint, ModelFolder
from jdelta.notices import logger

_METADATA = "jdelta.json"
_EAGLE1_FORMAT = 1
_EAGLE3_FORMAT = 2
_POLICY_TABLES = ("embed_tokens.weight", "lm_head.weight")


def save(
    drafter: Eagle,
    hf_config: Mapping[str, Any],
    folder: str | os.PathLike[str],
    engine: ServingEngine | None = None,
) -> None:
    """Writes a new folder, whole or not at all. For an `engine` the weights are bf16."""
    folder, config = check_free(folder), drafter.config
    dtype = jnp.bfloat16 if engine else np.float32
    tensors = {name: np.array(x, dtype, order="C") for name, x in _weights(drafter, engine)}
    vocab = np.asarray(drafter.vocab, np.int64)
    metadata: dict[str, Any] = {"format": _EAGLE1_FORMAT, "vocab": vocab.tolist()}
    if config.is_eagle3:
        metadata = {"format": _EAGLE3_FORMAT}
        tensors["d2t"] = vocab - np.arange(len(vocab))
        tensors["t2d"] = np.isin(np.arange(config.layer_config.vocab_size), vocab)
        if engine and np.array_equal(vocab, np.arange(config.layer_config.vocab_size)):
            del tensors["d2t"], tensors["t2d"]  # vLLM then has no place for them.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        new = pathlib.Path(scratch, "drafter")
        new.mkdir()
        safetensors.numpy.save_file(tensors, new / "model.safetensors", {"format": "pt"})
        (new / "config.json").write_text(json.dumps(config.to_hf(hf_config, engine), indent=2))
        (new / _METADATA).write_text(json.dumps(metadata))
        shutil.copymode(new / _METADATA, new / "model.safetensors")
        new.replace(folder)


def load(
    name: str | os.PathLike[str], policy: ModelConfig | None = None
) -> tuple[Eagle, dict[str, Any]]:
    """Returns a drafter and its `config.json`, checked against the policy that it is for."""
    if "/" not in str(name) and not os.path.isdir(str(name)):  # Nor can it be a name on the Hub.
        raise UsageError(
            f"there is no drafter {name!r}; give its folder, or 'auto', 'ngram', 'mtp', 'none', or "
            "in a run 'eagle'"
        )
    source = ModelFolder(name)
    metadata = _read_metadata(source.folder / _METADATA)
    try:
        config = EagleConfig.from_hf(source.hf_config)
    except UsageError as error:
        raise UsageError(f"in the drafter {name}, {error}") from None
    _check_fit(config, policy, source.name)
    stored = source.tensors()
    names = _plain_names(stored, config)
    fields, hidden_size = config.outer_fields(), config.layer_config.hidden_size
    if "fc.bias" in names and not config.is_eagle3:
        fields["fc_bias"] = spec.WeightSpec({"fc.bias": hidden_size})
    shapes = _shapes(config, fields)
    copies = [names.pop(x) for x in _POLICY_TABLES if x in names and x not in shapes]
    if copies:
        listed = notices.listing(copies)
        logger.info("the live model's own take the place of %s in %s", listed, name)
    if config.is_eagle3:
        names.pop("t2d", None)  # It follows from `d2t`.
        vocab = _mapped_vocab(stored[names.pop("d2t")] if "d2t" in names else None, config, name)
    else:
        vocab = _listed_vocab(metadata, config.layer_config.vocab_size, source.folder / _METADATA)
    headers = stored.headers
    checks.check_tensors(
        {ours: headers[theirs] for ours, theirs in names.items()}, shapes, str(name)
    )
    tensors = {tensor: stored[names[tensor]] for tensor in shapes}
    return Eagle(_fuse(config, fields, tensors), vocab, config), source.hf_config


def own_head_if_any(checkpoint: HFCheckpoint) -> Eagle | None:
    """Returns `own_head`, or None if the model has none that can be read."""
    if "mtp" in checkpoint.config.frozen_modules:
        with contextlib.suppress(UsageError):
            return own_head(checkpoint)
    return None


def own_head(checkpoint: HFCheckpoint) -> Eagle:
    """Reads a model's multi-token head, `mtp.*`, as a drafter. Of several layers it takes one."""
    policy, stored = checkpoint.config, checkpoint.tensors()
    names = {x.removeprefix("mtp."): x for x in stored if re.match(r"mtp\.(?!layers\.[1-9])", x)}
    if not (names and "mtp" in policy.frozen_modules):
        raise UsageError(
            f"{checkpoint.name} has no multi-token head like Qwen3.5's, in tensors named mtp.*; "
            "use the drafter 'ngram', or an EAGLE drafter"
        )
    config = EagleConfig.mtp(policy)
    # Its experts may be stored in another way than the model's.
    prefix, own = spec.layer_prefix(policy, 0), config.layer_prefix
    layer = spec.as_stored(config.layer_config, {x.replace(own, prefix) for x in names})
    as_stored = dataclasses.replace(
        config, layer_config=dataclasses.replace(layer, names=policy.names)
    )
    fields, headers = config.outer_fields(), stored.headers
    shapes = {f"mtp.{name}": shape for name, shape in _shapes(as_stored, fields).items()}
    checks.check_tensors({x: headers[x] for x in names.values()}, shapes, checkpoint.name)
    params = _fuse(as_stored, fields, {ours: stored[theirs] for ours, theirs in names.items()})
    return Eagle(params, np.arange(policy.vocab_size, dtype=np.int32), config)


def _shapes(
    config: EagleConfig, outer: Mapping[str, spec.WeightSpec]
) -> dict[str, tuple[int, ...]]:
    groups = [field.tensor_shapes("") for field in outer.values()]
    groups += [field.tensor_shapes(config.layer_prefix) for field in config.layer_fields().values()]
    return {name: shape for group in groups for name, shape in group.items()}


def _fuse(
    config: EagleConfig, outer: Mapping[str, spec.WeightSpec], tensors: Mapping[str, Any]
) -> dict[str, Any]:
    layer = {
        name: x.fuse(tensors, config.layer_prefix) for name, x in config.layer_fields().items()
    }
    return {name: field.fuse(tensors, "") for name, field in outer.items()} | {"layer": layer}


def check_free(folder: str | os.PathLike[str]) -> pathlib.Path:
    path = pathlib.Path(folder).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{folder} already exists; choose a new folder")
    return path


def _weights(drafter: Eagle, engine: ServingEngine | None) -> Iterator[tuple[str, np.ndarray]]:
    config, params = drafter.config, drafter.params
    for name, field in config.outer_fields().items():
        yield from field.split(np.asarray(params[name]), "")
    for name, field in config.layer_fields().items():
        yield from field.split(np.asarray(params["layer"][name]), config.layer_prefix)
    if config.is_eagle3:
        return
    bias = np.asarray(params.get("fc_bias", np.zeros(config.layer_config.hidden_size, np.float32)))
    if bias.any() and engine == "vllm":
        raise UsageError("this drafter has an fc.bias, which vLLM's EAGLE layer lacks; use SGLang")
    if bias.any() or engine == "sglang":  # SGLang leaves a missing bias random.
        yield "fc.bias", bias


def _check_fit(config: EagleConfig, policy: ModelConfig | None, name: str) -> None:
    layer = config.layer_config
    if layer.num_layers != 1:
        raise UsageError(f"{name} has {layer.num_layers} layers, so it is not an EAGLE drafter")
    hidden_size, vocab_size = layer.hidden_size, layer.vocab_size
    if policy and (hidden_size, vocab_size) != (policy.hidden_size, policy.vocab_size):
        raise UsageError(
            f"the drafter {name} is for a model of width {hidden_size} with {vocab_size} tokens, "
            f"and this one has width {policy.hidden_size} and {policy.vocab_size}"
        )
    if policy and not all(0 <= tap < policy.num_layers for tap in config.layers or ()):
        raise UsageError(
            f"the drafter {name} reads the inputs of layers {list(config.layers or ())}, and this "
            f"model has layers 0 to {policy.num_layers - 1}"
        )


def _plain_names(stored: SafetensorsFiles, config: EagleConfig) -> dict[str, str]:
    """Maps jdelta's names to the stored ones, which may add "model." or rename the layer."""
    names: dict[str, str] = {}
    for theirs in stored:
        bare = theirs.removeprefix("model.")
        ours = re.sub(r"^(midlayer|layers\.0)\.", config.layer_prefix, bare)
        if names.setdefault(ours, theirs) != theirs:
            raise UsageError(f"the drafter has both {names[ours]!r} and {theirs!r}; remove one")
    return names


def _read_metadata(path: pathlib.Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    metadata = read_json(path)
    if metadata.get("format") not in (_EAGLE1_FORMAT, _EAGLE3_FORMAT):
        raise FormatError(
            f"{path} has format {metadata.get('format')}, not {_EAGLE1_FORMAT} or "
            f"{_EAGLE3_FORMAT}: upgrade jdelta"
        )
    return metadata


def _listed_vocab(metadata: dict[str, Any] | None, size: int, path: pathlib.Path) -> np.ndarray:
    if metadata is None:
        return np.arange(size, dtype=np.int32)
    ids = metadata.get("vocab")
    if not (ids and isinstance(ids, list) and all(type(i) is int and 0 <= i < size for i in ids)):
        raise FormatError(f"the vocab in {path} is not a list of token ids below {size}")
    return np.array(ids, np.int32)


def _mapped_vocab(offsets: np.ndarray | None, config: EagleConfig, name: object) -> np.ndarray:
    """Returns EAGLE-3's token ids, from `d2t`: each draft id's offset to the policy's id."""
    size, ids = config.layer_config.vocab_size, np.arange(config.draft_vocab or 0)
    if offsets is None and len(ids) != size:
        raise UsageError(f"{name} drafts {len(ids)} of {size} tokens, and has no d2t to say which")
    if offsets is None:
        return ids.astype(np.int32)
    if offsets.dtype.kind in "iu" and offsets.shape == ids.shape:
        ids += offsets.astype(np.int64)
        if ids.min() >= 0 and ids.max() < size:
            return ids.astype(np.int32)
    raise UsageError(f"d2t in {name} is not {len(ids)} integer offsets to token ids below {size}")
