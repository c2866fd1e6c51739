"""The decoder and its layers. Products run in the weights' dtype, and the rest in float32."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import tree_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jdelta.models import attention, sharding, spec
from jdelta.models.attention import KV
from jdelta.models.spec import ModelConfig, Params, Rotation, WeightSpec
from jdelta.pallas import products


class _PytreeTypes:
    """Stands in for `jax._src.tree_util._registry`, which Flax 0.12.12 imports and jax 0.12.2
    removed. Flax only asks whether a type is in it."""

    def __contains__(self, kind: type) -> bool:
        return jax.tree_util.is_tree_node(kind)


vars(tree_util).setdefault("_registry", _PytreeTypes())

from flax import nnx  # noqa: E402

Attend = Callable[[jax.Array, KV], jax.Array]  # From queries and the new keys and values.

# The most logits that one device holds at once.
LOGITS = 1 << 29
LOGITS_ON_CPU = 1 << 26


class Layer(nnx.Module):
    """Llama's decoder layer. A family subclasses it, and overrides what differs.

    Activations are float32. The layer's `config` and each of its `weights` are attributes.
    """

    def __init__(self, config: ModelConfig, params: Params) -> None:
        # The params may be all layers', stacked. They may also have `lora.layer_params`, and for
        # those a `dropout` rate and a `dropout_key`.
        self.config = config
        for name, value in params.items():
            setattr(self, name, nnx.Param(value))

    @classmethod
    def weights(cls, config: ModelConfig) -> dict[str, WeightSpec]:
        """Returns the layer's parameters by name.

        They are the matrices "qkv", "out", "gate_up" and "down", any `NAME_bias` of those, and
        "attention_norm", "mlp_norm" and perhaps "q_norm" and "k_norm". The trainer's weight decay
        leaves out names that end in "norm" or "bias".
        """
        return spec.llama_weights(config)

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
        qkv = self.linear("qkv", x)
        qkv = qkv.reshape(batch, tokens, config.num_kv_heads, config.group + 2, config.head_dim)
        q, k, v = jnp.split(qkv, [config.group, config.group + 1], axis=3)
        q = rotate(self.norm("q_norm", q), rotation)
        k = rotate(self.norm("k_norm", k), rotation)
        new = KV(*(y[:, :, :, 0].swapaxes(1, 2) for y in (k, v)))
        mixed = attend(q.transpose(0, 2, 3, 1, 4), new).transpose(0, 3, 1, 2, 4)
        return self.linear("out", mixed.reshape(batch, tokens, -1)), new

    def mlp(self, x: jax.Array) -> jax.Array:
        """Returns the gated MLP's output for a normalised `x`, [batch, tokens, hidden_size]."""
        pairs = self.linear("gate_up", x).reshape(*x.shape[:2], -1, 2)
        return self.linear("down", self.activation(pairs[..., 0]) * pairs[..., 1])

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
        y = linear(x, getattr(self, name)[...])
        if hasattr(self, f"{name}_a"):
            narrowed = linear(self._dropped(name, x), getattr(self, f"{name}_a")[...])
            y += linear(narrowed, getattr(self, f"{name}_b")[...])
        bias = getattr(self, f"{name}_bias", None)
        return y if bias is None else y + _along_last(bias[...], y)

    def _dropped(self, name: str, x: jax.Array) -> jax.Array:
        rate, key = (getattr(self, field, None) for field in ("dropout", "dropout_key"))
        if rate is None or key is None:
            return x
        kept = 1 - rate[...]
        own_key = jax.random.fold_in(key[...], zlib.crc32(name.encode()))
        return jnp.where(jax.random.bernoulli(own_key, kept, x.shape), x / kept, 0)


