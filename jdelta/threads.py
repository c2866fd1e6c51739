"""Thread pools: one for computing, one for waiting on the store.

Tasks never submit tasks to their own pool, so a pool cannot deadlock on itself.
"""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

_ALLOWED = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
CORES = min(_ALLOWED or 1, 32)

_COMPUTE = futures.ThreadPoolExecutor(CORES, "jdelta-compute")
_IO = futures.ThreadPoolExecutor(64, "jdelta-io")


def compute(fn: Callable[[A], B], items: Iterable[A]) -> Generator[B, None, None]:
    """Like `map`, on all cores."""
    return _map(_COMPUTE, fn, items, ahead=4 * CORES)


def compute_all(fn: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Like `list(map(...))`, on all cores, for results that need no memory bound."""
    return list(_map(_COMPUTE, fn, items, ahead=1024))


def transfer(fn: Callable[[A], B], items: Iterable[A]) -> Generator[B, None, None]:
    """Like `map`, with eight requests in flight."""
    return _map(_IO, fn, items, ahead=8)


def _map(
    pool: futures.Executor, fn: Callable[[A], B], items: Iterable[A], ahead: int
) -> Generator[B, None, None]:
    """Yields results in order. However it ends, no task is left running."""
    pending: collections.deque[futures.Future[B]] = collections.deque()

    def take() -> B:
        result = pending[0].result()
        pending.popleft()
        return result

    try:
        for item in items:
            try:
                pending.append(pool.submit(fn, item))
            except RuntimeError:  # Pools refuse work once Python exits; an upload still finishes.
                pending.append(futures.Future())
                pending[-1].set_running_or_notify_cancel()
                _resolve(pending[-1], fn, item)
            if len(pending) >= ahead:
                yield take()
        while pending:
            yield take()
    finally:
        futures.wait([task for task in pending if not task.cancel()])


def _resolve(future: futures.Future[B], fn: Callable[[A], B], item: A) -> None:
    try:
        future.set_result(fn(item))
    except BaseException as error:
        future.set_exception(error)
