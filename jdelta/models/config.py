"""A decoder's shape and settings, with a kind for each of its layers."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from jdelta.errors import UsageError
from jdelta.models.rope import Rope


class ExpertNames(NamedTuple):
    """The names of a layer's router and experts in a checkpoint.

    With a "{}" for its number, each expert has tensors of its own. Otherwise they are stacked, with
    the gate projection above the up projection.
    """

    router: str
    gate_up: tuple[str, ...]
    down: str


SEPARATE_EXPERTS = ExpertNames(
    "mlp.gate.weight",
    ("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight"),
    "mlp.experts.{}.down_proj.weight",
)
STACKED_EXPERTS = ExpertNames(
    "mlp.gate.weight", ("mlp.experts.gate_up_proj",), "mlp.experts.down_proj"
)


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture of gated MLPs, of which a router chooses `top_k` for each token.

    Attributes:
        renormalize: Whether the weights of the chosen ones sum to one, rather than those of all.
        has_shared: Whether the usual MLP runs too, behind a sigmoid gate.
    """

    count: int
    top_k: int
    intermediate_size: int
    renormalize: bool = True
    has_shared: bool = False
    names: ExpertNames = SEPARATE_EXPERTS

    def __post_init__(self) -> None:
        _check_sizes(self, "count", "top_k", "intermediate_size")
        if self.top_k > self.count:
            raise UsageError(f"num_experts_per_tok is {self.top_k}, of only {self.count} experts")


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet: linear attention, after a short causal convolution."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        _check_sizes(self, *vars(self))
        if self.value_heads % self.key_heads or not 2 <= self.conv_width <= 32:
            raise UsageError(
                "linear_num_value_heads must be a multiple of linear_num_key_heads, and "
                f"linear_conv_kernel_dim 2 to 32, which is not so in {self}"
            )

    @property
    def channels(self) -> int:
        """The width of the convolution's input: queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclasses.dataclass(frozen=True)
class LayerKind:
    """What may differ between the layers of one model. The default is Llama's layer.

    Attributes:
        window: How many of the latest tokens a query sees, itself included. None is all.
        rope: Takes the place of the model's.
        experts: Takes the place of the MLP.
        delta_net: Takes the place of attention.
    """

    window: int | None = None
    rope: Rope | None = None
    experts: Experts | None = None
    delta_net: DeltaNet | None = None

    def __post_init__(self) -> None:
        if self.window is not None:
            _check_sizes(self, "window")
        for name, kind in {"rope": Rope, "experts": Experts, "delta_net": DeltaNet}.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise UsageError(f"a LayerKind's {name} must be {kind.__name__}, not {value!r:.80}")


def _check_sizes(record: Any, *names: str) -> None:
    for name in names:
        size = getattr(record, name)
        if not (type(size) is int and size > 0):
            raise UsageError(
                f"the {name} of {type(record).__name__} is {size!r}, which is not a positive whole "
                "number; check config.json"
            )


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder's shape and settings. It is hashable, and a static argument of every program.

    Attributes:
        tied: Whether the head is the embedding table.
        qk_norm: Whether each head's queries and keys are normalised.
        output_gate: Whether a sigmoid gate, projected with each query, scales attention's output.
        embedding_scale: A factor on the embeddings.
        logit_scale: A factor on the logits.
        layer_kinds: The kind of each layer in turn. A shorter list repeats.
        frozen_modules: Parts of the checkpoint beside the text model, such as a vision tower. A
            run publishes and saves them unchanged.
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
    output_gate: bool = False
    layer_kinds: tuple[LayerKind, ...] = (LayerKind(),)
    frozen_modules: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    layer_class: Any = None
    names: tuple[tuple[str, str], ...] = ()

    @property
    def group(self) -> int:
        """The number of query heads for each key and value head."""
        return self.num_heads // self.num_kv_heads

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        """The kind of every layer."""
        return (self.layer_kinds * self.num_layers)[: self.num_layers]

    @property
    def kind(self) -> LayerKind:
        """The kind of the layer that this config is for. `of_kind` makes such a config."""
        return self.layer_kinds[0]

    def of_kind(self, kind: LayerKind) -> Self:
        """Returns the config that a layer of this kind is given."""
        return dataclasses.replace(self, layer_kinds=(kind,), rope=kind.rope or self.rope)

    @property
    def routed_layers(self) -> tuple[Experts, ...]:
        """The experts of each layer that has any."""
        return tuple(kind.experts for kind in self.kinds if kind.experts)

    def blank_routes(self, tokens: int) -> np.ndarray:
        """Returns zeros in the form of some tokens' routes: uint[tokens, routed layers, top_k]."""
        layers = self.routed_layers
        top_k, count = (layers[0].top_k, layers[0].count) if layers else (0, 1)
        return np.zeros((tokens, len(layers), top_k), np.min_scalar_type(count - 1))

    def option(self, name: str) -> Any:
        """Returns one of the `options` that the family gave to `llama_config`."""
        if name not in dict(self.options):
            raise UsageError(f"the config has no option {name!r}, only {list(dict(self.options))}")
        return dict(self.options)[name]
