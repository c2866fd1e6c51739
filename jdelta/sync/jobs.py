"""Background work whose failure always reaches the caller, and only once."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from jdelta.store.stream import logger

T = TypeVar("T")


class Job(futures.Future[T]):
    """A future that knows whether anybody has been told how it ended."""

    seen = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def failed(self) -> bool:
        """Waits for the end, without counting as having been told."""
        return super().exception() is not None

    def raise_unseen(self) -> None:
        if self.failed() and not self.seen:
            self.result()


class Worker:
    """Runs jobs one after another. Python waits for them before it exits."""

    def __init__(self, name: str) -> None:
        self._pool = futures.ThreadPoolExecutor(1, f"jdelta-{name}")

    def submit(self, what: str, fn: Callable[[], T]) -> Job[T]:
        job: Job[T] = Job()
        job.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result = fn()
            except BaseException as error:
                logger.warning("%s failed: %s", what, error)
                job.set_exception(error)
            else:
                job.set_result(result)

        self._pool.submit(run)
        return job

    def close(self) -> None:
        self._pool.shutdown()
