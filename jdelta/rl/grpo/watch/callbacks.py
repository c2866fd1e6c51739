"""Calling Transformers' `TrainerCallback`s, and the state that they and the rewards are shown."""

import math
from collections.abc import Iterable
from typing import Any

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.models.checkpoint import Checkpoint, import_transformers
from jdelta.notices import logger
from jdelta.rl.grpo.schedule import Schedule

_EVENTS = frozenset(
    "on_train_begin on_epoch_begin on_step_begin on_step_end on_log on_epoch_end on_evaluate "
    "on_save on_train_end".split()
)


class Callbacks:
    """Some callbacks, with their `TrainerState` and their `TrainerControl`."""

    def __init__(
        self, callbacks: Iterable[Any], schedule: Schedule, checkpoint: Checkpoint
    ) -> None:
        self._callbacks: list[Any] = []
        self._schedule = schedule
        self._checkpoint = checkpoint
        for callback in callbacks:
            self.add(callback)
        self.reset()

    def add(self, callback: Any) -> None:
        """It may be a class."""
        if isinstance(callback, type):
            callback = callback()
        name = type(callback).__name__
        if not any(hasattr(callback, event) for event in _EVENTS):
            raise UsageError(f"callbacks has a {name}, which is no TrainerCallback; see on_step")
        if unused := sorted(_own_events(callback) - _EVENTS):
            logger.warning("jdelta never calls %s of %s", notices.listing(unused), name)
        self._callbacks.append(callback)

    def reset(self) -> None:
        transformers = import_transformers()
        schedule = self._schedule
        self.control = transformers.TrainerControl()
        self.state = transformers.TrainerState(
            max_steps=schedule.steps,
            logging_steps=schedule.log_every,
            eval_steps=schedule.evaluate_every,
            save_steps=schedule.save_every,
            train_batch_size=schedule.args.per_device_train_batch_size,
            num_train_epochs=math.ceil(schedule.epoch(schedule.steps) or 0),
        )

    def have(self, event: str) -> bool:
        return any(event in _own_events(callback) for callback in self._callbacks)

    def call(self, event: str, **more: Any) -> None:
        checkpoint = self._checkpoint
        for callback in self._callbacks:
            if method := getattr(callback, event, None):
                tokenizer = checkpoint.tokenizer if checkpoint.has_tokenizer else None
                given = {"model": None, "processing_class": tokenizer} | more
                returned = method(self._schedule.args, self.state, self.control, **given)
                self.control = returned or self.control


def _own_events(callback: Any) -> set[str]:
    """Those that it does not merely inherit from `TrainerCallback`."""
    base = import_transformers().TrainerCallback
    kinds = [kind for kind in type(callback).__mro__ if kind is not base]
    return {name for kind in kinds for name in vars(kind) if name.startswith("on_")}
