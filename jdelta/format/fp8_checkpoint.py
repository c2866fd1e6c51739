"""What a block-scaled fp8 checkpoint holds of a model: which layers are quantised, and its config.

Only names and shapes are known here, and the names are those of Hugging Face checkpoints.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from jdelta import notices
from jdelta.errors import MismatchError, UsageError
from jdelta.format import fp8, quantized
from jdelta.format.tensor import Tensor, check_same, numpy_dtype

CODES = "float8_e4m3fn"
_SCALE_SUFFIX = "_scale_inv"  # Despite the name, a weight is its code times this.
_DTYPES = ("bfloat16", "float16")  # Those in which vLLM runs an fp8 model's other layers.

# A module is left unquantised if any part of its name matches one of these.
_UNQUANTIZED = re.compile(
    "|".join(
        [
            r".*embed.*|wte|wpe|shared|relative_attention_bias",
            r"(.*_)?head|score|classifier",
            r".*norm.*|.*conv(\dd)?",
            r"gate|wg|.*router.*|shared_(expert|mlp)_gate",
            r".*(vision|visual|audio|speech|image).*|vit|.*projector.*|connector|merger",
            r"in_proj_(a|b|ba)|x_proj|dt_proj|weights_proj",  # Decays, step sizes, index weights.
            r"eh_proj",  # The input of multi-token prediction, as is `mtp.fc`.
        ]
    )
)
_UNQUANTIZED_MODULES = ("mtp.fc", "output")
# Rounding these would change which experts are chosen, or how fast a state decays.
_KEPT_IN_FLOAT32 = ("e_score_correction_bias", "expert_bias", "A_log")

# Experts in one tensor that vLLM loads with scales, and the name by which it knows the scales.
_STACKED_EXPERTS = {
    "mlp.experts.gate_up_proj": "mlp.experts.gate_up_proj",
    "mlp.experts.down_proj": "mlp.experts.down_proj",
    "moe.experts.gate_up_proj": "moe.experts.gate_up_proj",
    "moe.experts.down_proj": "moe.experts.down_proj",
    "moe.input_linear.weight": "moe.experts.gate_up_proj",  # Granite's.
    "moe.output_linear.weight": "moe.experts.down_proj",
}
_FUSED_BEFORE_ANOTHER = re.compile(
    r".*\.(q_proj|k_proj|q_a_proj|in_proj_qkv|(mlp|shared_experts?)\.gate_proj)\.weight"
)
_LATENT = "self_attn.kv_b_proj.weight"
_ADAPTER = re.compile(r"(^|\.)lora_", re.IGNORECASE)
_WARNINGS = notices.Once()


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """The plan by which one model's tensors become an fp8 checkpoint's."""

    dtype: np.dtype  # To which floats are rounded first, whether or not they are then quantised.
    scales: dict[str, Tensor]  # Of each weight that is quantised, by the weight's name.
    unquantized: list[str]  # The other modules that have a weight.
    unservable: str | None  # Why vLLM would load the checkpoint wrongly, if it would.

    def cast(self, tensor: Tensor) -> Tensor:
        """Returns a tensor as the model has it before it is quantised."""
        is_kept = tensor.dtype == "float32" and tensor.name.endswith(_KEPT_IN_FLOAT32)
        return tensor if is_kept else tensor.cast(self.dtype)

    def stored(self, tensor: Tensor) -> list[Tensor]:
        """Returns what the checkpoint holds for a tensor: its codes and scales, or its cast."""
        if tensor.name in self.scales:
            return [tensor._replace(dtype=CODES), self.scales[tensor.name]]
        return [self.cast(tensor)]

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The `quantization_config` entry of `config.json`."""
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [fp8.BLOCK, fp8.BLOCK],
            "scale_fmt": "ue8m0",
            "modules_to_not_convert": self.unquantized,
        }


def check_options(quantize: object, dtype: np.dtype | None) -> None:
    """Checks the `quantize` argument of the public API, and the `dtype` that goes with it."""
    if quantize not in (None, "fp8"):
        raise UsageError(f"quantize is 'fp8' or None, not {quantize!r}")
    if quantize and dtype is not None and dtype.name not in _DTYPES:
        raise UsageError(
            f"an fp8 model's other layers are {' or '.join(_DTYPES)}, not {dtype}; "
            "leave out the dtype"
        )


