"""What kind of EAGLE a drafter is: its shape, its tensors' names, and its `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from jdelta.errors import UsageError
from jdelta.models import layout
from jdelta.models.config import Config, check_size
from jdelta.models.layout import Field

ServingEngine = Literal["sglang", "vllm"]

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYER_SECTION = "transformer_layer_config"
_FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
_NOT_INHERITED = ("layer_types", "auto_map", "eagle_config", "qkv_bias")


@dataclasses.dataclass(frozen=True)
class Design:
    """The first EAGLE reads the policy's last hidden state, and predicts the next one.

    EAGLE-3 reads the states at several depths, and has a head of its own. The flags are its
    variants, under the names that vLLM gives them.
    """

    config: Config  # Of the one layer.
    draft_vocab: int | None = None  # The rows of its own head. The first EAGLE has none.
    layers: tuple[int, ...] | None = None  # Those whose inputs it reads, if not the usual three.
    fc_norm: bool = False  # Each state is normalised before they are fused.
    norm_before_fc: bool = False  # They are normalised together.
    norm_before_residual: bool = False
    norm_output: bool = False  # A draft goes on from the output after the final norm.

    @classmethod
    def first(cls, policy: Config) -> Self:
        """Without Qwen3's head norms, which no serving engine's EAGLE layer has."""
        return cls(dataclasses.replace(policy, layers=1, qk_norm=False))

    @classmethod
    def third(cls, policy: Config, draft_vocab: int) -> Self:
        """Its layer is a plain Llama's, whatever the policy's are."""
        plain = dict.fromkeys(["tied", "qk_norm", "qkv_bias", "out_bias", "mlp_bias"], False)
        config = dataclasses.replace(policy, layers=1, **plain)  # type: ignore[arg-type]
        return cls(config, draft_vocab, fc_norm=True, norm_output=True)

    @classmethod
    def from_hf(cls, hf: Mapping[str, Any]) -> Self:
        names = str([hf.get("architectures"), hf.get("speculators_model_type")])
        # For a folder of the `speculators` library, vLLM takes this flag to be set.
        hf = {"norm_before_residual": "speculators_model_type" in hf, **_flattened(hf)}
        config = Config.from_hf(hf)
        if not hf.get("draft_vocab_size") and "eagle3" not in names.lower():
            return cls(dataclasses.replace(config, qkv_bias=hf.get("qkv_bias", config.qkv_bias)))
        check_size(hf, "draft_vocab_size")
        nested = _section(hf, "eagle_config")
        if not nested.get("use_aux_hidden_state", True):
            raise UsageError("config.json has use_aux_hidden_state=false, which is not supported")
        layers = None
        if hf.get(_TAPS):  # As vLLM reads it: the layers whose inputs are taken.
            layers = _layer_numbers(hf[_TAPS])
        elif nested.get(_TAPS):  # As SGLang reads it: those whose outputs are.
            layers = tuple(layer + 1 for layer in _layer_numbers(nested[_TAPS]))
        flags = {name: _flag(name, nested.get(name, hf.get(name))) for name in _FLAGS}
        return cls(config, hf.get("draft_vocab_size") or config.vocab, layers, **flags)

    def to_hf(self, base: Mapping[str, Any], engine: ServingEngine | None = None) -> dict[str, Any]:
        """A `config.json`. What is not particular to a drafter comes from `base`, the policy's."""
        config = self.config
        hf = {key: value for key, value in _flattened(base).items() if key not in _NOT_INHERITED}
        hf |= {
            "num_hidden_layers": 1,
            "head_dim": config.head_width,
            "attention_bias": config.out_bias,
            "mlp_bias": config.mlp_bias,
        }
        family = "Llama"
        if config.qk_norm or config.qkv_bias != config.out_bias:
            family = "Qwen3" if config.qk_norm else "Qwen2"
        if not self.is_third and engine == "vllm" and family == "Qwen2":  # It has no such class.
            family = "Llama"
            hf["qkv_bias"] = True
        hf["model_type"] = family.lower()
        if not self.is_third:  # vLLM puts "Eagle" before the name.
            return hf | {"architectures": [family + "ForCausalLM" + "Eagle" * (engine != "vllm")]}
        hf |= {name: getattr(self, name) for name in _FLAGS}
        if engine == "sglang" and 0 in (self.layers or ()):
            raise UsageError("this drafter reads the input of layer 0, which SGLang cannot give it")
        if self.layers:  # Each engine looks in its own place, and counts in its own way.
            hf[_TAPS] = list(self.layers)
            hf["eagle_config"] = {_TAPS: [layer - 1 for layer in self.layers]}
        name = "Eagle3Qwen3ForCausalLM" if config.qk_norm else "LlamaForCausalLMEagle3"
        return hf | {
            "architectures": [name],
            "draft_vocab_size": self.draft_vocab,
            "tie_word_embeddings": False,  # Or SGLang takes the embeddings for the head.
        }

    @property
    def is_third(self) -> bool:
        return self.draft_vocab is not None

    def taps(self, policy: Config) -> tuple[int, ...]:
        """Which of the states that `Decoder.decode` returns the drafter reads."""
        if not self.is_third:
            return (policy.layers,)
        usual = (2, policy.layers // 2, policy.layers - 3)
        return self.layers or tuple(sorted(min(max(i, 0), policy.layers - 1) for i in usual))

    def training_taps(self, policy: Config) -> tuple[int, ...]:
        """Those, and last the policy's features, from which its distribution follows."""
        return (*self.taps(policy), policy.layers) if self.is_third else self.taps(policy)

    @property
    def layer_prefix(self) -> str:
        """vLLM takes either name for EAGLE-3, and SGLang drops the other in silence."""
        return "midlayer." if self.is_third else "layers.0."

    def layer_fields(self) -> dict[str, Field]:
        fields = layout.layer_fields(self.config)
        del fields["attention_norm"]
        if self.is_third:  # Attention reads an embedding and a feature, side by side.
            fields["qkv"] = fields["qkv"]._replace(columns=(2 * self.config.width,))
        return fields

    def outer_fields(self) -> dict[str, Field]:
        """The first EAGLE may have an `fc.bias` too."""
        width = self.config.width
        if self.draft_vocab is None:
            return {"fc": Field({"fc.weight": width}, 1, (2 * width,), ("width", None))}
        count = len(self.layers) if self.layers else 3
        fields = {
            "fc": Field({"fc.weight": width}, 1, (count * width,), ("width", None)),
            "embedding_norm": layout.vector(f"{self.layer_prefix}input_layernorm", width),
            "feature_norm": layout.vector(f"{self.layer_prefix}hidden_norm", width),
            "norm": layout.vector("norm", width),
            "head": Field({"lm_head.weight": self.draft_vocab}, 1, (width,), (None, "width")),
        }
        if self.norm_before_fc:
            fields["input_norm"] = layout.vector("input_norm", count * width)
        if self.fc_norm:
            scales = {f"fc_norm.{i}.weight": width for i in range(count)}
            fields["fc_norm"] = Field(scales, 1, (), (None,))
        return fields


def _flattened(hf: Mapping[str, Any]) -> dict[str, Any]:
    """The `speculators` library keeps the layer's settings in a section of their own."""
    outer = {key: value for key, value in hf.items() if not key.startswith("speculators_")}
    outer.pop(_LAYER_SECTION, None)
    return outer | _section(hf, _LAYER_SECTION)


def _section(hf: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := hf.get(key) or {}, dict):
        raise UsageError(f"config.json has {key}={section!r}, which is not an object")
    return section


def _flag(key: str, given: Any) -> bool:
    if given not in (None, False, True):
        raise UsageError(f"config.json has {key}={given!r}, which is not true or false")
    return bool(given)


def _layer_numbers(given: Any) -> tuple[int, ...]:
    if not isinstance(given, list) or not all(type(layer) is int for layer in given):
        raise UsageError(f"config.json has {_TAPS}={given!r}, which is not a list of layers")
    return tuple(given)
