"""Making Ctrl-C count the first time."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def never_lost() -> Iterator[None]:
    """Sends an interrupt again if Python dropped it.

    JAX has a garbage-collection callback, which is often the first Python code to run after a
    long call, and an exception raised in one is only printed.
    """
    previous = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            previous(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
