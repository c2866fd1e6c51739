"""Compiling programs on a thread of their own, while the engine decodes with those that it has."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Set
from typing import Any

import jax

from jdelta.notices import logger

_THREAD = "jdelta-compiler"
_EXITING = threading.Event()  # After it is set, nothing would wait for a new thread.


class Compiler:
    """Knows which programs are in JAX's cache, and puts others there, one at a time.

    Attributes:
        failed: The keys of optional programs that cannot be used.
        seconds: The longest that a compilation has taken.
    """

    def __init__(self) -> None:
        self._ready: set[Any] = set()
        self.failed: frozenset[Any] = frozenset()
        self.seconds = 0.0
        self._pending: tuple[Hashable, threading.Thread] | None = None

    @property
    def ready(self) -> Set[Any]:
        """The keys of the programs that can be called without compiling."""
        if self._pending and not self._pending[1].is_alive():
            self._ready |= {self._pending[0]} - self.failed
        return self._ready

    @property
    def is_busy(self) -> bool:
        return self._pending is not None and self._pending[1].is_alive()

    def start(
        self, key: Hashable, compile_program: Callable[[], object], is_optional: bool = False
    ) -> None:
        """Calls `compile_program` on another thread, unless one is busy or that has been done.

        If it raises and the program is not optional, the program's first call meets that error.
        """
        if self.is_busy or key in self.ready or key in self.failed or _EXITING.is_set():
            return
        # Each thread has its own, and they are part of a program's identity.
        precision, device = jax.default_matmul_precision.value, jax.default_device.value

        def run() -> None:
            try:
                with (
                    jax.default_matmul_precision(precision),
                    jax.default_device(device),
                    self._timed(),
                ):
                    compile_program()
            except Exception as error:
                if is_optional:
                    logger.warning("one way of speculating is left out: %.300s", error)
                    self.failed |= {key}

        thread = threading.Thread(target=run, name=_THREAD, daemon=True)
        with contextlib.suppress(RuntimeError):  # While Python exits there are no new threads.
            thread.start()
            self._pending = key, thread

    @contextlib.contextmanager
    def calling(self, key: Hashable) -> Iterator[None]:
        """Surrounds a call of a program, which may compile it. It waits for any that is begun."""
        if self._pending and self._pending[0] == key:
            self._pending[1].join()
        with contextlib.nullcontext() if key in self.ready else self._timed():
            yield
        self._ready.add(key)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds = max(self.seconds, time.perf_counter() - started)


def abstract(tree: Any) -> Any:
    """Returns a program's arguments without their devices' buffers, which may yet be donated."""

    def of(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    return jax.tree.map(of, tree)


@atexit.register
def _await_threads() -> None:
    """Waits for compilations, since a thread that is in XLA would abort the exit."""
    _EXITING.set()
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(1)
            if thread.is_alive():
                logger.warning("waiting for a compilation to end, which a later run will reuse")
                thread.join()
