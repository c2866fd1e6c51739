"""A decoder's layer. Products run in the weights' dtype, and the rest in float32."""

import dataclasses
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax._src import tree_util

from jdelta.models import sharding, spec
from jdelta.models.attention import KV
from jdelta.models.config import DeltaNet, Experts, ModelConfig
from jdelta.models.delta_rule import DeltaInputs, Recurrence
from jdelta.models.matmul import Matmuls, linear
from jdelta.models.rope import Rotation, rotate
from jdelta.models.spec import Params, WeightSpec
from jdelta.pallas.grouped_reference import Matrices


class _PytreeTypes:
    """Stands in for `jax._src.tree_util._registry`, which Flax 0.12.12 imports and jax 0.12.2
    removed. Flax only asks whether a type is in it."""

    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

Attend = Callable[[jax.Array, KV], jax.Array]  # From queries and the new keys and values.

NO_EXPERT = -1  # In routes: the choice is not known, or the token is padding.


@dataclasses.dataclass(eq=False)
class LayerContext:
    """What one run of a layer gets from its pass beside the input, and the routes that it gives.

    Attributes:
        replayed: int[batch, tokens, top_k]: the experts to use, where they are not `NO_EXPERT`.
        is_real: bool[batch, tokens]. The other tokens are padding, which no expert need see.
        chosen: The router's own choice, once the layer has run.
    """

    matmuls: Matmuls = dataclasses.field(default_factory=Matmuls)
    replayed: jax.Array | None = None
    is_real: jax.Array | None = None
    chosen: jax.Array | None = None

    def route(self, chosen: jax.Array) -> jax.Array:
        """Notes the router's choice, and returns the experts to use."""
        self.chosen = routes = chosen
        if self.replayed is not None:
            routes = jnp.where(self.replayed == NO_EXPERT, chosen, self.replayed.astype(jnp.int32))
        if self.is_real is not None:
            routes = jnp.where(self.is_real[..., None], routes, NO_EXPERT)
        return routes


