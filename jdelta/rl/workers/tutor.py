"""A worker's EAGLE drafter: trained while the worker is idle, and shared through a stream."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jdelta.drafter import stream
from jdelta.drafter.buffer import Buffer, Rollout
from jdelta.drafter.design import Design
from jdelta.drafter.eagle import WINDOW, with_vocab
from jdelta.drafter.training import DrafterTrainer
from jdelta.errors import JdeltaError
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.notices import logger
from jdelta.rl.rollout.requests import Recording, Request

_BUFFER_BYTES = 1 << 30
_BUFFER_TOKENS = 1 << 17  # Older rollouts came from a policy that has since moved.
_PASSES = 4  # Over the buffer in one turn. More would only memorise it.
_RAMP = 20
_SHARE_SECONDS = 10.0


class Subject(NamedTuple):
    """What a tutor is to train."""

    url: str  # Of the drafter's stream.
    store_timeout: float
    drafter: Design
    policy: Config
    dtype: np.dtype  # Of the policy's hidden states.

    @property
    def buffer_tokens(self) -> int:
        width = len(self.drafter.training_taps(self.policy)) * self.policy.width
        return min(_BUFFER_BYTES // (width * self.dtype.itemsize), _BUFFER_TOKENS)


def recording(subject: Subject, max_new_tokens: int) -> Recording:
    """One for the whole run, since another would be another program."""
    most = subject.buffer_tokens // min(max_new_tokens, WINDOW, subject.policy.context)
    return Recording(subject.drafter.training_taps(subject.policy), rows=max(most, 1))


def choose_recorded(subject: Subject, requests: Sequence[Request], rows: int, taken: int) -> None:
    """Marks as many requests as the buffer has room for, evenly spread. No others' are read.

    Args:
        rows: The most that may be marked at once.
        taken: How many are already.
    """
    each = max(len(request.prompt) + min(request.remaining, WINDOW) for request in requests)
    most = min(max(subject.buffer_tokens // each, 1), rows)
    count = min(most - taken, len(requests))
    for index in range(count):
        request = requests[index * len(requests) // count]
        request.recorded = min(request.remaining, WINDOW)


def tables(params: Params) -> Params:
    """All that training reads of a policy: its embeddings and its head."""
    return {**params, "layers": []}


class Tutor:
    """After each step one worker has the turn to train. It starts from the newest drafter."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._follower = stream.Follower(subject.url, subject.drafter, subject.store_timeout)
        self.version, self.eagle = self._follower.newest()
        self._buffer = Buffer(subject.buffer_tokens)
        self._tables: Params = {}  # The policy's, for the length of a turn.
        self._trainer: DrafterTrainer | None = None
        self._budget = self._updates = 0
        self._agreement = 0.0  # With the policy's first choice, on recent batches.
        self._unshared_since: float | None = None
        self._uploads = ThreadPoolExecutor(1, "jdelta-drafter")

    def observe(self, rollouts: Iterable[Rollout]) -> None:
        for one in rollouts:
            self._buffer.add(one)

    def catch_up(self) -> None:
        """Takes what another worker has published, if anything."""
        version, eagle = self._follower.newest()
        if version > self.version:
            self.version, self.eagle = version, eagle

    def begin_turn(self, tables: Params) -> None:
        if not self._buffer.size:
            return
        self.catch_up()
        self._tables = jax.device_put(tables)
        known = np.asarray(self.eagle.vocab)
        vocab = self._buffer.commonest(known.size, self.subject.policy.vocab, known)
        eagle = with_vocab(self.eagle, vocab, self._tables)
        self._trainer = self._trainer or DrafterTrainer(eagle)
        self._trainer.restart_from(eagle)
        self._budget = -(-_PASSES * self._buffer.size // self._trainer.tokens)

    def update(self) -> bool:
        """Makes one update, if this worker has the turn and there is more to learn."""
        if not (self._trainer and self._budget):
            self.end_turn()
            return False
        self._budget, self._updates = self._budget - 1, self._updates + 1
        # The rate that a new drafter needs would undo what a good one knows.
        pace = min(self._updates / _RAMP, 1) * (1 - self._agreement) ** 2
        metrics = self._trainer.update(self._buffer, self.subject.policy, self._tables, pace)
        if not np.isfinite(metrics.loss):  # Its optimiser is spoilt too.
            self._trainer = None
            return False
        self.eagle = self._trainer.eagle
        self._agreement += (float(metrics.agreement) - self._agreement) / min(self._updates, _RAMP)
        self._unshared_since = self._unshared_since or time.monotonic()
        if time.monotonic() - self._unshared_since > _SHARE_SECONDS:
            self._share()
        return True

    def end_turn(self) -> None:
        self._budget, self._tables = 0, {}
        if self._unshared_since:
            self._share()

    def close(self) -> None:
        self.end_turn()
        self._uploads.shutdown()

    def _share(self) -> None:
        eagle, self._unshared_since = self.eagle, None
        url, timeout = self.subject.url, self.subject.store_timeout

        def upload() -> None:
            try:
                self.version = max(stream.publish(url, eagle, timeout), self.version)
            except JdeltaError as error:  # The next turn's drafter will do as well.
                logger.warning("the drafter was not shared: %s", error)

        self._uploads.submit(upload)
