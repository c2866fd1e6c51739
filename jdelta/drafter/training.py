"""Training the EAGLE drafter on the policy's own hidden states."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jdelta.drafter.buffer import Batch, Buffer
from jdelta.drafter.eagle import Eagle
from jdelta.models import attention
from jdelta.models.attention import KV
from jdelta.models.config import Config
from jdelta.models.decoder import Decoder, Params, linear

# A draft's later tokens are made from its own features, so a drafter that has only learnt the next
# token's distribution is seldom right twice in a row.
_FEATURE_WEIGHT = 30.0
_EMBEDDING_RATE = 4.0  # Times the others', because embeddings are far smaller than features.


def _hasten_embeddings(updates: Params, _: Params) -> Params:
    by_embedding, by_feature = jnp.split(updates["fc"], 2, axis=1)
    return {**updates, "fc": jnp.hstack([_EMBEDDING_RATE * by_embedding, by_feature])}


_OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.scale_by_adam(b1=0.9, b2=0.95),
    optax.stateless(_hasten_embeddings),
    optax.add_decayed_weights(0.1, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
)


class Metrics(NamedTuple):
    loss: jax.Array
    agreement: jax.Array  # How often the drafter's first choice is the policy's.


def predictions(eagle: Eagle, policy: Decoder, batch: Batch, steps: int) -> Iterator[jax.Array]:
    """The drafter's outputs when it is one token deep into a draft, then two, and so on.

    Deeper in, it reads its own outputs in place of the policy's features, as it will when drafting.
    """
    index = jnp.arange(batch.tokens.shape[1])
    back = (index[:, None] - index[None])[None]
    together = batch.segments[:, :, None] == batch.segments[:, None]
    embeddings, features = policy.embeddings(jnp.asarray(batch.tokens)), jnp.asarray(batch.features)
    entries: list[KV] = []

    def attend(queries: jax.Array, new: KV) -> jax.Array:
        depth = len(entries)  # The last `depth` entries are drafts, each from its own step.
        masks = [back >= depth, *(back == depth - step for step in range(1, depth + 1))]
        grown = jax.tree.map(lambda *parts: jnp.concatenate(parts, 2), *entries, new)
        return attention.attend(queries, grown, jnp.concatenate([m & together for m in masks], 2))

    for _ in range(steps):
        output, new = eagle(embeddings, features, jnp.asarray(batch.positions), attend)
        yield output
        entries.append(new)
        continues = batch.segments == jnp.roll(batch.segments, 1, axis=1).at[:, 0].set(-1)
        drafted = jnp.roll(jax.lax.stop_gradient(output), 1, axis=1)
        features = jnp.where(continues[:, :, None], drafted, batch.features)


def loss(eagle: Eagle, policy: Decoder, batch: Batch, steps: int) -> tuple[jax.Array, Metrics]:
    """Smooth L1 on the features, plus cross-entropy against the policy's distribution."""
    head = policy.head_weight[eagle.vocab].astype(jnp.float32)
    wanted = jax.nn.softmax(linear(jnp.asarray(batch.targets), head))
    weights = batch.weights / jnp.maximum(batch.weights.sum(), 1)
    total, agreements = jnp.zeros(()), []
    for output in predictions(eagle, policy, batch, steps):
        logits = linear(output, head)
        distance = optax.huber_loss(output, batch.targets).mean(-1)
        losses = optax.softmax_cross_entropy(logits, wanted) + _FEATURE_WEIGHT * distance
        total += (weights * losses).sum() / steps
        agreements.append(jnp.where(logits.argmax(-1) == wanted.argmax(-1), weights, 0).sum())
    return total, Metrics(total, agreements[0])


@functools.partial(jax.jit, static_argnames=("config", "steps"), donate_argnames="state")
def _update(
    eagle: Eagle, state: Any, config: Config, policy: Params, batch: Batch, rate: float, steps: int
) -> tuple[Eagle, Any, Metrics]:
    def objective(params: Params) -> tuple[jax.Array, Metrics]:
        return loss(
            dataclasses.replace(eagle, params=params), Decoder(config, policy), batch, steps
        )

    gradients, metrics = jax.grad(objective, has_aux=True)(eagle.params)
    updates, state = _OPTIMIZER.update(gradients, state, eagle.params)
    params = jax.tree.map(lambda x, update: x - rate * update, eagle.params, updates)
    return dataclasses.replace(eagle, params=params), state, metrics


class DrafterTrainer:
    """Holds an fp32 drafter and its optimiser. Each `update` is short, and complete."""

    def __init__(
        self, eagle: Eagle, *, rows: int = 2, length: int = 256, steps: int = 1, seed: int = 0
    ) -> None:
        self.restart_from(eagle)
        self.steps, self.tokens = steps, rows * length
        self._state = _OPTIMIZER.init(self.eagle.params)
        self._shape = rows, length
        self._rng = np.random.default_rng(seed)

    def restart_from(self, eagle: Eagle) -> None:
        """Takes other weights of the same shapes, and keeps the optimiser's state."""
        params = jax.tree.map(lambda x: x.astype(jnp.float32), eagle.params)
        self.eagle = dataclasses.replace(eagle, params=params)

    def update(self, buffer: Buffer, config: Config, policy: Params, rate: float) -> Metrics:
        batch = buffer.batch(self._rng, *self._shape)
        self.eagle, self._state, metrics = _update(
            self.eagle, self._state, config, policy, batch, rate, self.steps
        )
        return jax.device_get(metrics)
