"""Which of a machine's GPUs a trainer and its workers use, and how much of their memory.

JAX reads these settings once, when a process first uses a device. It reserves its share of a GPU's
memory when it first allocates there.
"""

import collections
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

import jax

from jdelta.engine.platform import (
    Gpu,
    allowed_gpus,
    visible_gpus,
)
from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.grpo.config import GRPOConfig

T = TypeVar("T")

# Each process's CUDA context, libraries and compiled programs lie outside XLA's pool.
_OUTSIDE_POOL_BYTES = 1 << 30
_MOST = 0.95  # Of a GPU, for all its pools together.
_LEAST = 0.02
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to have both.


def dealt(items: Sequence[T], worker: int, size: int) -> list[T]:
    """A worker's `size` items. They are from the end, since the trainer's mesh takes the start."""
    places = {(-1 - worker * size - i) % len(items) for i in range(size)}
    return [items[place] for place in sorted(places)]


def start_trainer(args: GRPOConfig) -> None:
    """Starts JAX, unless the program has, with room left for workers on the trainer's GPUs."""
    gpus = visible_gpus()
    if not gpus or {_FRACTION, _OLD_FRACTION} & os.environ.keys():
        return
    workers = _worker_counts(gpus, args)
    shared = [gpu for gpu in _of_trainer(gpus, args) if workers[gpu]]
    if not shared:
        return
    usable = min(_usable(gpu, processes=workers[gpu] + 1) for gpu in shared)
    share = usable - args.vllm_gpu_memory_utilization
    if share < _LEAST:
        raise UsageError(
            f"the trainer and its workers can use {max(usable, 0):.0%} of the GPU that they share, "
            f"so vllm_gpu_memory_utilization={args.vllm_gpu_memory_utilization} leaves the trainer "
            "nothing; lower that, or start fewer workers"
        )
    with _variable(_FRACTION, f"{share:.3f}"):
        jax.devices()


def environments(args: GRPOConfig, trainer_bytes: int, seen: int) -> list[dict[str, str]]:
    """Returns each local worker's environment variables.

    Args:
        trainer_bytes: The size of the trainer's pool on each GPU of its mesh.
        seen: How many GPUs the trainer's JAX sees. It has a context on each, even with no pool.
    """
    gpus = visible_gpus()
    if not gpus:
        logger.warning("nvidia-smi lists no GPUs, so a shared one's memory may run out")
        gpus = [Gpu(name, 0) for name in allowed_gpus(map(str, range(seen)))]
    workers = _worker_counts(gpus, args)

    def share(gpu: Gpu) -> float:
        left = _usable(gpu, processes=workers[gpu] + (gpu in gpus[:seen]))
        if left < _LEAST:
            raise UsageError(f"GPU {gpu.name} is too small for {workers[gpu]} workers; start fewer")
        if gpu not in _of_trainer(gpus, args):
            return left / workers[gpu]
        taken = trainer_bytes / gpu.memory if gpu.memory else 0
        if left - taken < _LEAST:
            raise UsageError(
                f"the trainer has {taken:.0%} of GPU {gpu.name}, which leaves its workers nothing; "
                f"lower {_FRACTION}, start fewer workers, or give them GPUs of their own"
            )
        return min(left - taken, args.vllm_gpu_memory_utilization) / workers[gpu]

    inherited = {name: value for name, value in os.environ.items() if name != _OLD_FRACTION}
    return [
        inherited
        | {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in some),
            _FRACTION: f"{min(map(share, some)):.3f}",
        }
        for some in _of_each_worker(gpus, args)
    ]


def _usable(gpu: Gpu, processes: int) -> float:
    """Returns the share of a GPU that the pools of so many processes may take together."""
    if not gpu.memory:
        return _MOST
    return min(1 - processes * _OUTSIDE_POOL_BYTES / gpu.memory, _MOST)


def _of_trainer(gpus: list[Gpu], args: GRPOConfig) -> list[Gpu]:
    return gpus[: args.mesh[0] * args.mesh[1]]


def _of_each_worker(gpus: list[Gpu], args: GRPOConfig) -> list[list[Gpu]]:
    return [dealt(gpus, worker, _mesh_size(args)) for worker in range(args.workers)]


def _worker_counts(gpus: list[Gpu], args: GRPOConfig) -> collections.Counter[Gpu]:
    return collections.Counter(gpu for some in _of_each_worker(gpus, args) for gpu in some)


def _mesh_size(args: GRPOConfig) -> int:
    return args.sampler_mesh[0] * args.sampler_mesh[1]


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
