"""A model's live tensors: their names, where they are, and their memory as flat words."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor

Model: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]

# By size in bytes. PyTorch has few operations on its wider unsigned types.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_NUMPY_WORDS = {1: np.uint8, 2: np.int16, 4: np.int32}


def check_model(model: object) -> None:
    """Raises unless `model` is a module, or a mapping whose values are tensors."""
    if not isinstance(model, torch.nn.Module | Mapping):
        raise UsageError(
            f"model must be a torch.nn.Module or a dict of tensors, not a {type(model).__name__}"
        )
    for name, value in model.items() if isinstance(model, Mapping) else ():
        if not isinstance(value, torch.Tensor):
            raise UsageError(f"{name!r} in model is a {type(value).__name__}, not a torch.Tensor")


def tensors(model: Model) -> dict[str, torch.Tensor]:
    """Returns the parameters and persistent buffers, a tied one under each of its names.

    A module's `state_dict` would not do, since its hooks may return copies.
    """
    if isinstance(model, Mapping):
        return dict(model)
    named: dict[str, torch.Tensor] = {}
    _collect(model, "", named)
    return named


def locations(named: Mapping[str, torch.Tensor]) -> dict[str, object]:
    """Returns a key for each tensor, equal for those that view the same memory in the same way."""
    with torch._C.DisableTorchFunctionSubclass():  # vLLM's parameters would run Python for each.
        return {name: _location(value) for name, value in named.items()}


def describe(name: str, value: torch.Tensor) -> Tensor:
    """Returns the stream's description of a PyTorch tensor: its name, dtype and shape."""
    return Tensor(name, str(value.dtype).removeprefix("torch."), tuple(value.shape))


def storage_id(value: torch.Tensor) -> int:
    """Identifies a tensor's storage, even one that has no address."""
    return value.untyped_storage()._cdata


def check_patchable(name: str, value: torch.Tensor) -> None:
    """Raises unless the tensor is plain memory, with a place of its own for each element."""
    if hasattr(value, "device_mesh"):
        problem = "is a DTensor; give each process a whole model, or serve it with vLLM"
    elif not _is_plain(value):
        problem = "is sparse, quantised, wrapped or lazy; only plain tensors can be patched"
    elif value.is_meta:
        problem = "is on the meta device; give it memory first, with model.to_empty(device=...)"
    elif _repeats_memory(value):
        problem = "has elements that share memory, as after expand(); make it contiguous"
    elif value.untyped_storage().nbytes() < _end(value) * value.element_size():
        problem = "has had its memory freed, as by offloading or FSDP"
    else:
        return
    raise UsageError(f"the model's {name!r} {problem}")


def flat_words(view: torch.Tensor) -> torch.Tensor:
    """Returns a flat view, as integers, of the memory from a view's first element to its last."""
    word_bytes = min(view.element_size(), 4)
    per_element = view.element_size() // word_bytes
    start = view.storage_offset() * per_element
    count = _end(view) * per_element - start
    with torch.inference_mode(False):  # Else only a thread in that mode could write to it.
        words = torch.empty(0, dtype=_WORDS[word_bytes], device=view.device)
        return words.set_(view.untyped_storage(), start, (count,), (1,))


def to_numpy(words: torch.Tensor) -> np.ndarray:
    """Returns a view of words in host memory, as the unsigned integers of the format."""
    return words.numpy().view(f"u{words.element_size()}")


def from_numpy(words: np.ndarray) -> torch.Tensor:
    """Returns NumPy's words as a tensor. It copies unless they are contiguous and writable."""
    usable = np.require(words, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    return torch.from_numpy(usable.view(_NUMPY_WORDS[words.itemsize]))


def _collect(module: torch.nn.Module, prefix: str, named: dict[str, torch.Tensor]) -> None:
    """Adds a module's parameters and persistent buffers to `named`, recursively.

    Every sync does this, and `named_parameters` takes several times as long.
    """
    for name, value in module._parameters.items():
        if value is not None:
            named[prefix + name] = value
    for name, value in module._buffers.items():
        if value is not None and name not in module._non_persistent_buffers_set:
            named[prefix + name] = value
    for name, child in module._modules.items():
        if child is not None:
            _collect(child, f"{prefix}{name}.", named)


def _location(value: Any) -> object:
    try:
        return value.data_ptr() or id(value), value.dtype, value.shape, value.stride()
    except (AttributeError, RuntimeError):  # It has no plain memory.
        return id(value)


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not isinstance(value, torch.nn.parameter.UninitializedTensorMixin)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
    )


def _end(view: torch.Tensor) -> int:
    """Returns the index in its storage that is one past a view's last element."""
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.storage_offset() + reach + 1 if view.numel() else 0


def _repeats_memory(view: torch.Tensor) -> bool:
    """Returns whether a view's strides may put two of its elements at one address."""
    reach = 0
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(view.numel())
        reach += (size - 1) * stride
    return False
