"""Hugging Face checkpoints, from a folder or by their name on the Hub."""

import functools
import json
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta.errors import UsageError
from jdelta.models import layout
from jdelta.models.config import Config
from jdelta.models.decoder import Params


class Checkpoint:
    """The weights are downloaded and read only when they are asked for."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        self.folder = self._fetch("*.json", "*.jinja", "*.txt", "*.model")
        self.hf_config = read_json(self.folder / "config.json")
        self.config = Config.from_hf(self.hf_config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is absent.
        import transformers

        if not self.has_tokenizer:
            raise UsageError(f"{self.name} has no tokenizer files, so prompts must be token ids")
        return transformers.AutoTokenizer.from_pretrained(self.folder)

    @property
    def has_tokenizer(self) -> bool:
        return any(self.folder.glob("tokenizer*"))

    @functools.cached_property
    def eos_ids(self) -> frozenset[int]:
        """Every id that the config, the generation config or the tokenizer says ends a turn."""
        generation = self.folder / "generation_config.json"
        configs = [self.hf_config, read_json(generation) if generation.exists() else {}]
        found = [config.get("eos_token_id") for config in configs]
        found += [self.tokenizer.eos_token_id] if self.has_tokenizer else []
        return frozenset(int(i) for ids in found if ids is not None for i in np.ravel(ids))

    def tensors(self) -> "Tensors":
        return Tensors(self._fetch("model*.safetensors"))

    def params(self, dtype: DTypeLike, mesh: Mesh, *, stacked: bool) -> Params:
        tensors = self.tensors()
        tensors.check(layout.hf_shapes(self.config))
        return layout.load(self.config, tensors, dtype, mesh, stacked=stacked)

    def _fetch(self, *patterns: str) -> pathlib.Path:
        if (folder := pathlib.Path(self.name).expanduser()).is_dir():
            return folder
        try:
            found = huggingface_hub.snapshot_download(self.name, allow_patterns=list(patterns))
        except Exception as error:  # The Hub's client has no common base for its errors.
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"{self.name} is not a folder, and downloading it failed: {reason}"
            ) from error
        return pathlib.Path(str(found))


class Tensors(Mapping[str, np.ndarray]):
    """The tensors in a folder's `model.safetensors`, or in its shards, read on demand."""

    def __init__(self, folder: pathlib.Path) -> None:
        index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
        if index.exists() and not (folder / "model.safetensors").exists():
            names = set(read_json(index).get("weight_map", {}).values())
        self._folder = folder
        self._files: dict[str, Any] = {}
        for name in names:
            try:
                file: Any = safetensors.safe_open(folder / name, "numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise UsageError(f"cannot read {folder / name}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        found = {name: file.get_slice(name).get_shape() for name, file in self._files.items()}
        layout.check_shapes(found, shapes, str(self._folder))

    def __getitem__(self, name: str) -> np.ndarray:
        return self._files[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return found
