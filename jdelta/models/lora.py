"""LoRA: a low-rank term beside some of the frozen products, `scale * B @ A`, and PEFT's settings.

Trainer and sampler both keep it apart from the weight. Added into bf16, most of an update would be
rounded away.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.models import spec
from jdelta.models.config import ModelConfig
from jdelta.models.spec import Params, Stack

# By module, such as "mlp.up_proj": "a", [layers, rank, inputs], and "b", [layers, outputs, rank],
# for the layers that have it.
Adapters = Mapping[str, Mapping[str, Any]]

# These say nothing of what is computed, or matter only beside a setting that is refused.
_LABELS = frozenset(
    "auto_mapping base_model_name_or_path inference_mode layers_pattern megatron_core "
    "peft_version qalora_group_size revision runtime_config".split()
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """The fields of PEFT's `LoraConfig` that jdelta supports, for programs that have no PyTorch.

    Attributes:
        r: The adapters' rank.
        lora_alpha: Their term is scaled by this over `r`, or with `use_rslora` over its root.
        lora_dropout: The dropout on their inputs, in the trainer.
        target_modules: "all-linear", names such as "q_proj", or a regular expression for whole
            names. By default, "q_proj" and "v_proj".
        exclude_modules: Names or a regular expression.
        init_lora_weights: How A starts: True is uniform.
    """

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    target_modules: Collection[str] | str | None = None
    exclude_modules: Collection[str] | str | None = None
    use_rslora: bool = False
    init_lora_weights: Literal[True, "gaussian"] = True
    bias: Literal["none"] = "none"
    task_type: Literal["CAUSAL_LM"] | None = None


@dataclasses.dataclass(frozen=True)
class Lora:
    """Checked LoRA settings, which decide the adapters' shapes and effect. See `parse_peft`."""

    modules: tuple[str, ...]  # In every layer that has them.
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
    row: int  # In its stack.
    module: str
    side: str


