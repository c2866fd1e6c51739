"""A sampler's params in block-scaled fp8, made from the tensors that an fp8 stream holds.

A quantised parameter keeps its name and its layout, as codes. Beside it `NAME_scales` has a scale
for each output and each block of inputs, so that fused rows keep their own.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.errors import UsageError
from jdelta.format import fp8, fp8_checkpoint
from jdelta.format.fp8_checkpoint import Recipe
from jdelta.format.tensor import Tensor
from jdelta.models import sharding, spec
from jdelta.models.config import ModelConfig
from jdelta.models.spec import Params, WeightSpec


def recipe(config: ModelConfig, dtype: np.dtype) -> Recipe:
    """Returns what a publisher does to this model's tensors, and raises if it would refuse them."""
    fp8_checkpoint.check_options("fp8", dtype)
    tensors = [Tensor(name, dtype.name, shape) for name, shape in spec.hf_shapes(config).items()]
    planned = fp8_checkpoint.recipe(tensors, dtype)
    assert planned is not None
    return planned


def abstract_params(config: ModelConfig, dtype: np.dtype, mesh: Mesh) -> Params:
    """Returns the shapes and shardings of what `load_params` would make."""
    params = sharding.abstract_params(config, dtype, mesh, stacked=False)
    for layer, name, field in _quantized(config, recipe(config, dtype)):
        where = sharding.fp8_sharding(config, mesh, field)
        *stack, outputs, inputs = where.spec
        scales = (*field.shape[:-2], fp8.scale_shape(field.shape)[-1], field.shape[-2])
        by_scale = NamedSharding(mesh, PartitionSpec(*stack, inputs, outputs))
        params["layers"][layer] |= {
            name: jax.ShapeDtypeStruct(field.shape, fp8_checkpoint.CODES, sharding=where),
            f"{name}_scales": jax.ShapeDtypeStruct(scales, jnp.float32, sharding=by_scale),
        }
    return params


def load_params(
    config: ModelConfig, tensors: Mapping[str, Any], dtype: np.dtype, mesh: Mesh
) -> Params:
    """Quantises Hugging Face tensors as a publisher would, and copies them onto `mesh`."""
    planned, like = recipe(config, dtype), abstract_params(config, dtype, mesh)

    def stored(field: WeightSpec, prefix: str) -> dict[str, np.ndarray]:
        own = {}
        for name in field.tensor_shapes(prefix):
            own[name] = np.asarray(tensors[name]).astype(dtype)
            if name in planned.scales:
                own[name], own[planned.scales[name].name] = fp8.quantize(own[name])
        return own

    def place(x: np.ndarray, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        return sharding.put_copy(x, wanted.sharding)

    return _build(config, planned, like, stored, place)


def from_stream(config: ModelConfig, like: Params, tensors: Mapping[str, Any]) -> Params:
    """Fuses the codes, the scales and the other tensors of an fp8 stream."""
    planned = recipe(config, like["embed"].dtype)
    for name, scale in planned.scales.items():
        if scale.name not in tensors or tuple(tensors[scale.name].shape) != scale.shape:
            raise UsageError(
                f"the stream has no block scales for {name!r}; publish it with quantize='fp8', or "
                "give the sampler no quantize"
            )
    return _build(config, planned, like, lambda *_: tensors, lambda x, y: x.astype(y.dtype))


def as_unquantized(
    config: ModelConfig, dtype: np.dtype, tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the shapes that an fp8 stream's tensors stand for, to be checked like any others."""
    scales = recipe(config, dtype).scales
    skipped = {scale.name for scale in scales.values()}
    return {
        name: jax.ShapeDtypeStruct(x.shape, dtype if name in scales else x.dtype)
        for name, x in tensors.items()
        if name not in skipped
    }


def _build(
    config: ModelConfig,
    planned: Recipe,
    like: Params,
    stored: Callable[[WeightSpec, str], Mapping[str, Any]],
    finish: Callable[[Any, Any], Any],
) -> Params:
    """Makes params, one at a time. `stored` gives a parameter's tensors, with their scales."""

    def make(like: Params, prefix: str, name: str, field: WeightSpec) -> Iterator[tuple[str, Any]]:
        tensors = stored(field, prefix)
        yield name, finish(field.fuse(tensors, prefix), like[name])
        if (scales := f"{name}_scales") in like:
            by_row = {
                tensor: _by_row(tensors[planned.scales[tensor].name], shape[-2])
                for tensor, shape in field.tensor_shapes(prefix).items()
            }
            narrow = field._replace(columns=fp8.scale_shape(field.shape)[-1:])
            yield scales, finish(narrow.fuse(by_row, prefix).swapaxes(-1, -2), like[scales])

    def group(like: Params, prefix: str, fields: Mapping[str, WeightSpec]) -> dict[str, Any]:
        return dict(pair for item in fields.items() for pair in make(like, prefix, *item))

    layers = [
        group(own, spec.layer_prefix(config, i), spec.layer_weights(config.of_kind(kind)))
        for i, (own, kind) in enumerate(zip(like["layers"], config.kinds, strict=True))
    ]
    return group(like, "", spec.outer_weights(config)) | {"layers": layers}


def _by_row(scales: Any, rows: int) -> Any:
    return scales.repeat(fp8.BLOCK, axis=-2)[..., :rows, :]


def _quantized(config: ModelConfig, planned: Recipe) -> Iterator[tuple[int, str, WeightSpec]]:
    """Yields each layer's parameters whose tensors the recipe quantises."""
    for name, (field, layers) in spec.stacks(config).items():
        tensors = field.tensor_shapes(spec.layer_prefix(config, layers[0]))
        if tensors.keys() <= planned.scales.keys():
            yield from ((layer, name, field) for layer in layers)
