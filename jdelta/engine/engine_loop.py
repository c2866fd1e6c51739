"""The loop through which any number of threads share one engine, and the jobs that they give it."""

import atexit
import collections
import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import TypeVar

import jax

from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, Request
from jdelta.errors import UsageError
from jdelta.threads import Latch

T = TypeVar("T")

_LOOP_THREAD = "jdelta-engine"
_CALLBACK_THREAD = "jdelta-callbacks"
_CALLBACK_GRACE = 5.0  # Seconds that running done-callbacks get when Python exits.
_EXITING = Latch()  # Opens when Python begins to exit.


class Job:
    """The requests of one call, which enter an `EngineLoop` together and see one set of weights.

    A caller touches only flags and latches, so an interrupt cannot leave a lock held.

    Attributes:
        is_cancelled: Any thread may set it. The loop then drops the requests before its next step.
        release: Makes the job exclusive. It finishes as soon as the engine is empty, and the loop
            then leaves the engine and the weights alone until this latch opens.
    """

    def __init__(self, requests: Sequence[Request], release: Latch | None = None) -> None:
        self.requests = requests
        self.release = release
        self.is_cancelled = False
        self.is_recording = any(request.recorded for request in requests)
        self.precision = jax.default_matmul_precision.value  # Each thread has its own.
        self.error: BaseException | None = None
        self.on_finish: Callable[[], None] | None = None
        self._unfinished = list(requests)
        self._finished = Latch()

    def has_ended(self) -> bool:
        """Returns whether all of its requests have."""
        while self._unfinished and self._unfinished[-1].finish_reason:
            self._unfinished.pop()
        return not self._unfinished

    def finish(self, error: BaseException | None = None) -> None:
        """Hands the job back to its caller, unless that has been done."""
        if self._finished.is_open:
            return
        self.error = error
        on_finish, self.on_finish = self.on_finish, None  # A kept future must not keep a sampler.
        self._finished.open()
        if on_finish:
            on_finish()

    def wait(self) -> None:
        """Waits for `finish`, and raises any error that it was given."""
        self._finished.wait()
        if self.error:
            raise self.error


class JobFuture(Future[T]):
    """The future of what `result` returns when a job has finished.

    It is pending until then, and never running, because a running future cannot be cancelled.
    """

    def __init__(self, job: Job, result: Callable[[], T]) -> None:
        super().__init__()
        self._job = job
        self._ended = Latch()
        job.on_finish = lambda: self._resolve(result)

    def result(self, timeout: float | None = None) -> T:
        if timeout is None:
            self._ended.wait()  # `Future`'s own wait would miss a Ctrl-C that another thread got.
        return super().result(timeout)

    def _resolve(self, result: Callable[[], T]) -> None:
        with contextlib.suppress(InvalidStateError):  # It has been cancelled.
            if self._job.error:
                self.set_exception(self._job.error)
                return
            try:
                value = result()
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(value)

    def _invoke_callbacks(self) -> None:
        """Runs the done-callbacks. `Future` calls this once, and has no public hook for it."""
        invoke = super()._invoke_callbacks  # type: ignore[misc]
        self._ended.open()
        if self.cancelled():
            self._job.is_cancelled = True
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.
            invoke()
        elif self._done_callbacks and not _EXITING.is_open:  # type: ignore[attr-defined]
            # On the loop's thread a slow one would idle the device, and one that calls the sampler
            # would wait for itself.
            try:
                threading.Thread(target=invoke, name=_CALLBACK_THREAD, daemon=True).start()
            except RuntimeError:  # No thread can be had, which must not end the loop.
                invoke()


