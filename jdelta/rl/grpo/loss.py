"""The policy-gradient loss, with each prompt run once for its whole group."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdelta.models import attention
from jdelta.models.attention import KV
from jdelta.models.decoder import Decoder
from jdelta.rl.rollout.cache import bucket
from jdelta.rl.rollout.sampler import Completion


class Batch(NamedTuple):
    """A prompt's last token is read with each completion, since it predicts their first."""

    prompts: np.ndarray  # int32[groups, prompt length]: all but the last token.
    prompt_lengths: np.ndarray  # int32[groups]
    tokens: np.ndarray  # int32[groups, size, 1 + length]: that token, and the completion.
    mask: np.ndarray  # bool[groups, size, length]: by length, since padding may equal EOS.
    advantages: np.ndarray  # float32[groups, size]


def collate(completions: Sequence[Completion], advantages: np.ndarray) -> Batch:
    groups, size = advantages.shape
    lengths = np.array([len(c.token_ids) for c in completions]).reshape(groups, size, 1)
    prompt_lengths = np.array([len(c.prompt_ids) - 1 for c in completions[::size]], np.int32)
    prompts = np.zeros((groups, bucket(int(prompt_lengths.max()), 16)), np.int32)
    length = bucket(int(lengths.max()), 16)
    tokens = np.zeros((groups, size, 1 + length), np.int32)
    for i, completion in enumerate(completions):
        *start, last = completion.prompt_ids
        prompts[i // size, : len(start)] = start
        tokens[i // size, i % size, : 1 + len(completion.token_ids)] = last, *completion.token_ids
    return Batch(prompts, prompt_lengths, tokens, np.arange(length) < lengths, advantages)


def logprobs(model: Decoder, batch: Batch, temperature: float) -> jax.Array:
    """Of each completion's tokens: float32[groups, size, length]."""
    (groups, size, length), shared = batch.mask.shape, batch.prompts.shape[1]

    def apart(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Splits the token axis, which is second to last, into the prompt and [size, length]."""
        return x[..., :shared, :], x[..., shared:, :].reshape(*x.shape[:-2], size, length, -1)

    def attend(queries: jax.Array, new: KV) -> jax.Array:
        (first_q, rest_q), (first_k, rest_k), (first_v, rest_v) = map(apart, (queries, *new))
        prefix = KV(first_k, first_v)

        def one(q: jax.Array, own: KV) -> jax.Array:
            lengths = jnp.asarray(batch.prompt_lengths)
            return attention.attend(q, own, attention.causal(length), prefix, lengths)

        first = attention.attend(first_q, prefix, attention.causal(shared))
        rest = jax.vmap(one, -3, -3)(rest_q, KV(rest_k, rest_v))
        return jnp.concatenate([first, rest.reshape(*first.shape[:-2], size * length, -1)], -2)

    tokens = jnp.concatenate([batch.prompts, batch.tokens[..., :-1].reshape(groups, -1)], 1)
    later = batch.prompt_lengths[:, None] + jnp.tile(jnp.arange(length), size)[None]
    positions = jnp.concatenate([jnp.broadcast_to(jnp.arange(shared), (groups, shared)), later], 1)
    logits = model.logits(apart(model.features(tokens, positions, attend))[1]) / temperature
    chosen = jnp.take_along_axis(logits, batch.tokens[..., 1:, None], -1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, -1)


def loss(model: Decoder, batch: Batch, temperature: float) -> jax.Array:
    """TRL's `dapo` loss for one update on fresh rollouts, where no ratio is ever clipped."""
    current = logprobs(model, batch, temperature)
    ratio = jnp.exp(current - jax.lax.stop_gradient(current))
    terms = jnp.where(batch.mask, ratio * batch.advantages[..., None], 0)
    return -terms.sum() / jnp.maximum(batch.mask.sum(dtype=jnp.float32), 1)
