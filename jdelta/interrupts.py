"""Ctrl-C and SIGTERM as exceptions that come once, and never in the middle of a change of state."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, Self

_SHOW_CURSOR = b"\x1b[?25h"


class Interrupts:
    """Turns signals into exceptions that come once, and that `held` can put off.

    In its `with` block, SIGTERM and SIGHUP raise `SystemExit`, and a second Ctrl-C exits.
    In a notebook the second one raises instead. A handler that the program has set is called in
    place of raising. Off the main thread, which alone gets signals, this does nothing.
    """

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._is_held = False
        self.pending: int | None = None  # A signal that has yet to be acted on.
        self._raised: BaseException | None = None
        self._ctrl_cs = 0
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (previous := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                self._previous[number] = previous
                self._cleanup.callback(signal.signal, number, previous)
                signal.signal(number, self._handle)
        _active.append(self)
        self._cleanup.callback(_active.remove, self)
        self._cleanup.enter_context(self._resending())
        if self._counts_ctrl_cs and not _is_interactive():
            self._cleanup.enter_context(_watching())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Puts off a signal until the block has ended."""
        was_held, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = was_held
        if was_held:
            return
        if self._raised:  # It may have been caught by a reward function, say.
            raise self._raised
        self._deliver(None)

    def leave_to_child(self) -> None:
        """Restores the handlers in a process that a reward has forked, which is not the run."""
        signal.set_wakeup_fd(-1)
        for number, previous in self._previous.items():
            signal.signal(number, previous)

    @property
    def _counts_ctrl_cs(self) -> bool:
        return self._previous.get(signal.SIGINT) is signal.default_int_handler

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._counts_ctrl_cs:
            self._ctrl_cs += 1
            if self._ctrl_cs > 1 and _is_interactive():
                raise KeyboardInterrupt
            if self._ctrl_cs > 1:
                _exit_now()
        self.pending = self.pending or number
        if not self._is_held:
            self._deliver(frame)

    def _deliver(self, frame: FrameType | None) -> None:
        number, self.pending = self.pending, None
        if number is None or self._raised:
            return
        try:
            if not callable(self._previous.get(number)):
                raise SystemExit(128 + number)
            self._previous[number](number, frame)
        except BaseException as error:
            self._raised = error
            raise

    @contextlib.contextmanager
    def _resending(self) -> Iterator[None]:
        """Raises again if Python dropped the exception.

        JAX has a garbage-collection callback, which is often the first Python code to run after a
        long call, and an exception raised in one is only printed.
        """
        previous = sys.unraisablehook

        def hook(unraisable: Any) -> None:
            if self._raised is None or unraisable.exc_value is not self._raised:
                previous(unraisable)
                return
            was_ctrl_c = isinstance(self._raised, KeyboardInterrupt)
            self.pending, self._raised = signal.SIGINT if was_ctrl_c else signal.SIGTERM, None
            # SIGTERM only gets the handler to run. Another SIGINT would count as a second Ctrl-C.
            threading.Timer(0.05, _thread.interrupt_main, [signal.SIGTERM]).start()

        sys.unraisablehook = hook
        try:
            yield
        finally:
            sys.unraisablehook = previous


def _after_fork() -> None:
    while _active:
        _active.pop().leave_to_child()


_active: list[Interrupts] = []
os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    """Counts Ctrl-Cs on another thread, since no handler runs while XLA compiles."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        count = 0
        with reader:
            while numbers := reader.recv(64):
                count += numbers.count(signal.SIGINT)
                if count > 1:
                    _exit_now()

    previous = signal.set_wakeup_fd(writer.fileno())
    if previous != -1:  # An event loop relies on it.
        signal.set_wakeup_fd(previous)
    threading.Thread(target=watch, name="jdelta-interrupts", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.close()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")


def _exit_now() -> None:
    if os.isatty(2):  # A progress bar hides it, and gets no chance to tidy up.
        os.write(2, _SHOW_CURSOR)
    os._exit(128 + signal.SIGINT)