class EngineLoop:
    """Runs jobs from any threads in one engine's batch, on a thread that ends with the last job.

    Jobs enter in order. So an exclusive one waits for those before it, and holds up those after.
    """

    def __init__(self, engine: Engine, policy: Policy, recording: Recording) -> None:
        self._engine, self._policy, self._recording = engine, policy, recording
        self._queue: collections.deque[Job] = collections.deque()
        self._active: dict[Job, None] = {}  # The jobs in the engine, as an ordered set.
        self._has_thread = False
        self._lock = threading.Lock()  # Over the queue and `_has_thread`.
        self._stepping = threading.Lock()  # An interrupted `submit` may start one thread too many.

    @property
    def is_busy(self) -> bool:
        """Whether any jobs are in the engine, or are waiting for it."""
        return bool(self._active or self._queue)

    def submit(self, job: Job) -> None:
        """Queues a job, or raises if one of its requests could never fit the cache."""
        if _EXITING.is_open:
            raise UsageError("Python is exiting, and the sampler has stopped; call it earlier")
        with self._lock:
            if job.requests:
                is_idle = not self._active and all(other.is_cancelled for other in self._queue)
                self._engine.check_fit(job.requests, measure=is_idle)
            if not self._has_thread:
                threading.Thread(target=self._serve, name=_LOOP_THREAD, daemon=True).start()
                self._has_thread = True
            self._queue.append(job)

    def run(self, job: Job) -> None:
        """Queues a job and waits for it. An interrupt cancels it."""
        if _is_exit_handler():
            self._policy.check()
            self._engine.recording = self._recording if job.is_recording else None
            self._engine.run(job.requests)
            return
        try:
            self.submit(job)
            job.wait()
        finally:
            job.is_cancelled = True

    def run_alone(self, fn: Callable[[], T]) -> T:
        """Returns `fn()`, which runs on this thread, after earlier jobs and before later ones."""
        if _is_exit_handler():
            return fn()
        release = Latch()
        job = Job([], release)
        try:
            self.submit(job)
            job.wait()
            return fn()
        finally:
            job.is_cancelled = True
            release.open()

    def _serve(self) -> None:
        with self._stepping:
            while self._keeps_thread():
                try:
                    self._admit()
                    self._step()
                except BaseException as error:  # The cache may have been donated, or hold NaNs.
                    self._engine.clear()
                    traceback.clear_frames(error.__traceback__)  # Its frames hold the cache too.
                    for job in list(self._active):
                        self._finish(job, error)
        del self  # An error that a future keeps has this frame, which would keep the weights.

    def _keeps_thread(self) -> bool:
        with self._lock:
            self._has_thread = self.is_busy
            return self._has_thread

    def _admit(self) -> None:
        """Takes jobs from the queue, until one has to wait for the engine to empty."""
        new: list[Job] = []
        while self._queue:
            job, first = self._queue[0], next(iter(self._active), None)
            if job.is_cancelled or _EXITING.is_open:
                job.finish(CancelledError())
            elif first and (job.release or job.precision != first.precision):
                break
            elif job.release:
                job.finish()
                while not (job.release.is_open or job.is_cancelled or _EXITING.is_open):
                    job.release.wait_briefly()
            else:
                self._active[job] = None
                new.append(job)
            with self._lock:
                self._queue.popleft()
        if not new:
            return
        self._policy.check()
        for job in new:
            try:  # The cache's size may not have been known when it was submitted.
                self._engine.check_fit(job.requests, measure=job is new[0])
            except UsageError as error:
                self._finish(job, error)
        self._engine.add(
            [request for job in new if job in self._active for request in job.requests]
        )

    def _step(self) -> None:
        for job in [job for job in self._active if job.is_cancelled or _EXITING.is_open]:
            for request in job.requests:
                if not request.finish_reason:
                    self._engine.cancel(request)
            self._finish(job, CancelledError())
        if not self._active:
            return
        is_recording = any(job.is_recording for job in self._active)
        self._engine.recording = self._recording if is_recording else None
        with jax.default_matmul_precision(next(iter(self._active)).precision):
            self._engine.step(before_prefill=self._raise_if_abandoned)
        for job in [job for job in self._active if job.has_ended()]:
            self._finish(job)

    def _raise_if_abandoned(self) -> None:
        if _EXITING.is_open or all(job.is_cancelled for job in self._active):
            raise CancelledError

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        del self._active[job]
        job.finish(error)


def _is_exit_handler() -> bool:
    """Whether the caller is an `atexit` handler that runs after the loops have been stopped."""
    return _EXITING.is_open and threading.current_thread() is threading.main_thread()


@atexit.register
def _stop_loops() -> None:
    """Cancels all jobs, and waits for their threads: one that is in XLA would abort the exit."""
    _EXITING.open()
    deadline = time.monotonic() + _CALLBACK_GRACE
    for thread in threading.enumerate():
        if thread.is_alive() and thread.name in (_LOOP_THREAD, _CALLBACK_THREAD):
            thread.join(None if thread.name == _LOOP_THREAD else deadline - time.monotonic())
