"""The EAGLE drafter: one decoder layer that predicts the policy's next hidden state.

Its entry at position t is made from the policy's feature at t and the embedding of token t + 1.
Its output stands in for the feature at t + 1, which the policy's own head turns into token t + 2.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.drafter.tree import Tree, take
from jdelta.models import attention, layout, sampling
from jdelta.models.attention import KV
from jdelta.models.config import Config
from jdelta.models.decoder import Attend, Decoder, Layer, Params, linear
from jdelta.models.sampling import Sampling

# The drafter's noisy scores say less about which token wins than the policy's would, but far more
# than its probabilities do. This sharpness turns them into chances, for ranking a tree's nodes.
_SHARPNESS = 1.2


class Shape(NamedTuple):
    """Of a draft: `width` nodes grow at each of `depth` levels, and the best `nodes` are kept."""

    depth: int
    width: int
    nodes: int  # With the root.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Eagle:
    """Only the drafter's own arrays. The embedding and the head are always the live policy's."""

    params: Params  # "fc", "layer", and perhaps "fc_bias".
    vocab: jax.Array  # The ids that it can draft.
    config: Config = dataclasses.field(metadata={"static": True})

    def __call__(
        self, embeddings: jax.Array, features: jax.Array, positions: jax.Array, attend: Attend
    ) -> tuple[jax.Array, KV]:
        x = linear(
            jnp.concatenate([embeddings, features.astype(jnp.float32)], -1), self.params["fc"]
        )
        if "fc_bias" in self.params:
            x += self.params["fc_bias"].astype(jnp.float32)[None, None]
        rotation = self.config.rope.at(positions, self.config.head_width)
        return Layer(self.config, self.params["layer"])(x, rotation, attend)


def config_for(policy: Config) -> Config:
    """Without Qwen3's head norms, which no serving engine's EAGLE layer has."""
    return dataclasses.replace(policy, layers=1, qk_norm=False)


def default_vocab(policy: Config) -> int:
    """How many tokens to draft from. With all of them, the head would cost more than the layer."""
    return min(max(policy.vocab // 12, 256), policy.vocab)


def fields(config: Config) -> dict[str, layout.Field]:
    return {k: field for k, field in layout.layer_fields(config).items() if k != "attention_norm"}


def initial(policy: Config, vocab: np.ndarray, seed: int = 0) -> Eagle:
    config, rng = config_for(policy), np.random.default_rng(seed)

    def make(name: str, shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return jnp.full(shape, name.endswith("norm"), jnp.float32)
        return jnp.asarray(rng.normal(0, 0.02, shape), jnp.float32)

    layer = {name: make(name, field.shape) for name, field in fields(config).items()}
    # Embeddings are some twenty times smaller than features, and both should count from the start.
    fc = jnp.hstack([gain * make("fc", (config.width, config.width)) for gain in (10, 0.5)])
    return Eagle({"fc": fc, "layer": layer}, jnp.asarray(vocab, jnp.int32), config)


def read(
    eagle: Eagle,
    policy: Decoder,
    cache: KV,
    start: jax.Array,
    tokens: jax.Array,
    features: jax.Array,
) -> tuple[jax.Array, KV]:
    """Outputs and entries for positions from `start` on. `tokens` begins at `start + 1`."""
    count = tokens.shape[1]
    positions = start[:, None] + jnp.arange(count)[None]
    attend = functools.partial(
        attention.attend, visible=attention.causal(count), prefix=cache, lengths=start
    )
    return eagle(policy.embeddings(tokens), take(features, positions), positions, attend)


def draft(
    eagle: Eagle,
    policy: Decoder,
    cache: KV,
    lengths: jax.Array,  # int[batch]: the root's position, and the entries in `cache`
    root: jax.Array,  # int[batch, 1]
    feature: jax.Array,  # float32[batch, 1, width]: the drafter's output for the root
    keys: jax.Array,
    how: Sampling,
    shape: Shape,
) -> Tree:
    """Grows a tree, ranking candidates with the very noise that the policy will sample with."""
    batch, width, head = len(root), shape.width, policy.head_weight[eagle.vocab]
    tokens, scores, parents = [root], [jnp.zeros((batch, 1))], [jnp.zeros_like(root)]
    frontier, score = parents[0], scores[0]  # Indices into all candidates so far, and their scores.
    visible = jnp.zeros((batch, 1, 0), bool)
    entries: list[KV] = []

    def attend(queries: jax.Array, new: KV) -> jax.Array:
        grown = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), *entries, new)
        return attention.attend(queries, grown, visible, cache, lengths)

    for level in range(shape.depth):
        positions = lengths[:, None] + level
        noise = sampling.gumbel(keys, positions + 1, eagle.vocab)
        noisy = linear(feature, head) / how.temperature + how.noise * noise
        top, index = jax.lax.top_k(jax.nn.log_softmax(_SHARPNESS * noisy), width)
        first = sum(x.shape[1] for x in tokens)
        tokens.append(eagle.vocab[index].reshape(batch, -1))
        scores.append((score[:, :, None] + top).reshape(batch, -1))
        parents.append(frontier.repeat(width, axis=1))
        if level + 1 < shape.depth:
            score, best = jax.lax.top_k(scores[-1], width)
            itself = jnp.broadcast_to(jnp.eye(width, dtype=bool), (batch, width, width))
            frontier = first + best
            visible = jnp.concatenate([take(visible, best // width), itself], 2)
            embeddings = policy.embeddings(take(tokens[-1], best))
            feature, new = eagle(embeddings, take(feature, best // width), positions, attend)
            entries.append(new)

    # No child outscores its parent, and ties go to the earlier, so what is kept is a tree.
    ranked = jnp.nan_to_num(jnp.concatenate(scores, 1), nan=-jnp.inf)
    kept = jax.lax.top_k(jnp.where(ranked < 0, ranked, 0), shape.nodes)[1]
    parent = take(jnp.concatenate(parents, 1), kept)
    return Tree(
        take(jnp.concatenate(tokens, 1), kept), (parent[:, :, None] == kept[:, None]).argmax(-1)
    )
