"""A run's folder of Orbax checkpoints. `saved.py` says what each holds."""

import dataclasses
import itertools
import os
import pathlib
import re
import shutil
from collections.abc import Sequence
from typing import Any

import msgspec
import orbax.checkpoint as ocp

from jdelta.notices import logger
from jdelta.rl.grpo import saved
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.learner import State
from jdelta.rl.grpo.saved import Model, Progress

_CONTENTS = {"state", "progress", "model", "rollouts", "_CHECKPOINT_METADATA", "commit_success.txt"}


def steps(folder: pathlib.Path) -> list[int]:
    """Those that are wholly on disk, in order."""
    names = (path.name for path in folder.glob("*") if path.is_dir())
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))


def hint(path: pathlib.Path) -> str:
    """Ends a sentence about a wrong path, with the checkpoints that are near it."""
    for folder in (path / "checkpoints", path.parent / "checkpoints", path.parent):
        if found := steps(folder):
            return f"; {folder} has {', '.join(map(str, found[-10:]))}"
    return "" if path.exists() else "; there is no such folder"


def is_ours(step: pathlib.Path) -> bool:
    """Whether a folder is a checkpoint of a run, with nothing added to it."""
    try:
        msgspec.json.decode((step / "progress" / "metadata").read_bytes(), type=Progress)
        return {path.name for path in step.iterdir()} <= _CONTENTS
    except (OSError, msgspec.MsgspecError):
        return False


def rewind(folder: pathlib.Path, step: int) -> None:
    """Deletes what killed saves left, and moves the checkpoints after `step` to another folder."""
    for path in filter(_is_unfinished, list(folder.glob("*"))):
        shutil.rmtree(path)
    if later := [str(found) for found in steps(folder) if found > step]:
        names = (folder.with_name(f"{folder.name}-abandoned-{n}") for n in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.mkdir()
        for name in reversed(later):
            shutil.move(folder / name, aside / name)
        logger.warning("the checkpoints after step %d are now in %s", step, aside)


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
    """Writes them. On many hosts, all make the same calls and share the folder."""

    def __init__(self, folder: pathlib.Path, keep: int | None, model: Model) -> None:
        self._model = msgspec.to_builtins(model)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=_KeepLatest(folder.resolve(), keep)
        )
        # Compressing fp32 state takes long and saves little.
        handlers = {
            "state": ocp.PyTreeCheckpointHandler(use_compression=False),
            "progress": ocp.JsonCheckpointHandler(),
            "model": ocp.JsonCheckpointHandler(),
            "rollouts": ocp.PyTreeCheckpointHandler(),
        }
        self._manager = ocp.CheckpointManager(
            folder.resolve(), options=options, item_handlers=handlers
        )

    def save(self, state: State, progress: Progress, unfinished: Sequence[Episode] = ()) -> None:
        """Goes on in the background. `state` may be donated at once."""
        if progress.step > (self._manager.latest_step() or 0):
            items = {
                "state": ocp.args.PyTreeSave(state._asdict()),
                "progress": ocp.args.JsonSave(
                    dataclasses.asdict(progress) | {"format": saved.FORMAT}
                ),
                "model": ocp.args.JsonSave(self._model),
            }
            if unfinished:
                items["rollouts"] = ocp.args.PyTreeSave(saved.rollouts_item(unfinished))
            self._manager.save(progress.step, args=ocp.args.Composite(**items), force=True)

    def wait(self) -> None:
        self._manager.wait_until_finished()

    def close(self) -> None:
        self._manager.close()
