"""Workers that the trainer starts on its own machine. They die with it, however it ends."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time

import jax

from jdelta.errors import JdeltaError
from jdelta.notices import logger
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.workers import gpus, worker
from jdelta.subprocesses import python_command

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


class LocalWorkers:
    """A run's `workers` processes, each on its own cores or GPUs if there are enough."""

    def __init__(self, url: str, args: GRPOConfig) -> None:
        self._url = url
        self._count = args.workers
        self._environments = _environments(args)
        self._exited: set[str] = set()
        self._deaths: list[float] = []
        self._processes = [self._start(index) for index in range(self._count)]

    def exited(self) -> set[str]:
        """The names of those that have died. One that was killed is replaced."""
        for index, (name, process) in enumerate(self._processes):
            if (status := process.poll()) is None:
                continue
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
        """Kills the one of this name, or with None all, so that `exited` starts others."""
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
            cores = gpus.dealt(allowed, index, max(len(allowed) // self._count, 1))
        command = python_command(_START, self._url, name, *map(str, cores))
        # In a group of its own, so that Ctrl-C goes to the trainer alone.
        return name, subprocess.Popen(command, stdin=subprocess.PIPE, env=env, process_group=0)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With its group, which may have the process that trains its drafter."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for a zombie.
            os.killpg(process.pid, signal.SIGKILL)


def _environments(args: GRPOConfig) -> list[dict[str, str]]:
    if args.workers and jax.default_backend() == "gpu":
        memory = jax.local_devices()[0].memory_stats() or {}
        return gpus.environments(args, memory.get("bytes_limit", 0), jax.local_device_count())
    devices = args.sampler_mesh[0] * args.sampler_mesh[1]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    if jax.default_backend() == "cpu":  # The trainer has chosen that, or has warned of it.
        environment["JAX_PLATFORMS"] = "cpu"
    return [environment] * args.workers


def main(url: str, name: str) -> None:
    def follow_the_trainer() -> None:
        os.read(0, 1)  # It returns when the trainer is gone, even if that was killed.
        os._exit(0)

    threading.Thread(target=follow_the_trainer, daemon=True).start()
    logging.basicConfig(format=f"jdelta: worker {name}: %(message)s")
    try:
        worker.serve(url, name)
    except JdeltaError as error:
        sys.exit(f"jdelta: worker {name}: {error}")
