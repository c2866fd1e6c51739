"""Starts workers on the trainer's machine, and shares its GPUs and their memory among them.

JAX reads its memory settings once, when a process first uses a device. It reserves its share of a
GPU when it first allocates there.
"""

import collections
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax

from jdelta.engine.platform import (
    Gpu,
    allowed_gpus,
    visible_gpus,
)
from jdelta.errors import JdeltaError, UsageError
from jdelta.notices import logger
from jdelta.rl.rollout.workers import worker
from jdelta.rl.rollout.workers.dispatcher import HealthMonitor, WorkerBackend
from jdelta.rl.rollout.workers.mailbox import Job, Mailbox
from jdelta.subprocesses import python_command

T = TypeVar("T")

# Each process's CUDA context, libraries and compiled programs lie outside XLA's pool.
_OUTSIDE_POOL_BYTES = 1 << 30
_MOST = 0.95  # The largest share of a GPU, for all its pools together.
_LEAST = 0.02
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to have both.

_RESTARTS = 5  # For each worker, within the time below. More means that it cannot work.
_RESTART_SECONDS = 600.0

# The cores are set before any library starts a thread, so that all inherit them.
_START = f"""
import os, sys
url, name, *cores = sys.argv[1:]
if cores:
    os.sched_setaffinity(0, map(int, cores))
from {__name__} import main
main(url, name)
"""

_GRACE_SECONDS = 20.0


class Placement(NamedTuple):
    """The settings of `GRPOConfig` that share out the trainer's machine."""

    workers: int
    mesh: tuple[int, int]
    sampler_mesh: tuple[int, int]
    vllm_gpu_memory_utilization: float


def _dealt(items: Sequence[T], worker: int, size: int) -> list[T]:
    """Returns a worker's `size` items, from the end, since the trainer's mesh takes the start."""
    places = {(-1 - worker * size - i) % len(items) for i in range(size)}
    return [items[place] for place in sorted(places)]


def start_trainer(placement: Placement) -> None:
    """Starts JAX, unless the program has, with room left for workers on the trainer's GPUs."""
    gpus = visible_gpus()
    if not gpus or {_FRACTION, _OLD_FRACTION} & os.environ.keys():
        return
    workers = _worker_counts(gpus, placement)
    shared = [gpu for gpu in _of_trainer(gpus, placement) if workers[gpu]]
    if not shared:
        return
    usable = min(_usable(gpu, processes=workers[gpu] + 1) for gpu in shared)
    share = usable - placement.vllm_gpu_memory_utilization
    if share < _LEAST:
        raise UsageError(
            f"the trainer and its workers can use {max(usable, 0):.0%} of the GPU that they share, "
            f"so vllm_gpu_memory_utilization={placement.vllm_gpu_memory_utilization} leaves the "
            "trainer nothing; lower that, or start fewer workers"
        )
    with _variable(_FRACTION, f"{share:.3f}"):
        jax.devices()


def worker_environments(
    placement: Placement, trainer_bytes: int, seen: int
) -> list[dict[str, str]]:
    """Returns each local worker's environment variables.

    Args:
        trainer_bytes: The size of the trainer's pool on each GPU of its mesh.
        seen: How many GPUs the trainer's JAX sees. It has a context on each, even with no pool.
    """
    gpus = visible_gpus()
    if not gpus:
        logger.warning("nvidia-smi lists no GPUs, so a shared one's memory may run out")
        gpus = [Gpu(name, 0) for name in allowed_gpus(map(str, range(seen)))]
    workers = _worker_counts(gpus, placement)

    def share(gpu: Gpu) -> float:
        left = _usable(gpu, processes=workers[gpu] + (gpu in gpus[:seen]))
        if left < _LEAST:
            raise UsageError(f"GPU {gpu.name} is too small for {workers[gpu]} workers; start fewer")
        if gpu not in _of_trainer(gpus, placement):
            return left / workers[gpu]
        taken = trainer_bytes / gpu.memory if gpu.memory else 0
        if left - taken < _LEAST:
            raise UsageError(
                f"the trainer has {taken:.0%} of GPU {gpu.name}, which leaves its workers nothing; "
                f"lower {_FRACTION}, start fewer workers, or give them GPUs of their own"
            )
        return min(left - taken, placement.vllm_gpu_memory_utilization) / workers[gpu]

    inherited = {name: value for name, value in os.environ.items() if name != _OLD_FRACTION}
    return [
        inherited
        | {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in some),
            _FRACTION: f"{min(map(share, some)):.3f}",
        }
        for some in _of_each_worker(gpus, placement)
    ]


def _usable(gpu: Gpu, processes: int) -> float:
    """Returns the share of a GPU that the pools of so many processes may take together."""
    if not gpu.memory:
        return _MOST
    return min(1 - processes * _OUTSIDE_POOL_BYTES / gpu.memory, _MOST)


def _of_trainer(gpus: list[Gpu], placement: Placement) -> list[Gpu]:
    return gpus[: placement.mesh[0] * placement.mesh[1]]


