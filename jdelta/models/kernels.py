"""Whether a device gets the model's Pallas kernels. Each must first agree with its XLA version."""

import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jdelta.backends import choice


def obstacle(device: jax.Device) -> str | None:
    """Returns why no model gets the kernels on this device, or None if some do."""
    if not (choice.is_nvidia(device) and device.compute_capability == "9.0"):
        return "the Pallas kernels are for H100 and H200"
    if choice.resolve(None) == "xla":
        return "JDELTA_BACKEND=xla"
    return None if choice.HAS_PALLAS else choice.OLD_JAX


def compare(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> None:
    """Raises unless a kernel's results are XLA's, but for the rounding of 16-bit floats."""
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (np.asarray(x).astype(np.float32) for x in pair)
        if not np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs):
            raise RuntimeError("it differs from XLA")


def check_failure(check: Callable[[], None], name: str, device: jax.Device) -> str | None:
    """Runs a check that raises for a wrong kernel. If it does, warns and returns the obstacle."""
    try:
        with jax.default_device(device):
            check()
    except Exception as error:
        warnings.warn(
            f"jdelta's {name} kernel failed its check on {device.device_kind} ({error}), so "
            "the slower XLA version is used instead",
            stacklevel=2,
        )
        return choice.FAILED_CHECK
    return None
