"""What a user is told about a process's devices: which they are, and which kernels they run."""

import collections
import functools
import importlib.metadata

import jax
from jax.sharding import Mesh

from jdelta import nvidia
from jdelta.backends import choice
from jdelta.notices import logger
from jdelta.rl.workers import gpus


def describe(mesh: Mesh, attention_obstacle: str | None) -> str:
    """Returns a line that names a mesh's devices, and its kernels for sync and for attention.

    Args:
        attention_obstacle: Why attention does not use its Pallas kernels, or None if it does.
    """
    device = mesh.local_devices[0]
    kinds = collections.Counter(one.device_kind for one in mesh.devices.flat)
    names = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    attention = "xla" if attention_obstacle else "pallas"
    if attention_obstacle and device.platform != "cpu":  # A CPU has nothing faster.
        attention += f" ({attention_obstacle})"
    return f"{names}; sync: {choice.describe(device)}; attention: {attention}"


@functools.cache
def warn_if_gpu_is_unused() -> None:
    """Says once how to get JAX onto a GPU that it cannot see. It starts JAX."""
    if jax.default_backend() != "cpu" or not gpus.visible():
        return
    machine = nvidia.machine()
    if machine:
        logger.warning("JAX cannot see this machine's GPU, and uses the CPU. %s", _advice(machine))


def _advice(machine: nvidia.Machine) -> str:
    if machine.extra is None:
        return f"{machine.shortcoming}."
    install = f"pip install 'jax[{machine.extra}]'"
    installed = [extra for extra in nvidia.EXTRAS if _is_installed(f"jax-{extra}-plugin")]
    others = [extra for extra in installed if extra != machine.extra]
    if others:  # Two plugins would both claim the platform.
        packages = " ".join(f"jax-{extra}-plugin jax-{extra}-pjrt" for extra in others)
        install = f"pip uninstall {packages} && {install}"
    advice = f"To use the GPU, run: {install}"
    if installed:
        return f"Its CUDA plugin did not start, for a reason that JAX logs. {advice}"
    return advice


def _is_installed(package: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=package))
