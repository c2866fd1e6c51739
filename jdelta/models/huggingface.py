"""A model's Hugging Face checkpoint: its config, tokenizer, stop tokens and weights."""

import contextlib
import copy
import functools
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import huggingface_hub
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta import notices
from jdelta.backends import words
from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.interop.hf import read_json
from jdelta.interop.tensor_files import SafetensorsFiles
from jdelta.models import checks, registry, sharding, spec
from jdelta.models.spec import Params
from jdelta.notices import logger
from jdelta.store import model_files

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"  # See `spec.hf_name`.
_TIED = "tie_word_embeddings"
_EOS = "eos_token_id"
_GENERATION = "generation_config.json"
_CONFIGS = ("config.json", _GENERATION)
_NO_SETTING = re.compile(r"_.*|.*_token_id|transformers_version|use_cache|output_.*")
# A chat that shows how a template ends a turn.
_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": "probe answer"}


class ModelFolder:
    """A model's or drafter's folder, here or on the Hub. Weights are downloaded on demand."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = pathlib.Path(self.name).expanduser()
        self._commit: str | None = None  # On the Hub, so that all files are of one.
        if not self.folder.is_dir():
            self.folder = self._download(revision, ["*.json", "*.jinja", "*.txt", "*.model"])
            self._commit = self.folder.name
        elif revision is not None:
            raise UsageError(f"{self.name} is a folder, so it has no revision {revision!r}")
        if not (self.folder / "config.json").exists() and not hf.is_model(self.folder):
            raise UsageError(f"{self.name} {hf.lack_of_weights(self.folder)}")
        for name in model_files.QUANTIZATION:
            if (self.folder / name).exists():
                raise UsageError(f"{self.name} is quantised, which is not supported: it has {name}")
        self.hf_config = hf.read_json(self.folder / "config.json")

    @property
    def origin(self) -> tuple[str, str | None]:
        """A name and a revision that find this model again, from any working folder."""
        return (self.name, self._commit) if self._commit else (str(self.folder.absolute()), None)

    def tensors(self) -> SafetensorsFiles:
        """Returns the stored tensors, which are read when they are looked up."""
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> SafetensorsFiles:
        if self._commit:
            self._download(self._commit, ["model.safetensors", *hf.weight_files(self.folder)])
        if self._commit and not hf.is_model(self.folder):
            raise UsageError(
                f"{self.name} has no safetensors on the Hub. If it has a pytorch_model.bin, "
                f"download it to a folder, and {hf.HOW_TO_CONVERT}"
            )
        return hf.read(self.folder)

    def _download(self, revision: str | None, patterns: list[str]) -> pathlib.Path:
        try:
            snapshot = huggingface_hub.snapshot_download(
                self.name, revision=self._commit or self._served(revision), allow_patterns=patterns
            )
        except Exception as error:  # The Hub's client has no common base for its errors.
            advice = " ".join(str(error).split())
            raise UsageError(
                f"{self.name} is not a folder, and downloading it failed: {advice}"
            ) from error
        return pathlib.Path(str(snapshot))

    def _served(self, revision: str | None) -> str | None:
        """Finds the commit whose config is served. A mirror's index may name one that it lacks."""
        try:
            config = huggingface_hub.hf_hub_download(self.name, "config.json", revision=revision)
        except huggingface_hub.errors.EntryNotFoundError:
            return revision
        return pathlib.Path(config).parent.name


def import_transformers() -> Any:
    """Imports Transformers, which takes seconds and so is put off until it is needed."""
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


