"""Which models can be patched in place: those that compute with the bits that they loaded.

A sync checks the parameters. It could not see that a copy which was made from them has gone stale,
so whatever is not known to make no such copy is refused.
"""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from jdelta.errors import UsageError

# By name, since vLLM moves its classes between modules from one release to the next.
_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_EXPERTS_METHOD = "UnquantizedFusedMoEMethod"
_PLAIN_EXPERT_BACKENDS = ("TRITON", "BATCHED_TRITON")
# The classes whose hook after loading derives nothing from weights, unless this attribute is true.
_IDLE_HOOKS = {
    "Attention": "has_sink",
    "MMEncoderAttention": "fp8_enabled",
    "MoERunner": "_fse_fuse_gate",
}


def check(config: VllmConfig, model: torch.nn.Module) -> None:
    """Raises a `UsageError` that names the setting or the layer that rules patching out."""
    if problem := _settings_problem(config):
        raise UsageError(f"jdelta cannot patch this model in place: {problem}")
    for name, module in model.named_modules():
        if problem := _method_problem(module) or _hook_problem(module):
            layer = f"{name!r} ({type(module).__name__})" if name else type(module).__name__
            raise UsageError(f"jdelta cannot patch this model in place: {layer} {problem}")


def _settings_problem(config: VllmConfig) -> str | None:
    offload = config.offload_config
    if config.model_config.quantization:
        return f"it is quantised with {config.model_config.quantization}"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "its weights are offloaded"
    if config.parallel_config.enable_eplb:
        return "--enable-eplb moves its experts between ranks"
    if config.lora_config:
        return "--enable-lora wraps its layers"
    return None


def _method_problem(module: torch.nn.Module) -> str | None:
    """What a layer's quantisation method does to its weights once they are loaded."""
    method = getattr(module, "quant_method", None)
    method = getattr(method, "old_quant_method", method)  # Expert parallelism may wrap it.
    if method is None:
        return None
    kind = type(method).__name__
    if kind == _EXPERTS_METHOD:
        backend = method.unquantized_backend.name
        if backend in _PLAIN_EXPERT_BACKENDS:
            return None
        return f"has its experts repacked for the {backend} backend; use --moe-backend triton"
    if kind not in _PLAIN_METHODS:
        return f"is quantised by {kind}"
    weight = getattr(module, "weight", None)
    if weight is not None and not weight.numel():
        return "has had its weight repacked after loading, as vLLM's CPU build does"
    return None


def _hook_problem(module: torch.nn.Module) -> str | None:
    """What a layer's own `process_weights_after_loading` may make from its weights."""
    hook = getattr(type(module), "process_weights_after_loading", None)
    if hook is None or isinstance(module, QuantizeMethodBase):  # Its layer answers for a method.
        return None
    owner = hook.__qualname__.partition(".")[0]
    if owner in _IDLE_HOOKS and not getattr(module, _IDLE_HOOKS[owner], True):
        return None
    return "derives tensors from its weights after loading, and those would go stale"
