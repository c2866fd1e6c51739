"""A decoder's shape, its parameters, and their Hugging Face names.

Q, K and V are fused head by head, and gate and up row by row, so that cutting a fused weight over
the tensor-parallel axis keeps everything that belongs together on one device.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format import quantized
from jdelta.layout import trees
from jdelta.notices import logger

# The arrays of `outer_weights`, and under "layers" those of `layer_weights`: stacked, or in a list.
Params = Mapping[str, Any]
Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines.

# Beside a layer's own modules, a family may rename these.
LLAMA_MODULES = ("model.embed_tokens", "model.layers", "model.norm", "lm_head")


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary position embeddings. Scaling divides slow frequencies by `factor`, and keeps the rest.

    A frequency is slow if it turns fewer than `slow` times in the `original` context, and fast if
    it turns more than `fast` times. The kinds differ in how they blend what lies between.
    """

    theta: float
    kind: str = "default"
    factor: float = 1.0
    original: int = 1
    slow: float = 1.0
    fast: float = 1.0
    gain: float = 1.0
    truncate: bool = True

    @classmethod
    def from_hf(cls, hf: Mapping[str, Any]) -> Self:
        """Reads the rotary settings of a `config.json`."""
        given = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
        rope = {key: value for key, value in given.items() if value is not None}
        theta = rope.get("rope_theta", hf.get("rope_theta", 10_000.0))
        kind = rope.get("rope_type", rope.get("type", "default"))
        original = rope.get("original_max_position_embeddings", hf["max_position_embeddings"])
        if kind in ("llama3", "yarn"):  # Transformers lets the top of the config overrule that.
            original = hf.get("original_max_position_embeddings") or original
        if any(isinstance(value, Mapping) for value in rope.values()):
            raise UsageError(
                f"the rope settings {dict(given)} are by layer, which is not supported"
            )
        if rope.get("partial_rotary_factor", 1) != 1:
            raise UsageError(f"the rope settings {dict(given)} rotate only part of each head")
        if kind == "default":
            return cls(theta)
        if kind == "linear":
            return cls(theta, kind, rope.get("factor", 1.0), original)
        if kind == "llama3":
            turns = rope["low_freq_factor"], rope["high_freq_factor"]
            return cls(theta, kind, rope["factor"], original, *turns)
        if kind == "yarn" and "mscale" not in rope:
            turns = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
            gain = rope.get("attention_factor", 1 + 0.1 * math.log(max(rope["factor"], 1)))
            truncate = bool(given.get("truncate", True))
            return cls(theta, kind, rope["factor"], original, *turns, gain, truncate)
        raise UsageError(f"the rope scaling {dict(given)} is not supported")

    def to_hf(self) -> dict[str, Any]:
        """Returns the `rope_parameters` of a `config.json`."""
        scaling = {"factor": self.factor, "original_max_position_embeddings": self.original}
        yarn = {"beta_slow": self.slow, "beta_fast": self.fast, "attention_factor": self.gain}
        settings: dict[str, Any] = {
            "default": {},
            "linear": scaling,
            "llama3": scaling | {"low_freq_factor": self.slow, "high_freq_factor": self.fast},
            "yarn": scaling | yarn | {"truncate": self.truncate},
        }
        return {"rope_type": self.kind, "rope_theta": self.theta, **settings[self.kind]}

    @property
    def reach(self) -> int:
        """The context that scaling is meant for, which a config's own length seldom says."""
        return int(self.original * self.factor) if self.kind in ("linear", "yarn") else 0

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns each pair's angle for one position, float32[head_dim / 2]."""
        index = np.arange(head_dim // 2)
        plain = self.theta ** (-2 * index / head_dim)
        kept = np.zeros_like(plain)
        if self.kind == "llama3":
            kept = (self.original * plain / (2 * np.pi) - self.slow) / (self.fast - self.slow)
        if self.kind == "yarn":
            first, last = (
                head_dim / 2 * math.log(self.original / (2 * np.pi * turns), self.theta)
                for turns in (self.fast, self.slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            kept = 1 - (index - first) / max(last - first, 1e-3)
        kept = kept.clip(0, 1)
        return (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def at(self, positions: jax.Array, head_dim: int) -> Rotation:
        """Returns float32[batch, tokens, 1, 1, head_dim / 2] for int[batch, tokens] positions."""
        frequencies = self.frequencies(head_dim).reshape(1, 1, 1, 1, -1)
        angles = positions.astype(jnp.float32)[:, :, None, None, None] * frequencies
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder's shape and settings. It is hashable, and a static argument of every program.

    Attributes:
        tied: Whether the head is the embedding table.
        qk_norm: Whether each head's queries and keys are normalised.
        embedding_scale: A factor on the embeddings.
        logit_scale: A factor on the logits.
        options: The settings of a family's own layer, as pairs. `option` reads them.
        layer_class: The `layer` that the family was registered with.
        names: The `names` that the family was registered with, as pairs.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    norm_eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    options: tuple[tuple[str, Any], ...] = ()
    layer_class: Any = None
    names: tuple[tuple[str, str], ...] = ()

    @property
    def group(self) -> int:
        """The number of query heads for each key and value head."""
        return self.num_heads // self.num_kv_heads

    def option(self, name: str) -> Any:
        """Returns one of the `options` that the family gave to `llama_config`."""
        if name not in dict(self.options):
            raise UsageError(f"the config has no option {name!r}, only {list(dict(self.options))}")
        return dict(self.options)[name]


class WeightSpec(NamedTuple):
    """A parameter, and the checkpoint's tensors that it is made of.

    Attributes:
        sources: Each tensor's name within its layer, and the rows that it has in one block.
        blocks: The first axis is this many blocks, each with some rows of every source in turn.
        columns: The rest of the shape: `(inputs,)` for a matrix, and nothing for a vector.
        axes: What each axis is sharded as: "width", "heads", "mlp", "vocab", or None for not.
    """

    sources: dict[str, int]
    blocks: int = 1
    columns: tuple[int, ...] = ()
    axes: tuple[str | None, ...] = (None,)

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
        return _array_module(parts[0]).concatenate(runs, axis=1).reshape(self.shape)

    def split(self, fused: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        runs, start = fused.reshape(self.blocks, -1, *self.columns), 0
        for name, rows in self.sources.items():
            yield prefix + name, runs[:, start : start + rows].reshape(self.source_shape(name))
            start += rows


def as_llama(config: ModelConfig) -> ModelConfig:
    """Returns the same shape and logit scale with Llama's layer, which needs no family's code."""
    return dataclasses.replace(config, embedding_scale=1.0, options=(), layer_class=None, names=())


def hf_name(config: ModelConfig, llama_name: str) -> str:
    """Returns the family's name for a module of Llama's, or for a module's weight or bias."""
    names, (module, _, kind) = dict(config.names), llama_name.rpartition(".")
    return f"{names[module]}.{kind}" if module in names else names.get(llama_name, llama_name)


def layer_weights(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns one layer's parameters, with tensor names that follow the layer's prefix."""
    describe = config.layer_class.weights if config.layer_class else llama_weights
    return _renamed(config, describe(config))


def llama_weights(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns the parameters of Llama's layer, with the biases and head norms of `config`."""
    hidden, head, mlp = config.hidden_size, config.head_dim, config.intermediate_size
    heads = {"q": config.group, "k": 1, "v": 1}
    qkv = {f"self_attn.{name}_proj": count * head for name, count in heads.items()}
    gate_up, attended = {"mlp.gate_proj": 1, "mlp.up_proj": 1}, config.num_heads * head
    products = {
        "qkv": (qkv, config.num_kv_heads, hidden, ("heads", "width"), config.qkv_bias),
        "out": ({"self_attn.o_proj": hidden}, 1, attended, ("width", "heads"), config.out_bias),
        "gate_up": (gate_up, mlp, hidden, ("mlp", "width"), config.mlp_bias),
        "down": ({"mlp.down_proj": hidden}, 1, mlp, ("width", "mlp"), config.mlp_bias),
    }
    fields = {
        "attention_norm": vector_weight("input_layernorm", hidden),
        "mlp_norm": vector_weight("post_attention_layernorm", hidden),
    }
    if config.qk_norm:
        fields |= {name: vector_weight(f"self_attn.{name}", head) for name in ("q_norm", "k_norm")}
    for name, (modules, blocks, inputs, axes, has_bias) in products.items():
        weights = {f"{module}.weight": rows for module, rows in modules.items()}
        fields[name] = WeightSpec(weights, blocks, (inputs,), axes)
        if has_bias:
            biases = {f"{module}.bias": rows for module, rows in modules.items()}
            fields[f"{name}_bias"] = WeightSpec(biases, blocks, (), axes[:1])
    return fields


def outer_weights(config: ModelConfig) -> dict[str, WeightSpec]:
    """Returns the parameters outside the layers: embeddings, any head, and the final norm."""
    modules = {"embed": "model.embed_tokens"} | ({} if config.tied else {"head": "lm_head"})
    columns, axes = (config.hidden_size,), ("vocab", "width")
    tables = {
        name: WeightSpec({f"{module}.weight": config.vocab_size}, 1, columns, axes)
        for name, module in modules.items()
    }
    return _renamed(config, tables | {"norm": vector_weight("model.norm", config.hidden_size)})


def count_weights(fields: Mapping[str, WeightSpec]) -> int:
    return sum(math.prod(field.shape) for field in fields.values())


def weights_read(config: ModelConfig) -> int:
    """Counts the weights that one forward pass reads: those of the layers and of the head."""
    head = config.vocab_size * config.hidden_size
    return config.num_layers * count_weights(layer_weights(config)) + head


def hf_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor in a checkpoint, by its Hugging Face name."""
    groups = [("", outer_weights(config))]
    groups += [(layer_prefix(config, i), layer_weights(config)) for i in range(config.num_layers)]
    return {
        prefix + name: field.source_shape(name)
        for prefix, fields in groups
        for field in fields.values()
        for name in field.sources
    }


def check_tensors(
    given: Mapping[str, Any], wanted: Mapping[str, Sequence[int]], where: str, needed: str = ""
) -> None:
    """Raises unless the `wanted` shapes are there as plain floats, and warns of any others.

    Args:
        given: Anything with a dtype and a shape, by name.
        where: Names them in messages.
        needed: A regular expression for the other names that are an error, since the logits would
            be wrong without those tensors.
    """
    tensors = {name: trees.describe(name, x) for name, x in given.items()}
    sign = quantized.sign_in_tensors(tensors.values())
    if sign:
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
    lost = [name for name in unused if re.fullmatch(needed, name)]
    if lost:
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
    config: ModelConfig,
    tensors: Mapping[str, Any],
    *,
    stacked: bool,
    finish: Callable[[Any, WeightSpec], Any] = lambda x, _: x,
) -> Params:
    """Fuses Hugging Face tensors into params. Each goes through `finish` before the next."""

    def make(field: WeightSpec, prefixes: list[str] | str) -> Any:
        if isinstance(prefixes, str):
            return field.fuse(tensors, prefixes)
        layers = [field.fuse(tensors, prefix) for prefix in prefixes]
        return _array_module(layers[0]).stack(layers)

    return build_params(config, stacked, lambda field, prefix: finish(make(field, prefix), field))


def to_hf(config: ModelConfig, params: Params) -> dict[str, Any]:
    """Splits params into tensors with their Hugging Face names. It inverts `from_hf`."""
    pieces = [field.split(params[name], "") for name, field in outer_weights(config).items()]
    layers = params["layers"]
    for i in range(config.num_layers):
        for name, field in layer_weights(config).items():
            fused = layers[name][i] if isinstance(layers, Mapping) else layers[i][name]
            pieces.append(field.split(fused, layer_prefix(config, i)))
    return {name: tensor for pairs in pieces for name, tensor in pairs}


def build_params(
    config: ModelConfig, stacked: bool, make: Callable[[WeightSpec, list[str] | str], Any]
) -> Params:
    """Builds a tree of params. `make` gets a spec and its layer's prefix, or if stacked, all."""
    fields = layer_weights(config)
    prefixes = [layer_prefix(config, i) for i in range(config.num_layers)]

    def layer(which: list[str] | str) -> dict[str, Any]:
        return {name: make(field, which) for name, field in fields.items()}

    params = {name: make(field, "") for name, field in outer_weights(config).items()}
    return params | {"layers": layer(prefixes) if stacked else list(map(layer, prefixes))}


def vector_weight(module: str, length: int) -> WeightSpec:
    return WeightSpec({f"{module}.weight": length})


def layer_prefix(config: ModelConfig, layer: int) -> str:
    return f"{hf_name(config, 'model.layers')}.{layer}."


def _renamed(config: ModelConfig, fields: Mapping[str, WeightSpec]) -> dict[str, WeightSpec]:
    return {
        name: field._replace(sources={hf_name(config, k): n for k, n in field.sources.items()})
        for name, field in fields.items()
    }


def _array_module(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp
