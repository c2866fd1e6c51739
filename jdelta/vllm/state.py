"""The tensors and floats that a vLLM module can reach, which are more than its `state_dict`.

Kernels keep scales in objects of their own, and hooks store what they derive as plain attributes.
"""

import collections
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from jdelta.format import digest
from jdelta.torch import buffers, live
from jdelta.torch.copies import Copy

Tensors = Mapping[str, torch.Tensor]
State = dict[str, torch.Tensor | float]

_METHOD = "quant_method"
_NOT_STATE = frozenset({*vars(nn.Module()), "_ckpt_modules"})  # That is for vLLM's own reload.
_SMALL_BYTES = 4096  # Such a tensor is quicker to copy than to sum.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields each module under each of its names. A quantisation method is part of its layer."""
    for path, module in root.named_modules(remove_duplicate=False):
        if _METHOD not in path.split("."):
            yield path, module


def attributes(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the tensors that are a module's own attributes, registered or not."""
    fields = module._parameters | module._buffers | vars(module)
    return {key: x for key, x in fields.items() if isinstance(x, torch.Tensor)}


def of_module(module: nn.Module) -> State:
    """Returns, by path, what a module holds itself or through vLLM's helper objects."""
    return {path: value for path, kind, value in _walk(module) if kind == "leaf"}


def choices(module: nn.Module) -> dict[str, str]:
    """Returns, by path, the names of the classes and backends that a layer has chosen."""
    names = {"class": type(module).__name__}
    for path, kind, value in _walk(module):
        if path.startswith(_METHOD) and kind == "choice":
            names[path] = value.__name__ if isinstance(value, type) else value.name
        elif path.startswith(_METHOD) and kind in ("module", "helper"):
            names[path] = type(value).__name__
    return names


def of_tree(root: nn.Module) -> State:
    """Returns what a module and all those beneath it hold."""
    return {
        join(path, key): value
        for path, module in modules(root)
        for key, value in of_module(module).items()
    }


def tensors(state: State) -> dict[str, torch.Tensor]:
    return {path: x for path, x in state.items() if isinstance(x, torch.Tensor)}


def leaves(tree: object) -> list[torch.Tensor]:
    """Lists the tensors among an operation's arguments or results."""
    return [x for x in _pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def form(tensor: torch.Tensor) -> object:
    """Returns a value that is equal for tensors of the same dtype, shape and strides."""
    return tensor.dtype, tensor.shape, tensor.stride()


def integers(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Views the memory from a tensor's first element to its last as flat `size`-byte integers."""
    return live.flat_words(tensor).view(_INTEGERS[size])


def fingerprint(value: torch.Tensor | float) -> object:
    """Returns a value that is equal for tensors of the same form and bits, or for equal floats."""
    if not isinstance(value, torch.Tensor):
        return value.hex()
    if value.is_meta or not value.numel():
        return form(value)
    if value.nbytes <= _SMALL_BYTES:
        return form(value), live.to_numpy(live.flat_words(value.contiguous()).cpu()).tobytes()
    copy = Copy.of("", torch.empty(value.shape, device="meta"), "", value)
    segments = [(0, segment) for segment in digest.segments("", copy.piece)]
    return form(value), buffers.over({0: copy.words}, segments).sums()().tobytes()


def fingerprints(values: Mapping[str, torch.Tensor | float]) -> dict[str, object]:
    return {path: fingerprint(value) for path, value in values.items()}


def _walk(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yields the path, the kind and the value of all that matters within a module's reach."""
    seen = {id(module)}
    queue = collections.deque([("", _fields(module, with_children=False))])
    while queue:
        prefix, fields = queue.popleft()
        for key, value in fields.items():
            cls: type = type(value)
            kind = _kind(cls)
            if kind is None:
                continue
            path = f"{prefix}{key}"
            yield path, kind, value
            is_inside = kind in ("container", "helper") or (
                kind == "module" and path.startswith(_METHOD)
            )
            if is_inside and id(value) not in seen:
                seen.add(id(value))
                queue.append((f"{path}.", _fields(value, with_children=True)))


@functools.cache
def _kind(cls: type) -> str | None:
    """Says how the walk treats a type. Configs and process groups lead to the whole engine."""
    if issubclass(cls, torch.Tensor | float):
        return "leaf"
    if issubclass(cls, type | enum.Enum):
        return "choice"
    if issubclass(cls, nn.Module):
        return "module"
    if issubclass(cls, dict | list | tuple):
        return "container"
    is_shared = cls.__module__.startswith(("vllm.config", "vllm.distributed"))
    return "helper" if cls.__module__.startswith("vllm") and not is_shared else None


def _fields(holder: object, *, with_children: bool) -> dict:
    """Returns what a container, a helper object or a module holds, by key or attribute."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    fields = getattr(holder, "__dict__", {})
    if not isinstance(holder, nn.Module):
        return fields
    children = {k: x for k, x in holder._modules.items() if with_children or k == _METHOD}
    plain = {key: x for key, x in fields.items() if key not in _NOT_STATE}
    return holder._parameters | holder._buffers | plain | children
