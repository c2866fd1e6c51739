"""Meshes, and where each of a decoder's parameters lies on one."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jdelta.errors import UsageError
from jdelta.format import fp8
from jdelta.models.config import ModelConfig
from jdelta.models.spec import Params, WeightSpec, build_params, from_hf


def load_params(
    config: ModelConfig, tensors: Mapping[str, Any], dtype: DTypeLike, mesh: Mesh, *, stacked: bool
) -> Params:
    """Copies Hugging Face tensors onto `mesh`, one parameter at a time."""

    def place(x: Any, field: WeightSpec) -> jax.Array:
        # `astype` copies a NumPy array, which `device_put` would otherwise alias on a CPU.
        return put_copy(x.astype(dtype), named_sharding(config, mesh, field.axes, x.ndim))

    return from_hf(config, tensors, stacked=stacked, finish=place)


def put_copy(x: Any, where: NamedSharding) -> jax.Array:
    """Copies an array, which every host has, to its devices."""
    if where.is_fully_addressable:
        return jax.device_put(x, where, may_alias=False)
    # `device_put` would first gather all the hosts' copies, to compare them.
    return jax.make_array_from_callback(x.shape, where, np.asarray(x).__getitem__)


def abstract_params(config: ModelConfig, dtype: DTypeLike, mesh: Mesh, *, stacked: bool) -> Params:
    """Returns the shapes and shardings of what `load_params` would make."""

    def make(field: WeightSpec, prefixes: list[str] | str) -> jax.ShapeDtypeStruct:
        shape = field.shape if isinstance(prefixes, str) else (len(prefixes), *field.shape)
        where = named_sharding(config, mesh, field.axes, len(shape))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    return build_params(config, stacked, make)


def named_sharding(
    config: ModelConfig, mesh: Mesh, axes: tuple[str | None, ...], rank: int
) -> NamedSharding:
    """Maps logical axes, the last of `rank`, to the mesh. One that does not divide is not cut."""
    rules = {
        "width": ("fsdp", config.hidden_size),
        "heads": ("tp", config.num_kv_heads),
        "mlp": ("tp", config.intermediate_size),
        "vocab": ("tp", config.vocab_size),
    }
    for kind in config.layer_kinds:
        if kind.experts:
            rules["experts"] = "tp", kind.experts.count
        if kind.delta_net:
            rules["value_heads"] = "tp", kind.delta_net.key_heads
    cut = {axis: name for axis, (name, extent) in rules.items() if extent % mesh.shape[name] == 0}
    spec = [None] * (rank - len(axes)) + [axis and cut.get(axis) for axis in axes]
    return NamedSharding(mesh, PartitionSpec(*spec))


def fp8_sharding(config: ModelConfig, mesh: Mesh, field: WeightSpec) -> NamedSharding:
    """Returns the sharding of a weight's fp8 codes, which cuts no block of its inputs."""
    *outer, last = named_sharding(config, mesh, field.axes, len(field.shape)).spec
    is_whole = last is None or field.shape[-1] % (fp8.BLOCK * mesh.shape[last]) == 0
    return NamedSharding(mesh, PartitionSpec(*outer, last if is_whole else None))


def make_mesh(fsdp: int = 1, tp: int = 1, *, last: bool = False) -> Mesh:
    """Makes an (fsdp, tp) mesh over this host's first devices, or its last."""
    devices, count = jax.local_devices(), math.prod((fsdp, tp))
    if min(fsdp, tp) < 1 or count > len(devices):
        raise UsageError(f"a mesh of {fsdp} x {tp} does not fit this host's {len(devices)} devices")
    chosen = devices[-count:] if last else devices[:count]
    return Mesh(np.array(chosen).reshape(fsdp, tp), ("fsdp", "tp"))


def make_global_mesh(fsdp: int, tp: int) -> Mesh:
    """Makes a mesh over equally many of each host's first devices, with neighbours along `tp`."""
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


def device_bytes(arrays: Any) -> int:
    """Returns the memory that a tree of arrays, or of their like, takes on each device."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def replicated_on(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def is_on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"
