"""Tracks which of a trainer's workers are alive, and which of those are making progress."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from jdelta import notices, threads
from jdelta.notices import logger
from jdelta.rl.rollout.sampling_loop import Answer
from jdelta.rl.rollout.workers.mailbox import HEARTBEAT_SECONDS, ORDERS, RESULTS, Channel, Mailbox
from jdelta.rl.user_code import SerialExecutor

DEADLINE_TIMEOUTS = 10  # A worker that only compiles or downloads for this long is overdue.
_MOST_DOUBLINGS = 3


@dataclasses.dataclass(eq=False)
class WorkerState:
    """A worker, as its trainer sees it."""

    name: str
    channel: Channel
    version: int | None = None  # The last that it was told to use.
    held: set[int] = dataclasses.field(default_factory=set)  # Its episodes' tickets,
    owed: set[int] = dataclasses.field(default_factory=set)  # and those whose turns are wanted.
    has_answered: bool = False

    heartbeat: int | None = None
    silent: float = 0.0  # Seconds since `heartbeat` changed.
    progress: int | None = None
    unchecked: float = 0.0  # Seconds for which it has owed a turn, and has not been seen to move.
    is_live: bool = False
    is_overdue: bool = False

    @property
    def is_ready(self) -> bool:
        return self.is_live and not self.is_overdue

    def expect(self, ticket: int) -> None:
        if not self.owed:
            self.unchecked = 0.0
        self.owed.add(ticket)
        self.channel.listen(True)

    def settle(self, ticket: int) -> None:
        self.owed.discard(ticket)
        if not self.owed:
            self.channel.listen(False)

    def note_progress(self) -> None:
        self.unchecked = 0.0
        self.is_overdue = False


class _Poll(NamedTuple):
    """What one look at the store has shown."""

    heartbeats: dict[str, int | None]
    progress: dict[str, int | None]  # Of those that are past their deadline.
    devices: list[str]  # Of those that are new.


class HealthMonitor:
    """Polls the workers' heartbeats and progress. Its methods are for one event loop.

    Args:
        timeout: Seconds without a heartbeat after which a worker is dead.
        exited: Names the workers that are known to be dead, which saves waiting for `timeout`.
        on_overdue: Is told of a worker that beats, but has missed its deadline; or with None, that
            none has been ready for as long.
        on_join: Is given each new worker's description of its devices.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        timeout: float,
        exited: Callable[[], Collection[str]],
        on_overdue: Callable[[str | None], None] = lambda _: None,
        on_join: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.workers: dict[str, WorkerState] = {}
        self._mailbox = mailbox
        self._timeout = timeout
        self._doublings = 0  # Of the deadline.
        self._doubled_at = 0.0
        self._exited = exited
        self._on_overdue = on_overdue
        self._on_join = on_join
        self._executor = SerialExecutor()
        self._looked = 0.0
        self._unattended = 0.0  # Seconds for which none has been ready.
        self._wait = notices.Wait()

    def live(self) -> set[WorkerState]:
        return {worker for worker in self.workers.values() if worker.is_live}

    def ready(self) -> list[WorkerState]:
        """Lists the workers that can take episodes: none, if the last poll was too long ago."""
        if time.monotonic() - self._looked > 2 * HEARTBEAT_SECONDS:
            return []
        return [worker for worker in self.workers.values() if worker.is_ready]

    async def poll(self, receive: Callable[[WorkerState, list[Answer] | Exception], None]) -> None:
        """Updates every worker's state. `receive` will get what each new one sends."""
        late = [worker.name for worker in self.workers.values() if self._is_late(worker)]
        poll = await self._executor.call(self._read, late, set(self.workers))
        for description in poll.devices:
            self._on_join(description)
        exited = self._exited()
        # Time in which the store did not answer, or nobody asked, says nothing about a worker.
        watched = min(time.monotonic() - self._looked, 2 * HEARTBEAT_SECONDS)
        for name in sorted(poll.heartbeats.keys() - self.workers.keys()):
            self._add(name, receive)
        for worker in self.workers.values():
            self._mark(worker, poll, watched, has_exited=worker.name in exited)
        self._check_any_ready(watched)
        self._looked = time.monotonic()
        for name in poll.heartbeats:
            if not self.workers[name].is_live:  # If it was only slow, it will beat again.
                await self._executor.call(self._mailbox.forget, name)
            if name in exited:
                await self._executor.call(self.workers[name].channel.close)

    def note_answer(self, worker: WorkerState) -> None:
        """Records that a worker has sampled. Long after trouble, the deadline is as at first."""
        worker.has_answered = True
        worker.note_progress()
        if time.monotonic() - self._doubled_at > 2 * self._deadline:
            self._doublings = 0

    def close(self) -> None:
        for worker in self.workers.values():
            worker.channel.close()

    @property
    def _deadline(self) -> float:
        return DEADLINE_TIMEOUTS * self._timeout * 2**self._doublings

    def _double_deadline(self) -> None:
        """Doubles the deadline, up to a limit, since a worker may only have been slow."""
        self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)
        self._doubled_at = time.monotonic()

    def _read(self, late: list[str], known: set[str]) -> _Poll:
        self._mailbox.check_held()
        heartbeats = self._mailbox.heartbeats()
        progress = {name: self._mailbox.read_progress(name) for name in late}
        devices = threads.transfer(self._mailbox.read_devices, sorted(heartbeats.keys() - known))
        return _Poll(heartbeats, progress, list(filter(None, devices)))

    def _add(
        self, name: str, receive: Callable[[WorkerState, list[Answer] | Exception], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def deliver(results: list[Answer] | Exception) -> None:
            loop.call_soon_threadsafe(receive, self.workers[name], results)

        channel = Channel(self._mailbox, name, sends=ORDERS, receives=RESULTS, deliver=deliver)
        self.workers[name] = WorkerState(name, channel)

    def _mark(self, worker: WorkerState, poll: _Poll, watched: float, has_exited: bool) -> None:
        heartbeat = poll.heartbeats.get(worker.name, worker.heartbeat)
        worker.silent = worker.silent + watched if worker.heartbeat == heartbeat else 0.0
        worker.heartbeat = heartbeat
        was_ready = worker.is_ready
        is_beating = worker.name in poll.heartbeats and worker.silent <= self._timeout
        worker.is_live = is_beating and not has_exited
        if was_ready and worker.held and not worker.is_live:
            logger.warning("worker %s is gone; its episodes will go on elsewhere", worker.name)
        if worker.owed and worker.is_live:
            worker.unchecked += watched
        if worker.name in poll.progress and self._is_late(worker):
            self._check_deadline(worker, poll.progress[worker.name])

    def _is_late(self, worker: WorkerState) -> bool:
        is_due = bool(worker.owed) and worker.unchecked > self._deadline
        return worker.is_live and (is_due or worker.is_overdue)

    def _check_deadline(self, worker: WorkerState, progress: int | None) -> None:
        """Marks a worker as overdue, unless its sampler has moved, which renews its deadline."""
        if progress != worker.progress:
            worker.progress = progress
            worker.note_progress()
        elif not worker.is_overdue:
            logger.warning(
                "worker %s has sampled nothing for %.0f s; its episodes will go on elsewhere",
                worker.name,
                self._deadline,
            )
            worker.is_overdue = True
            self._double_deadline()
            self._on_overdue(worker.name)

    def _check_any_ready(self, watched: float) -> None:
        if not self._unattended:
            self._wait = notices.Wait()
        is_attended = any(worker.is_ready for worker in self.workers.values())
        self._unattended = 0.0 if is_attended else self._unattended + watched
        if self._unattended > self._deadline:  # They may be frozen, beats and all.
            self._double_deadline()
            self._unattended = watched
            self._on_overdue(None)
        if not is_attended:
            message = f"no worker is ready; waiting for one: jdelta worker {self._mailbox.url}"
            self._wait.mention(message, is_usual=True)
