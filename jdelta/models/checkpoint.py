"""A decoder's Hugging Face checkpoint."""

import contextlib
import copy
import functools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta import notices
from jdelta.backends import words
from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.interop.hf import read_json
from jdelta.models import layout, stop_tokens
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.models.folder import ModelFolder
from jdelta.notices import logger
from jdelta.store import model_files

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TIED = "tie_word_embeddings"
_GENERATION = "generation_config.json"
_CONFIGS = ("config.json", _GENERATION)
_NO_SETTING = re.compile(r"_.*|.*_token_id|transformers_version|use_cache|output_.*")


def import_transformers() -> Any:
    """It takes seconds, so it is put off until it is needed."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is absent.
    import transformers

    return transformers


def is_copy(tensor: Any, original: Any) -> bool:
    """Whether a tensor has the original's bits, once it has its dtype. Either may be None."""
    if tensor is None or original is None:
        return False
    original = np.asarray(original)
    cast = np.asarray(tensor).astype(original.dtype, copy=False)
    return np.array_equal(words.on_host(cast), words.on_host(original))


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
            logger.warning("%s is said to be tied, but has its own %s, which is used", model, HEAD)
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

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens, without the special ones. With no tokenizer it is empty."""
        return self.tokenizer.decode(ids, skip_special_tokens=True) if self.has_tokenizer else ""

    def chat_template(self, has_tools: bool = False) -> str:
        """The chat template's text, or among named ones the one for a chat with or without tools.

        It is empty if there is none.
        """
        named = self.tokenizer.chat_template
        if isinstance(named, dict):
            name = "tool_use" if has_tools and "tool_use" in named else "default"
            return named.get(name, "")
        # Processors save it in this file, which no tokenizer reads.
        path = self.folder / "chat_template.json"
        return named or (read_json(path).get("chat_template", "") if path.exists() else "")

    @property
    def has_tokenizer(self) -> bool:
        return self._has_other_tokenizer or has_tokenizer(self.folder)

    @functools.cached_property
    def eos_ids(self) -> frozenset[int]:
        """The ids that end a turn, by the generation config, the tokenizer and its templates."""
        generation = self._generation_config()
        if unused := [key for key in generation if not _NO_SETTING.fullmatch(key)]:
            logger.info("sampling ignores %s in generation_config.json", notices.listing(unused))
        found = stop_tokens.declared(self.hf_config, generation)
        if self.has_tokenizer:
            templates = {self.chat_template(has_tools) for has_tools in (False, True)} - {""}
            found += stop_tokens.of_tokenizer(self.tokenizer, templates)
        return frozenset(found)

    @contextlib.contextmanager
    def files(self) -> Iterator[pathlib.Path]:
        """Yields a folder with the config and tokenizer files to publish and to save.

        They say truly whether the head is tied, and which tokens end a turn.
        """
        with tempfile.TemporaryDirectory() as folder:
            files = model_files.read(self.folder)
            if json.loads(files["config.json"]).get(_TIED) != self.hf_config.get(_TIED):
                files["config.json"] = json.dumps(self.hf_config, indent=2).encode()
            if generation := self._generation_config_with_stops():
                files[_GENERATION] = json.dumps(generation, indent=2).encode()
            for name, data in files.items():
                if name in _CONFIGS or not self._has_other_tokenizer:
                    pathlib.Path(folder, name).write_bytes(data)
            if self._has_other_tokenizer:
                self.tokenizer.save_pretrained(folder)
            yield pathlib.Path(folder)

    def _generation_config(self) -> dict[str, Any]:
        """Reads the generation config. With no such file, it is `config.json`'s token ids."""
        if (path := self.folder / _GENERATION).exists():
            return read_json(path)
        return {key: x for key, x in self.hf_config.items() if key.endswith("_token_id")}

    def _generation_config_with_stops(self) -> dict[str, Any] | None:
        """A generation config that has all of `eos_ids`, or None if the model's own does."""
        generation = self._generation_config()
        own = stop_tokens.declared({}, generation)
        if not (missing := sorted(self.eos_ids.difference(own))):
            return None
        # With that mark, Transformers would make the generation config anew from `config.json`.
        generation.pop("_from_model_config", None)
        return generation | {"eos_token_id": own + missing}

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
            headers.pop(HEAD, None)  # It is only a copy.
        layout.check_tensors(headers, layout.hf_shapes(self.config), self.name)
        return tensors

    @functools.cached_property
    def _has_own_head(self) -> bool:
        tensors = self.tensors()
        has_both = HEAD in tensors and EMBEDDINGS in tensors
        return has_both and not is_copy(tensors[HEAD], tensors[EMBEDDINGS])
