"""Whether an attention kernel may stand in for its XLA version on a device, and if not, why."""

import warnings
from collections.abc import Callable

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


def are_offered(device: jax.Device) -> bool:
    return obstacle(device) is None


def unfit(dtype: np.dtype, head_width: int) -> str:
    """The obstacle for a model that the kernels do not take."""
    return f"the Pallas kernels do not take {dtype} heads of width {head_width}"


def failure(check: Callable[[], None], name: str, device: jax.Device) -> str | None:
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
