"""The EAGLE drafter: one decoder layer that guesses tokens from the policy's hidden states.

Its entry at position t is made from a feature for t and the embedding of token t + 1. Its output
gives token t + 2, and stands in for the feature at t + 1. The first feature of a draft is the
policy's.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta.errors import UsageError
from jdelta.models import llama, registry, spec
from jdelta.models.attention import KV
from jdelta.models.config import ModelConfig
from jdelta.models.decoder import Decoder
from jdelta.models.layers import Attend, Layer, LayerContext, rms_norm, scaled
from jdelta.models.matmul import Matmuls, linear
from jdelta.models.sharding import named_sharding
from jdelta.models.spec import Params, WeightSpec

ServingEngine = Literal["sglang", "vllm"]

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYER_SECTION = "transformer_layer_config"
MTP = "jdelta_mtp"  # Set in a policy's config, this makes it that of the policy's own head.
_FLAGS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
_LAYER_TYPES = ("llama", "qwen2", "qwen3")  # Serving engines have drafters of these layers only.
_MTP_NORMS = {
    "embedding_norm": "pre_fc_norm_embedding",
    "feature_norm": "pre_fc_norm_hidden",
    "norm": "norm",
}
_NOT_INHERITED = ("layer_types", "auto_map", "eagle_config", "qkv_bias", "logit_scale")

WINDOW = 2048  # How far back it attends. It is trained on no longer stretches.
_SPREAD = 0.02  # The standard deviation of an untrained drafter's matrices.


@dataclasses.dataclass(frozen=True)
class EagleConfig:
    """A drafter's architecture. The flags are variants of EAGLE-3, under vLLM's names for them.

    The first EAGLE reads the policy's last hidden state, and predicts the next one. EAGLE-3 reads
    the states at several depths, and has a head of its own.

    The layer is Llama's for every family, so serving engines can load it. As in those, it reads the
    policy's embeddings and features unscaled, and applies the `logit_scale` to its own logits.

    A model's own multi-token head is the first EAGLE with three more norms, and the model's layer.
    """

    layer_config: ModelConfig  # The shape of its one layer.
    draft_vocab: int | None = None  # The rows of its own head. The first EAGLE has none.
    layers: tuple[int, ...] | None = None  # Those whose inputs it reads, if not the usual three.
    fc_norm: bool = False  # Each state is normalised before they are fused.
    norm_before_fc: bool = False  # They are normalised together.
    norm_before_residual: bool = False
    norm_output: bool = False  # A draft goes on from the output after the final norm.
    is_mtp: bool = False

    @classmethod
    def mtp(cls, policy: ModelConfig) -> Self:
        """Configures a policy's multi-token head, whose layer is like its last that attends."""
        kind = next(kind for kind in reversed(policy.kinds) if not kind.delta_net)
        return cls(dataclasses.replace(policy.of_kind(kind), num_layers=1), is_mtp=True)

    @classmethod
    def eagle1(cls, policy: ModelConfig, intermediate_size: int | None = None) -> Self:
        """Configures the first EAGLE, without head norms, which no serving engine's layer has.

        By default its MLP is no wider than the states, since it then learns and drafts faster.
        """
        layer = spec.as_llama(policy)
        size = intermediate_size or min(layer.intermediate_size, layer.hidden_size)
        return cls(dataclasses.replace(layer, num_layers=1, qk_norm=False, intermediate_size=size))

    @classmethod
    def eagle3(cls, policy: ModelConfig, draft_vocab: int) -> Self:
        """Configures EAGLE-3, whose layer is a plain Llama's whatever the policy's are."""
        flags = ["tied", "qk_norm", "qkv_bias", "out_bias", "mlp_bias"]
        plain: dict[str, Any] = dict.fromkeys(flags, False)
        config = dataclasses.replace(spec.as_llama(policy), num_layers=1, **plain)
        return cls(config, draft_vocab, fc_norm=True, norm_output=True)

    @classmethod
    def from_hf(cls, hf: Mapping[str, Any]) -> Self:
        """Reads a drafter's `config.json`."""
        if hf.get(MTP):
            return cls.mtp(registry.read_config({**hf, MTP: False}))
        names = str([hf.get("architectures"), hf.get("speculators_model_type")])
        # For a folder of the `speculators` library, vLLM takes this flag to be set.
        hf = {"norm_before_residual": "speculators_model_type" in hf, **_flattened(hf)}
        config = registry.read_config(hf)
        if config != spec.as_llama(config):
            raise UsageError(f"the layer must be one of {_LAYER_TYPES}, not {hf['model_type']!r}")
        scale = hf.get("logit_scale", config.logit_scale)
        if not (isinstance(scale, int | float) and scale > 0):
            raise UsageError(f"config.json has logit_scale={scale!r}, which is not above zero")
        config = dataclasses.replace(config, logit_scale=scale)
        if not hf.get("draft_vocab_size") and "eagle3" not in names.lower():
            return cls(dataclasses.replace(config, qkv_bias=hf.get("qkv_bias", config.qkv_bias)))
        registry.check_size(hf, "draft_vocab_size")
        nested = _section(hf, "eagle_config")
        if not nested.get("use_aux_hidden_state", True):
            raise UsageError("config.json has use_aux_hidden_state=false, which is not supported")
        layers = None
        if hf.get(_TAPS):  # As vLLM reads it: the layers whose inputs are taken.
            layers = _layer_numbers(hf[_TAPS])
        elif nested.get(_TAPS):  # As SGLang reads it: those whose outputs are.
            layers = tuple(layer + 1 for layer in _layer_numbers(nested[_TAPS]))
        flags = {name: _flag(name, nested.get(name, hf.get(name))) for name in _FLAGS}
        return cls(config, hf.get("draft_vocab_size") or config.vocab_size, layers, **flags)

    def to_hf(self, base: Mapping[str, Any], engine: ServingEngine | None = None) -> dict[str, Any]:
        """Returns a `config.json`. What is not particular to a drafter comes from `base`."""
        config = self.layer_config
        hf = {key: value for key, value in _flattened(base).items() if key not in _NOT_INHERITED}
        if hf.get("model_type") not in _LAYER_TYPES:  # Its keys would mislead a Llama layer.
            hf = {
                key: x
                for key, x in registry.text_config(hf).items()
                if key.endswith(("_token_id", "dtype"))
            }
            hf |= llama.llama_keys(config)
        if config.logit_scale != 1:
            hf["logit_scale"] = config.logit_scale
        hf |= {
            "num_hidden_layers": 1,
            "intermediate_size": config.intermediate_size,
            "head_dim": config.head_dim,
            "attention_bias": config.out_bias,
            "mlp_bias": config.mlp_bias,
        }
        family = "Llama"
        if config.qk_norm or config.qkv_bias != config.out_bias:
            family = "Qwen3" if config.qk_norm else "Qwen2"
        if not self.is_eagle3 and engine == "vllm" and family == "Qwen2":  # It has no such class.
            family = "Llama"
            hf["qkv_bias"] = True
        hf["model_type"] = family.lower()
        if not self.is_eagle3:  # vLLM puts "Eagle" before the name.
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
    def is_eagle3(self) -> bool:
        return self.draft_vocab is not None

    def taps(self, policy: ModelConfig) -> tuple[int, ...]:
        """Returns the indices of the states that the drafter reads, among `Decoder.decode`'s."""
        if not self.is_eagle3:
            return (policy.num_layers,)
        usual = (2, policy.num_layers // 2, policy.num_layers - 3)
        return self.layers or tuple(sorted(min(max(i, 0), policy.num_layers - 1) for i in usual))

    def training_taps(self, policy: ModelConfig) -> tuple[int, ...]:
        """Returns `taps`, ending with the policy's features, which give its distribution."""
        return (*self.taps(policy), policy.num_layers) if self.is_eagle3 else self.taps(policy)

    @property
    def layer_prefix(self) -> str:
        """The start of the layer's tensor names. For EAGLE-3, SGLang takes only this one."""
        return "midlayer." if self.is_eagle3 else "layers.0."

    def layer_fields(self) -> dict[str, WeightSpec]:
        fields = spec.layer_weights(self.layer_config)
        if not self.is_mtp:
            del fields["attention_norm"]
        if self.is_eagle3:  # Attention reads an embedding and a feature, side by side.
            fields["qkv"] = fields["qkv"]._replace(columns=(2 * self.layer_config.hidden_size,))
        return fields

    def outer_fields(self) -> dict[str, WeightSpec]:
        """Returns the parameters outside the layer. The first EAGLE may have an `fc.bias` too."""
        hidden = self.layer_config.hidden_size
        if self.draft_vocab is None:
            norms = _MTP_NORMS if self.is_mtp else {}
            fc = WeightSpec({"fc.weight": hidden}, 1, (2 * hidden,), ("width", None))
            return {"fc": fc} | {name: spec.vector_weight(x, hidden) for name, x in norms.items()}
        count = len(self.layers) if self.layers else 3
        fields = {
            "fc": WeightSpec({"fc.weight": hidden}, 1, (count * hidden,), ("width", None)),
            "embedding_norm": spec.vector_weight(f"{self.layer_prefix}input_layernorm", hidden),
            "feature_norm": spec.vector_weight(f"{self.layer_prefix}hidden_norm", hidden),
            "norm": spec.vector_weight("norm", hidden),
            "head": WeightSpec({"lm_head.weight": self.draft_vocab}, 1, (hidden,), (None, "width")),
        }
        if self.norm_before_fc:
            fields["input_norm"] = spec.vector_weight("input_norm", count * hidden)
        if self.fc_norm:
            scales = {f"fc_norm.{i}.weight": hidden for i in range(count)}
            fields["fc_norm"] = WeightSpec(scales)
        return fields


def _flattened(hf: Mapping[str, Any]) -> dict[str, Any]:
    """Lifts the layer's settings out of the section where `speculators` keeps them."""
    outer = {key: value for key, value in hf.items() if not key.startswith("speculators_")}
    outer.pop(_LAYER_SECTION, None)
    return outer | _section(hf, _LAYER_SECTION)


def _section(hf: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = hf.get(key) or {}
    if not isinstance(section, dict):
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eagle:
    """An EAGLE drafter: its own arrays. The embeddings are always the live policy's."""

    params: Params  # `config.outer_fields()`, and its layer's under "layer".
    vocab: Any  # int32: the ids that it can draft.
    config: EagleConfig = dataclasses.field(metadata={"static": True})

    def fuse(self, states: jax.Array) -> jax.Array:
        """Makes features, float32[..., hidden_size], of the policy's tapped states side by side."""
        states = states.astype(jnp.float32)
        if not self.config.is_eagle3:
            return scaled(states, 1 / self.config.layer_config.logit_scale)
        if self.config.norm_before_fc:
            states = self._norm("input_norm", states)
        if self.config.fc_norm:
            hidden = self.config.layer_config.hidden_size
            apart = states.reshape(*states.shape[:-1], -1, hidden)
            scales = self.params["fc_norm"].reshape(-1, hidden)
            apart = rms_norm(apart, scales, self.config.layer_config.norm_eps)
            states = apart.reshape(states.shape)
        return linear(states, self.params["fc"])

    def __call__(
        self,
        embeddings: jax.Array,
        features: jax.Array,
        positions: jax.Array,
        attend: Attend,
        matmuls: Matmuls | None = None,
    ) -> tuple[jax.Array, KV]:
        """Returns outputs for [batch, tokens, hidden_size] inputs, and new keys and values."""
        config, layer_config = self.config, self.config.layer_config
        context = LayerContext(matmuls or Matmuls())
        layer = (layer_config.layer_class or Layer)(layer_config, self.params["layer"], context)
        rotation = layer_config.rope.at(positions, layer_config.head_dim)
        if config.is_mtp:
            both = [self._norm("embedding_norm", embeddings), self._norm("feature_norm", features)]
            output, new = layer(
                linear(jnp.concatenate(both, -1), self.params["fc"]), rotation, attend
            )
            return self._norm("norm", output), new
        if not config.is_eagle3:
            x = linear(jnp.concatenate([embeddings, features], -1), self.params["fc"])
            if "fc_bias" in self.params:
                x += self.params["fc_bias"].astype(jnp.float32)[None, None]
            return layer(x, rotation, attend)
        normalised = self._norm("feature_norm", features)
        source = jnp.concatenate([self._norm("embedding_norm", embeddings), normalised], -1)
        residual = normalised if config.norm_before_residual else features
        attended, new = layer.attention(source, rotation, attend)
        output = residual + attended
        output += layer.mlp(layer.norm("mlp_norm", output))
        return self._norm("norm", output) if config.norm_output else output, new

    def head(self, policy: Decoder) -> jax.Array:
        """Returns the head, with a row for each id of `vocab`. The first EAGLE borrows it."""
        if self.config.is_mtp:
            return policy.head_weight
        return self.params["head"] if self.config.is_eagle3 else policy.head_weight[self.vocab]

    def logits(self, outputs: jax.Array, head: jax.Array) -> jax.Array:
        is_raw = self.config.is_eagle3 and not self.config.norm_output
        features = self._norm("norm", outputs) if is_raw else outputs
        return linear(scaled(features, self.config.layer_config.logit_scale), head)

    def placed(self, mesh: Mesh, dtype: DTypeLike) -> "Eagle":
        """Returns a copy on `mesh`, whose layer is sharded as the policy's are."""

        def place(x: Any, axes: tuple[str | None, ...] = ()) -> jax.Array:
            sharding = named_sharding(self.config.layer_config, mesh, axes, x.ndim)
            return jax.device_put(x, sharding, may_alias=False)

        params = {k: place(x.astype(dtype)) for k, x in self.params.items() if k != "layer"}
        layer = {
            name: place(self.params["layer"][name].astype(dtype), field.axes)
            for name, field in self.config.layer_fields().items()
        }
        return Eagle(params | {"layer": layer}, place(self.vocab), self.config)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        config = self.config.layer_config
        return (config.layer_class or Layer).normalize(x, self.params[name], config.norm_eps)


def default_vocab(policy: ModelConfig) -> int:
    """Returns how many tokens to draft from. With all, the head would cost more than the layer."""
    return min(max(policy.vocab_size // 12, 256), policy.vocab_size)


def initial(
    config: EagleConfig,
    vocab: np.ndarray,
    policy: Params,
    seed: int = 0,
    layer_class: type[Layer] | None = None,
) -> Eagle:
    """Makes an untrained drafter. It starts from what it can of `policy`, to learn sooner.

    Of the policy's params it reads the last layer, and for EAGLE-3 the final norm and the head.
    `layer_class` is the policy's.
    """
    rng = np.random.default_rng(seed)
    hidden = config.layer_config.hidden_size

    def as_scale(norm: Any) -> np.ndarray:
        """Returns what one of the policy's norms multiplies by, which may not be its weights."""
        ones = jnp.ones(norm.shape, jnp.float32)
        return np.array(layer_class.normalize(ones, norm, 0) if layer_class else norm, np.float32)

    def make(name: str, field: spec.WeightSpec, like: Any = None) -> np.ndarray:
        if like is not None and like.shape == field.shape and not name.endswith("bias"):
            copy = np.array(like, np.float32)
            return copy * _SPREAD / (copy.std() or 1) if field.columns else as_scale(copy)
        if not field.columns:
            return np.full(field.shape, name.endswith("norm"), np.float32)
        return _SPREAD * rng.standard_normal(field.shape, np.float32)

    last = policy["layers"][-1]
    layer = {name: make(name, f, last.get(name)) for name, f in config.layer_fields().items()}
    params = {name: make(name, field) for name, field in config.outer_fields().items()}
    if config.is_eagle3:
        params["norm"] = as_scale(policy["norm"])
        params["head"] = _head_rows(policy, vocab)
    else:  # Embeddings are some twenty times smaller than features, and both should count at once.
        params["fc"][:, :hidden] *= 10
        params["fc"][:, hidden:] = 0.3 * np.eye(hidden)
    return Eagle(params | {"layer": layer}, np.asarray(vocab, np.int32), config)


def with_vocab(eagle: Eagle, vocab: np.ndarray, policy: Params) -> Eagle:
    """Returns a drafter for as many other ids. EAGLE-3 takes new ones' rows from the policy."""
    params = dict(eagle.params)
    if eagle.config.is_eagle3:
        head = _head_rows(policy, vocab)
        _, new, old = np.intersect1d(vocab, np.asarray(eagle.vocab), return_indices=True)
        head[new] = np.asarray(params["head"])[old]
        params["head"] = head
    return Eagle(params, vocab, eagle.config)


def _head_rows(policy: Params, vocab: np.ndarray) -> np.ndarray:
    return np.array(policy.get("head", policy["embed"])[vocab], np.float32)
