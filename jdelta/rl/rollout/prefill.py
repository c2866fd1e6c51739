"""The program that fills pages from known tokens.

Sequences are cut into short segments, and any segments make a batch. Each layer stores the keys
and values of all before any attends, so a segment sees the earlier ones of its sequence in the same
batch. Thus prompts of any lengths share one or two compilations, with little padding.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdelta.drafter import ngram
from jdelta.models import attention
from jdelta.pallas.paged_reference import MOST_NEW
from jdelta.rl.rollout.cache import Pool
from jdelta.rl.rollout.programs import Pass, Setup, Weights, side_by_side

SEGMENT = MOST_NEW
BEFORE = ngram.CONTEXT - 1  # Tokens that go with a segment from before its start.


class Segments(NamedTuple):
    table: Any  # int32[segments, most pages]: of the sequence that each is from.
    starts: Any  # int32[segments]
    counts: Any  # int32[segments]: its real tokens.
    is_last: Any  # bool[segments]
    tokens: Any  # int32[segments, BEFORE + SEGMENT + 1]: with the one after.


@functools.partial(jax.jit, static_argnames="setup", donate_argnames="pool")
def prefill(
    setup: Setup, weights: Weights, pool: Pool, ngrams: jax.Array | None, segments: Segments
) -> tuple[Pool, jax.Array | None, jax.Array | None]:
    """Returns the pool, the n-grams, and any recorded states: [segments, SEGMENT, width]."""
    tokens = jnp.maximum(segments.tokens[:, BEFORE:], 0)
    visible = jnp.broadcast_to(attention.causal(SEGMENT), (len(tokens), SEGMENT, SEGMENT))
    now = Pass(setup, weights, pool, segments.table, segments.starts)
    states, _ = now.run(tokens[:, :-1], visible)
    now.tell_drafter(states, tokens[:, 1:], ends=jnp.where(segments.is_last, segments.counts, 0))
    if ngrams is not None:
        ngrams = ngram.learn(ngrams, segments.tokens, segments.counts)
    recorded = None
    if setup.recording:
        recorded = side_by_side(states, setup.recording.taps).astype(setup.geometry.dtype)
    return setup.geometry.constrain(now.pool), setup.replicated(ngrams), setup.replicated(recorded)
