"""A tutor at idle priority, for a CPU, whose cores the trainer and the samplers need first.

It takes a process of its own. XLA's threads are shared by all of a process's programs, and a
thread that has been lowered to idle priority cannot be raised again without privileges. The worker
never waits for this process, which a busy machine may starve. It gets drafters from their stream.
"""

import contextlib
import itertools
import logging
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jdelta.drafter import stream
from jdelta.drafter.buffer import Rollout
from jdelta.models.decoder import Params
from jdelta.notices import logger
from jdelta.rl import compilation
from jdelta.rl.workers import children
from jdelta.rl.workers.tutor import Subject, Tutor

_BACKLOG = 6  # Calls that wait for a starved tutor. Older ones are dropped.
_LAST_SHARE_SECONDS = 5.0
_TRAINING, _RESTING = b"training\n", b"resting\n"

# The priority is set before any library starts a thread, so that all inherit it. Being nice alone
# is not enough: the trainer's threads would still queue for a core when they wake.
_START = f"""
import contextlib, os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.nice(19)
with contextlib.suppress(AttributeError, OSError):  # Only Linux has it, and not every sandbox.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
from {__name__} import main
main()
"""


class IdleTutor:
    """Has the methods of a `Tutor`, and passes the training on to one in another process."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._follower = stream.Follower(subject.url, subject.drafter, subject.store_timeout)
        self.version, self.eagle = self._follower.newest()
        self._is_training = self._has_trained = self._is_closed = False
        self._calls: queue.Queue[tuple[Any, ...]] = queue.Queue(_BACKLOG)
        self._process: Any = subprocess.Popen(
            children.command(_START),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=self._send, args=[subject], daemon=True).start()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def observe(self, rollouts: Sequence[Rollout]) -> None:
        self._call("observe", rollouts)

    def catch_up(self) -> None:
        self.version, self.eagle = self._follower.newest()

    def begin_turn(self, tables: Params) -> None:
        self._call("begin_turn", jax.tree.map(np.array, tables))  # The next sync patches these.

    def update(self) -> bool:
        """Waits a moment if the other process is training, and says whether it was."""
        if self._is_training:
            time.sleep(0.05)
        return self._is_training

    def end_turn(self) -> None:
        self._call("end_turn")

    def close(self) -> None:
        self._is_closed = True
        self._call()  # With no method, it ends the input.
        self._listener.join(_LAST_SHARE_SECONDS if self._has_trained else 0)
        self._process.kill()

    def _call(self, *call: Any) -> None:
        if self._calls.full():
            with contextlib.suppress(queue.Empty):
                self._calls.get_nowait()
        self._calls.put(call)

    def _send(self, subject: Subject) -> None:
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            for message in itertools.chain([subject], iter(self._calls.get, ())):
                pickle.dump(message, pipe)
                pipe.flush()

    def _listen(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                if line in (_TRAINING, _RESTING):
                    self._is_training = line == _TRAINING
                    self._has_trained |= self._is_training
                else:
                    logger.warning(
                        "the drafter's trainer: %s", line.decode(errors="replace").rstrip()
                    )
        self._is_training = False
        if (status := self._process.wait()) and not self._is_closed:
            logger.warning("this worker no longer trains the drafter: that ended with %d", status)


def main() -> None:
    """Serves the calls on its standard input, until the worker closes that or dies."""
    logging.basicConfig(format="%(message)s")
    compilation.cache_on_disk()
    tutor = Tutor(pickle.load(sys.stdin.buffer))
    calls: queue.Queue[tuple[Any, ...] | None] = queue.Queue(_BACKLOG)

    def receive() -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        calls.put(None)

    threading.Thread(target=receive, daemon=True).start()
    with contextlib.closing(tutor):
        while call := calls.get():
            name, *arguments = call
            getattr(tutor, name)(*arguments)
            if name == "begin_turn":
                _report(_TRAINING)
                while calls.empty() and tutor.update():
                    pass
                _report(_RESTING)


def _report(state: bytes) -> None:
    sys.stdout.buffer.write(state)
    sys.stdout.buffer.flush()