def recipe(tensors: Collection[Tensor], dtype: np.dtype | None) -> Recipe | None:
    """Plans the quantising of a model. Returns None if it is quantised already."""
    if sign := quantized.sign_in_tensors(tensors):
        if not _has_block_scales(tensors):
            _WARNINGS.warn(f"the weights go out as they are, and not as block-scaled fp8: {sign}")
        return None
    dtype = numpy_dtype(_DTYPES[0]) if dtype is None else dtype
    quantized.check_cast(tensors, dtype)
    names = {tensor.name for tensor in tensors}
    if adapters := sorted(filter(_ADAPTER.search, names)):
        raise UsageError(
            f"{adapters[0]!r} is an adapter's, and adapters are not quantised; leave out quantize, "
            "or merge the adapter into its base"
        )
    scales = {
        tensor.name: Tensor(scale, "float32", fp8.scale_shape(tensor.shape))
        for tensor in tensors
        if (scale := _scale_name(tensor, names))
    }
    if not scales:
        raise UsageError(
            f"there is nothing to quantise among {notices.listing(sorted(names))}. Linear layers "
            "need their Hugging Face names and shapes, as in 'model.layers.0.mlp.up_proj.weight' "
            "of [outputs, inputs]; a Publisher's convert can rename and transpose them"
        )
    if taken := sorted(names.intersection(scale.name for scale in scales.values())):
        raise UsageError(
            f"{taken[0]!r} is the scale of a weight that is not quantised; apply it to the weight "
            "if that has not been done, and leave it out"
        )
    left = {name.removesuffix(".weight") for name in names - scales.keys() if _is_weight(name)}
    unquantized = sorted(left | {"lm_head"})  # A tied head has no tensor.
    return Recipe(dtype, scales, unquantized, _unfusable(t for t in tensors if t.name in scales))


def check_continues(ours: Sequence[Tensor], stream: Sequence[Tensor], side: str) -> None:
    """Raises unless `side` has a stream's tensors, and says so if only one of them is fp8."""
    try:
        check_same(ours, stream, (side, "the stream"))
    except MismatchError as error:
        is_ours_fp8, is_theirs_fp8 = _has_block_scales(ours), _has_block_scales(stream)
        if is_ours_fp8 == is_theirs_fp8:
            raise
        advice = (
            "The stream is not quantised; publish unquantised weights with no quantize"
            if is_ours_fp8
            else "The stream is quantised; pass quantize='fp8' (--quantize fp8)"
        )
        raise MismatchError(f"{error}. {advice}, or start a new stream") from None


def _scale_name(tensor: Tensor, names: Collection[str]) -> str | None:
    """Returns the name of a tensor's scales, or None if it is not to be quantised."""
    name, dtype, shape = tensor
    module = name.rpartition(".")[0]
    if "float" not in dtype or len(shape) < 2 or not tensor.size or _is_unquantized(module):
        return None
    if len(shape) == 2:
        return name + _SCALE_SUFFIX if _is_weight(name) else None
    if "experts" in module and f"{name}_bias" in names:
        raise UsageError(
            f"{name!r} holds experts with biases, as gpt-oss does, which vLLM does not load as "
            "block-scaled fp8; leave out quantize"
        )
    ending = next(filter(name.endswith, _STACKED_EXPERTS), None)
    # vLLM's loader for DeepSeek, which is known by its attention, takes no stack.
    if ending and len(shape) == 3 and f"{module.rsplit('.', 2)[0]}.{_LATENT}" not in names:
        _check_halves(tensor, _STACKED_EXPERTS[ending])
        return name.removesuffix(ending) + _STACKED_EXPERTS[ending] + _SCALE_SUFFIX
    if _is_weight(name) or "experts" in module:
        raise UsageError(
            f"{name!r} is {tensor}, a stack that vLLM does not load as block-scaled fp8. Have a "
            "Publisher's convert give each layer's and each expert's matrix by itself, as in "
            "'experts.0.up_proj.weight' of [outputs, inputs], or leave out quantize"
        )
    return None


def _unfusable(weights: Iterable[Tensor]) -> str | None:
    """Says why, if a block would span two projections once vLLM has fused them."""
    for name, _, shape in weights:
        if _FUSED_BEFORE_ANOTHER.fullmatch(name) and shape[0] % fp8.BLOCK:
            return (
                f"vLLM would give this model's weights the wrong scales: it fuses {name!r} with "
                f"the next projection, so its {shape[0]} outputs would have to be a multiple of "
                f"{fp8.BLOCK}"
            )
    return None


def _check_halves(tensor: Tensor, role: str) -> None:
    """Raises if a block would span the gate and the up projection, which vLLM takes apart."""
    if role.endswith("gate_up_proj") and all(size % (2 * fp8.BLOCK) for size in tensor.shape[1:]):
        raise UsageError(
            f"{tensor.name!r} is {tensor}, and vLLM needs each of its two projections to be a "
            f"multiple of {fp8.BLOCK} wide in fp8; leave out quantize"
        )


def _is_unquantized(module: str) -> bool:
    return module in _UNQUANTIZED_MODULES or any(map(_UNQUANTIZED.fullmatch, module.split(".")))


def _is_weight(name: str) -> bool:
    return name.endswith(".weight")


def _has_block_scales(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.name.endswith(_SCALE_SUFFIX) for tensor in tensors)
