"""One checkpoint of a run: what it holds, and reading it. `checkpoints.py` writes them."""

import dataclasses
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp

from jdelta.models.loading import FORMAT, SEAL, RunCheckpoint, SavedModel, json_digest
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.learner import State
from jdelta.weights.delta import digest


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where a run is. All randomness follows from the seed and the position."""

    seed: int
    step: int = 0
    position: int = 0  # Prompts used.
    tokens: int = 0
    trail: str = ""  # A hash of those prompts' rows, if the dataset cannot be indexed.
    iterations_left: int = 0  # On the last rollouts, which the checkpoint then has too.
    skipped: int = 0  # Steps whose gradient was not finite.
    format: int = FORMAT


class Saved(RunCheckpoint):
    """A checkpoint on disk. All that is read from it is checked against its digests.

    Only `check_state` makes a collective, so any one host may do the rest.
    """

    def __init__(self, path: pathlib.Path) -> None:
        super().__init__(path)
        with self._reading():
            self.progress = msgspec.convert(self._fields, Progress)

    def restore(self, like: State) -> State:
        """Reads the state, with the shardings of `like`, whose arrays are freed first.

        Give the result to `check_state`, once every host has read its part.
        """
        named = jax.tree.map(ocp.utils.to_shape_dtype_struct, like._asdict())
        jax.tree.map(lambda x: x.delete(), like)
        how = ocp.checkpoint_utils.construct_restore_args(named)
        return State(**self._tree("state", named, how))

    def check_state(self, state: State) -> None:
        for part, tree in state._asdict().items() if self._digests else ():
            self._check(part, digest(tree))

    def check_all(self) -> None:
        """Raises unless it is whole. It holds one copy of the weights at a time, on the host."""
        self.model()
        self.episodes()
        for part in State._fields:
            self.on_host(part)

    def episodes(self) -> list[Episode]:
        """Those that a checkpoint between two iterations has yet to finish with."""
        has_any = (
            "rollouts" in self._digests if self._digests else (self.path / "rollouts").exists()
        )
        if not has_any:
            return []
        found = self._tree("rollouts")
        if self._digests:
            self._check("rollouts", digest(found))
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


def items(
    state: State, progress: Progress, model: SavedModel, unfinished: Sequence[Episode]
) -> dict[str, Any]:
    """What to write for a checkpoint, by the name of its Orbax item. All hosts must call this."""
    found: dict[str, Any] = {"state": state._asdict(), "model": msgspec.to_builtins(model)}
    digests = {part: digest(tree) for part, tree in state._asdict().items()}
    digests["model"] = json_digest(found["model"])
    if unfinished:
        found["rollouts"] = _rollouts_item(unfinished)
        digests["rollouts"] = digest(found["rollouts"])
    fields = dataclasses.asdict(progress) | {"format": FORMAT, "digests": digests}
    return found | {"progress": fields | {SEAL: json_digest(fields)}}


def _rollouts_item(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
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
