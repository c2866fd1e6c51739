"""Whether an attention kernel may stand in for its XLA version on a device."""

import warnings
from collections.abc import Callable

import jax

from jdelta.backends import choice


def are_offered(device: jax.Device) -> bool:
    is_hopper = choice.is_nvidia(device) and device.compute_capability == "9.0"
    return choice.HAS_PALLAS and is_hopper and choice.resolve(None) != "xla"


def passes(check: Callable[[], None], name: str, device: jax.Device) -> bool:
    """Runs a check that raises for a wrong kernel, and warns if it does."""
    try:
        with jax.default_device(device):
            check()
    except Exception as error:
        warnings.warn(
            f"jdelta's {name} kernel failed its check on {device.device_kind} ({error}), so "
            "the slower XLA version is used instead",
            stacklevel=2,
        )
        return False
    return True
