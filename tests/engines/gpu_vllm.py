"""Has vLLM choose, build and process its layers as on a GPU, with the tensors on the CPU.

Import this before vLLM, and call `become` before the first model. Models, loaders, the choice of
kernels and all that is done to weights after loading are vLLM's own. These are stood in for:

- Its compiled extensions, which are empty, and the platform, which only states a capability.
- FlashInfer, DeepGEMM and CUTLASS, which are mocks that say that they are there. FlashInfer's row
  orders are its own functions, read from its wheel.
- Two guesses at DeepGEMM's C++: how it lays out scales, and the product through which latent
  attention dequantises its weights.
"""

# ruff: noqa: E402
from tests.engines import offline  # noqa: F401

# isort: split
import ast
import functools
import importlib.abc
import importlib.util
import os
import pathlib
import sys
import types
import zipfile
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # With no driver, vLLM would otherwise turn Triton off.
os.environ["TORCH_COMPILE_DISABLE"] = "1"
os.environ.pop("TRITON_INTERPRET", None)

import torch
import xgrammar  # noqa: F401  # Its bindings would take the mock of `cuda` for the real one.

CAPABILITIES = {"H100": (9, 0), "B200": (10, 0)}
_EXTENSIONS = """_C_stable_libtorch _moe_C_stable_libtorch
    vllm_flash_attn._vllm_fa2_C vllm_flash_attn._vllm_fa3_C"""
_NEED_TORCHVISION = """qwen2_vl.image_processing_qwen2_vl qwen2_vl.video_processing_qwen2_vl
    qwen3_vl.video_processing_qwen3_vl"""


class _Operators(types.ModuleType):
    """The compiled operators. Layers look them up, and only running the model would call them."""

    def __getattr__(self, name):
        if name.startswith("cutlass") and "support" in name:
            return lambda capability: True
        caller = sys._getframe(1)
        is_importing = caller.f_code.co_name == "<module>"
        if is_importing and not caller.f_globals["__name__"].startswith("vllm.compilation"):
            raise AttributeError(name)  # Else it would register a shape rule for the operator.
        return mock.MagicMock()


@functools.cache
def _row_orders():
    """FlashInfer's functions that give the orders of rows. Importing it would need CUDA."""
    (wheel,) = pathlib.Path(sys.prefix, "wheels").glob("flashinfer_python-*.whl")
    found = {"torch": torch}
    for file in ("utils.py", "fused_moe/core.py"):
        nodes = ast.parse(zipfile.Path(wheel, f"flashinfer/{file}").read_text()).body
        for node in nodes:
            name = (
                ast.unparse(node.targets[0])
                if isinstance(node, ast.Assign)
                else getattr(node, "name", "")
            )
            if any(word in name for word in ("_indices", "srcToDst", "get_shuffle")):
                exec(f"from __future__ import annotations\n{ast.unparse(node)}", found)
    return {name: value for name, value in found.items() if "_indices" in name}


class _KernelLibraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes every module of the libraries that compile kernels a mock."""

    def find_spec(self, name, path=None, target=None):
        is_mocked = name.partition(".")[0] in (
            "cuda",
            "cutlass",
            "deep_gemm",
            "flashinfer",
            "quack",
        )
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec):
        return mock.MagicMock(__version__="0.7.6", **_row_orders())

    def exec_module(self, module):
        pass


for _name in _EXTENSIONS.split():
    sys.modules[f"vllm.{_name}"] = types.ModuleType(_name)
for _name in _NEED_TORCHVISION.split():
    sys.modules[f"transformers.models.{_name}"] = mock.MagicMock()
sys.meta_path.append(_KernelLibraries())
torch.ops._C = _Operators("_C")
torch.accelerator.max_memory_allocated = lambda: 0
torch.accelerator.current_device_index = lambda: "cpu"
torch.cuda.Stream = torch.cuda.Event = mock.MagicMock

import vllm.platforms
from vllm.platforms import cuda


class Gpu(cuda.NonNvmlCudaPlatform):
    device_type = device_name = "cpu"
    dist_backend = "gloo"
    name = "H100"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return cuda.DeviceCapability(*CAPABILITIES[cls.name])

    @classmethod
    def get_device_name(cls, device_id=0):
        return f"NVIDIA {cls.name}"

    get_device_total_memory = classmethod(lambda *_: 80 << 30)
    num_compute_units = classmethod(lambda *_: 132)
    device_count = classmethod(lambda *_: 8)
    is_integrated_gpu = is_pin_memory_available = classmethod(lambda *_: False)

    @classmethod
    def get_device_communicator_cls(cls):
        return vllm.platforms.Platform.get_device_communicator_cls()

    def is_cuda_alike(self):
        """Says no to the process groups alone, which must stay on the CPU."""
        return sys._getframe(1).f_globals["__name__"] != "vllm.distributed.parallel_state"


vllm.platforms._current_platform = Gpu()
for _name, _module in list(sys.modules.items()):
    if _name.startswith("vllm") and "current_platform" in vars(_module):
        _module.current_platform = vllm.platforms._current_platform

from vllm.utils import deep_gemm, flashinfer


def _lay_out_scales(sf, mn, **_):
    """An H100 takes scales as they are. A B200 takes each row's exponents, four to an int32."""
    if Gpu.name == "H100":
        return sf
    exponents = (sf.view(torch.int32) >> 23).byte().repeat_interleave(128, -2)[..., :mn, :]
    padded = torch.nn.functional.pad(exponents, (0, -sf.shape[-1] % 4))
    return padded.view(torch.int32).mT.contiguous().mT


def _multiply(method, layer, x, bias=None):
    """The product of an fp8 linear layer, with scales in either of those layouts."""
    rows, columns = layer.weight.shape
    scales = layer.weight_scale_inv
    if scales.dtype == torch.int32:
        exponents = scales.flatten().view(torch.uint8).view(rows, -1)
        scales = (exponents.int() << 23).view(torch.float32)
    else:
        scales = scales.repeat_interleave(128, 0)[:rows]
    weight = layer.weight.float() * scales.repeat_interleave(128, 1)[:, :columns]
    return (x.float() @ weight.T).to(x.dtype)


for _name in ("", "_cutedsl_moe_bf16", "_trtllm_fused_moe", "_cutlass_fused_moe"):
    setattr(flashinfer, f"has_flashinfer{_name}", lambda: True)
flashinfer.has_nvidia_artifactory = lambda: True  # The real one would use the network.
deep_gemm.is_deep_gemm_supported = lambda: vllm.envs.VLLM_USE_DEEP_GEMM
deep_gemm._fp8_gemm_nt_impl = object()
deep_gemm._get_mk_alignment_for_contiguous_layout_impl = lambda: 128
deep_gemm._transform_sf_into_required_layout_impl = _lay_out_scales

from vllm.model_executor.layers.quantization import fp8

fp8.Fp8LinearMethod.apply = _multiply


def become(name):
    """Chooses the GPU, once for a process, since vLLM remembers what it has learnt of it."""
    Gpu.name = name
    if name == "B200":
        # These two take workspaces on the GPU.
        with mock.patch("torch.empty"):
            importlib.import_module("vllm.v1.attention.backends.mla.cutlass_mla")
        attention = importlib.import_module("vllm.v1.attention.backends.flashinfer")
        attention._get_multi_ctas_kv_counter_buffer = lambda *_, **__: None
