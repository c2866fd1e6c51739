"""Running code that may block, hang or raise anything, from an event loop that must not."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_CLOSING_SECONDS = 10.0


class Outcome(NamedTuple):
    """How a call ended. asyncio cannot carry a `SystemExit` or a `StopIteration` as an error."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is None:
            return self.value
        if isinstance(self.error, Exception) and not isinstance(self.error, StopIteration):
            raise self.error
        raise RuntimeError(f"a function raised {self.error!r}") from self.error


class Lane:
    """A thread that makes calls in turn. It starts with the first, and ends with the lane.

    An executor would not do: Python waits for its threads at exit, and a call may never return.

    Attributes:
        abandoned: The calls that nobody waited for. Each holds a thread until it is done.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue | None = None
        self._latest_abandoned: Future[Outcome] | None = None
        self.abandoned: list[Future[Outcome]] = []

    def submit(self, fn: Callable[[], Any]) -> Future[Outcome]:
        is_stuck = self._latest_abandoned is not None and not self._latest_abandoned.done()
        self._latest_abandoned = None
        if self._calls is None or is_stuck:
            self._calls = queue.SimpleQueue()
            threading.Thread(
                target=_serve, args=[self._calls], name="jdelta-lane", daemon=True
            ).start()
            weakref.finalize(self, self._calls.put, None)
        future: Future[Outcome] = Future()
        self._calls.put((functools.partial(contextvars.copy_context().run, fn), future))
        return future

    async def attempt(self, fn: Callable[[], Any]) -> Outcome:
        """A plain function runs on the lane, and whatever is to be awaited in `shared_loop`.

        If this is cancelled, a plain function runs on. A call that finds it so gets a new thread.
        """
        if inspect.iscoroutinefunction(fn):
            outcome = _outcome(fn)
        else:
            future = self.submit(fn)
            try:
                outcome = await asyncio.wrap_future(future)
            except asyncio.CancelledError:
                self._latest_abandoned = future
                self.abandoned.append(future)
                raise
        if not inspect.isawaitable(outcome.value):
            return outcome
        return await asyncio.wrap_future(in_shared_loop(outcome.value))

    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outcome = await self.attempt(functools.partial(fn, *args, **kwargs))
        return outcome.unwrap()


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results. The first error is raised as it is, and cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, coroutines))
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


@functools.cache
def shared_loop() -> asyncio.AbstractEventLoop:
    """For all of the user's async functions, and for good: a client keeps to its first loop.

    A notebook's own loop is busy.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jdelta-async", daemon=True).start()
    return loop


def in_shared_loop(awaitable: Awaitable[Any]) -> Future[Outcome]:
    return asyncio.run_coroutine_threadsafe(_awaited(awaitable), shared_loop())


@contextlib.contextmanager
def background(
    main: Callable[[], Awaitable[None]],
) -> Iterator[Callable[[Coroutine[Any, Any, T]], Future[T]]]:
    """Runs `main` in a new event loop, and yields a function that starts coroutines beside it.

    All are cancelled when the block ends. No code of the user's runs there, so none can block it.
    """
    loop = asyncio.new_event_loop()
    is_over = asyncio.Event()

    async def until_over() -> None:
        task = asyncio.ensure_future(main())
        await is_over.wait()
        task.cancel()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(until_over())

    thread = threading.Thread(target=run, name="jdelta-episodes", daemon=True)
    thread.start()
    try:
        yield functools.partial(asyncio.run_coroutine_threadsafe, loop=loop)
    finally:
        loop.call_soon_threadsafe(is_over.set)
        thread.join(_CLOSING_SECONDS)


def _serve(calls: queue.SimpleQueue) -> None:
    while call := calls.get():
        fn, future = call
        if future.set_running_or_notify_cancel():
            future.set_result(_outcome(fn))
        del call, fn, future  # They may refer to the lane.


def _outcome(fn: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(fn())
    except BaseException as error:
        return Outcome(error=error)


async def _awaited(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await awaitable)
    except BaseException as error:  # If this was cancelled, nobody is waiting for its outcome.
        return Outcome(error=error)
