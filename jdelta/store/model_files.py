"""A model's config and tokenizer files, which travel with a stream as one object."""

import itertools
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Protocol

from jdelta import notices, threads
from jdelta.errors import UsageError
from jdelta.format.fp8_checkpoint import Recipe
from jdelta.format.manifest import Commit
from jdelta.store.attachments import Attachment
from jdelta.store.stream import Stream

QUANTIZATION = ["hf_quant_config.json", "quant_config.json", "quantize_config.json"]
# Only these are stored or written, so no name from a stream becomes a path, and no code travels.
NAMES = (
    "added_tokens.json chat_template.jinja chat_template.json config.json generation_config.json "
    "merges.txt preprocessor_config.json processor_config.json special_tokens_map.json "
    "spiece.model tokenizer.json tokenizer.model tokenizer_config.json "
    "video_preprocessor_config.json vocab.json vocab.txt"
).split() + QUANTIZATION

_CONFIG = "config.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
_TOKENIZER_CONFIG = "tokenizer_config.json"

_WEIGHTS_OR_SETTINGS = frozenset(
    ".bin .ckpt .gguf .h5 .jinja .json .model .msgpack .npy .npz .onnx .pkl .pt .pth .py "
    ".safetensors .tiktoken .toml .yaml .yml".split()
)
# What the readers of weights account for, and a trainer's logs, which are no part of a model.
_NOT_OTHERS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|jdelta\.json"
    r"|\w+_results\.json|trainer_state\.json|training_args\.bin|" + _NAMED_TEMPLATES
)
_WARNINGS = notices.Once()  # Both the weights' reader and `collect` look at a folder.


class ReadablePath(Protocol):
    """The part of `pathlib.Path` that is needed here, which a name in a bucket has too."""

    @property
    def name(self) -> str: ...
    def __truediv__(self, name: str, /) -> "ReadablePath": ...
    def exists(self) -> bool: ...
    def is_file(self) -> bool: ...
    def is_dir(self) -> bool: ...
    def glob(self, pattern: str, /) -> Iterator["ReadablePath"]: ...
    def read_bytes(self) -> bytes: ...


def names_in(folder: ReadablePath) -> list[str]:
    return [name for name in NAMES if (folder / name).is_file()]


def read(folder: str | os.PathLike[str] | ReadablePath) -> dict[str, bytes]:
    """Reads a folder's `NAMES`. Any named chat templates join the tokenizer's config."""
    path = _as_path(folder)
    names = names_in(path)
    contents = threads.transfer(lambda name: (path / name).read_bytes(), names)
    files = dict(zip(names, contents, strict=True))
    templates = {
        file.name.removesuffix(".jinja"): file.read_bytes()
        for file in (path / _NAMED_TEMPLATES).glob("*.jinja")
    }
    return _with_templates(files, templates, str(folder)) if templates else files


def _with_templates(
    files: dict[str, bytes], templates: dict[str, bytes], folder: str
) -> dict[str, bytes]:
    """Puts all templates in `tokenizer_config.json`, where Transformers takes a list of them."""
    files = dict(files)
    if _TEMPLATE in files:  # It would overrule the list.
        templates = templates | {"default": files.pop(_TEMPLATE)}
    try:
        config = json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))
        config["chat_template"] = [
            {"name": name, "template": templates[name].decode()} for name in sorted(templates)
        ]
    except (ValueError, TypeError) as error:
        raise UsageError(f"cannot read the chat templates in {folder}: {error}") from None
    return files | {_TOKENIZER_CONFIG: json.dumps(config, indent=2).encode()}


def collect(folder: str | os.PathLike[str] | ReadablePath) -> dict[str, bytes]:
    """Reads the files that are to go with a stream, and checks that they can."""
    if not (files := read(folder)):
        raise UsageError(f"{folder} is not a folder with a config.json or tokenizer files")
    try:
        json.loads(files.get(_CONFIG, b"{}"))
    except ValueError as error:
        raise UsageError(f"the config.json in {folder} is not JSON: {error}") from None
    name_others(_as_path(folder))
    return files


