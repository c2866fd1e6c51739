"""What a run is made from, so that one which resumes can say what has changed."""

import dataclasses
import hashlib
import importlib.metadata
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import xxhash

from jdelta import notices, threads
from jdelta.interop import hf
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.lora import Lora
from jdelta.rl.grpo import sources
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.store import model_files

_LIBRARIES = ("jdelta", "jax", "optax", "transformers")


class Dataset(msgspec.Struct, frozen=True):
    rows: int | None  # None if it cannot be indexed.
    hash: str


class Origins(msgspec.Struct, frozen=True):
    model: str
    model_files: dict[str, str]  # Hashes, by name.
    dataset: Dataset
    rewards: dict[str, str]  # Hashes of their source, by name.
    settings: dict[str, Any]
    libraries: dict[str, str]
    tools: dict[str, str] = {}  # As `rewards`, with environments and any `rollout_func`.


def gather(
    model: str,
    hashes: dict[str, str],
    dataset: Dataset,
    rewards: Mapping[str, Any],
    tools: Mapping[str, Any],
    args: GRPOConfig,
    adapter: Lora | None,
) -> Origins:
    chosen = settings(args) | {"peft_config": as_json(adapter)}
    del chosen["output_dir"]
    return Origins(
        model=model,
        model_files=hashes,
        dataset=dataset,
        rewards=_hashes(rewards),
        tools=_hashes(tools),
        settings=chosen,
        libraries={
            name: found.version
            for name in _LIBRARIES
            for found in importlib.metadata.distributions(name=name)
        },
    )


def model_hashes(checkpoint: HFCheckpoint) -> dict[str, str]:
    """Hashes of a model's weights, config and tokenizer, by the name of each file."""

    def file_hash(name: str) -> str:
        with (checkpoint.folder / name).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]

    checkpoint.tensors()  # This downloads them.
    names = [*hf.weight_files(checkpoint.folder), *model_files.NAMES]
    names = [name for name in names if (checkpoint.folder / name).is_file()]
    return dict(zip(names, threads.compute_all(file_hash, names), strict=True))


def weights_among(hashes: Mapping[str, str]) -> dict[str, str]:
    return {name: found for name, found in hashes.items() if name not in model_files.NAMES}


def settings(args: GRPOConfig) -> dict[str, Any]:
    return as_json(dataclasses.asdict(args))


def differences(old: Origins, new: Origins) -> Iterator[str]:
    if files := _changed(old.model_files, new.model_files):
        yield f"the model {new.model} differs in {notices.listing(files)}"
    if old.dataset.rows != new.dataset.rows:
        yield f"the dataset had {_count(old.dataset)} and has {_count(new.dataset)}"
    elif old.dataset != new.dataset:
        yield "the dataset has other rows, or the same in another order"
    if rewards := _changed(old.rewards, new.rewards):
        yield f"the reward functions, or their files, differ in {notices.listing(rewards)}"
    if tools := _changed(old.tools, new.tools):
        yield f"the tools or environments, or their files, differ in {notices.listing(tools)}"
    for before, after in ((old.settings, new.settings), (old.libraries, new.libraries)):
        for name in _changed(before, after):
            if name in before and name in after:  # Otherwise a release has added it.
                yield f"{name} was {before[name]!r} and is {after[name]!r}"


def _hashes(functions: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: xxhash.xxh3_128_hexdigest(sources.text(fn).encode()) for name, fn in functions.items()
    }


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def _count(dataset: Dataset) -> str:
    return "no length" if dataset.rows is None else f"{dataset.rows:,} rows"


def as_json(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_plain))


def _plain(value: Any) -> Any:
    """A setting may be a path, or a NumPy number."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