class Decoder(nnx.Module):
    """A decoder-only transformer around the given arrays, which it does not copy.

    Stacked layers run as a `scan`, which suits training. A list of layers is unrolled, which
    decodes faster.
    """

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.config = config
        self.embed = nnx.Param(params["embed"])
        self.norm = nnx.Param(params["norm"])
        self.head = None if config.tied else nnx.Param(params["head"])
        layers = params["layers"]
        layer = functools.partial(config.layer_class or Layer, config)
        stacked = isinstance(layers, Mapping)
        self.layers: Any = layer(layers) if stacked else nnx.List(map(layer, layers))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns logits, float32[batch, tokens, vocab], for sequences that start at position 0."""
        positions = jnp.arange(tokens.shape[1])[None]
        return self.logits(self.features(tokens, positions, attention.attend_causally))

    def features(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend, kept: Any = None
    ) -> jax.Array:
        """Returns the hidden states after the final norm, float32[batch, tokens, hidden_size].

        They include the `logit_scale`, so their product with `head_weight` is the logits.
        Going back, stacked layers compute again all but what `kept`, a checkpoint policy, saves.
        """
        if not isinstance(self.layers, Layer):
            return self.decode(tokens, positions, [attend] * self.config.num_layers)[0][-1]
        rotation = self.config.rope.at(positions, self.config.head_dim)

        def step(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
            return layer(x, rotation, attend)[0], None

        body = jax.checkpoint(step, prevent_cse=False, policy=kept)
        return self._final_norm(jax.lax.scan(body, self._inputs(tokens), self.layers)[0])

    def decode(
        self, tokens: jax.Array, positions: jax.Array, attends: Sequence[Attend]
    ) -> tuple[list[jax.Array], list[KV]]:
        """Runs unrolled layers, each of which attends in its own way, as with a cache.

        Returns:
            The hidden states: each layer's input, and last of all the features. And each layer's
            new keys and values.
        """
        rotation = self.config.rope.at(positions, self.config.head_dim)
        x = self._inputs(tokens)
        states, entries = [], []
        for layer, attend in zip(self.layers, attends, strict=True):
            states.append(x)
            x, new = layer(x, rotation, attend)
            entries.append(new)
        return [*states, self._final_norm(x)], entries

    def embeddings(self, tokens: jax.Array) -> jax.Array:
        """Looks tokens up in the table. The `embedding_scale` is not applied."""
        return self.embed[...][tokens].astype(jnp.float32)

    @property
    def head_weight(self) -> jax.Array:
        return (self.embed if self.head is None else self.head)[...]

    def logits(self, features: jax.Array) -> jax.Array:
        return linear(features, self.head_weight)

    def _inputs(self, tokens: jax.Array) -> jax.Array:
        return scaled(self.embeddings(tokens), self.config.embedding_scale)

    def _final_norm(self, x: jax.Array) -> jax.Array:
        x = (self.config.layer_class or Layer).normalize(x, self.norm[...], self.config.norm_eps)
        return scaled(x, self.config.logit_scale)


def score_rows(
    mesh: Mesh,
    head: jax.Array,
    features: jax.Array,
    targets: jax.Array,
    temperature: float | jax.Array,
    has_entropy_gradient: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns the targets' log-probabilities and the entropies, making logits a chunk at a time.

    Args:
        head: [vocab, hidden_size], in the dtype of the products.
        features: [rows, length, hidden_size], with one row for each device of the "fsdp" axis.
        targets: int[rows, length], as are the results, in float32.
    """

    def score_row(head: jax.Array, features: jax.Array, targets: jax.Array) -> Any:
        wide_head = head.astype(jnp.float32)  # So that its gradient is summed in float32.

        def score(part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            logits = linear(part[0], wide_head.astype(head.dtype)) / temperature
            log_total = jax.nn.logsumexp(logits, -1)
            # A sum over a mask fuses both ways, where a lookup's gradient is a whole new array.
            is_target = jax.lax.broadcasted_iota(jnp.int32, logits.shape, 2) == part[1][..., None]
            chosen = logits.sum(-1, where=is_target)
            logprobs = logits - log_total[..., None]
            entropy = -(jnp.exp(logprobs) * logprobs).sum(-1)
            if not has_entropy_gradient:
                entropy = jax.lax.stop_gradient(entropy)
            return chosen - log_total, entropy

        size = targets.shape[1]
        fewest = -(-size * len(head) // (LOGITS_ON_CPU if sharding.is_on_cpu(mesh) else LOGITS))
        count = next(n for n in range(min(fewest, size), size + 1) if size % n == 0)
        if count == 1:
            return score((features, targets))
        parts = features.reshape(count, 1, size // count, -1), targets.reshape(count, 1, -1)
        scores = jax.lax.map(jax.checkpoint(score, prevent_cse=False), parts)
        return jax.tree.map(lambda x: x.reshape(1, size), scores)

    # In its own row each device needs all of the head. So that is gathered once, and its gradient
    # is summed over devices once, outside the loop over the row.
    by_row = PartitionSpec("fsdp")
    return jax.shard_map(
        score_row,
        mesh=mesh,
        axis_names={"fsdp"},
        in_specs=(PartitionSpec(), by_row, by_row),
        out_specs=by_row,
        check_vma=False,
    )(head, jax.lax.with_sharding_constraint(features, NamedSharding(mesh, by_row)), targets)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies by a constant. A factor of one adds nothing to the program."""
    return x if factor == 1 else x * factor


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x @ weight.T`, in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    count, on_cpu = len(rows), jax.default_backend() == "cpu"
    product = _narrow_product if weight.dtype.itemsize < 4 else _product
    fewest = 1 if weight.dtype == jnp.float32 else 16
    if on_cpu and fewest <= count <= 64:
        # XLA's CPU backend repacks the right operand on every call, so make that the small one.
        y = jax.lax.optimization_barrier(product(weight, rows)).T
    elif on_cpu and count == 1 and jax.__version_info__ < (0, 12):
        # For a single row it first converts all the weights, which is ten times slower.
        y = product(jax.lax.optimization_barrier(jnp.concatenate([rows, rows])), weight)[:1]
    else:
        y = product(rows, weight)
    return y.reshape(*x.shape[:-1], -1)


def _product(x: jax.Array, y: jax.Array) -> jax.Array:
    return products.einsum("ai,bi->ab", x, y)


def _narrow_backward(inputs: Sequence[jax.Array], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    """Differentiates a product in its inputs' dtype. JAX would use the cotangent's, float32."""
    x, y = inputs
    cotangent = cotangent.astype(x.dtype)
    return jnp.einsum("ab,bi->ai", cotangent, y), jnp.einsum("ab,ai->bi", cotangent, x)


_narrow_product = jax.custom_vjp(_product)
_narrow_product.defvjp(lambda x, y: (_product(x, y), (x, y)), _narrow_backward)


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * _along_last(scale, x)


def _along_last(vector: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(x.dtype), x.shape)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