def pack(
    files: dict[str, bytes] | None, recipe: Recipe | None, can_inherit: bool
) -> Attachment | None:
    """Returns the record of a version's files, or None if it keeps those of its parent.

    With a `recipe` the config describes the fp8 weights, and is made if there is none to inherit.
    """
    if files is None and (recipe is None or can_inherit):
        return None
    if recipe:
        files = _as_quantized(files or {}, recipe)
    return Attachment.of(files, "the record of config and tokenizer files")


def _as_quantized(files: dict[str, bytes], recipe: Recipe) -> dict[str, bytes]:
    """Puts the recipe in `config.json`, and drops what describes any other quantisation."""
    config = json.loads(files.get(_CONFIG, b"{}"))
    if not isinstance(config, dict):
        raise UsageError(f"{_CONFIG} must hold a JSON object, to take the quantization_config")
    if recipe.unservable and config.keys() & {"architectures", "model_type"}:
        raise UsageError(f"{recipe.unservable}. Leave out quantize")  # vLLM raises nothing.
    if recipe.unservable:
        _WARNINGS.warn(f"{recipe.unservable}. Other subscribers can read it")
    ours = recipe.quantization_config
    replaced = [name for name in QUANTIZATION if name in files]
    for part in (config, *(x for x in config.values() if isinstance(x, dict))):  # Or text_config.
        for key in ("quantization_config", "compression_config"):
            if part.pop(key, None) not in (None, ours):
                replaced.append(f"the {key} in {_CONFIG}")
        part |= {key: recipe.dtype.name for key in ("dtype", "torch_dtype") if key in part}
    if replaced:
        _WARNINGS.warn(f"the stream's own fp8 settings replace {notices.listing(replaced)}")
    text = json.dumps(config | {"quantization_config": ours}, indent=2)
    kept = {name: data for name, data in files.items() if name not in QUANTIZATION}
    return kept | {_CONFIG: text.encode()}


def load(stream: Stream, stream_id: str, commit: Commit) -> dict[str, bytes]:
    """Reads a version's config and tokenizer files, by name. It warns of any not in `NAMES`."""
    if commit.files is None:
        return {}
    what = f"the config and tokenizer files of {commit}"
    files = stream.attachment(stream_id, commit.files, dict[str, bytes], what)
    if unknown := sorted(files.keys() - set(NAMES)):
        _WARNINGS.warn(
            f"this jdelta does not write the stream's {notices.listing(unknown)}; upgrade it"
        )
    return {name: files[name] for name in NAMES if name in files}


def name_others(folder: ReadablePath, used: frozenset[str] = frozenset()) -> None:
    """Warns of the weights and settings in a model's folder that are neither read nor carried.

    It raises if one that would be is a broken link, as in a copy of part of the Hub's cache.
    """
    others = []
    for path in sorted(folder.glob("[!.]*"), key=lambda path: path.name):
        is_known = path.name in used or path.name in NAMES or _NOT_OTHERS.fullmatch(path.name)
        if is_known and not path.exists():
            raise UsageError(
                f"{path} is a link to nothing; copy the folder with cp -L, or remove it"
            )
        files = itertools.chain(path.glob("*"), path.glob("*/*")) if path.is_dir() else [path]
        if not is_known and any(map(_may_matter, files)):
            others.append(f"{path.name}/" if path.is_dir() else path.name)
    if others:
        message = f"in {folder}, jdelta leaves out {notices.listing(others)}"
        if any(name.startswith("adapter_") for name in others):
            message += "; for the adapter to count, merge it first, as with PEFT's merge_and_unload"
        _WARNINGS.warn(message)


def _as_path(folder: str | os.PathLike[str] | ReadablePath) -> ReadablePath:
    return pathlib.Path(folder).expanduser() if isinstance(folder, str | os.PathLike) else folder


def _may_matter(file: ReadablePath) -> bool:
    """Returns whether a file's name suggests weights or settings."""
    suffix = pathlib.PurePath(file.name).suffix
    is_named_so = file.name.lower().startswith(("model", "tokenizer", "weights"))
    return suffix in _WEIGHTS_OR_SETTINGS or (is_named_so and suffix != ".md")
