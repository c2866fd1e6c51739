"""When a run is saved: at the steps that were asked for, and by the clock in between."""

import contextlib
import pathlib
import time
from concurrent.futures import Future

from jdelta.errors import FormatError
from jdelta.rl.grpo import checkpoints
from jdelta.rl.grpo.core import Core
from jdelta.rl.grpo.saved import Progress
from jdelta.rl.grpo.team import Team
from jdelta.rl.interrupts import Interrupts
from jdelta.store import pins, retention
from jdelta.store.stream import Stream
from jdelta.sync.steps import Steps

# With the step in progress and the writing, that leaves a checkpoint under half an hour old.
_CLOCK_SECONDS = 15 * 60.0
_RETRY_SECONDS = 60.0
_MOST_SHARE = 1 / 20  # Of a run's time, for which the clock's saves may hold it up.


class Saver:
    """Has all hosts save a run, and keeps track of what is on disk. It runs on the first host.

    Args:
        folder: The run's checkpoints.
        step: The one at which the run starts, which needs no saving.
        trimmed: The run's stream, if its old versions are deleted.
    """

    def __init__(
        self,
        team: Team,
        interrupts: Interrupts,
        folder: pathlib.Path,
        step: int,
        trimmed: Stream | None,
    ) -> None:
        self.folder = folder
        self._team = team
        self._interrupts = interrupts
        self._trimmed = trimmed
        # These are of the latest save to have begun.
        self._step = step
        self._is_provisional = True
        self._began = time.monotonic()
        self._held_up = 0.0  # Seconds.
        self._outcome: Future[str | None] | None = None

    def is_due(self, step: int) -> bool:
        """Whether the clock asks for a save of this step, or for another try."""
        if step == self._step and not self._has_failed:
            return False
        usual = _RETRY_SECONDS if self._has_failed else _CLOCK_SECONDS
        return time.monotonic() - self._began >= max(usual, self._held_up / _MOST_SHARE)

    def save(self, progress: Progress, is_provisional: bool = False) -> None:
        """Begins a save, unless the step is on disk. A failure is warned of as soon as it comes.

        The save that follows a lasting one that failed takes its place, and so lasts too.
        """
        began = time.monotonic()
        with self._interrupts.held():
            has_failed = self.finish() is not None
            self._is_provisional = is_provisional and (self._is_provisional or not has_failed)
            self._outcome = self._begin(progress)
            self._step = progress.step
            self._began, self._held_up = began, time.monotonic() - began

    def finish(self) -> str | None:
        """Waits for the latest save, and returns why it failed, if it did."""
        with self._interrupts.held():
            self._team.run(Core.finish_saving)
        return self._outcome.result() if self._outcome else None

    def pin_versions(self) -> None:
        """Has a trimmed stream keep the versions of the checkpoints' steps, once they are in it."""
        stream = self._trimmed
        if stream is None or (head := stream.latest()) is None or head.newest < 0:
            return
        lookup = Steps(stream)
        versions = set()
        for step in {*checkpoints.steps(self.folder), self._step} - {0}:
            with contextlib.suppress(FormatError):  # It was deleted before there was a pin.
                versions.add(lookup.newest(head, step))
        pins.hold_only(stream, head, {version for version in versions if version is not None})

    def trim_stream(self) -> None:
        """Deletes what a trimmed stream had kept for checkpoints that are gone."""
        if self._trimmed:
            self.pin_versions()
            retention.collect(self._trimmed, keep=None)

    def _begin(self, progress: Progress) -> Future[str | None] | None:
        if progress.step in checkpoints.steps(self.folder):
            checkpoints.make_lasting(self.folder / str(progress.step))
            return None
        if reason := checkpoints.obstacle(self.folder):
            failed: Future[str | None] = Future()
            failed.set_result(reason)
            return failed
        return self._team.run(Core.save, progress, self._is_provisional)

    @property
    def _has_failed(self) -> bool:
        outcome = self._outcome
        return outcome is not None and outcome.done() and outcome.result() is not None
