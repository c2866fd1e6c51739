"""A run's Orbax checkpoints: the weights, the optimiser, and how far the run has come."""

import dataclasses
import pathlib

import jax
import msgspec
import orbax.checkpoint as ocp

from jdelta.errors import FormatError, UsageError
from jdelta.format import envelope
from jdelta.rl.grpo.learner import State


@dataclasses.dataclass(frozen=True)
class Progress:
    """All randomness follows from the seed and the position, so these restore it."""

    seed: int
    step: int = 0
    position: int = 0  # Prompts used.
    tokens: int = 0
    format: int = envelope.FORMAT_VERSION


class Checkpoints:
    def __init__(self, folder: pathlib.Path, keep: int | None) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        # Compressing fp32 state takes long and saves little.
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(use_compression=False),
            "progress": ocp.JsonCheckpointHandler(),
        }
        self._manager = ocp.CheckpointManager(
            folder.resolve(), options=options, item_handlers=handlers
        )

    def save(self, state: State, progress: Progress) -> None:
        """Goes on in the background. `state` may be donated at once."""
        if progress.step > (self._manager.latest_step() or 0):
            items = ocp.args.Composite(
                state=ocp.args.PyTreeSave(_named(state)),
                progress=ocp.args.JsonSave(dataclasses.asdict(progress)),
            )
            self._manager.save(progress.step, args=items, force=True)

    def progress(self) -> Progress | None:
        """Of the latest checkpoint."""
        if (step := self._manager.latest_step()) is None:
            return None
        what = f"the checkpoint {self._folder / str(step)}"
        try:
            items = ocp.args.Composite(progress=ocp.args.JsonRestore())
            fields = self._manager.restore(step, args=items)["progress"]
            envelope.check_version(fields["format"], what)
            return msgspec.convert(fields, Progress)
        except (OSError, ValueError, KeyError, msgspec.MsgspecError) as error:
            raise FormatError(f"{what} is damaged: {error}") from None

    def restore(self, step: int, like: State) -> State:
        """With the shardings of `like`, whose arrays are freed first."""
        named = jax.tree.map(ocp.utils.to_shape_dtype_struct, _named(like))
        jax.tree.map(lambda x: x.delete(), like)
        how = ocp.args.PyTreeRestore(named, ocp.checkpoint_utils.construct_restore_args(named))
        try:
            found = self._manager.restore(step, args=ocp.args.Composite(state=how))["state"]
        except Exception as error:  # Orbax has no common base for its errors.
            raise UsageError(
                f"the checkpoint {self._folder / str(step)} is damaged, or is of another model: "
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
