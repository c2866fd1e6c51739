"""A decoder's Hugging Face checkpoint."""

import contextlib
import copy
import functools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta import notices
from jdelta.backends import words
from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.interop.hf import read_json
from jdelta.models import layout
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.models.folder import ModelFolder
from jdelta.notices import logger
from jdelta.store import model_files

_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TIED = "tie_word_embeddings"
_CONFIGS = ("config.json", "generation_config.json")
_NO_SETTING = re.compile(r"_.*|.*_token_id|transformers_version|use_cache|output_.*")


def import_transformers() -> Any:
    """It takes seconds, so it is put off until it is needed."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is absent.
    import transformers

    return transformers


def has_tokenizer(folder: pathlib.Path) -> bool:
    return any(folder.glob("tokenizer*"))


def load_tokenizer(folder: pathlib.Path) -> Any:
    transformers = import_transformers()
    # Some versions rebuild a tokenizer from the class that its config names. For a byte-level
    # one that is labelled as Llama's, that drops every space. So its file is taken as it is.
    path = folder / "tokenizer.json"
    decoder = (read_json(path).get("decoder") or {}) if path.exists() else {}
    if decoder.get("type") == "ByteLevel":
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


class Checkpoint(ModelFolder):
    """A model's config, tokenizer and weights.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        revision: A branch, tag or commit on the Hub.
        lazy: Download the weights only if they are asked for.
    """

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, *, lazy: bool = False
    ) -> None:
        super().__init__(model, revision)
        self.config = Config.from_hf(self.hf_config)
        self._has_other_tokenizer = False
        is_at_hand = all((self.folder / name).exists() for name in hf.weight_files(self.folder))
        if self.config.tied and (is_at_hand or not lazy) and self._has_own_head:
            logger.warning("%s is said to be tied, but has its own %s, which is used", model, _HEAD)
            self.hf_config[_TIED] = False
            self.config = Config.from_hf(self.hf_config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise UsageError(f"{self.name} has no tokenizer files, so prompts must be token ids")
        return load_tokenizer(self.folder)

    def use_tokenizer(self, tokenizer: Any) -> None:
        """In place of its own, for prompts, for the end of a turn, and among its `files`."""
        self.tokenizer = tokenizer
        self._has_other_tokenizer = True

    def with_private_tokenizer(self) -> Self:
        """For another thread. Each call of a tokenizer sets its truncation for all callers."""
        twin = copy.copy(self)
        if self.has_tokenizer:
            twin.tokenizer = copy.deepcopy(self.tokenizer)
        return twin

    @property
    def chat_template(self) -> str:
        """Empty if there is none. A tokenizer does not read the file that processors save it in."""
        if self.tokenizer.chat_template:
            return self.tokenizer.get_chat_template()
        path = self.folder / "chat_template.json"
        return read_json(path).get("chat_template", "") if path.exists() else ""

    @property
    def has_tokenizer(self) -> bool:
        return self._has_other_tokenizer or has_tokenizer(self.folder)

    @functools.cached_property
    def eos_ids(self) -> frozenset[int]:
        """Every id that the config, the generation config or the tokenizer says ends a turn."""
        generation = self.folder / "generation_config.json"
        configs = [self.hf_config, read_json(generation) if generation.exists() else {}]
        if unused := [key for key in configs[1] if not _NO_SETTING.fullmatch(key)]:
            logger.info("sampling ignores %s in generation_config.json", notices.listing(unused))
        found = [config.get("eos_token_id") for config in configs]
        found += [self.tokenizer.eos_token_id] if self.has_tokenizer else []
        return frozenset(int(i) for ids in found if ids is not None for i in np.ravel(ids))

    @contextlib.contextmanager
    def files(self) -> Iterator[pathlib.Path]:
        """Yields a folder with the files to publish, whose config says truly whether it is tied."""
        with tempfile.TemporaryDirectory() as folder:
            files = model_files.read(self.folder)
            if json.loads(files["config.json"]).get(_TIED) != self.hf_config.get(_TIED):
                files["config.json"] = json.dumps(self.hf_config, indent=2).encode()
            for name, data in files.items():
                if name in _CONFIGS or not self._has_other_tokenizer:
                    pathlib.Path(folder, name).write_bytes(data)
            if self._has_other_tokenizer:
                self.tokenizer.save_pretrained(folder)
            yield pathlib.Path(folder)

    def params(self, dtype: DTypeLike, mesh: Mesh, *, stacked: bool) -> Params:
        return layout.load(self.config, self.weights, dtype, mesh, stacked=stacked)

    def layer(self, index: int) -> Params:
        """One layer's params, on the host."""
        fields, prefix = layout.layer_fields(self.config), layout.layer_prefix(index)
        return {name: field.fuse(self.weights, prefix) for name, field in fields.items()}

    @functools.cached_property
    def weights(self) -> Mapping[str, np.ndarray]:
        """By their Hugging Face names, and checked against the config."""
        tensors = self.tensors()
        headers = tensors.headers
        if self.config.tied and not self._has_own_head:
            headers.pop(_HEAD, None)  # It is only a copy.
        layout.check_tensors(headers, layout.hf_shapes(self.config), self.name)
        return tensors

    @functools.cached_property
    def _has_own_head(self) -> bool:
        tensors = self.tensors()
        if _HEAD not in tensors or _EMBEDDINGS not in tensors:
            return False
        embeddings = tensors[_EMBEDDINGS]
        head = tensors[_HEAD].astype(embeddings.dtype, copy=False)
        return not np.array_equal(words.on_host(head), words.on_host(embeddings))
