"""Thread pools, for computing and for waiting on the store.

An interrupt may reach the main thread between any two calls. `concurrent.futures` takes locks in
Python code, so an interrupt can leave one held for good. These pools use only locks and queues
that are written in C, and whichever way a caller leaves, no task of its own is still running.

Tasks never submit tasks to their own pool, so a pool cannot deadlock on itself.
"""

import _thread
import collections
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

A = TypeVar("A")
B = TypeVar("B")

_ALLOWED = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
CORES = min(_ALLOWED or 1, 32)
TRANSFER_BYTES = 64 << 20
# Work is counted in words that a compiled loop streams through.
CHANGE_WORDS = 32  # What coding or patching one change takes.
_PYTHON_WORDS = 1 << 15  # What the Python around one call takes, with the GIL.


class Latch:
    """An event that is set once, and unlike `threading.Event` is safe to interrupt a wait for."""

    def __init__(self) -> None:
        self.is_open = False
        self._closed = threading.Lock()
        self._closed.acquire()

    def open(self) -> None:
        self.is_open = True
        self._closed.release()

    def wait(self) -> None:
        """Waits until it is open.

        The system may hand a signal to any thread, and the main one then acts on it only when it
        next wakes. So it wakes often.
        """
        while not self.is_open:
            self.wait_briefly()

    def wait_briefly(self) -> None:
        """Waits until it is open, or for a tenth of a second.

        An interrupt may leave the lock held, which delays other waiters by no more than that.
        """
        if self._closed.acquire(timeout=0.1):
            self._closed.release()


def result_of(future: Future[B]) -> B:
    """Returns a future's result, and acts on any signal that comes while it waits."""
    done = Latch()
    future.add_done_callback(lambda _: done.open())
    done.wait()
    return future.result()


class _Task(Generic[B]):
    """A call that runs at most once."""

    _value: B

    def __init__(self, fn: Callable[[], B]) -> None:
        self._fn: Callable[[], B] | None = fn
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._finished = Latch()

    def run(self) -> None:
        with self._running:
            fn = self._fn
            if fn is None:
                return
            try:
                self._value = fn()
            except BaseException as error:
                self._error = error
            self._fn = fn = None
        self._finished.open()

    @property
    def is_finished(self) -> bool:
        return self._finished.is_open

    def result(self) -> B:
        self._finished.wait()
        if self._error:
            raise self._error
        return self._value

    def abandon(self) -> None:
        """Waits for the call if it has begun, and otherwise makes sure that it never does."""
        self._fn = None
        with self._running:
            pass


class _Pool:
    """A pool of up to `size` threads, which start as they are needed."""

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size
        self._reset()
        if hasattr(os, "register_at_fork"):  # A forked child has none of the threads.
            os.register_at_fork(after_in_child=self._reset)

    def submit(self, task: _Task[Any]) -> None:
        # A thread is found first. An interrupt may then waste one, but never strands a task.
        if self._find_thread():
            self._tasks.put(task)
        else:
            task.run()  # Python is exiting, but an upload that has begun should finish.

    def _find_thread(self) -> bool:
        """Claims an idle thread, or starts one if there is room. Returns False if that fails."""
        with contextlib.suppress(IndexError):
            self._idle.pop()
            return True
        if len(self._threads) < self._size:
            try:
                _thread.start_new_thread(self._serve, ())
            except RuntimeError:
                return False
        return True

    def _reset(self) -> None:
        self._tasks: queue.SimpleQueue[_Task[Any]] = queue.SimpleQueue()
        self._idle: collections.deque[None] = collections.deque(maxlen=self._size)
        self._threads: list[int] = []

    def _serve(self) -> None:
        self._threads.append(threading.get_ident())
        if self._threads.index(threading.get_ident()) >= self._size:
            return  # More were started at once than there is room for.
        threading.current_thread().name = f"jdelta-{self._name}"
        while True:
            self._tasks.get().run()
            self._idle.append(None)


_COMPUTE = _Pool("compute", CORES)
_IO = _Pool("io", 64)
_UNINTERRUPTED = _Pool("shelter", 1)  # Its own, so as not to queue behind a slow store.


def compute(
    fn: Callable[[A], B], items: Iterable[A], words: Callable[[A], int]
) -> Generator[B, None, None]:
    """Yields `fn` of each item in order, using all cores.

    A call of too few `words` to be worth handing over runs on this thread.
    """
    return _map(_COMPUTE, fn, items, lambda x: 0 if words(x) < _PYTHON_WORDS else 1 / (2 * CORES))


def compute_all(fn: Callable[[A], B], items: Iterable[A], words: int | None = None) -> list[B]:
    """Returns `fn` of each item, using all cores, for results that need no memory bound.

    Given the work of all the calls in `words`, it uses no more threads than that keeps busy. More
    would only pass the GIL around, which makes many small calls several times slower.
    """
    # Each thread draws items until none is left: a task for each would cost more than many do.
    waiting = collections.deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)
    failures: dict[int, BaseException] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):
            while not failures:
                index, item = waiting.popleft()
                try:
                    results[index] = fn(item)
                except BaseException as error:
                    failures[index] = error

    useful = CORES if words is None else 1 + words // (_PYTHON_WORDS * max(len(waiting), 1))
    tasks = [_Task(work) for _ in range(min(CORES, useful, len(waiting)))]
    try:
        for task in tasks:
            _COMPUTE.submit(task)
        for task in tasks:
            task.result()
    finally:
        waiting.clear()
        for task in tasks:
            task.abandon()
    if failures:
        raise failures[min(failures)]
    return results


def transfer(
    fn: Callable[[A], B], items: Iterable[A], nbytes: Callable[[A], int] = lambda _: 0
) -> Generator[B, None, None]:
    """Yields `fn` of each item in order, with a bounded number of requests and bytes in flight."""
    return _map(_IO, fn, items, lambda item: max(nbytes(item) / TRANSFER_BYTES, 1 / 32))


def uninterrupted(fn: Callable[[], B]) -> B:
    """Runs `fn` to its end or not at all. Only the main thread gets signals, so it uses another."""
    if threading.current_thread() is not threading.main_thread():
        return fn()
    task = _Task(fn)
    try:
        _UNINTERRUPTED.submit(task)
        return task.result()
    finally:
        task.abandon()


def _map(
    pool: _Pool, fn: Callable[[A], B], items: Iterable[A], share: Callable[[A], float]
) -> Generator[B, None, None]:
    """Yields results in order, running ahead until the tasks' shares add up to 1.

    An item with no share is not handed to the pool.
    """
    pending: collections.deque[tuple[_Task[B], float]] = collections.deque()
    load = 0.0

    def take() -> B:
        nonlocal load
        result = pending[0][0].result()
        load -= pending.popleft()[1]
        return result

    try:
        for item in items:
            part = share(item)
            if not (part or pending):
                yield fn(item)
                continue
            task = _Task(functools.partial(fn, item))
            pending.append((task, part))
            if part:
                pool.submit(task)
            else:
                task.run()
            load += part
            while load >= 1 or (pending and pending[0][0].is_finished):
                yield take()
        while pending:
            yield take()
    finally:
        for task, _ in reversed(pending):
            task.abandon()
