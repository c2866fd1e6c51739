"""All who watch a run. The loop says what has happened, and this tells each of them."""

import itertools
import time
from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np

from jdelta.rl.grpo import metrics
from jdelta.rl.grpo.folder import RunFolder
from jdelta.rl.grpo.metrics import Log, Metrics
from jdelta.rl.grpo.rewards import Scored
from jdelta.rl.grpo.saved import Progress
from jdelta.rl.grpo.schedule import Schedule
from jdelta.rl.grpo.watch import completions, figure, trackers
from jdelta.rl.grpo.watch.callbacks import Callbacks
from jdelta.rl.grpo.watch.completions import Shown
from jdelta.rl.grpo.watch.trackers import Tracker
from jdelta.rl.grpo.watch.view import View

_DRAWING_SHARE = 1 / 30  # Of the time, at most.


class Audience:
    """The logs, the view, the figure, the trackers and the callbacks."""

    def __init__(
        self,
        schedule: Schedule,
        folder: RunFolder,
        view: View,
        callbacks: Callbacks,
        on_step: Callable[[Metrics], None] | None,
    ) -> None:
        self.log = Log(folder.metrics)
        self._evaluations = Log(folder.evaluations)
        self._args = schedule.args
        self._schedule = schedule
        self._folder = folder
        self._view = view
        self._callbacks = callbacks
        self._on_step = on_step
        self._trackers: list[Tracker] = []
        self._unlogged: list[Metrics] = []
        self._completions: list[Shown] = []  # The latest that have not been logged.
        self._step = 0
        self._next_drawing = 0.0
        self._is_drawn = True

    @property
    def wants_stop(self) -> bool:
        return self._callbacks.control.should_training_stop

    @property
    def wants_checkpoints(self) -> bool:
        """Whether `saved` must wait until the checkpoint is on disk."""
        return self._callbacks.have("on_save")

    @property
    def wants_versions(self) -> bool:
        """Whether `stepped` must wait for an upload, since `on_step` may read the stream."""
        return self._on_step is not None

    def take_request(self, what: Literal["log", "evaluate", "save"]) -> bool:
        """Whether a callback has asked for it since this was last called."""
        control = self._callbacks.control
        is_wanted = getattr(control, f"should_{what}")
        setattr(control, f"should_{what}", False)
        return is_wanted

    def begin(self, progress: Progress, will_evaluate: bool) -> None:
        self.log.rewind(progress.step)
        if will_evaluate:
            self._evaluations.rewind(progress.step)
        self._is_drawn = not self.log.history
        for name in self._args.report_to:
            self._trackers.append(
                trackers.start(name, self._args, self._folder.path, progress.step)
            )
        self._callbacks.log(self._logged_before())
        self._reach(progress)
        self._callbacks.call("on_train_begin")

    def phase(self, doing: str) -> None:
        self._view.phase(doing)

    def sampling(self) -> None:
        """The trainer now waits for its workers, which leaves it time to draw."""
        self.phase("sampling")
        if time.monotonic() > self._next_drawing:
            self._draw()

    def scored(self, scored: Scored, advantages: np.ndarray) -> None:
        if self._args.log_completions:
            self._completions = completions.of_round(scored, advantages)

    def learning(self) -> None:
        self.phase("learning")
        if self._is_between_epochs():
            self._callbacks.call("on_epoch_begin")
        self._callbacks.call("on_step_begin")

    def stepped(self, progress: Progress) -> None:
        """The step's metrics are the last in `log`."""
        step = progress.step
        self._reach(progress)
        self._is_drawn = False
        self._unlogged.append(self.log.history[-1])
        self._callbacks.call("on_step_end")
        is_due = self._schedule.is_due(self._schedule.log_every, step - 1, step)
        if self.take_request("log") or is_due:
            self._log_interval()
        if self._on_step:
            self._on_step(dict(self.log.history[-1]))
        if step == self._schedule.steps or self._is_between_epochs():
            self._callbacks.call("on_epoch_end")

    def evaluated(self, found: Metrics) -> None:
        step = self._step
        self._callbacks.call("on_prediction_step")
        self._evaluations.add({"step": step} | found)
        self._is_drawn = False
        self._view.evaluation(step, found)
        self._report({"step": step} | found)
        self._callbacks.call("on_evaluate", metrics=dict(found))

    def saved(self) -> None:
        self._callbacks.call("on_save")

    def end(self) -> None:
        self._draw()
        self._callbacks.call("on_train_end")

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _is_between_epochs(self) -> bool:
        schedule = self._schedule
        return not (self._step - schedule.extra_steps) % (
            schedule.steps_per_epoch or schedule.steps
        )

    def _reach(self, progress: Progress) -> None:
        self._step = progress.step
        self._view.reach(progress.step)
        self._callbacks.update(
            global_step=progress.step,
            epoch=self._schedule.epoch(progress.step) or 0.0,
            num_input_tokens_seen=progress.tokens,
        )

    def _logged_before(self) -> list[Metrics]:
        """The `log_history` of a run that resumes, from its files."""
        every = self._schedule.log_every
        history = self.log.history if every else []
        intervals = itertools.groupby(history, lambda found: (found["step"] - 1) // every)
        logged = [metrics.of_interval(list(steps)) for _, steps in intervals]
        return sorted([*logged, *self._evaluations.history], key=lambda x: x["step"])

    def _log_interval(self) -> None:
        means = metrics.of_interval(self._unlogged)
        self._unlogged = []
        self._view.log(means)
        self._report(means)
        if self._completions:
            self._log_completions(means["step"])

    def _report(self, found: Metrics) -> None:
        for tracker in self._trackers:
            tracker.scalars(found["step"], trackers.scalars(found))
        self._callbacks.log([found])
        self._callbacks.call("on_log", logs=dict(found))

    def _log_completions(self, step: int) -> None:
        rows, self._completions = self._completions, []
        with self._folder.replacing(f"completions/{step:05d}.jsonl") as path:
            path.write_bytes(msgspec.json.Encoder().encode_lines(rows))
        self._view.completions(rows[: self._args.num_completions_to_print])
        for tracker in self._trackers:
            tracker.completions(step, rows)

    def _draw(self) -> None:
        if self._is_drawn or not self.log.history:
            return
        started = time.monotonic()
        png = figure.draw(self.log.history, self._evaluations.history)
        with self._folder.replacing("run.png") as path:
            path.write_bytes(png)
        self._view.figure(png)
        self._is_drawn = True
        self._next_drawing = started + (time.monotonic() - started) / _DRAWING_SHARE
