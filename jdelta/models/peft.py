"""PEFT's settings for LoRA."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.models import layout, lora
from jdelta.models.config import Config
from jdelta.models.lora import Lora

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
        lora_dropout: Of their inputs, in the trainer.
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


def settings_of(peft_config: object) -> dict[str, Any]:
    if not dataclasses.is_dataclass(peft_config) or isinstance(peft_config, type):
        raise UsageError(f"peft_config must be a LoraConfig, not {peft_config!r:.80}")
    return {f.name: getattr(peft_config, f.name) for f in dataclasses.fields(peft_config)}


def parse(settings: Mapping[str, Any], config: Config, where: str) -> Lora:
    """From a `LoraConfig`'s fields or an `adapter_config.json`, which `where` names."""
    if refused := [f"{k}={x!r:.60}" for k, x in settings.items() if not _is_supported(k, x)]:
        raise UsageError(f"{where} has {', '.join(refused)}; jdelta supports only plain LoRA")
    ours = LoraConfig(**{k: x for k, x in settings.items() if k in LoraConfig.__annotations__})
    if not (isinstance(ours.r, int) and ours.r > 0):
        raise UsageError(f"{where} has r={ours.r!r}, which is not a positive whole number")
    for name, limit in (("lora_alpha", math.inf), ("lora_dropout", 1)):
        if not (isinstance(value := getattr(ours, name), int | float) and 0 <= value < limit):
            raise UsageError(f"{where} has {name}={value!r}, which is not a number in [0, {limit})")
    return Lora(
        modules=_targets(ours, config, where),
        rank=ours.r,
        alpha=ours.lora_alpha,
        is_rank_stabilised=bool(ours.use_rslora),
        is_gaussian=ours.init_lora_weights == "gaussian",
        dropout=ours.lora_dropout,
    )


def adapter_config(adapter: Lora, base: str, revision: str | None) -> dict[str, Any]:
    """The inverse of `parse`."""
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


def _targets(settings: LoraConfig, config: Config, where: str) -> tuple[str, ...]:
    products = list(lora.modules(config))
    by_layer = [[layout.layer_prefix(i) + x for x in products] for i in range(config.layers)]
    tables = ["model.embed_tokens", "lm_head"]
    every = [name for names in (*by_layer, tables) for name in names]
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
    found = {
        tuple(x for x, name in zip(products, names, strict=True) if name in chosen)
        for names in by_layer
    }
    if len(found) > 1 or not chosen:
        raise UsageError(f"{where} must target some modules, and the same ones in every layer")
    return found.pop()


def _matching(pattern: Collection[str] | str | None, names: list[str], where: str) -> set[str]:
    """As in PEFT: a string is a regular expression, and a list has the last parts of names."""
    if not isinstance(pattern, str):
        endings = tuple(f".{part}" for part in pattern or ())
        return {name for name in names if f".{name}".endswith(endings)}
    try:
        return {name for name in names if re.fullmatch(pattern, name)}
    except re.error as error:
        raise UsageError(f"in {where}, {pattern!r} is no regular expression: {error}") from None
