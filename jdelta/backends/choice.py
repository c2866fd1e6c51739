"""Backends: one small interface, three implementations that give the same bytes."""

import functools
import os
import warnings

import jax

from jdelta.backends.base import Backend, Device
from jdelta.backends.device.buffers import XLA, DeviceBackend
from jdelta.backends.host.backend import HostBackend
from jdelta.errors import UsageError

NAMES = ("host", "pallas", "xla")
HOST = HostBackend()
_XLA = DeviceBackend(XLA)
_HAS_PALLAS = jax.__version_info__ >= (0, 11, 2)


def resolve(name: str | None) -> str | None:
    """Checks the `backend` argument of the public API. None leaves the choice to `select`."""
    name = name or os.environ.get("JDELTA_BACKEND") or None
    if name is not None and name not in NAMES:
        raise UsageError(f"unknown backend {name!r}; use one of {', '.join(NAMES)}")
    if name == "pallas" and not _HAS_PALLAS:
        raise UsageError(f"the pallas backend needs jax 0.11.2 or later; this is {jax.__version__}")
    return name


def select(device: Device, name: str | None) -> Backend:
    """The backend for an array on `device`, given a name that `resolve` returned."""
    if name == "host" or (name is None and (device is None or device.platform == "cpu")):
        return HOST
    device = device or jax.local_devices()[0]
    if name == "xla" or (name is None and not (_HAS_PALLAS and _is_nvidia(device))):
        return _XLA
    return _pallas(device.client.local_devices()[0])


def _is_nvidia(device: Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


@functools.cache
def _pallas(device: Device) -> Backend:
    from jdelta.backends.device import kernels as pallas

    if not _is_nvidia(device):
        return DeviceBackend(pallas.INTERPRETED)
    try:
        pallas.check(pallas.COMPILED, device)
    except Exception as error:
        warnings.warn(
            f"jdelta's Pallas kernels failed their check on {device.device_kind}, so it uses XLA "
            f"instead, with the same results: {error}",
            stacklevel=2,
        )
        return _XLA
    return DeviceBackend(pallas.COMPILED)