class Layer(nnx.Module):
    """A decoder layer of any `LayerKind`. A family subclasses it, and overrides what differs.

    Activations are float32. The layer's `config` and each of its `weights` are attributes.
    """

    def __init__(
        self, config: ModelConfig, params: Params, context: LayerContext | None = None
    ) -> None:
        # The params may be all layers', stacked. They may also have `lora.layer_params`, and for
        # those a `dropout` rate and a `dropout_key`. A matrix of fp8 codes has a `NAME_scales`.
        self.config = config
        self._context = context
        for name, value in params.items():
            setattr(self, name, nnx.Param(value))

    @classmethod
    def weights(cls, config: ModelConfig) -> dict[str, WeightSpec]:
        """Returns the layer's parameters by name.

        Llama's are the matrices "qkv", "out", "gate_up" and "down", any `NAME_bias` of those, and
        "attention_norm", "mlp_norm" and perhaps "q_norm" and "k_norm". The trainer's weight decay
        leaves out names that end in "norm" or "bias".
        """
        return spec.standard_weights(config)

    def __call__(self, x: jax.Array, rotation: Rotation, attend: Attend) -> tuple[jax.Array, KV]:
        """Runs the layer on `x`, [batch, tokens, hidden_size]. The rest is for `attention`.

        Returns:
            The output in the shape of `x`, and the keys and values that `attention` returned.
        """
        attended, new = self.attention(self.norm("attention_norm", x), rotation, attend)
        x += attended
        return x + self.mlp(self.norm("mlp_norm", x)), new

    def attention(self, x: jax.Array, rotation: Rotation, attend: Attend) -> tuple[jax.Array, KV]:
        """Runs self-attention, from the projections of `x` to the output's.

        Args:
            x: The normalised input, [batch, tokens, hidden_size].
            rotation: RoPE's cosines and sines for the tokens' positions.
            attend: Mixes the values, given queries of [batch, kv_heads, group, tokens, head_dim]
                and the new keys and values. It masks, keeps any cache, and divides the scores by
                the root of `head_dim`. Call it once.

        Returns:
            The output, [batch, tokens, hidden_size], and the new keys and values.
        """
        config, (batch, tokens, _) = self.config, x.shape
        if config.kind.delta_net:
            return self._delta_net(config.kind.delta_net, x, attend), None  # type: ignore[arg-type, return-value]
        qkv = self.linear("qkv", x).reshape(batch, tokens, config.num_kv_heads, -1, config.head_dim)
        q, k, v = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        if config.output_gate:  # Each head's query is followed by its gate.
            q, gate = jnp.split(q.reshape(*q.shape[:3], config.group, -1), 2, axis=-1)
        q = rotate(self.norm("q_norm", q), rotation)
        k = rotate(self.norm("k_norm", k), rotation)
        new = KV(*(y[:, :, :, 0].swapaxes(1, 2) for y in (k, v)))
        mixed = attend(q.transpose(0, 2, 3, 1, 4), new).transpose(0, 3, 1, 2, 4)
        if config.output_gate:
            mixed = mixed.astype(jnp.float32) * jax.nn.sigmoid(gate)
        return self.linear("out", mixed.reshape(batch, tokens, -1)), new

    def mlp(self, x: jax.Array) -> jax.Array:
        """Returns the MLP's or experts' output for a normalised [batch, tokens, hidden_size]."""
        experts = self.config.kind.experts
        if experts is None:
            return self._gated_mlp(x)
        y = self._experts(experts, x)
        if experts.has_shared:
            y += jax.nn.sigmoid(self.linear("shared_gate", x)) * self._gated_mlp(x)
        return y

    def activation(self, gate: jax.Array) -> jax.Array:
        """Applies the MLP's activation, SiLU."""
        return jax.nn.silu(gate)

    @staticmethod
    def normalize(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
        """Applies RMSNorm along the last axis. The model's final norm uses this too."""
        return rms_norm(x, scale, eps)

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        """Normalises `x` with the weight `name`. If the layer has no such weight, returns `x`."""
        scale = getattr(self, name, None)
        return x if scale is None else self.normalize(x, scale[...], self.config.norm_eps)

    def linear(self, name: str, x: jax.Array) -> jax.Array:
        """Multiplies `x` by the matrix `name`, and adds any bias and LoRA term that it has."""
        matmuls, weight, tp_axis = (
            (self._context or LayerContext()).matmuls,
            self._matrices(name),
            None,
        )
        if weight.scales is not None and matmuls.mesh is not None:
            field = spec.layer_weights(self.config)[name]
            axes = list(sharding.fp8_sharding(self.config, matmuls.mesh, field).spec)
            tp_axis = axes.index("tp") if "tp" in axes else None
        y = matmuls.linear(x, weight, tp_axis)
        if hasattr(self, f"{name}_a"):
            narrowed = linear(self._dropped(name, x), getattr(self, f"{name}_a")[...])
            y += linear(narrowed, getattr(self, f"{name}_b")[...])
        bias = getattr(self, f"{name}_bias", None)
        return y if bias is None else y + _along_last(bias[...], y)

    def _gated_mlp(self, x: jax.Array) -> jax.Array:
        pairs = self.linear("gate_up", x).reshape(*x.shape[:2], -1, 2)
        return self.linear("down", self.activation(pairs[..., 0]) * pairs[..., 1])

    def _experts(self, experts: Experts, x: jax.Array) -> jax.Array:
        """Runs the routed experts. Replayed ones get their weights from this router too."""
        context = self._context or LayerContext()
        logits = self.linear("router", x)
        routes = context.route(jax.lax.top_k(jax.lax.stop_gradient(logits), experts.top_k)[1])
        if experts.renormalize:
            gates = jax.nn.softmax(jnp.take_along_axis(logits, routes, axis=-1))
        else:
            gates = jnp.take_along_axis(jax.nn.softmax(logits), routes, axis=-1)
        weights = self._matrices("experts_gate_up"), self._matrices("experts_down")
        with jax.named_scope("experts"):
            return context.matmuls.experts(x, routes, gates, weights, self.activation)

    def _delta_net(self, net: DeltaNet, x: jax.Array, recurrence: Recurrence) -> jax.Array:
        """Runs Gated DeltaNet. Its pass gives it a `Recurrence` in the place of `attend`."""
        conv, dt_bias, a_log, norm = (
            getattr(self, name)[...] for name in ("conv", "dt_bias", "a_log", "delta_norm")
        )

        def heads(qkv: jax.Array, conv: jax.Array) -> tuple[jax.Array, ...]:
            qkv = self.activation(recurrence.convolve(qkv, conv[:, 0].T.astype(jnp.float32)))
            q, k, v = jnp.split(qkv, [n * net.key_heads * net.key_dim for n in (1, 2)], axis=-1)
            q, k = (_unit(y.reshape(*x.shape[:2], net.key_heads, -1)) for y in (q, k))
            return q * net.key_dim**-0.5, k, v.reshape(*x.shape[:2], net.value_heads, -1)

        def gated(y: jax.Array, gate: jax.Array, norm: jax.Array) -> jax.Array:
            return rms_norm(y, norm, self.config.norm_eps).reshape(gate.shape) * jax.nn.silu(gate)

        if self._context and self._context.matmuls.is_training:  # They are cheap, and wide.
            heads, gated = jax.checkpoint(heads), jax.checkpoint(gated)
        b, a = jnp.split(self.linear("delta_rates", x), 2, axis=-1)
        steps = jax.nn.softplus(a + _along_last(dt_bias, a))
        log_decays = -jnp.exp(_along_last(a_log, a)) * steps
        queries, keys, values = heads(self.linear("delta_qkv", x), conv)
        with jax.named_scope("delta_rule"):
            y = recurrence.delta_rule(
                DeltaInputs(queries, keys, values, log_decays, jax.nn.sigmoid(b))
            )
        return self.linear("delta_out", gated(y, self.linear("delta_gate", x), norm))

    def _matrices(self, name: str) -> Matrices:
        scales = getattr(self, f"{name}_scales", None)
        return Matrices(getattr(self, name)[...], None if scales is None else scales[...])

    def _dropped(self, name: str, x: jax.Array) -> jax.Array:
        rate, key = (getattr(self, field, None) for field in ("dropout", "dropout_key"))
        if rate is None or key is None:
            return x
        kept = 1 - rate[...]
        own_key = jax.random.fold_in(key[...], zlib.crc32(name.encode()))
        return jnp.where(jax.random.bernoulli(own_key, kept, x.shape), x / kept, 0)


class ZeroCenteredLayer(Layer):
    """A layer whose norms multiply by one plus their weights."""

    @staticmethod
    def normalize(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
        return rms_norm(x, 1 + scale.astype(jnp.float32), eps)


def scores_times(attend: Attend, factor: float, head_dim: int) -> Attend:
    """Returns an `attend` that multiplies scores by `factor`, rather than by head_dim ** -0.5."""
    return lambda queries, new: attend(scaled(queries, factor * head_dim**0.5), new)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies by a constant. A factor of one adds nothing to the program."""
    return x if factor == 1 else x * factor


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * _along_last(scale, x)


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _along_last(vector: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(x.dtype), x.shape)
