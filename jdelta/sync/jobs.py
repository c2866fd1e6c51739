"""Background work whose failure always reaches the caller, and only once."""

from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from jdelta import threads
from jdelta.notices import logger

T = TypeVar("T")


class Job(futures.Future[T]):
    """A future that knows whether anybody has been told how it ended.

    Waiting for it with no timeout takes none of `Future`'s locks until the work has ended, so an
    interrupt cannot leave one held that the work still needs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.ended = threads.Latch()
        self.add_done_callback(lambda _: self.ended.open())  # Before any that asks for the result.
        self._error: BaseException | None = None
        self._seen = False

    def run(self, fn: Callable[[], T]) -> None:
        try:
            result = fn()
        except BaseException as error:
            self._error = error
            self.set_exception(error)
        else:
            self.set_result(result)

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None:
            self.ended.wait()
        error = super().exception(timeout)
        self._seen = True
        return error

    def failed(self) -> bool:
        """Waits for the end, and returns whether it failed. That does not count as being told."""
        self.ended.wait()
        return self._error is not None

    def raise_unseen(self) -> None:
        """Waits for the end, and raises its error unless somebody has been told of it."""
        if self.failed() and not self._seen:
            self.result()


class JobQueue:
    """A thread that runs jobs one after another. Python waits for them before it exits."""

    def __init__(self, name: str) -> None:
        self._pool = futures.ThreadPoolExecutor(1, f"jdelta-{name}")

    def submit(self, what: str, fn: Callable[[], T]) -> Job[T]:
        def logged() -> T:
            try:
                return fn()
            except BaseException as error:
                logger.warning("%s failed: %s", what, error)
                raise

        job: Job[T] = Job()
        threads.uninterrupted(lambda: self._pool.submit(job.run, logged))
        return job

    def close(self) -> None:
        self._pool.shutdown()
