"""LoRA: a low-rank term beside some of the frozen products, `scale * B @ A`.

Trainer and sampler both keep it apart from the weight. Added into bf16, most of an update would be
rounded away.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.models import layout
from jdelta.models.config import Config
from jdelta.models.decoder import Params
from jdelta.models.layout import Field

# By module, such as "mlp.up_proj": "a", [layers, rank, inputs], and "b", [layers, outputs, rank].
Adapters = Mapping[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Lora:
    """What decides the adapters' shapes and their effect. `peft.py` makes one from settings."""

    modules: tuple[str, ...]  # The same in every layer.
    rank: int
    alpha: float
    is_rank_stabilised: bool = False
    is_gaussian: bool = False  # How A starts. Otherwise it is uniform.
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.is_rank_stabilised else self.rank)


class _Place(NamedTuple):
    """One adapter matrix among PEFT's tensors."""

    name: str
    layer: int
    module: str
    side: str


def modules(config: Config) -> dict[str, tuple[int, ...]]:
    """Each of a layer's products by its Hugging Face name, with its weight's shape."""
    return {
        _module(source): field.source_shape(source)
        for field in _products(config).values()
        for source in field.sources
    }


def shapes(config: Config, lora: Lora) -> dict[str, dict[str, tuple[int, ...]]]:
    """Of `Adapters`."""
    return {
        module: {"a": (config.layers, lora.rank, inputs), "b": (config.layers, outputs, lora.rank)}
        for module, (outputs, inputs) in modules(config).items()
        if module in lora.modules
    }


def initial(config: Config, lora: Lora, seed: int) -> Adapters:
    """With PEFT's distributions, in NumPy. B is zero, so the model starts as it was."""
    rng = np.random.default_rng(seed % 2**64)

    def random(shape: tuple[int, ...]) -> np.ndarray:
        if lora.is_gaussian:
            return rng.standard_normal(shape, np.float32) / lora.rank
        return (2 * rng.random(shape, np.float32) - 1) / math.sqrt(shape[-1])

    return {
        module: {"a": random(sides["a"]), "b": np.zeros(sides["b"], np.float32)}
        for module, sides in shapes(config, lora).items()
    }


def peft_shapes(config: Config, lora: Lora) -> dict[str, tuple[int, ...]]:
    stacked = shapes(config, lora)
    return {x.name: stacked[x.module][x.side][1:] for x in _places(config, lora)}


def to_peft(config: Config, lora: Lora, adapters: Adapters) -> dict[str, Any]:
    return {x.name: adapters[x.module][x.side][x.layer] for x in _places(config, lora)}


def from_peft(config: Config, lora: Lora, tensors: Mapping[str, Any]) -> Adapters:
    """The inverse of `to_peft`."""
    lists: dict[str, dict[str, list[Any]]] = {module: {"a": [], "b": []} for module in lora.modules}
    for place in _places(config, lora):
        lists[place.module][place.side].append(tensors[place.name])
    return jax.tree.map(jnp.stack, lists, is_leaf=lambda x: isinstance(x, list))


def layer_params(config: Config, lora: Lora, adapters: Adapters) -> dict[str, jax.Array]:
    """What stacked layers need beside their own params: `NAME_a` and `NAME_b` for each product.

    A fused product gets one pair. Its A is its modules' one above the other, and its B has the
    scale in it, and zeros where a module's rows meet another's part of A.
    """
    found = {}
    for name, field in _products(config).items():
        ours = [module for module in map(_module, field.sources) if module in lora.modules]
        if not ours:
            continue
        a = found[f"{name}_a"] = jnp.concatenate([adapters[module]["a"] for module in ours], 1)
        blocks = {}
        for source in field.sources:
            rows = field.source_shape(source)[0]
            blocks[source] = jnp.zeros((config.layers, rows, a.shape[1]), a.dtype)
            if (module := _module(source)) in ours:
                first = ours.index(module) * lora.rank
                scaled = (lora.scale * adapters[module]["b"].astype(jnp.float32)).astype(a.dtype)
                blocks[source] = blocks[source].at[..., first : first + lora.rank].set(scaled)
        narrow = field._replace(columns=a.shape[1:2])
        found[f"{name}_b"] = jax.vmap(narrow.fuse, (0, None))(blocks, "")
    return found


def attach(base: Params, extra: Mapping[str, jax.Array]) -> Params:
    """Params with `layer_params` in their layers, stacked or not. The base is not copied."""
    layers = base["layers"]
    if isinstance(layers, Mapping):
        return {**base, "layers": {**layers, **extra}}
    rows = {name: jnp.unstack(x) for name, x in extra.items()}
    joined = [layer | {name: x[i] for name, x in rows.items()} for i, layer in enumerate(layers)]
    return {**base, "layers": joined}


def merged(lora: Lora, name: str, weight: np.ndarray, tensors: Mapping[str, Any]) -> np.ndarray:
    """A Hugging Face tensor with its adapter added in, if PEFT's `tensors` have one for it."""
    a, b = (_peft_name(_module(name), side) for side in "ab")
    if a not in tensors:
        return weight
    term = lora.scale * tensors[b].astype(np.float32) @ tensors[a].astype(np.float32)
    return (weight.astype(np.float32) + term).astype(weight.dtype)


def _places(config: Config, lora: Lora) -> Iterator[_Place]:
    for layer in range(config.layers):
        for module in lora.modules:
            for side in "ab":
                name = _peft_name(layout.layer_prefix(layer) + module, side)
                yield _Place(name, layer, module, side)


def _peft_name(module: str, side: str) -> str:
    return f"base_model.model.{module}.lora_{side.upper()}.weight"


def _products(config: Config) -> dict[str, Field]:
    return {name: field for name, field in layout.layer_fields(config).items() if field.columns}


def _module(source: str) -> str:
    return source.removesuffix(".weight")
