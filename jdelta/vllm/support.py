"""Refusing what cannot be followed. Beyond a few settings, `rehearsal.py` is what decides."""

import contextlib
from collections.abc import Iterator

import torch
from vllm.config import VllmConfig

from jdelta.errors import JdeltaError, UsageError


def check(config: VllmConfig) -> None:
    """Raises for a setting under which the engine moves or wraps its weights as it runs."""
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise refusal("its weights are offloaded")
    if config.parallel_config.enable_eplb:
        raise refusal("--enable-eplb moves its experts between ranks")
    if config.lora_config:
        raise refusal("--enable-lora wraps its layers")


def refusal(problem: str) -> UsageError:
    return UsageError(f"jdelta cannot patch this model in place: {problem}")


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns a failure of vLLM's code, run on a twin, into a refusal that says what was tried."""
    try:
        yield
    except JdeltaError:
        raise
    except torch.OutOfMemoryError as error:
        raise JdeltaError(
            f"the device has no room for {what}, which the first update needs. It can borrow the "
            "KV cache's memory unless that is kept; otherwise lower --gpu-memory-utilization"
        ) from error
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise refusal(f"{what} failed with {reason:.400}") from error
