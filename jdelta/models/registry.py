"""The model families that jdelta loads, by their `model_type`."""

import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.models import spec
from jdelta.models.config import LayerKind, ModelConfig
from jdelta.models.layers import Layer
from jdelta.notices import logger

WINDOWS = ("sliding_window", "attention_chunk_size")

_PACKAGE = _ENTRY_POINT_GROUP = "jdelta.models"
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")
_BY_LAYER = {*WINDOWS, "use_sliding_window", "layer_types"}  # A family that reads one has it.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim"
).split()
# These say nothing of what is computed, or matter only beside a key that is checked.
_LABELS = re.compile(
    r"_.*|.*_version|.*_token_(id|index)|(torch_)?dtype|architectures|auto_map|model_type|use_cache"
    r"|cache_implementation|initializer_range|pretraining_tp|router_aux_loss_coef|unsloth_.*"
    r"|attention_dropout"  # The trainer asks about that one.
)
_LAYER_METHODS = ("__call__", *(name for name in vars(Layer) if not name.startswith("_")))


class _Family(NamedTuple):
    """The arguments of one call of `register`, and the module that made it."""

    read_config: Callable[[Mapping[str, Any]], ModelConfig]
    layer: type[Layer] | None
    names: Mapping[str, str]
    accepts: Mapping[str, Collection[Any] | None]
    defaults: Mapping[str, Any]
    strict: bool
    module: str

    @property
    def is_built_in(self) -> bool:
        return self.module.startswith(f"{_PACKAGE}.")


class _NotedKeys(dict[str, Any]):
    """The contents of a `config.json`, which notes the keys that are looked up."""

    def __init__(self, hf: Mapping[str, Any]) -> None:
        super().__init__(hf)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


_families: dict[str, _Family] = {}


def register(
    model_type: str,
    read_config: Callable[[Mapping[str, Any]], ModelConfig],
    *,
    layer: type[Layer] | None = None,
    names: Mapping[str, str] | None = None,
    accepts: Mapping[str, Collection[Any] | None] | None = None,
    defaults: Mapping[str, Any] | None = None,
    strict: bool = True,
) -> None:
    """Adds a model family, which `load`, the sampler and the trainer then take like any other.

    A second call for a `model_type` replaces the first, but a built-in family cannot be replaced.

    Args:
        model_type: As in the family's `config.json`.
        read_config: Makes a `ModelConfig` of the contents of `config.json`. `llama_config` does
            that for the usual keys.
        layer: A subclass of `Layer`, if the family's layer is not Llama's.
        names: The checkpoint's names for modules, by Llama's: `{"self_attn.o_proj": "attn.out"}`.
            It also takes "model.embed_tokens", "model.layers", "model.norm" and "lm_head".
        accepts: Keys of `config.json`, each with the values that the family implements, or None
            for all. Any other value is refused. This takes the place of jdelta's own check of the
            key, by which `hidden_act` must be "silu", for example.
        defaults: Values for the keys that a `config.json` leaves out.
        strict: Refuse a key that is set, if `read_config` does not read it and `accepts` lacks it.
    """
    if not (isinstance(model_type, str) and model_type):
        raise UsageError(f"model_type must be a name such as 'granite', not {model_type!r:.80}")
    if not callable(read_config) or _is_layer(read_config):
        raise UsageError(f"read_config must be a function of a dict, not {read_config!r:.80}")
    if not (layer is None or _is_layer(layer)):
        raise UsageError(f"layer must be a subclass of jdelta.models.Layer, not {layer!r:.80}")
    if layer and not any(_overrides(layer, method) for method in _LAYER_METHODS):
        raise UsageError(
            f"{layer.__name__} would compute what Llama's layer does, since it overrides none of "
            f"{', '.join(_LAYER_METHODS)}; rename its methods, or leave layer out"
        )
    names, accepts = names or {}, accepts or {}
    if not _is_mapping_to(str, names):
        raise UsageError(f"names must map module names to module names, not {names!r:.80}")
    if not _is_mapping_to(list | tuple | set | frozenset | range | None, accepts):
        raise UsageError(f"accepts must map keys to lists of values or None, not {accepts!r:.80}")
    caller = sys._getframe(1).f_globals.get("__name__", "")
    family = _Family(
        read_config, layer, dict(names), dict(accepts), dict(defaults or {}), strict, caller
    )
    if not family.is_built_in:
        _import_built_in()
    earlier = _families.get(model_type)
    if earlier and earlier.module != caller:
        if earlier.is_built_in:
            raise UsageError(
                f"the family {model_type!r} is built in, and cannot be replaced; give your variant "
                "another model_type, here and in its config.json"
            )
        logger.warning("%s replaces the family %r of %s", caller, model_type, earlier.module)
    _families[model_type] = family


