"""The decoder's parameters: their shapes, their place on a mesh, and their Hugging Face names.

Q, K and V are fused head by head, and gate and up row by row, so that cutting a fused weight over
the tensor-parallel axis keeps everything that belongs together on one device.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format import quantized
from jdelta.layout import trees
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.notices import logger


class Field(NamedTuple):
    """A parameter. Its first axis is `blocks` runs, each with some rows of every source in turn."""

    sources: dict[str, int]  # Hugging Face name, and rows in each run.
    blocks: int
    columns: tuple[int, ...]
    axes: tuple[str | None, ...]  # Logical names.

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.blocks * sum(self.sources.values()), *self.columns)

    def source_shape(self, name: str) -> tuple[int, ...]:
        return (self.blocks * self.sources[name], *self.columns)

    def fuse(self, tensors: Mapping[str, Any], prefix: str) -> Any:
        parts = [tensors[prefix + name] for name in self.sources]
        if len(parts) == 1:
            return parts[0]
        runs = [part.reshape(self.blocks, -1, *self.columns) for part in parts]
        return _module(parts[0]).concatenate(runs, axis=1).reshape(self.shape)

    def split(self, fused: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        runs, start = fused.reshape(self.blocks, -1, *self.columns), 0
        for name, rows in self.sources.items():
            yield prefix + name, runs[:, start : start + rows].reshape(self.source_shape(name))
            start += rows


def layer_fields(c: Config) -> dict[str, Field]:
    head = c.head_width
    qkv = {"self_attn.q_proj": c.group * head, "self_attn.k_proj": head, "self_attn.v_proj": head}
    products = {
        "qkv": (Field(qkv, c.kv_heads, (c.width,), ("heads", "width")), c.qkv_bias),
        "out": (
            Field({"self_attn.o_proj": c.width}, 1, (c.heads * head,), ("width", "heads")),
            c.out_bias,
        ),
        "gate_up": (
            Field(
                {"mlp.gate_proj": 1, "mlp.up_proj": 1}, c.mlp_width, (c.width,), ("mlp", "width")
            ),
            c.mlp_bias,
        ),
        "down": (
            Field({"mlp.down_proj": c.width}, 1, (c.mlp_width,), ("width", "mlp")),
            c.mlp_bias,
        ),
    }
    fields = {
        "attention_norm": vector("input_layernorm", c.width),
        "mlp_norm": vector("post_attention_layernorm", c.width),
    }
    if c.qk_norm:
        fields |= {name: vector(f"self_attn.{name}", head) for name in ("q_norm", "k_norm")}
    for name, ((sources, blocks, columns, axes), has_bias) in products.items():
        fields[name] = Field({f"{k}.weight": n for k, n in sources.items()}, blocks, columns, axes)
        if has_bias:
            biases = {f"{k}.bias": n for k, n in sources.items()}
            fields[f"{name}_bias"] = Field(biases, blocks, (), axes[:1])
    return fields


def outer_fields(c: Config) -> dict[str, Field]:
    names = {"embed": "model.embed_tokens.weight"} | ({} if c.tied else {"head": "lm_head.weight"})
    tables = {k: Field({n: c.vocab}, 1, (c.width,), ("vocab", "width")) for k, n in names.items()}
    return tables | {"norm": vector("model.norm", c.width)}


def size(fields: Mapping[str, Field]) -> int:
    return sum(math.prod(field.shape) for field in fields.values())


def weights_read(config: Config) -> int:
    """By one pass: those of the layers and of the head."""
    return config.layers * size(layer_fields(config)) + config.vocab * config.width


def hf_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    groups = [("", outer_fields(config))]
    groups += [(layer_prefix(i), layer_fields(config)) for i in range(config.layers)]
    return {
        prefix + name: field.source_shape(name)
        for prefix, fields in groups
        for field in fields.values()
        for name in field.sources
    }


def check_tensors(
    found: Mapping[str, Any], wanted: Mapping[str, Sequence[int]], where: str, needed: str = ""
) -> None:
    """Raises unless the `wanted` shapes are there as plain floats, and warns of any others.

    Args:
        found: Anything with a dtype and a shape, by name.
        where: Names them in messages.
        needed: A regular expression for the other names that are an error, since the logits would
            be wrong without those tensors.
    """
    tensors = {name: trees.describe(name, x) for name, x in found.items()}
    if sign := quantized.sign_in_tensors(tensors.values()):
        raise UsageError(f"{where} is quantised, which is not supported: {sign}")
    for name, shape in wanted.items():
        actual = list(tensors[name].shape) if name in tensors else "missing"
        if actual != list(shape):
            raise UsageError(
                f"tensor {name!r} is {actual} in {where}, and the config needs {list(shape)}"
                + trees.hint(name, tensors)
            )
        if "float" not in tensors[name].dtype:
            raise UsageError(f"tensor {name!r} is {tensors[name].dtype} in {where}, not floats")
    unused = sorted(tensors.keys() - wanted.keys())
    if lost := [name for name in unused if re.fullmatch(needed, name)]:
        raise UsageError(
            f"{where} has {notices.listing(lost)}, for which the config has no place; the samples "
            "would not be those of these weights"
        )
    if unused:
        logger.warning("the config has no use for %s in %s", notices.listing(unused), where)


def check_finite(params: Params, named: Callable[[Params], Params], where: str) -> None:
    """Raises if any weight is NaN or infinite. `named` gives them the names that users know."""
    if all(jax.device_get([_is_finite(x) for x in jax.tree.leaves(params)])):
        return
    names = [name for name, x in named(params).items() if not _is_finite(x)]
    raise UsageError(f"{where} has weights that are NaN or infinite, in {notices.listing(names)}")


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()


def from_hf(
    config: Config,
    tensors: Mapping[str, Any],
    *,
    stacked: bool,
    finish: Callable[[Any, Field], Any] = lambda x, _: x,
) -> Params:
    """Params from Hugging Face tensors. Each goes through `finish` before the next is made."""

    def make(field: Field, prefixes: list[str] | str) -> Any:
        if isinstance(prefixes, str):
            return field.fuse(tensors, prefixes)
        layers = [field.fuse(tensors, prefix) for prefix in prefixes]
        return _module(layers[0]).stack(layers)

    return _build(config, stacked, lambda field, prefixes: finish(make(field, prefixes), field))


def load(
    config: Config, tensors: Mapping[str, Any], dtype: DTypeLike, mesh: Mesh, *, stacked: bool
) -> Params:
    """Copies Hugging Face tensors onto `mesh`, one parameter at a time."""

    def place(x: Any, field: Field) -> jax.Array:
        # `astype` copies a NumPy array, which `device_put` would otherwise alias on a CPU.
        return put(x.astype(dtype), sharding(config, mesh, field.axes, x.ndim))

    return from_hf(config, tensors, stacked=stacked, finish=place)


def put(x: Any, where: NamedSharding) -> jax.Array:
    """A copy of an array that every host has."""
    if where.is_fully_addressable:
        return jax.device_put(x, where, may_alias=False)
    # `device_put` would first gather all the hosts' copies, to compare them.
    return jax.make_array_from_callback(x.shape, where, np.asarray(x).__getitem__)


def to_hf(config: Config, params: Params) -> dict[str, Any]:
    """The inverse of `from_hf`."""
    found = [field.split(params[name], "") for name, field in outer_fields(config).items()]
    layers = params["layers"]
    for i in range(config.layers):
        for name, field in layer_fields(config).items():
            fused = layers[name][i] if isinstance(layers, Mapping) else layers[i][name]
            found.append(field.split(fused, layer_prefix(i)))
    return {name: tensor for pairs in found for name, tensor in pairs}


def abstract(config: Config, dtype: DTypeLike, mesh: Mesh, *, stacked: bool) -> Params:
    def make(field: Field, prefixes: list[str] | str) -> jax.ShapeDtypeStruct:
        shape = field.shape if isinstance(prefixes, str) else (len(prefixes), *field.shape)
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=sharding(config, mesh, field.axes, len(shape))
        )

    return _build(config, stacked, make)


def sharding(config: Config, mesh: Mesh, axes: tuple[str | None, ...], rank: int) -> NamedSharding:
    """Maps logical axes, the last of `rank`, to the mesh. One that does not divide is not cut."""
    rules = {
        "width": ("fsdp", config.width),
        "heads": ("tp", config.kv_heads),
        "mlp": ("tp", config.mlp_width),
        "vocab": ("tp", config.vocab),
    }
    cut = {axis: name for axis, (name, extent) in rules.items() if extent % mesh.shape[name] == 0}
    spec = [None] * (rank - len(axes)) + [axis and cut.get(axis) for axis in axes]
    return NamedSharding(mesh, PartitionSpec(*spec))


def make_mesh(fsdp: int = 1, tp: int = 1, *, last: bool = False) -> Mesh:
    """A mesh over this host's first devices, or its last."""
    devices, count = jax.local_devices(), math.prod((fsdp, tp))
    if min(fsdp, tp) < 1 or count > len(devices):
        raise UsageError(f"a mesh of {fsdp} x {tp} does not fit this host's {len(devices)} devices")
    chosen = devices[-count:] if last else devices[:count]
    return Mesh(np.array(chosen).reshape(fsdp, tp), ("fsdp", "tp"))


