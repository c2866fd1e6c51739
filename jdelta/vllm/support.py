"""Refusing what cannot be followed. Beyond a few settings, `rehearsal.py` is what decides."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from vllm.config import VllmConfig

from jdelta.errors import JdeltaError, MismatchError, UsageError
from jdelta.format import quantized
from jdelta.format.tensor import Tensor


def check(config: VllmConfig) -> None:
    """Raises for a setting under which the engine moves or wraps its weights as it runs."""
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise refusal("its weights are offloaded")
    if config.parallel_config.enable_eplb:
        raise refusal("--enable-eplb moves its experts between ranks")
    if config.lora_config:
        raise refusal("--enable-lora wraps its layers")


def check_quantization(config: VllmConfig, tensors: Iterable[Tensor]) -> None:
    """Raises if only one of the stream and the model is quantised."""
    method, sign = config.model_config.quantization, quantized.sign_in_tensors(tensors)
    if sign and not method:
        raise MismatchError(
            f"the stream is quantised, and the model is not: {sign}. Start vLLM on a jdelta "
            "checkout of the stream"
        )
    if method and not sign:
        raise MismatchError(
            f"the model is quantised with {method}, and the stream is not. Publish with "
            "quantize='fp8', and start vLLM on a jdelta checkout of that stream"
        )


def refusal(problem: str) -> UsageError:
    """Returns the error that says why a model cannot be patched in place."""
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