def is_installed(model_type: str) -> bool:
    """Whether another process would find this family: it is built in, or has an entry point."""
    family = _find(model_type)
    if family is None or family.is_built_in:
        return family is not None
    entry_point = _entry_points().get(model_type)
    # A script may have registered its own definition in place of the package's.
    package = family.module.partition(".")[0]
    return entry_point is not None and entry_point.module.partition(".")[0] == package


def text_config(hf: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the text model's part of a multimodal `config.json`, or all of any other."""
    text = hf.get("text_config")
    if not isinstance(text, Mapping):
        return hf
    outer = (
        "model_type",
        "tie_word_embeddings",
        "eos_token_id",
        "transformers_weights",
        *_QUANTIZATION,
    )
    return {**text, **{key: hf[key] for key in outer if hf.get(key) is not None}}


def read_config(hf: Mapping[str, Any]) -> ModelConfig:
    """Reads a `config.json` as its family does, and refuses what that does not implement."""
    model_type = hf.get("model_type")
    family = _find(str(model_type))
    if family is None:
        name = (hf.get("architectures") or [model_type])[0]
        raise UsageError(
            f"the architecture {name} (model_type {model_type!r}) is not supported; jdelta loads "
            f"{', '.join(sorted({*_families, *_entry_points()}))}, and jdelta.models.register "
            "adds others"
        )
    hf = {**family.defaults, **text_config(hf)}
    for key in (*_SIZES, *filter(hf.get, WINDOWS)):
        check_size(hf, key)
    _check_numbers(hf, family.defaults)
    _check_supported(hf, dict.fromkeys(_BY_LAYER) | dict(family.accepts))
    noted = _NotedKeys(hf)
    try:
        config = family.read_config(noted)
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}") from None
    if not isinstance(config, ModelConfig):
        raise UsageError(
            f"read_config of the family {model_type!r} must return a ModelConfig, not "
            f"{config!r:.80}"
        )
    _check_supported(hf, dict.fromkeys(noted.read & _BY_LAYER) | dict(family.accepts))
    if family.strict:
        _check_all_used(hf, {*noted.read, *family.accepts, *family.defaults})
    config = dataclasses.replace(config, layer_class=family.layer)
    _check_family(config, family.names, f"the family {model_type!r}")
    return dataclasses.replace(config, names=tuple(sorted(family.names.items())))


def check_size(hf: Mapping[str, Any], key: str) -> None:
    """Raises unless a key of `config.json` is absent, or is a positive whole number."""
    if hf.get(key) is not None and not (type(hf[key]) is int and hf[key] > 0):
        raise UsageError(f"config.json has {key}={hf[key]!r}, which is not a positive whole number")


