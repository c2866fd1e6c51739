"""A run's Orbax checkpoints: the weights, the optimiser, and how far the run has come."""

import dataclasses
import pathlib
import shutil
from collections.abc import Sequence
from typing import Any

import jax
import msgspec
import orbax.checkpoint as ocp

from jdelta.errors import FormatError, UsageError
from jdelta.format import envelope
from jdelta.rl.grpo.batch import Batch
from jdelta.rl.grpo.learner import State

_CONTENTS = {"state", "progress", "rollouts", "_CHECKPOINT_METADATA", "commit_success.txt"}


@dataclasses.dataclass(frozen=True)
class Progress:
    """All randomness follows from the seed and the position, so these restore it."""

    seed: int
    step: int = 0
    position: int = 0  # Prompts used.
    tokens: int = 0
    trail: str = ""  # A hash of those prompts' rows, if the dataset cannot be indexed.
    iterations_left: int = 0  # On the last rollouts, which the checkpoint then has too.
    format: int = envelope.FORMAT_VERSION


def is_ours(step: pathlib.Path) -> bool:
    """Whether a folder is a checkpoint of a run, with nothing added to it."""
    try:
        msgspec.json.decode((step / "progress" / "metadata").read_bytes(), type=Progress)
        return {path.name for path in step.iterdir()} <= _CONTENTS
    except (OSError, msgspec.MsgspecError):
        return False


def _is_unfinished(path: pathlib.Path) -> bool:
    """Whether a killed save left it. Orbax's own cleanup takes any name that has its suffix."""
    step, suffix, rest = path.name.partition(ocp.utils.TMP_DIR_SUFFIX)
    if not (step.isdecimal() and suffix and not rest and path.is_dir()):
        return False
    return {child.name.removesuffix(suffix) for child in path.iterdir()} <= _CONTENTS


@dataclasses.dataclass
class _KeepLatest:
    """Orbax's policy of preservation. Its own would delete any folder that is named a number."""

    folder: pathlib.Path
    count: int | None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        latest = {info.step for info in checkpoints[-(self.count or len(checkpoints)) :]}
        return [x.step in latest or not is_ours(self.folder / str(x.step)) for x in checkpoints]


class Checkpoints:
    def __init__(self, folder: pathlib.Path, keep: int | None) -> None:
        self.folder = folder
        for path in filter(_is_unfinished, list(folder.glob("*"))):
            shutil.rmtree(path)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=_KeepLatest(folder.resolve(), keep)
        )
        # Compressing fp32 state takes long and saves little.
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(use_compression=False),
            "progress": ocp.JsonCheckpointHandler(),
            "rollouts": ocp.PyTreeCheckpointHandler(),
        }
        self._manager = ocp.CheckpointManager(
            folder.resolve(), options=options, item_handlers=handlers
        )

    def save(self, state: State, progress: Progress, unfinished: Sequence[Batch] = ()) -> None:
        """Goes on in the background. `state` may be donated at once."""
        if progress.step > (self._manager.latest_step() or 0):
            items = {
                "state": ocp.args.PyTreeSave(_named(state)),
                "progress": ocp.args.JsonSave(dataclasses.asdict(progress)),
            }
            if unfinished:
                batches = [batch._asdict() for batch in jax.device_get(unfinished)]
                items["rollouts"] = ocp.args.PyTreeSave({"batches": batches})
            self._manager.save(progress.step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def latest(self) -> int | None:
        """The last step that is wholly on disk."""
        names = (path.name for path in self.folder.glob("*"))
        return max((int(name) for name in names if name.isdecimal()), default=None)

    def progress(self) -> Progress | None:
        """Of the latest checkpoint."""
        if (step := self._manager.latest_step()) is None:
            return None
        what = f"the checkpoint {self.folder / str(step)}"
        try:
            items = ocp.args.Composite(progress=ocp.args.JsonRestore())
            fields = self._manager.restore(step, args=items)["progress"]
            envelope.check_version(fields["format"], what)
            return msgspec.convert(fields, Progress)
        except (OSError, ValueError, KeyError, msgspec.MsgspecError) as error:
            raise FormatError(
                f"{what} is damaged or is not jdelta's; move it away, to resume from the one "
                f"before ({error!s:.200})"
            ) from None

    def unfinished(self, progress: Progress) -> list[Batch]:
        """The micro-batches that a checkpoint between two iterations has yet to finish with."""
        if not progress.iterations_left:
            return []
        items = ocp.args.Composite(rollouts=ocp.args.PyTreeRestore())
        found = self._manager.restore(progress.step, args=items)["rollouts"]
        return [Batch(**fields) for fields in found["batches"]]

    def restore(self, step: int, like: State) -> State:
        """With the shardings of `like`, whose arrays are freed first."""
        named = jax.tree.map(ocp.utils.to_shape_dtype_struct, _named(like))
        jax.tree.map(lambda x: x.delete(), like)
        how = ocp.args.PyTreeRestore(named, ocp.checkpoint_utils.construct_restore_args(named))
        try:
            found = self._manager.restore(step, args=ocp.args.Composite(state=how))["state"]
        except Exception as error:  # Orbax has no common base for its errors.
            raise UsageError(
                f"the checkpoint {self.folder / str(step)} is damaged, or is of another model: "
                f"{str(error)[:300]}"
            ) from error
        moments = [found["count"], found["mu"], found["nu"]]
        return jax.tree.unflatten(
            jax.tree.structure(like), jax.tree.leaves([found["params"], moments])
        )

    def close(self) -> None:
        self._manager.close()


def _named(state: State) -> dict[str, object]:
    """Under names of our own, so that the files do not depend on how Optax nests its state."""
    adam = state.optimizer[1][0]
    return {"params": state.params, "count": adam.count, "mu": adam.mu, "nu": adam.nu}
