"""Hugging Face checkpoints, from a folder or by their name on the Hub."""

import functools
import os
import pathlib
from typing import Any

import huggingface_hub
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.interop.hf import read_json
from jdelta.interop.tensor_files import Tensors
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

    def tensors(self) -> Tensors:
        return hf.read(self._fetch("model*.safetensors"))

    def params(self, dtype: DTypeLike, mesh: Mesh, *, stacked: bool) -> Params:
        tensors = self.tensors()
        layout.check_shapes(tensors.shapes, layout.hf_shapes(self.config), self.name)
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