class HFCheckpoint(ModelFolder):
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
        self.config = registry.read_config(self.hf_config)
        self._has_other_tokenizer = False
        is_at_hand = all((self.folder / name).exists() for name in hf.weight_files(self.folder))
        if self.config.tied and (is_at_hand or not lazy) and self._has_own_head:
            head = spec.hf_name(self.config, HEAD)
            logger.warning("%s is said to be tied, but has its own %s, which is used", model, head)
            self.hf_config[_TIED] = False
            self.config = registry.read_config(self.hf_config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise UsageError(f"{self.name} has no tokenizer files, so prompts must be token ids")
        return load_tokenizer(self.folder)

    def use_tokenizer(self, tokenizer: Any) -> None:
        """Replaces the model's tokenizer: for prompts, for the end of a turn, and in `files`."""
        self.tokenizer = tokenizer
        self._has_other_tokenizer = True

    def with_private_tokenizer(self) -> Self:
        """Returns a copy for another thread, as a tokenizer's calls all share its truncation."""
        twin = copy.copy(self)
        if self.has_tokenizer:
            twin.tokenizer = copy.deepcopy(self.tokenizer)
        return twin

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some tokens, without special ones. With no tokenizer it is empty."""
        return self.tokenizer.decode(ids, skip_special_tokens=True) if self.has_tokenizer else ""

    def chat_template(self, has_tools: bool = False) -> str:
        """Returns the chat template's text. Among named templates, `has_tools` chooses.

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
        unused = [key for key in generation if not _NO_SETTING.fullmatch(key)]
        if unused:
            logger.info("sampling ignores %s in generation_config.json", notices.listing(unused))
        ids = _declared_eos(registry.text_config(self.hf_config), generation)
        if self.has_tokenizer:
            templates = {self.chat_template(has_tools) for has_tools in (False, True)} - {""}
            ids += _tokenizer_eos(self.tokenizer, templates)
        return frozenset(ids)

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
        if (self.folder / _GENERATION).exists():
            return read_json(self.folder / _GENERATION)
        text = registry.text_config(self.hf_config)
        return {key: x for key, x in text.items() if key.endswith("_token_id")}

    def _generation_config_with_stops(self) -> dict[str, Any] | None:
        """Returns a generation config with all of `eos_ids`, or None if the model's has them."""
        generation = self._generation_config()
        own = _declared_eos({}, generation)
        missing = sorted(self.eos_ids.difference(own))
        if not missing:
            return None
        # With that mark, Transformers would make the generation config anew from `config.json`.
        generation.pop("_from_model_config", None)
        return generation | {_EOS: own + missing}

    def params(self, dtype: DTypeLike, mesh: Mesh, *, stacked: bool) -> Params:
        return sharding.load_params(self.config, self.weights, dtype, mesh, stacked=stacked)

    def layer(self, index: int) -> Params:
        """Returns one layer's params on the host, but for any experts'."""
        fields = spec.layer_weights(self.config.of_kind(self.config.kinds[index]))
        prefix = spec.layer_prefix(self.config, index)
        return {name: x.fuse(self.weights, prefix) for name, x in fields.items() if not x.experts}

    @functools.cached_property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The text model's tensors by the names in `spec.hf_shapes`, checked against the config."""
        tensors = self.tensors()
        stored = spec.as_stored(self.config, tensors)
        headers = spec.without_frozen(self.config, tensors.headers)
        if self.config.tied and not self._has_own_head:
            headers.pop(spec.hf_name(stored, HEAD), None)  # It is only a copy.
        checks.check_tensors(headers, spec.hf_shapes(stored), self.name)
        if spec.hf_shapes(stored) == spec.hf_shapes(self.config):
            return tensors
        return spec.to_hf(self.config, spec.from_hf(stored, tensors, stacked=False))

    def frozen_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Reads the tensors of the config's `frozen_modules`, one at a time."""
        tensors = self.tensors()
        return ((name, tensors[name]) for name in tensors if spec.is_frozen(self.config, name))

    @functools.cached_property
    def _has_own_head(self) -> bool:
        tensors = self.tensors()
        stored = spec.as_stored(self.config, tensors)
        head, embeddings = (spec.hf_name(stored, name) for name in (HEAD, EMBEDDINGS))
        has_both = head in tensors and embeddings in tensors
        return has_both and not is_copy(tensors[head], tensors[embeddings])


def _declared_eos(config: Mapping[str, Any], generation_config: Mapping[str, Any]) -> list[int]:
    """Returns the generation config's EOS ids, or if it has none, those of `config.json`.

    A fine-tuned model's `config.json` often keeps an id that is no longer an EOS.
    """
    given = generation_config.get(_EOS)
    ids = config.get(_EOS) if given is None else given
    listed = [] if ids is None else np.ravel(ids).tolist()
    if not all(type(token) is int for token in listed):
        raise UsageError(f"the model's {_EOS} must be token ids, not {ids!r:.80}")
    return listed


def _tokenizer_eos(tokenizer: Any, templates: Iterable[str]) -> list[int]:
    """Returns the tokenizer's EOS, and the token with which each chat template ends a turn."""
    ids = [tokenizer.eos_token_id, *(_end_of_turn(tokenizer, text) for text in templates)]
    return [token for token in ids if token is not None]


def _end_of_turn(tokenizer: Any, template: str) -> int | None:
    """Finds the added token that closes an assistant's last message, if there is one."""

    def render(*chat: Mapping[str, str], opens_turn: bool = False) -> str:
        return tokenizer.apply_chat_template(
            list(chat), chat_template=template, add_generation_prompt=opens_turn, tokenize=False
        )

    try:
        _, answer, ending = render(_QUESTION, _ANSWER).rpartition(_ANSWER["content"])
        always_opens_turn = render(_QUESTION) == render(_QUESTION, opens_turn=True)
    except Exception:  # A template may raise anything. The first chat that meets it says what.
        return None
    ids = tokenizer.encode(ending if answer else "", add_special_tokens=False)
    ids = [token for token in ids if tokenizer.decode([token]).strip()]
    if always_opens_turn:  # What follows the first token is the next turn's header.
        ids = ids[:1]
    elif len(ids) > 1 and ids[-1] == tokenizer.eos_token_id:  # It ends the text, as in Phi-3.
        ids.pop()
    return ids[-1] if ids and ids[-1] in tokenizer.added_tokens_decoder else None
