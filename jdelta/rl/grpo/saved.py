"""One checkpoint of a run: what it holds, and reading it. `checkpoints.py` writes them."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jdelta.errors import FormatError, UsageError
from jdelta.models import peft
from jdelta.models.config import Config
from jdelta.models.lora import Lora
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.learner import State

# Version 1 has no `model`, and its `rollouts` are padded micro-batches. Version 2's have no
# `versions`, since all of their tokens were sampled.
FORMAT = 3


@dataclasses.dataclass(frozen=True)
class Progress:
    """All randomness follows from the seed and the position, so these restore it."""

    seed: int
    step: int = 0
    position: int = 0  # Prompts used.
    tokens: int = 0
    trail: str = ""  # A hash of those prompts' rows, if the dataset cannot be indexed.
    iterations_left: int = 0  # On the last rollouts, which the checkpoint then has too.
    format: int = FORMAT


class Model(msgspec.Struct, frozen=True):
    """What a sampler needs beside the weights."""

    files: dict[str, bytes]  # The config and the tokenizer.
    adapter_config: dict[str, Any] | None


class Saved:
    """Reading makes no collective, so any one host may do it."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        try:
            fields = msgspec.json.decode((path / "progress" / "metadata").read_bytes(), type=dict)
            if fields["format"] not in range(1, FORMAT + 1):
                raise FormatError(
                    f"the checkpoint {path} has format version {fields['format']}, and this jdelta "
                    f"reads up to version {FORMAT}: upgrade jdelta"
                )
            self.progress = msgspec.convert(fields, Progress)
        except (OSError, KeyError, msgspec.MsgspecError) as error:
            raise FormatError(
                f"the checkpoint {path} is damaged or is not jdelta's; move it away, to resume "
                f"from the one before ({error!s:.200})"
            ) from None

    def model(self) -> Model | None:
        if self.progress.format == 1:
            return None
        with self._reading():
            return msgspec.json.decode((self.path / "model" / "metadata").read_bytes(), type=Model)

    def check_trains(self, adapter: Lora | None, config: Config) -> None:
        """Raises unless it has the weights that a run with this `adapter` trains."""
        settings = (model := self.model()) and model.adapter_config
        own = peft.parse(settings, config, str(self.path)) if settings else None
        if _describe(own) != _describe(adapter):
            raise UsageError(
                f"the checkpoint {self.path} has {_describe(own)}, and this run has "
                f"{_describe(adapter)}; give the peft_config or --lora-r that it began with"
            )

    def restore(self, like: State) -> State:
        """With the shardings of `like`, whose arrays are freed first."""
        named = jax.tree.map(ocp.utils.to_shape_dtype_struct, like._asdict())
        jax.tree.map(lambda x: x.delete(), like)
        how = ocp.checkpoint_utils.construct_restore_args(named)
        return State(**self._tree("state", named, how))

    def params(self, like: Any) -> Any:
        """Those alone, in NumPy. `like` has their `ShapeDtypeStruct`s."""
        how = jax.tree.map(lambda x: ocp.RestoreArgs(np.ndarray, x.dtype), like)
        state = self._tree("state", {"params": like}, {"params": how}, partial_restore=True)
        return state["params"]

    def episodes(self) -> list[Episode]:
        """Those that a checkpoint between two iterations has yet to finish with."""
        if not (self.path / "rollouts").exists():
            return []
        found = self._tree("rollouts")
        if self.progress.format == 1:
            return [episode for batch in found["batches"] for episode in _of_padded_batch(batch)]
        prompts = np.split(found["prompts"], found["prompt_lengths"].cumsum()[:-1])
        if self.progress.format == 2:
            found["versions"] = np.zeros_like(found["tokens"])
        tokens, versions, sampled, old = (
            np.split(found[name], found["lengths"].cumsum()[:-1])
            for name in ("tokens", "versions", "sampled", "old")
        )
        numbers = found["weights"].tolist(), found["advantages"].tolist()
        as_tuples = [tuple(prompt.tolist()) for prompt in prompts]
        return list(map(Episode, as_tuples, tokens, versions, sampled, old, *numbers))

    def _tree(self, item: str, *arguments: Any, **options: Any) -> Any:
        handler = ocp.PyTreeCheckpointHandler()
        with self._reading(), contextlib.closing(handler):
            how = ocp.args.PyTreeRestore(*arguments, **options)
            return handler.restore(epath.Path(self.path.resolve() / item), args=how)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax has no common base for its errors.
            raise UsageError(
                f"the checkpoint {self.path} is damaged, or is of another model: {error!s:.300}"
            ) from error


def rollouts_item(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """The inverse of `Saved.episodes`."""
    prompts, tokens, versions, sampled, old, weights, advantages = zip(*episodes, strict=True)
    return {
        "prompts": np.concatenate(prompts).astype(np.int32),
        "prompt_lengths": np.array(list(map(len, prompts))),
        "lengths": np.array(list(map(len, tokens))),
        "tokens": np.concatenate(tokens),
        "versions": np.concatenate(versions),
        "sampled": np.concatenate(sampled),
        "old": np.concatenate(old),
        "weights": np.array(weights),
        "advantages": np.array(advantages),
    }


def _describe(adapter: Lora | None) -> str:
    if adapter is None:
        return "the whole model"
    return f"LoRA with r={adapter.rank} on {', '.join(adapter.modules)}"


def _of_padded_batch(batch: Mapping[str, np.ndarray]) -> Iterator[Episode]:
    """Each row of version 1 is a padded prompt, less its last token, and then its completions."""
    padded = batch["tokens"].shape[1] - batch["targets"].shape[1]
    for row, tokens in enumerate(batch["tokens"].tolist()):
        for places in batch["places"][row]:
            if (at := places[places >= 0]).size:
                yield Episode(
                    prompt=(*tokens[: batch["prompt_lengths"][row]], tokens[padded + at[0]]),
                    tokens=batch["targets"][row, at],
                    versions=np.zeros(len(at), np.int32),
                    sampled=batch["sampled"][row, at],
                    old=batch["old"][row, at],
                    weight=float(batch["weights"][row, at[0]]),
                    advantage=float(batch["advantages"][row, at[0]]),
                )
