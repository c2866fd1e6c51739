"""A twin: the engine's model built again with no memory, and still in the loader's layout.

vLLM's own code can be run on it, a layer at a time, with no risk to the weights that are served.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.triton_utils import HAS_TRITON, triton
from vllm.utils.torch_utils import set_default_torch_dtype

from jdelta.torch import live
from jdelta.vllm import state

T = TypeVar("T")

_TABLE_ELEMENTS = 1 << 14
_ALLOCATORS = (torch.empty, torch.empty_like, torch.zeros, torch.zeros_like)


class Twin:
    """A second build of the model, on the meta device, whose tensors can be lent real memory."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self.device = device
        self.config = copy.copy(config)
        # Layers enter themselves in these, and a name may be there only once.
        compilation = self.config.compilation_config = copy.copy(config.compilation_config)
        compilation.static_forward_context = {}
        compilation.static_all_moe_layers = []
        compilation.mode = CompilationMode.NONE
        with loading(self.config), torch.device("meta"), _ConstructorValues(device) as constants:
            self.model: nn.Module = initialize_model(self.config)
        self._fills = constants.fills
        held = state.tensors(state.of_tree(self.model)).values()
        take_memory([x for x in held if live.storage_id(x) in constants.workspaces])

    def fill_value(self, tensor: torch.Tensor) -> float:
        """Returns what the model's constructor filled a tensor with, or else zero."""
        return self._fills.get(live.storage_id(tensor), (None, 0))[1]

    def initial(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """Returns a tensor as the model's constructor would have left it."""
        value = self.fill_value(tensor)
        return torch.full(tensor.shape, value, dtype=tensor.dtype, device=device or self.device)

    def unloaded(self, tensor: torch.Tensor, served: torch.Tensor | None) -> torch.Tensor:
        """Returns values for a tensor that no loader fills: the live model's, if it has them."""
        if served is not None and (served.shape, served.dtype) == (tensor.shape, tensor.dtype):
            return served.detach().clone()
        return self.initial(tensor)

    def copy_tables(self, model: nn.Module) -> None:
        """Takes the live model's small integer tensors, which a loader may look up."""
        served = state.tensors(state.of_tree(model))
        for path, x in state.tensors(state.of_tree(self.model)).items():
            is_table = x.dtype in (torch.int32, torch.int64) and x.numel() <= _TABLE_ELEMENTS
            if x.is_meta and is_table and not isinstance(x, nn.Parameter):
                _swap_contents(x, self.unloaded(x, served.get(path)))

    def give_memory(self, tensors: Iterable[torch.Tensor]) -> None:
        """Makes meta tensors real and zero. They stay the same objects, and views stay views."""
        storages: dict[int, torch.UntypedStorage] = {}
        held = [(x, x.untyped_storage()) for x in {id(x): x for x in tensors}.values()]
        for tensor, meta in held:
            if meta._cdata not in storages:
                memory = torch.zeros(meta.nbytes(), dtype=torch.uint8, device=self.device)
                storages[meta._cdata] = memory.untyped_storage()
            real = torch.empty(0, dtype=tensor.dtype, device=self.device)
            real.set_(storages[meta._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
            _swap_contents(tensor, real)


def take_memory(tensors: Iterable[torch.Tensor]) -> None:
    """Makes tensors meta, which frees their memory at once, whatever still refers to them."""
    for x in tensors:
        _swap_contents(x, torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))


def scratch_layer(layer: nn.Module, values: Mapping[str, torch.Tensor]) -> nn.Module:
    """Copies a twin's layer and its quantisation method, with `values` for its tensors."""
    made = _shallow_copy(layer)
    made.quant_method = _shallow_copy(layer.quant_method)
    for key, old in state.attributes(layer).items():
        value = values.get(key, old)
        if value.stride() != old.stride():
            value = torch.empty_like(old, device=value.device).copy_(value)
        setattr(made, key, like(old, value))
    return made


def like(original: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Returns `value` with another tensor's class, and with the notes that vLLM keeps on that."""
    made = torch.Tensor._make_subclass(type(original), value, False)
    vars(made).update(vars(original))
    return made


@contextlib.contextmanager
def loading(config: VllmConfig) -> Iterator[None]:
    """Sets what vLLM's loader sets around a model's code."""
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def without_requantizing() -> Iterator[set[int]]:
    """Skips DeepGEMM's requantising, and collects the storages of the scales that it was given.

    That step rounds each block's scale to a power of two, and the block's codes to match. So it
    changes no value of weights whose scales are powers of two, which every sync checks.
    """
    scales: set[int] = set()

    def note(weight: torch.Tensor, scale: torch.Tensor, *_: object, **__: object) -> None:
        scales.add(live.storage_id(scale))

    with mock.patch.object(fp8_utils, "requant_weight_ue8m0_inplace", note):
        yield scales


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Makes Triton raise. It takes a meta tensor for a null pointer, which would end the worker."""
    with contextlib.ExitStack() as stack:
        if HAS_TRITON:
            error = NotImplementedError("a Triton kernel cannot be traced")
            stack.enter_context(mock.patch.object(triton.JITFunction, "run", side_effect=error))
        yield


class _ConstructorValues(TorchFunctionMode):
    """Keeps the values that a constructor gives its tensors, which the meta device would forget.

    Those that it spells out are small, and it may read them back, so they are made for real.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.fills: dict[int, tuple[torch.UntypedStorage, float]] = {}  # By the storage's id.
        self.workspaces: dict[int, torch.UntypedStorage] = {}  # Put on the device by name.
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, torch.fx.Proxy) for x in _pytree.tree_leaves((args, kwargs))):
            return func(*args, **kwargs)  # vLLM is tracing a module, to choose how to fuse it.
        if func in (torch.tensor, torch.arange) and not kwargs.get("device"):
            kwargs = kwargs | {"device": self._device}
        elif any(isinstance(x, torch.Tensor) and x.is_meta for x in args):
            args = _pytree.tree_map_only(torch.Tensor, _on_meta, args)
        made = func(*args, **kwargs)
        if func in _ALLOCATORS and made.device == self._device:
            self.workspaces[live.storage_id(made)] = made.untyped_storage()
        elif func is torch.ones or (func is torch.full and args[1:]):
            value = 1 if func is torch.ones else args[1]
            self.fills[live.storage_id(made)] = made.untyped_storage(), value
        return made


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else tensor.to("meta")


def _swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Swaps what two tensors are. Assigning to `data` cannot cross to or from the meta device."""
    torch._C._swap_tensor_impl(tensor, other)


def _shallow_copy(original: T) -> T:
    made = copy.copy(original)
    if isinstance(made, nn.Module):
        for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(made)[name] = copy.copy(vars(made)[name])
    return made
