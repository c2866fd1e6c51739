"""The devices that the engine runs on, and what differs between a CPU and an accelerator."""

import collections
import functools
import importlib.metadata
import itertools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jdelta import nvidia
from jdelta.backends import choice
from jdelta.models import sharding
from jdelta.models.decoder import LOGITS, LOGITS_ON_CPU
from jdelta.notices import logger

_GPU_NAME = re.compile(r"\d+|(GPU|MIG)-.+")


class Platform(NamedTuple):
    """All that the engine does differently on a CPU and on an accelerator, of whatever make."""

    usual_batch: int  # The rows beyond which a step's time grows as fast as its tokens.
    lag: int  # Launches left running while the host reads and plans. A CPU gains nothing by one.
    prefill_sizes: tuple[int, int]  # The segments in a small and in a large prefill.
    # Whether a launch ends once its live rows would fit half the batch. An accelerator waits for
    # the host at each turn of a loop whose length is not fixed.
    ends_launch_early: bool
    # Whether it uses the host's cores and memory. Then compiling takes time from decoding, and the
    # KV cache is only as large as the requests need. Elsewhere that takes what is free.
    computes_on_host: bool
    timed_sizes: tuple[int, ...]  # The tokens at which the switch times the model's products.
    most_logits: int  # That a step may hold at once, if it speculates.
    ngram_slots: int  # Of 8 bytes. Each token takes up to five.


CPU = Platform(
    usual_batch=64,
    lag=0,
    prefill_sizes=(2, 16),
    ends_launch_early=True,
    computes_on_host=True,
    timed_sizes=(1, 4, 16, 64),
    most_logits=LOGITS_ON_CPU,
    ngram_slots=1 << 20,
)
ACCELERATOR = Platform(
    usual_batch=256,
    lag=1,
    prefill_sizes=(8, 32),
    ends_launch_early=False,
    computes_on_host=False,
    timed_sizes=(1, 16, 64, 256, 1024, 4096),
    most_logits=LOGITS,
    ngram_slots=1 << 24,
)


class Gpu(NamedTuple):
    """An NVIDIA GPU, as its driver lists it."""

    name: str  # Its name in `CUDA_VISIBLE_DEVICES`.
    memory: int  # Bytes, or 0 if that is not known.


def platform_of(mesh: Mesh) -> Platform:
    """Returns the record for a mesh's devices."""
    return CPU if sharding.is_on_cpu(mesh) else ACCELERATOR


def describe_devices(mesh: Mesh, attention_obstacle: str | None) -> str:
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
    if jax.default_backend() != "cpu" or not visible_gpus():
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


def visible_gpus() -> list[Gpu]:
    """Returns the GPUs that JAX is meant to use, in its order, without starting CUDA."""
    if _is_cpu_chosen():
        return []
    rows = nvidia.query("index", "uuid", "memory.total")
    if not rows:
        return []
    memory = {name: int(mib) << 20 for *names, mib in rows if mib.isdigit() for name in names}
    return [Gpu(name, memory.get(name, 0)) for name in allowed_gpus(row[0] for row in rows)]


def confine_gpus(count: int, *, last: bool) -> None:
    """Hides all but `count` GPUs from this process's JAX. Other processes see them still."""
    places = range(len(visible_gpus()))
    if count < len(places):
        chosen = places[-count:] if last else places[:count]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, chosen)))


def _is_cpu_chosen() -> bool:
    """Returns whether the user has told JAX to use the CPU, by either of its settings."""
    settings = jax.config.values
    return (settings["jax_platforms"] or settings["jax_platform_name"]).startswith("cpu")


def allowed_gpus(every: Iterable[str]) -> list[str]:
    """Returns the GPUs in `CUDA_VISIBLE_DEVICES`, or `every` one if that is not set."""
    # CUDA stops at the first entry that names no GPU, so "-1" hides them all.
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(every)).replace(",", " ").split()
    return list(itertools.takewhile(_GPU_NAME.fullmatch, names))