def _of_each_worker(gpus: list[Gpu], placement: Placement) -> list[list[Gpu]]:
    return [_dealt(gpus, worker, _mesh_size(placement)) for worker in range(placement.workers)]


def _worker_counts(gpus: list[Gpu], placement: Placement) -> collections.Counter[Gpu]:
    return collections.Counter(gpu for some in _of_each_worker(gpus, placement) for gpu in some)


def _mesh_size(placement: Placement) -> int:
    return placement.sampler_mesh[0] * placement.sampler_mesh[1]


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


class LocalWorkers:
    """The workers on the trainer's machine, each on its own cores or GPUs if there are enough.

    They die with the trainer, however it ends.
    """

    def __init__(self, url: str, placement: Placement) -> None:
        self._url = url
        self._count = placement.workers
        self._environments = _environments(placement)
        self._exited: set[str] = set()
        self._deaths: list[float] = []
        self._processes = [self._start(index) for index in range(self._count)]

    def exited(self) -> set[str]:
        """Returns the names of those that have died. One that was killed is replaced."""
        for index, (name, process) in enumerate(self._processes):
            if (status := process.poll()) is None:
                continue
            _kill_group(process)
            now = time.monotonic()
            self._deaths = [then for then in self._deaths if now - then < _RESTART_SECONDS] + [now]
            if status >= 0 or len(self._deaths) > _RESTARTS * self._count:
                raise JdeltaError(f"worker {name} ended with status {status}; see its output")
            logger.warning("worker %s was killed by signal %d; starting another", name, -status)
            process.communicate()
            self._exited.add(name)
            self._processes[index] = self._start(index)
        return self._exited

    def replace(self, stuck: str | None) -> None:
        """Kills the worker of this name, or with None all, so that `exited` starts others."""
        for name, process in self._processes:
            if stuck in (name, None):
                _kill(process)

    def close(self) -> None:
        for _, process in self._processes:
            _kill(process)
            process.communicate()

    def _start(self, index: int) -> tuple[str, subprocess.Popen[bytes]]:
        name = worker.new_name(f"local-{index}")
        env = self._environments[index]
        cores = []
        if jax.default_backend() == "cpu" and hasattr(os, "sched_getaffinity"):
            allowed = sorted(os.sched_getaffinity(0))
            cores = _dealt(allowed, index, max(len(allowed) // self._count, 1))
        command = python_command(_START, self._url, name, *map(str, cores))
        # In a group of its own, so that Ctrl-C goes to the trainer alone.
        return name, subprocess.Popen(command, stdin=subprocess.PIPE, env=env, process_group=0)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kills a worker, unless it is known to have ended: its id may be another's by now."""
    if process.returncode is None:
        _kill_group(process)


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kills a worker's group, which may have the process that trains its drafter."""
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for a zombie.
        os.killpg(process.pid, signal.SIGKILL)


def _environments(placement: Placement) -> list[dict[str, str]]:
    if placement.workers and jax.default_backend() == "gpu":
        memory = jax.local_devices()[0].memory_stats() or {}
        return worker_environments(
            placement, memory.get("bytes_limit", 0), jax.local_device_count()
        )
    devices = placement.sampler_mesh[0] * placement.sampler_mesh[1]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    if jax.default_backend() == "cpu":  # The trainer has chosen that, or has warned of it.
        environment["JAX_PLATFORMS"] = "cpu"
    return [environment] * placement.workers


def main(url: str, name: str) -> None:
    """Serves as one of `LocalWorkers`."""

    def follow_the_trainer() -> None:
        os.read(0, 1)  # It returns when the trainer is gone, even if that was killed.
        os._exit(0)

    threading.Thread(target=follow_the_trainer, daemon=True).start()
    logging.basicConfig(format=f"jdelta: worker {name}: %(message)s")
    try:
        worker.serve(url, name)
    except JdeltaError as error:
        sys.exit(f"jdelta: worker {name}: {error}")


@contextlib.contextmanager
def worker_backend(
    mailbox: Mailbox, job: Job, placement: Placement, on_join: Callable[[str], None]
) -> Iterator[WorkerBackend]:
    """Holds a session for a job's workers, and starts those of this machine.

    If the block fails, workers on other machines stay, and follow the trainer when it resumes.

    Args:
        on_join: Gets each worker's description of its devices.
    """
    if not placement.workers:
        logger.info("this run starts no workers; for each, run: jdelta worker %s", mailbox.url)
    with mailbox.held(job), contextlib.closing(LocalWorkers(mailbox.url, placement)) as local:
        timeout = job.rollout.worker_timeout
        yield WorkerBackend(HealthMonitor(mailbox, timeout, local.exited, local.replace, on_join))
        mailbox.end_session()
        deadline = time.monotonic() + _GRACE_SECONDS
        while job.drafter.is_trained and mailbox.heartbeats() and time.monotonic() < deadline:
            time.sleep(0.1)  # A worker shares its last updates, and then removes its heartbeat.
