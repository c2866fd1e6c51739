"""Which of a trainer's workers are alive, and which of those are getting anywhere."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from jdelta import notices, threads
from jdelta.notices import logger
from jdelta.rl.lanes import Lane
from jdelta.rl.workers.board import BEAT_SECONDS, ORDERS, RESULTS, Board
from jdelta.rl.workers.line import Line
from jdelta.rl.workers.orders import Answer

DEADLINE_TIMEOUTS = 10  # A worker that only compiles or downloads for this long is overdue.
_MOST_DOUBLINGS = 3


@dataclasses.dataclass(eq=False)
class Member:
    """A worker, as its trainer sees it."""

    name: str
    line: Line
    version: int | None = None  # The last that it was told to use.
    held: set[int] = dataclasses.field(default_factory=set)  # Its episodes' tickets,
    owed: set[int] = dataclasses.field(default_factory=set)  # and those whose turns are wanted.
    has_answered: bool = False

    beat: int | None = None
    silent: float = 0.0  # Seconds since `beat` changed.
    pulse: int | None = None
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
        self.line.listen(True)

    def settle(self, ticket: int) -> None:
        self.owed.discard(ticket)
        if not self.owed:
            self.line.listen(False)

    def note_progress(self) -> None:
        self.unchecked = 0.0
        self.is_overdue = False


class _Roll(NamedTuple):
    beats: dict[str, int | None]
    pulses: dict[str, int | None]  # Of those that are past their deadline.
    devices: list[str]  # Of those that are new.


class Roster:
    """Its methods are for one event loop.

    Args:
        timeout: Seconds without a beat after which a worker is dead.
        exited: Names the workers that are known to be dead, which saves waiting for `timeout`.
        on_overdue: Is told of a worker that beats, but has missed its deadline; or with None, that
            none has been ready for as long.
        on_join: Is given each new worker's description of its devices.
    """

    def __init__(
        self,
        board: Board,
        timeout: float,
        exited: Callable[[], Collection[str]],
        on_overdue: Callable[[str | None], None] = lambda _: None,
        on_join: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.members: dict[str, Member] = {}
        self._board = board
        self._timeout = timeout
        self._doublings = 0  # Of the deadline.
        self._doubled_at = 0.0
        self._exited = exited
        self._on_overdue = on_overdue
        self._on_join = on_join
        self._lane = Lane()
        self._looked = 0.0
        self._unattended = 0.0  # Seconds for which none has been ready.
        self._wait = notices.Wait()

    def live(self) -> set[Member]:
        return {member for member in self.members.values() if member.is_live}

    def ready(self) -> list[Member]:
        """None, if the last roll was too long ago to say."""
        if time.monotonic() - self._looked > 2 * BEAT_SECONDS:
            return []
        return [member for member in self.members.values() if member.is_ready]

    async def take_roll(self, receive: Callable[[Member, list[Answer] | Exception], None]) -> None:
        """`receive` will get what each new member sends, in this loop."""
        late = [member.name for member in self.members.values() if self._is_late(member)]
        roll = await self._lane.call(self._read, late, set(self.members))
        for description in roll.devices:
            self._on_join(description)
        exited = self._exited()
        # Time in which the store did not answer, or nobody asked, says nothing about a worker.
        watched = min(time.monotonic() - self._looked, 2 * BEAT_SECONDS)
        for name in sorted(roll.beats.keys() - self.members.keys()):
            self._enrol(name, receive)
        for member in self.members.values():
            self._mark(member, roll, watched, has_exited=member.name in exited)
        self._check_attendance(watched)
        self._looked = time.monotonic()
        for name in roll.beats:
            if not self.members[name].is_live:  # If it was only slow, it will beat again.
                await self._lane.call(self._board.forget, name)
            if name in exited:
                await self._lane.call(self.members[name].line.close)

    def note_answer(self, member: Member) -> None:
        """Records that a member has sampled. Long after trouble, the deadline is as at first."""
        member.has_answered = True
        member.note_progress()
        if time.monotonic() - self._doubled_at > 2 * self._deadline:
            self._doublings = 0

    def close(self) -> None:
        for member in self.members.values():
            member.line.close()

    @property
    def _deadline(self) -> float:
        return DEADLINE_TIMEOUTS * self._timeout * 2**self._doublings

    def _double_deadline(self) -> None:
        """Doubles the deadline, up to a limit, since a worker may only have been slow."""
        self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)
        self._doubled_at = time.monotonic()

    def _read(self, late: list[str], known: set[str]) -> _Roll:
        self._board.check_held()
        beats = self._board.beats()
        pulses = {name: self._board.read_pulse(name) for name in late}
        devices = threads.transfer(self._board.read_devices, sorted(beats.keys() - known))
        return _Roll(beats, pulses, list(filter(None, devices)))

    def _enrol(
        self, name: str, receive: Callable[[Member, list[Answer] | Exception], None]
    ) -> None:
        loop = asyncio.get_running_loop()

        def deliver(results: list[Answer] | Exception) -> None:
            loop.call_soon_threadsafe(receive, self.members[name], results)

        line = Line(self._board, name, sends=ORDERS, receives=RESULTS, deliver=deliver)
        self.members[name] = Member(name, line)

    def _mark(self, member: Member, roll: _Roll, watched: float, has_exited: bool) -> None:
        beat = roll.beats.get(member.name, member.beat)
        member.silent = member.silent + watched if member.beat == beat else 0.0
        member.beat = beat
        was_ready = member.is_ready
        is_beating = member.name in roll.beats and member.silent <= self._timeout
        member.is_live = is_beating and not has_exited
        if was_ready and member.held and not member.is_live:
            logger.warning("worker %s is gone; its episodes will go on elsewhere", member.name)
        if member.owed and member.is_live:
            member.unchecked += watched
        if member.name in roll.pulses and self._is_late(member):
            self._check_deadline(member, roll.pulses[member.name])

    def _is_late(self, member: Member) -> bool:
        is_due = bool(member.owed) and member.unchecked > self._deadline
        return member.is_live and (is_due or member.is_overdue)

    def _check_deadline(self, member: Member, pulse: int | None) -> None:
        """A deadline is renewed for as long as the sampler moves, however long that is."""
        if pulse != member.pulse:
            member.pulse = pulse
            member.note_progress()
        elif not member.is_overdue:
            logger.warning(
                "worker %s has sampled nothing for %.0f s; its episodes will go on elsewhere",
                member.name,
                self._deadline,
            )
            member.is_overdue = True
            self._double_deadline()
            self._on_overdue(member.name)

    def _check_attendance(self, watched: float) -> None:
        if not self._unattended:
            self._wait = notices.Wait()
        is_attended = any(member.is_ready for member in self.members.values())
        self._unattended = 0.0 if is_attended else self._unattended + watched
        if self._unattended > self._deadline:  # They may be frozen, beats and all.
            self._double_deadline()
            self._unattended = watched
            self._on_overdue(None)
        if not is_attended:
            message = f"no worker is ready; waiting for one: jdelta worker {self._board.url}"
            self._wait.mention(message, is_usual=True)
