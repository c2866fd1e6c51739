"""Thread pools: one for computing, one for waiting on the store.

Tasks never submit tasks to their own pool, so a pool cannot deadlock on itself.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from typing import Any, TypeVar

A = TypeVar("A")
B = TypeVar("B")

_ALLOWED = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
CORES = min(_ALLOWED or 1, 32)
TRANSFER_BYTES = 64 << 20

_COMPUTE = futures.ThreadPoolExecutor(CORES, "jdelta-compute")
_IO = futures.ThreadPoolExecutor(64, "jdelta-io")


def compute(fn: Callable[[A], B], items: Iterable[A]) -> Generator[B, None, None]:
    """Like `map`, on all cores."""
    return _map(_COMPUTE, fn, items, lambda _: 1 / (2 * CORES))


def compute_all(fn: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Like `list(map(...))`, on all cores, for results that need no memory bound."""
    # Each thread draws items until none is left: a future for each would cost more than many do.
    waiting = collections.deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)
    failures: dict[int, BaseException] = {}

    def work(_: int) -> None:
        with contextlib.suppress(IndexError):
            while not failures:
                index, item = waiting.popleft()
                try:
                    results[index] = fn(item)
                except BaseException as error:
                    failures[index] = error

    tasks = [_submit(_COMPUTE, work, i) for i in range(min(CORES, len(waiting)))]
    try:
        futures.wait(tasks)
    finally:
        waiting.clear()
        futures.wait(tasks)
    if failures:
        raise failures[min(failures)]
    return results


def transfer(
    fn: Callable[[A], B], items: Iterable[A], nbytes: Callable[[A], int] = lambda _: 0
) -> Generator[B, None, None]:
    """Like `map`, with a bounded number of requests and of bytes in flight."""
    return _map(_IO, fn, items, lambda item: max(nbytes(item) / TRANSFER_BYTES, 1 / 32))


def _map(
    pool: futures.Executor, fn: Callable[[A], B], items: Iterable[A], share: Callable[[A], float]
) -> Generator[B, None, None]:
    """Yields results in order, running ahead until the tasks' shares add up to 1.

    However it ends, no task is left running.
    """
    pending: collections.deque[tuple[futures.Future[B], float]] = collections.deque()
    load = 0.0

    def take() -> B:
        nonlocal load
        result = pending[0][0].result()
        load -= pending.popleft()[1]
        return result

    try:
        for item in items:
            pending.append((_submit(pool, fn, item), share(item)))
            load += pending[-1][1]
            while load >= 1:
                yield take()
        while pending:
            yield take()
    finally:
        futures.wait([task for task, _ in pending if not task.cancel()])


def _submit(pool: futures.Executor, fn: Callable[[A], B], item: A) -> futures.Future[B]:
    try:
        return pool.submit(fn, item)
    except RuntimeError as error:
        if not str(error).startswith("cannot schedule"):
            raise
    # Pools refuse work once Python is exiting, but an upload that has begun should still finish.
    done: futures.Future[B] = futures.Future()
    done.set_result(fn(item))
    return done
