"""The EAGLE drafter: one decoder layer that guesses tokens from the policy's hidden states.

Its entry at position t is made from a feature for t and the embedding of token t + 1. Its output
gives token t + 2, and stands in for the feature at t + 1. The first feature of a draft is the
policy's. `design.py` says how the two generations differ.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jdelta.drafter.design import Design
from jdelta.models import layout
from jdelta.models.attention import KV
from jdelta.models.config import Config
from jdelta.models.decoder import Attend, Decoder, Layer, Params, linear, rms_norm

WINDOW = 2048  # How far back it attends. It is trained on no longer stretches.
_SPREAD = 0.02  # Of an untrained drafter's matrices.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eagle:
    """Only the drafter's own arrays. The embeddings are always the live policy's."""

    params: Params  # The design's outer fields, and its layer's under "layer".
    vocab: Any  # int32: the ids that it can draft.
    design: Design = dataclasses.field(metadata={"static": True})

    def fuse(self, states: jax.Array) -> jax.Array:
        """Features, float32[..., width], from the policy's tapped states side by side."""
        states = states.astype(jnp.float32)
        if not self.design.is_third:
            return states
        if self.design.norm_before_fc:
            states = self._norm("input_norm", states)
        if self.design.fc_norm:
            width = self.design.config.width
            apart = states.reshape(*states.shape[:-1], -1, width)
            scales = self.params["fc_norm"].reshape(-1, width)
            states = rms_norm(apart, scales, self.design.config.norm_eps).reshape(states.shape)
        return linear(states, self.params["fc"])

    def __call__(
        self, embeddings: jax.Array, features: jax.Array, positions: jax.Array, attend: Attend
    ) -> tuple[jax.Array, KV]:
        """Outputs for [batch, tokens, width] inputs, and the entries' keys and values."""
        design, config = self.design, self.design.config
        layer = Layer(config, self.params["layer"])
        rotation = config.rope.at(positions, config.head_width)
        if not design.is_third:
            x = linear(jnp.concatenate([embeddings, features], -1), self.params["fc"])
            if "fc_bias" in self.params:
                x += self.params["fc_bias"].astype(jnp.float32)[None, None]
            return layer(x, rotation, attend)
        normalised = self._norm("feature_norm", features)
        source = jnp.concatenate([self._norm("embedding_norm", embeddings), normalised], -1)
        residual = normalised if design.norm_before_residual else features
        output, new = layer(residual, rotation, attend, source)
        return self._norm("norm", output) if design.norm_output else output, new

    def head(self, policy: Decoder) -> jax.Array:
        """A row for each id of `vocab`. The first EAGLE borrows the live policy's."""
        return self.params["head"] if self.design.is_third else policy.head_weight[self.vocab]

    def logits(self, outputs: jax.Array, head: jax.Array) -> jax.Array:
        is_raw = self.design.is_third and not self.design.norm_output
        return linear(self._norm("norm", outputs) if is_raw else outputs, head)

    def placed(self, mesh: Mesh, dtype: DTypeLike) -> "Eagle":
        """A copy on `mesh`, whose layer is cut as the policy's are."""

        def place(x: Any, axes: tuple[str | None, ...] = ()) -> jax.Array:
            sharding = layout.sharding(self.design.config, mesh, axes, x.ndim)
            return jax.device_put(x, sharding, may_alias=False)

        params = {k: place(x.astype(dtype)) for k, x in self.params.items() if k != "layer"}
        layer = {
            name: place(self.params["layer"][name].astype(dtype), field.axes)
            for name, field in self.design.layer_fields().items()
        }
        return Eagle(params | {"layer": layer}, place(self.vocab), self.design)

    def _norm(self, name: str, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.params[name], self.design.config.norm_eps)


def default_vocab(policy: Config) -> int:
    """How many tokens to draft from. With all of them, the head would cost more than the layer."""
    return min(max(policy.vocab // 12, 256), policy.vocab)


def initial(design: Design, vocab: np.ndarray, policy: Params, seed: int = 0) -> Eagle:
    """An untrained drafter. It starts from what it can of `policy`, and so learns much sooner.

    Of the policy's params it reads the last layer, and for EAGLE-3 the final norm and the head.
    """
    rng = np.random.default_rng(seed)
    width = design.config.width

    def make(name: str, field: layout.Field, like: Any = None) -> np.ndarray:
        if like is not None and like.shape == field.shape and not name.endswith("bias"):
            copy = np.array(like, np.float32)
            return copy * _SPREAD / (copy.std() or 1) if field.columns else copy
        if not field.columns:
            return np.full(field.shape, name.endswith("norm"), np.float32)
        return _SPREAD * rng.standard_normal(field.shape, np.float32)

    last = policy["layers"][-1]
    layer = {name: make(name, f, last.get(name)) for name, f in design.layer_fields().items()}
    params = {name: make(name, field) for name, field in design.outer_fields().items()}
    if design.is_third:
        params["norm"] = np.array(policy["norm"], np.float32)
        params["head"] = _head_rows(policy, vocab)
    else:  # Embeddings are some twenty times smaller than features, and both should count at once.
        params["fc"][:, :width] *= 10
        params["fc"][:, width:] = 0.3 * np.eye(width)
    return Eagle(params | {"layer": layer}, np.asarray(vocab, np.int32), design)


def with_vocab(eagle: Eagle, vocab: np.ndarray, policy: Params) -> Eagle:
    """It drafts as many other ids. EAGLE-3 takes the policy's head for those that are new to it."""
    params = dict(eagle.params)
    if eagle.design.is_third:
        head = _head_rows(policy, vocab)
        _, new, old = np.intersect1d(vocab, np.asarray(eagle.vocab), return_indices=True)
        head[new] = np.asarray(params["head"])[old]
        params["head"] = head
    return Eagle(params, vocab, eagle.design)


def _head_rows(policy: Params, vocab: np.ndarray) -> np.ndarray:
    return np.array(policy.get("head", policy["embed"])[vocab], np.float32)