def _check_numbers(hf: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raises unless each key whose default is a positive number is one too. A window may be off."""

    def is_positive(value: Any) -> bool:
        return type(value) in (int, float) and value > 0

    for key, default in defaults.items():
        if is_positive(default) and not (is_positive(hf[key]) or key in WINDOWS):
            raise UsageError(f"config.json has {key}={hf[key]!r}, which is not a positive number")


def _check_all_used(hf: Mapping[str, Any], used: Collection[str]) -> None:
    """Raises for a key that is set, and of which neither the family nor the registry knows."""
    for key, value in hf.items():
        if value and not (key in used or key in _unsupported(hf) or _LABELS.fullmatch(key)):
            raise UsageError(
                f"config.json has {key}={value!r:.80}, which jdelta does not implement for "
                f"{hf['model_type']}; if it has no effect on the model, remove it"
            )


def _check_supported(hf: Mapping[str, Any], accepts: Mapping[str, Collection[Any] | None]) -> None:
    """Raises for a key that changes Transformers' logits, and that the family does not accept."""
    unsupported = _unsupported(hf)
    for key, values in accepts.items():
        unsupported[key] = key in hf and values is not None and hf[key] not in list(values)
    for key in filter(unsupported.get, unsupported):
        raise UsageError(f"config.json has {key}={hf[key]!r}, which is not supported")


def _unsupported(hf: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys that act in every family, each with whether Llama's layer would be wrong."""
    # Where no layer has a type, Transformers' cache keeps only a window of this many tokens.
    is_untyped = not hf.get("layer_types")
    context = hf.get("max_position_embeddings") or 0
    return {
        "hidden_act": hf.get("hidden_act", "silu") != "silu",
        "is_causal": not hf.get("is_causal", True),
        "layer_types": set(hf.get("layer_types") or ()) - {"full_attention"},
        "partial_rotary_factor": hf.get("partial_rotary_factor") not in (None, 1),
        "transformers_weights": hf.get("transformers_weights") not in (None, *_WEIGHTS),
        **{key: is_untyped and (hf.get(key) or context) < context for key in WINDOWS},
        **{key: hf.get(key) for key in ("use_sliding_window", "per_layer_config", *_QUANTIZATION)},
    }


def _check_family(config: ModelConfig, names: Mapping[str, str], where: str) -> None:
    """Raises for mistakes in a definition that would fail obscurely, or not at all."""
    try:
        hash(config)
    except TypeError as error:
        raise UsageError(f"{where} has a config that is not hashable ({error})") from None
    if config.options and config.layer_class is None:
        raise UsageError(f"{where} has options, which only its own layer could read; give layer=")
    if not config.logit_scale > 0:
        raise UsageError(f"{where} has logit_scale={config.logit_scale}, which is not above zero")
    kinds = config.layer_kinds
    if not (isinstance(kinds, tuple) and kinds and all(isinstance(x, LayerKind) for x in kinds)):
        raise UsageError(f"{where} has layer_kinds={kinds!r:.80}, which is no tuple of LayerKind")
    if all(kind.delta_net for kind in config.kinds):
        raise UsageError(f"{where} needs a layer with attention, and layer_types has none")
    if len({(experts.count, experts.top_k) for experts in config.routed_layers}) > 1:
        raise UsageError(f"{where} has layers with different numbers of experts")
    weights = {name: stack.field for name, stack in spec.stacks(config).items()}
    taken = [name for name in weights if name == "config" or hasattr(Layer, name)]
    if taken:
        raise UsageError(f"{where} has a weight {taken[0]!r}, which is a name that Layer uses")
    known = {source.rpartition(".")[0] for field in weights.values() for source in field.sources}
    unknown = sorted(names.keys() - known - set(spec.LLAMA_MODULES))
    if unknown:
        raise UsageError(
            f"{where} renames {notices.listing(unknown)}, which is no module; the modules are "
            f"{sorted(known.union(spec.LLAMA_MODULES))}"
        )


def _find(model_type: str) -> _Family | None:
    """Looks a family up, and if it is unknown, loads the entry point that has its name."""
    _import_built_in()
    if model_type not in _families and model_type in _entry_points():
        entry_point = _entry_points()[model_type]
        where = f"the entry point {model_type} = {entry_point.value!r}"
        try:
            loaded = entry_point.load()
            if callable(loaded):
                loaded()
        except Exception as error:  # It is another package's code.
            raise UsageError(f"{where} failed: {error!r}") from error
        if model_type not in _families:
            raise UsageError(f"{where} did not call jdelta.models.register({model_type!r}, ...)")
    return _families.get(model_type)


@functools.cache
def _import_built_in() -> None:
    """Imports this package's files, so that a family needs no mention outside its own."""
    for module in pkgutil.iter_modules(sys.modules[_PACKAGE].__path__):
        importlib.import_module(f"{_PACKAGE}.{module.name}")


def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {x.name: x for x in importlib.metadata.entry_points(group=_ENTRY_POINT_GROUP)}


def _is_layer(given: Any) -> bool:
    return isinstance(given, type) and issubclass(given, Layer)


def _overrides(layer: type[Layer], method: str) -> bool:
    return inspect.getattr_static(layer, method) is not vars(Layer)[method]


def _is_mapping_to(kind: Any, given: Any) -> bool:
    return isinstance(given, Mapping) and all(
        isinstance(key, str) and isinstance(value, kind) for key, value in given.items()
    )