def modules(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the weight's shape for each of the layers' products, by its Hugging Face name."""
    return {
        _module(source): field.source_shape(source)
        for field, _ in _products(config).values()
        for source in field.sources
    }


def shapes(config: ModelConfig, lora: Lora) -> dict[str, dict[str, tuple[int, ...]]]:
    """Returns the shapes of the arrays in `Adapters`."""
    layers = _layers(config)
    return {
        module: {
            "a": (len(layers[module]), lora.rank, inputs),
            "b": (len(layers[module]), outputs, lora.rank),
        }
        for module, (outputs, inputs) in modules(config).items()
        if module in lora.modules
    }


def initial(config: ModelConfig, lora: Lora, seed: int) -> Adapters:
    """Draws new adapters as PEFT does, in NumPy. B is zero, so the model starts as it was."""
    rng = np.random.default_rng(seed % 2**64)

    def random(shape: tuple[int, ...]) -> np.ndarray:
        if lora.is_gaussian:
            return rng.standard_normal(shape, np.float32) / lora.rank
        return (2 * rng.random(shape, np.float32) - 1) / math.sqrt(shape[-1])

    return {
        module: {"a": random(sides["a"]), "b": np.zeros(sides["b"], np.float32)}
        for module, sides in shapes(config, lora).items()
    }


def peft_shapes(config: ModelConfig, lora: Lora) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of the adapters' tensors, by PEFT's name."""
    stacked = shapes(config, lora)
    return {x.name: stacked[x.module][x.side][1:] for x in _places(config, lora)}


def to_peft(config: ModelConfig, lora: Lora, adapters: Adapters) -> dict[str, Any]:
    """Returns stacked adapters as tensors with PEFT's names."""
    return {x.name: adapters[x.module][x.side][x.row] for x in _places(config, lora)}


def from_peft(config: ModelConfig, lora: Lora, tensors: Mapping[str, Any]) -> Adapters:
    """Stacks PEFT's tensors into adapters. It inverts `to_peft`."""
    lists: dict[str, dict[str, list[Any]]] = {module: {"a": [], "b": []} for module in lora.modules}
    for place in _places(config, lora):
        lists[place.module][place.side].append(tensors[place.name])
    return jax.tree.map(jnp.stack, lists, is_leaf=lambda x: isinstance(x, list))


def layer_params(config: ModelConfig, lora: Lora, adapters: Adapters) -> dict[str, jax.Array]:
    """Returns what stacked layers need beside their params: each product's `NAME_a`, `NAME_b`.

    A fused product gets one pair. Its A is its modules' one above the other, and its B has the
    scale in it, and zeros where a module's rows meet another's part of A.
    """
    params = {}
    for name, (field, layers) in _products(config).items():
        adapted = [module for module in map(_module, field.sources) if module in lora.modules]
        if not adapted:
            continue
        a = params[f"{name}_a"] = jnp.concatenate([adapters[module]["a"] for module in adapted], 1)
        blocks = {}
        for source in field.sources:
            rows = field.source_shape(source)[0]
            blocks[source] = jnp.zeros((len(layers), rows, a.shape[1]), a.dtype)
            module = _module(source)
            if module in adapted:
                first = adapted.index(module) * lora.rank
                scaled = (lora.scale * adapters[module]["b"].astype(jnp.float32)).astype(a.dtype)
                blocks[source] = blocks[source].at[..., first : first + lora.rank].set(scaled)
        narrow = field._replace(columns=a.shape[1:2])
        params[f"{name}_b"] = jax.vmap(narrow.fuse, (0, None))(blocks, "")
    return params


def attach(config: ModelConfig, base: Params, extra: Mapping[str, jax.Array]) -> Params:
    """Adds `layer_params` to the layers, stacked or not. The base is not copied."""
    layers = base["layers"]
    if isinstance(layers, Mapping):
        return {**base, "layers": {**layers, **extra}}
    joined = [dict(layer) for layer in layers]
    for name, stack in extra.items():
        for layer, x in zip(spec.layers_with(config, name), jnp.unstack(stack), strict=True):
            joined[layer][name] = x
    return {**base, "layers": joined}


def merged(lora: Lora, name: str, weight: np.ndarray, tensors: Mapping[str, Any]) -> np.ndarray:
    """Adds its adapter into a Hugging Face tensor, if PEFT's `tensors` have one for it."""
    a, b = (_peft_name(_module(name), side) for side in "ab")
    if a not in tensors:
        return weight
    term = lora.scale * tensors[b].astype(np.float32) @ tensors[a].astype(np.float32)
    return (weight.astype(np.float32) + term).astype(weight.dtype)


def _places(config: ModelConfig, lora: Lora) -> Iterator[_Place]:
    layers = _layers(config)
    for layer in range(config.num_layers):
        for module in (x for x in lora.modules if layer in layers[x]):
            for side in "ab":
                name = _peft_name(spec.layer_prefix(config, layer) + module, side)
                yield _Place(name, layers[module].index(layer), module, side)


def _peft_name(module: str, side: str) -> str:
    return f"base_model.model.{module}.lora_{side.upper()}.weight"


def _products(config: ModelConfig) -> dict[str, Stack]:
    """Returns the linear modules. For Transformers and PEFT, routers and experts are none."""
    return {
        name: stack
        for name, stack in spec.stacks(config).items()
        if len(stack.field.shape) == 2 and name != "router"
    }


def _layers(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Returns the layers that have each of the `modules`."""
    stacks = _products(config).values()
    return {_module(source): layers for field, layers in stacks for source in field.sources}


def _module(source: str) -> str:
    return source.removesuffix(".weight")


def peft_settings(peft_config: object) -> dict[str, Any]:
    if not dataclasses.is_dataclass(peft_config) or isinstance(peft_config, type):
        raise UsageError(f"peft_config must be a LoraConfig, not {peft_config!r:.80}")
    return {f.name: getattr(peft_config, f.name) for f in dataclasses.fields(peft_config)}


def parse_peft(settings: Mapping[str, Any], config: ModelConfig, where: str) -> Lora:
    """Checks and reads a `LoraConfig`'s fields or an `adapter_config.json`, which `where` names."""
    if refused := [f"{k}={x!r:.60}" for k, x in settings.items() if not _is_supported(k, x)]:
        raise UsageError(f"{where} has {', '.join(refused)}; jdelta supports only plain LoRA")
    peft = LoraConfig(**{k: x for k, x in settings.items() if k in LoraConfig.__annotations__})
    if not (isinstance(peft.r, int) and peft.r > 0):
        raise UsageError(f"{where} has r={peft.r!r}, which is not a positive whole number")
    for name, limit in (("lora_alpha", math.inf), ("lora_dropout", 1)):
        value = getattr(peft, name)
        if not (isinstance(value, int | float) and 0 <= value < limit):
            raise UsageError(f"{where} has {name}={value!r}, which is not a number in [0, {limit})")
    return Lora(
        modules=_targets(peft, config, where),
        rank=peft.r,
        alpha=peft.lora_alpha,
        is_rank_stabilised=bool(peft.use_rslora),
        is_gaussian=peft.init_lora_weights == "gaussian",
        dropout=peft.lora_dropout,
    )


def adapter_config(adapter: Lora, base: str, revision: str | None) -> dict[str, Any]:
    """Returns the contents of an `adapter_config.json`. It inverts `parse_peft`."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "use_rslora": adapter.is_rank_stabilised,
        "init_lora_weights": "gaussian" if adapter.is_gaussian else True,
        "target_modules": [module.rpartition(".")[2] for module in adapter.modules],
    }


def _is_supported(name: str, value: Any) -> bool:
    choices = {
        "peft_type": ("LORA", None),
        "task_type": ("CAUSAL_LM", None),
        "bias": ("none",),
        "init_lora_weights": (True, "gaussian"),
    }
    if name in choices:
        return value in choices[name]
    is_off = value is None or value is False or value in ({}, [])
    return is_off or name in _LABELS or name in LoraConfig.__annotations__


def _targets(settings: LoraConfig, config: ModelConfig, where: str) -> tuple[str, ...]:
    products = list(modules(config))
    by_module = {
        module: {spec.layer_prefix(config, i) + module for i in layers}
        for module, layers in _layers(config).items()
    }
    tables = [spec.hf_name(config, name) for name in ("model.embed_tokens", "lm_head")]
    every = [name for names in (*by_module.values(), tables) for name in names]
    wanted = settings.target_modules or ["q_proj", "v_proj"]
    if wanted == "all-linear":
        wanted = products
    patterns = [wanted] if isinstance(wanted, str) else [[name] for name in wanted]
    if unmatched := [x for x in patterns if not _matching(x, every, where)]:
        raise UsageError(
            f"the target_modules of {where} has {unmatched[0]!r}, which matches no module; use "
            f"'all-linear', or a list of some of {[x.rpartition('.')[2] for x in products]}"
        )
    chosen = _matching(wanted, every, where) - _matching(settings.exclude_modules, every, where)
    if refused := sorted(chosen.intersection(tables)):
        raise UsageError(f"{where} targets {notices.listing(refused)}, which jdelta does not adapt")
    targets = tuple(module for module in products if by_module[module] & chosen)
    if not targets or any(by_module[module] - chosen for module in targets):
        raise UsageError(f"{where} must target some modules, and the same ones in every layer")
    # A saved adapter lists only the last part of each name.
    namesakes = _matching([x.rpartition(".")[2] for x in targets], products, where) - set(targets)
    if namesakes:
        raise UsageError(f"{where} must also target {sorted(namesakes)}, whose names end alike")
    return targets


def _matching(pattern: Collection[str] | str | None, names: list[str], where: str) -> set[str]:
    """Selects names as PEFT does: by a regular expression, or by a list of their last parts."""
    if not isinstance(pattern, str):
        endings = tuple(f".{part}" for part in pattern or ())
        return {name for name in names if f".{name}".endswith(endings)}
    try:
        return {name for name in names if re.fullmatch(pattern, name)}
    except re.error as error:
        raise UsageError(f"in {where}, {pattern!r} is no regular expression: {error}") from None