def make_global_mesh(fsdp: int, tp: int) -> Mesh:
    """A mesh over equally many of each host's first devices. Neighbours along `tp` come first."""
    hosts = jax.process_count()
    if hosts == 1:
        return make_mesh(fsdp, tp)
    each, rest = divmod(fsdp * tp, hosts)
    own = [[d for d in jax.devices() if d.process_index == host] for host in range(hosts)]
    if min(fsdp, tp) < 1 or rest or each > min(map(len, own)):
        raise UsageError(
            f"a mesh of {fsdp} x {tp} does not fit {hosts} hosts with {len(own[0])} devices each; "
            f"it takes equally many of each, as mesh=({jax.device_count()}, 1) does"
        )
    return Mesh(np.array([devices[:each] for devices in own]).reshape(fsdp, tp), ("fsdp", "tp"))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def is_on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def _build(config: Config, stacked: bool, make: Callable[[Field, list[str] | str], Any]) -> Params:
    """A tree of params. `make` gets a field and its layer's prefix, or all of them if stacked."""
    fields, prefixes = layer_fields(config), [layer_prefix(i) for i in range(config.layers)]

    def layer(which: list[str] | str) -> dict[str, Any]:
        return {name: make(field, which) for name, field in fields.items()}

    params = {name: make(field, "") for name, field in outer_fields(config).items()}
    return params | {"layers": layer(prefixes) if stacked else list(map(layer, prefixes))}


def vector(module: str, length: int) -> Field:
    return Field({f"{module}.weight": length}, 1, (), (None,))


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def _module(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp
