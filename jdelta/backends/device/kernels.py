"""The three functions in which the device backends differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jdelta.pallas import reference


def _call(program: Callable[..., Any], *args: Any) -> Any:
    return program(*args)


class Kernels(NamedTuple):
    """A backend's kernels, with the signatures of their namesakes in `jdelta.pallas.reference`."""

    scan: Callable[..., tuple[jax.Array, jax.Array]]
    digest: Callable[..., jax.Array]
    xor: Callable[..., jax.Array]
    launch: Callable[..., Any] = _call  # Runs a program that contains them.


XLA = Kernels(reference.scan, reference.digest, reference.xor)
