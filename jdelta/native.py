"""Numba, as jdelta's inner loops use it."""

from collections.abc import Callable
from typing import Any

from numba import njit

inline = njit(inline="always")


def jit(fn: Callable[..., Any]) -> Any:
    """Compiles on first use, releases the GIL, and keeps the result on disk if it can."""
    try:
        return njit(nogil=True, cache=True)(fn)
    except RuntimeError:  # Numba can write neither beside the package nor in the home folder.
        return njit(nogil=True)(fn)
