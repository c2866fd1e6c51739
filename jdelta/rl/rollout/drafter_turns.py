"""When a sampler trains its EAGLE drafter, and on which rollouts.

At each version one sampler has a turn: the first to run out of episodes. One that had hardly any
free time at the last version asks for the turn at once, and trains between its launches.
"""

import contextlib
from collections.abc import Callable, Container, Iterator

import jax
from msgspec import Struct

from jdelta.drafter.eagle import WINDOW
from jdelta.drafter.online import BackgroundTrainer, OnlineConfig, OnlineTrainer, policy_tables
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, Request
from jdelta.engine.speculation import Speculator
from jdelta.notices import logger

_TRAINING_SHARE = 0.02  # Of its time, that a sampler which is never idle gives the drafter.
_UPDATE = "the drafter's update", None  # Its key in the `Compiler`.


class TrainingBudget(Struct):
    """A sampler's seconds since the last version, and those that the drafter could use."""

    elapsed: float = 0.0
    free: float = 0.0  # With no episodes.
    borrowed: float = 0.0  # From sampling.

    @property
    def is_starved(self) -> bool:
        return self.free < _TRAINING_SHARE * self.elapsed

    @property
    def is_owed(self) -> bool:
        return self.free + self.borrowed < _TRAINING_SHARE * self.elapsed


class DrafterTurns:
    """Feeds a drafter's trainer with one sampler's rollouts, and the sampler with its results.

    Args:
        claim: Says whether this sampler is the one to train at a version.
        active: The requests that the sampler has not finished with.
    """

    def __init__(
        self,
        trainer: OnlineTrainer | BackgroundTrainer,
        claim: Callable[[int], bool],
        policy: Policy,
        speculator: Speculator,
        recording: Recording,
        active: Container[Request],
    ) -> None:
        self.budget = TrainingBudget()
        self._trainer = trainer
        self._claim = claim
        self._policy = policy
        self._speculator = speculator
        self._recording = recording
        self._active = active
        self._recorded: list[Request] = []  # Until the trainer gets them.
        self._has_rollouts = self._has_given_up = False
        self._is_turn_due = self._trains_while_busy = False

    def record(self, entering: list[Request]) -> None:
        """Marks some of the requests that are entering, to have their hidden states kept."""
        fresh = [request for request in entering if not request.completion]
        if fresh and not self._has_given_up:
            rows, taken = self._recording.rows, len(self._recorded)
            self._recorded += choose_recorded(self._trainer.config, fresh, rows, taken)

    def forget_recorded(self) -> None:
        self._recorded = []

    def end_turn(self, is_new_version: bool) -> None:
        """Stops training, which a sync needs, and has the sampler draft with the newest drafter."""
        self._trainer.end_turn()
        self._trainer.catch_up()
        self._speculator.use(self._trainer.eagle)
        self._hand_over_recorded()
        self._trains_while_busy = False
        if is_new_version:
            self._is_turn_due, self.budget = self.budget.is_starved, TrainingBudget()

    def begin_turn_if_due(self, is_idle: bool) -> None:
        """Asks for this version's turn, if it is time to. No sync may be due."""
        if not (self._is_turn_due or (is_idle and self._recorded)):
            return
        self._hand_over_recorded()
        self._is_turn_due, self._trains_while_busy = False, self._is_turn_due
        if self._has_rollouts and not self._has_given_up and self._claim(self._policy.version or 0):
            with self._giving_up_without_memory():
                self._trainer.begin_turn(policy_tables(self._policy.params))

    def update(self, is_idle: bool) -> bool:
        """Makes one update if there is time for it, and says whether it did."""
        trainer, compiler = self._trainer, self._speculator.compiler
        if isinstance(trainer, BackgroundTrainer):  # It uses whatever time is left.
            return is_idle and trainer.update()
        if not (is_idle or (self._trains_while_busy and self.budget.is_owed)):
            return False
        if trainer.has_turn and _UPDATE not in compiler.ready:
            compiler.start(_UPDATE, trainer.compile)
            return False
        with self._giving_up_without_memory():
            return trainer.update()
        return False

    def _hand_over_recorded(self) -> None:
        ended = [request for request in self._recorded if request not in self._active]
        self._recorded = [request for request in self._recorded if request in self._active]
        if sequences := [request.rollout() for request in ended if request.later_states]:
            self._trainer.observe(sequences)
            self._has_rollouts = True

    @contextlib.contextmanager
    def _giving_up_without_memory(self) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or not isinstance(
                self._trainer, OnlineTrainer
            ):
                raise
            logger.warning("this sampler has too little memory to go on training the drafter")
            self._has_given_up = True
            self._trainer.give_up()


def choose_recorded(
    online: OnlineConfig, requests: list[Request], rows: int, taken: int
) -> list[Request]:
    """Marks as many requests as the drafter's buffer has room for, evenly spread."""
    each = max(len(request.prompt) + min(request.remaining, WINDOW) for request in requests)
    count = min(min(max(online.buffer_tokens // each, 1), rows) - taken, len(requests))
    chosen = [requests[index * len(requests) // count] for index in range(count)]
    for request in chosen:
        request.recorded = min(request.remaining, WINDOW)
        request.records_cached = False
    return chosen


def recording_for(online: OnlineConfig, max_new_tokens: int) -> Recording:
    """Says which hidden states to record, for the whole run: a change would compile anew."""
    longest = min(max_new_tokens, WINDOW, online.policy.max_position_embeddings)
    rows = max(online.buffer_tokens // longest, 1)
    return Recording(online.drafter.training_taps(online.policy), rows)
