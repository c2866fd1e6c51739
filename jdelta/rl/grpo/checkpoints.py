"""A run's folder of Orbax checkpoints. `saved.py` says what each holds."""

import contextlib
import itertools
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import msgspec
import orbax.checkpoint as ocp

from jdelta.errors import JdeltaError
from jdelta.notices import logger
from jdelta.rl.grpo.saved import Progress

# An empty item, in a checkpoint that only the clock asked for. The next one takes its place.
PROVISIONAL = "provisional"
_IN_JSON = {"progress", "model", PROVISIONAL}
_CONTENTS = _IN_JSON | {"state", "rollouts", "_CHECKPOINT_METADATA", "commit_success.txt"}
_MOST_SECONDS = 3600  # For a save. By default Orbax gives up on a large one to a slow disk.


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
    except (OSError, ValueError, msgspec.MsgspecError):
        return False


def rewind(folder: pathlib.Path, step: int) -> None:
    """Deletes what killed saves left, and moves the checkpoints after `step` to another folder."""
    _delete_unfinished(folder)
    if later := [str(found) for found in steps(folder) if found > step]:
        names = (folder.with_name(f"{folder.name}-abandoned-{n}") for n in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.mkdir()
        for name in reversed(later):
            shutil.move(folder / name, aside / name)
        logger.warning("the checkpoints after step %d are now in %s", step, aside)


def make_lasting(step: pathlib.Path) -> None:
    """Keeps a checkpoint that may have been provisional, as if it had been asked for."""
    shutil.rmtree(step / PROVISIONAL, ignore_errors=True)


def obstacle(folder: pathlib.Path) -> str | None:
    """Why no checkpoint can be begun in a folder, if that is so. It has then warned of it.

    Orbax makes a checkpoint's folders on one host, while the others wait in a collective.
    """
    try:
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as probe:
            pathlib.Path(probe, "room").write_bytes(bytes(1 << 16))
    except OSError as error:
        logger.warning("no checkpoint can be saved in %s: %s", folder, error.strerror)
        return str(error.strerror)
    return None


def _prune(folder: pathlib.Path, latest: int, keep: int | None) -> None:
    """Marks for deletion all but the last `keep` that were asked for, and the `latest`."""
    ours = [
        path for step in steps(folder) if step <= latest and is_ours(path := folder / str(step))
    ]
    lasting = [path for path in ours if not (path / PROVISIONAL).exists()]
    for path in set(ours[:-1]).difference(lasting[-(keep or 0) :]):
        # Under this name, half of one is no checkpoint.
        path.rename(path.with_name(path.name + ocp.utils.TMP_DIR_SUFFIX))


def _delete_unfinished(folder: pathlib.Path) -> None:
    for path in filter(_is_unfinished, list(folder.glob("*"))):
        shutil.rmtree(path)


def _is_unfinished(path: pathlib.Path) -> bool:
    """Whether a killed save left it. Orbax's own cleanup takes any name that has its suffix."""
    step, suffix, rest = path.name.partition(ocp.utils.TMP_DIR_SUFFIX)
    if not (step.isdecimal() and suffix and not rest and path.is_dir()):
        return False
    return {child.name.removesuffix(suffix) for child in path.iterdir()} <= _CONTENTS


class Writer:
    """Writes a run's checkpoints in the background, one at a time, and deletes old ones.

    On many hosts, all make the same calls and share the folder. Orbax's manager would tell of a
    failure only at the next save, refuse all after it, and delete any folder named a number.
    """

    def __init__(self, folder: pathlib.Path, keep: int | None) -> None:
        self._folder = folder.resolve()
        self._keep = keep
        self._background = ThreadPoolExecutor(1, "jdelta-checkpoint")
        self._outcome: Future[str | None] | None = None

    def save(self, step: int, items: Mapping[str, Any]) -> Future[str | None]:
        """Begins a save. The arrays may be donated at once.

        Returns:
            None once it is on disk, or else why it failed, of which it has then warned.
        """
        self.wait()
        handlers = {name: _handler(name) for name in items}
        saves = {
            name: (ocp.args.JsonSave if name in _IN_JSON else ocp.args.PyTreeSave)(item)
            for name, item in items.items()
        }
        barriers = _Barriers()
        options = ocp.AsyncOptions(
            timeout_secs=_MOST_SECONDS,
            barrier_sync_fn=barriers.meet,
            # Made in the background, a folder that fails leaves threads waiting for it.
            create_directories_asynchronously=False,
        )
        handler = ocp.CompositeCheckpointHandler(**handlers)
        checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
        failure = None
        try:
            checkpointer.save(self._folder / str(step), args=ocp.args.Composite(**saves))
        except Exception as error:  # Orbax has no common base for its errors.
            if jax.process_count() > 1:  # The others may be in a collective, and cannot be told.
                raise
            failure = error
        self._outcome = self._background.submit(self._finish, checkpointer, barriers, step, failure)
        return self._outcome

    def wait(self) -> None:
        if self._outcome:
            self._outcome.result()

    def close(self) -> None:
        self._background.shutdown()

    def _finish(
        self, checkpointer: Any, barriers: "_Barriers", step: int, failure: Exception | None
    ) -> str | None:
        try:
            checkpointer.close()
        except Exception as error:
            failure = failure or error
        reason = None if failure is None else f"{failure!s:.300}"
        if reason is not None:
            logger.warning("step %d could not be saved in %s: %s", step, self._folder, reason)
            barriers.give_up(reason)
        if jax.process_index() == 0:
            try:
                if reason is None:
                    _prune(self._folder, step, self._keep)
                _delete_unfinished(self._folder)
            except OSError as error:
                logger.warning("an old checkpoint could not be deleted: %s", error)
        return reason


class _Barriers:
    """The two places at which hosts meet in a save: once all have written, and once it is whole.

    At Orbax's own, they would wait until the timeout for one that had failed.
    """

    _saves = itertools.count()  # In step on all hosts, over all of a program's runs.

    def __init__(self) -> None:
        save = next(self._saves)
        self._names = [f"jdelta/save/{save}/{name}" for name in ("written", "whole")]

    def meet(self, *, key: str = "", timeout_ms: int = 1000 * _MOST_SECONDS) -> None:
        """Waits for all hosts at the next barrier, and raises if any has given up."""
        coordinator = ocp.multihost.get_jax_distributed_client()
        name, *later = self._names
        self._names = []  # No host goes on to another after a failure.
        coordinator.wait_at_barrier(name, timeout_ms)
        if failures := coordinator.key_value_dir_get(f"{name}-failed"):
            raise JdeltaError(failures[0][1])
        self._names = later

    def give_up(self, reason: str) -> None:
        """Tells any hosts that are waiting for this one that the save has failed."""
        if self._names and jax.process_count() > 1:
            host = jax.process_index()
            coordinator = ocp.multihost.get_jax_distributed_client()
            coordinator.key_value_set(f"{self._names[0]}-failed/{host}", f"host {host}: {reason}")
            with contextlib.suppress(JdeltaError):
                self.meet()


def _handler(item: str) -> Any:
    if item in _IN_JSON:
        return ocp.JsonCheckpointHandler()
    # Compressing fp32 state takes long and saves little.
    return ocp.PyTreeCheckpointHandler(use_compression=item != "state")
