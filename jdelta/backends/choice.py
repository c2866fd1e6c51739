"""The choice of a backend for an array."""

import functools
import os
import warnings

import jax

from jdelta.backends.base import Backend, Device, Layout
from jdelta.backends.device.backend import DeviceBackend
from jdelta.backends.device.kernels import XLA
from jdelta.backends.host.backend import HostBackend
from jdelta.errors import UsageError

NAMES = ("host", "pallas", "xla")
HAS_PALLAS = jax.__version_info__ >= (0, 11, 2)
OLD_JAX = f"the Pallas kernels need jax 0.11.2 and so Python 3.12; this is jax {jax.__version__}"
FAILED_CHECK = "the Pallas kernels failed their check"
_HOST = HostBackend()
_XLA = DeviceBackend(XLA)


def resolve(name: str | None) -> str | None:
    """Returns the checked name of a backend, from the argument or else from `JDELTA_BACKEND`.

    None leaves the choice to `select`.
    """
    name = name or os.environ.get("JDELTA_BACKEND") or None
    if name is not None and name not in NAMES:
        raise UsageError(f"unknown backend {name!r}; use one of {', '.join(NAMES)}")
    if name == "pallas" and not HAS_PALLAS:
        raise UsageError(f"the pallas backend needs jax 0.11.2 or later; this is {jax.__version__}")
    return name


def select(device: Device, name: str | None, layout: Layout = None) -> Backend:
    """Returns the backend for an array on `device`, given a name that `resolve` returned."""
    if name == "host" or (name is None and (device is None or device.platform == "cpu")):
        return _HOST if layout is None else _XLA  # The host's loops know only row-major memory.
    device = device or jax.local_devices()[0]
    if name == "xla" or (name is None and not (HAS_PALLAS and is_nvidia(device))):
        return _XLA
    first = device.client.local_devices()[0]
    if name is None:
        return _pallas_or_xla(first)
    return _pallas(first)


def describe(device: Device) -> str:
    """Names the backend that `select` gives a device, with the reason if it is not the fastest."""
    chosen = resolve(None)
    backend = select(device, chosen)
    if chosen:
        is_interpreted = chosen == "pallas" and not is_nvidia(device)
        return f"{chosen}{', interpreted' * is_interpreted} (JDELTA_BACKEND={chosen})"
    if backend is not _XLA:
        return "host" if backend is _HOST else "pallas"
    if not is_nvidia(device):
        return "xla (the Pallas kernels are for NVIDIA GPUs)"
    return f"xla ({FAILED_CHECK if HAS_PALLAS else OLD_JAX})"


def is_nvidia(device: Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


@functools.cache
def _pallas(device: Device) -> Backend:
    """Returns the Pallas backend: compiled and checked on an NVIDIA GPU, and else interpreted."""
    from jdelta.backends.device import pallas

    if not is_nvidia(device):
        return DeviceBackend(pallas.INTERPRETED)
    try:
        pallas.check(pallas.COMPILED, device)
    except Exception as error:
        raise UsageError(
            f"jdelta's Pallas kernels failed their check on {device.device_kind} ({error}); "
            "the xla backend gives the same results"
        ) from error
    return DeviceBackend(pallas.COMPILED)


@functools.cache
def _pallas_or_xla(device: Device) -> Backend:
    """Returns the Pallas backend, or with a warning the XLA one if the kernels fail their check."""
    try:
        return _pallas(device)
    except UsageError as error:
        warnings.warn(f"{error}, and is used instead", stacklevel=2)
        return _XLA
