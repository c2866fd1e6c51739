"""Which of a machine's GPUs a trainer and its workers use, and how much of their memory.

JAX reads these settings once, when a process first uses a device. It reserves its share of a GPU's
memory when it first allocates there.
"""

import collections
import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax

from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.grpo.config import GRPOConfig

T = TypeVar("T")

_USABLE = 0.95  # Of a GPU. The rest is for each process's CUDA context and compiled programs.
_LEAST = 0.02
_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"  # JAX refuses to have both.


class Gpu(NamedTuple):
    name: str  # As `CUDA_VISIBLE_DEVICES` has it.
    memory: int  # Bytes, or 0 if that is not known.


def visible() -> list[Gpu]:
    """Those that JAX would use, in its order. It is found without starting CUDA."""
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    if (platforms and platforms.startswith("cpu")) or not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    answer = subprocess.run(command, capture_output=True, text=True)
    rows = [line.split(", ") for line in answer.stdout.splitlines() if not answer.returncode]
    memory = {name: int(mib) << 20 for *names, mib in rows if mib.isdigit() for name in names}
    return [Gpu(name, memory.get(name, 0)) for name in _allowed(row[0] for row in rows)]


def dealt(items: Sequence[T], worker: int, size: int) -> list[T]:
    """A worker's `size` items. They are from the end, since the trainer's mesh takes the start."""
    places = {(-1 - worker * size - i) % len(items) for i in range(size)}
    return [items[place] for place in sorted(places)]


def confine(count: int, *, last: bool) -> None:
    """Hides all but `count` GPUs from this process's JAX. Other processes see them still."""
    places = range(len(visible()))
    if count < len(places):
        chosen = places[-count:] if last else places[:count]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, chosen)))


def start_trainer(args: GRPOConfig) -> None:
    """Starts JAX, unless the program has, with room left for workers on the trainer's GPUs."""
    wanted = args.mesh[0] * args.mesh[1] + args.workers * _mesh_size(args)
    is_shared = args.workers and 0 < len(visible()) < wanted
    if is_shared and not {_FRACTION, _OLD_FRACTION} & os.environ.keys():
        with _variable(_FRACTION, f"{_USABLE - args.vllm_gpu_memory_utilization:.3f}"):
            jax.devices()


def environments(args: GRPOConfig, trainer_bytes: int, seen: int) -> list[dict[str, str]]:
    """For each local worker. The trainer has `seen` GPUs, and may take `trainer_bytes` of each."""
    gpus = visible()
    if not gpus:
        logger.warning("nvidia-smi lists no GPUs, so a shared one's memory may run out")
        gpus = [Gpu(name, 0) for name in _allowed(map(str, range(seen)))]
    own = [dealt(gpus, worker, _mesh_size(args)) for worker in range(args.workers)]
    sharers = collections.Counter(gpu for some in own for gpu in some)

    def share(gpu: Gpu) -> float:
        if gpu not in gpus[: args.mesh[0] * args.mesh[1]]:
            return _USABLE / sharers[gpu]
        left = _USABLE - trainer_bytes / gpu.memory if gpu.memory else 1
        if left < _LEAST:
            raise UsageError(
                f"the trainer has {trainer_bytes / gpu.memory:.0%} of GPU {gpu.name}, which leaves "
                f"its workers nothing; lower {_FRACTION}, or give them GPUs of their own"
            )
        return min(left, args.vllm_gpu_memory_utilization) / sharers[gpu]

    inherited = {name: value for name, value in os.environ.items() if name != _OLD_FRACTION}
    return [
        inherited
        | {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in some),
            _FRACTION: f"{min(map(share, some)):.3f}",
        }
        for some in own
    ]


def _allowed(every: Iterable[str]) -> list[str]:
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(every)).replace(",", " ").split()


def _mesh_size(args: GRPOConfig) -> int:
    return args.sampler_mesh[0] * args.sampler_mesh[1]


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
