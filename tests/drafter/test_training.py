import dataclasses

import jax
import numpy as np
import pytest

from jdelta.drafter import eagle, training
from jdelta.drafter.ngrams import CONTEXT, Ngrams
from jdelta.drafter.proposers import Proposer, TreeShape
from jdelta.drafter.training import RecordedSequence, ReplayBuffer
from jdelta.models import sampling
from tests.drafter.drafters import THIRD_VARIANTS, Oracle, random_drafter, stored
from tests.engine.samplers import decoder


def filled(rng, lengths, capacity=1000, width=32):
    """In rollout r, token t is 10 r + t and the last state at t starts with that number."""
    buffer = ReplayBuffer(capacity)
    for r, length in enumerate(lengths):
        tokens, states = 10 * r + np.arange(length), rng.normal(size=(length - 1, width))
        states[:, -32] = tokens[:-1]
        buffer.add(RecordedSequence(tokens, np.float32(states), 3))
    return buffer


def test_a_feature_is_paired_with_the_next_token(rng):
    batch = filled(rng, [9, 6, 8]).batch(rng, rows=2, length=20, hidden_size=32)
    np.testing.assert_array_equal(batch.tokens, batch.states[..., 0] + 1)
    np.testing.assert_array_equal(batch.tokens, batch.targets[..., 0])
    np.testing.assert_array_equal(batch.positions, batch.states[..., 0] % 10)
    np.testing.assert_array_equal(batch.weights, batch.positions > 0)


def test_the_buffer_drops_only_the_oldest(rng):
    buffer = filled(rng, [9, 6, 8], capacity=15)
    assert buffer.size == 14
    assert buffer.commonest(14, 96).tolist() == [*range(10, 16), *range(20, 28)]


@pytest.mark.parametrize("variant", [None, *THIRD_VARIANTS], ids=str)
def test_unrolled_training_sees_what_drafting_will(rng, tmp_path, variant):
    """So nothing crosses from one packed rollout to the next, at any depth."""
    policy, drafter = decoder(), random_drafter(variant)
    width = 32 * len(drafter.config.training_taps(policy.config))
    batch = filled(rng, [9], width=width).batch(rng, rows=1, length=14, hidden_size=32)

    @jax.jit
    def logits():
        outputs = training.predictions(drafter, policy, batch, steps=3)
        return [drafter.logits(output, drafter.head(policy))[0, -1] for output in outputs]

    oracle = Oracle(*stored(drafter, tmp_path))
    for depth, found in enumerate(logits()):
        states = batch.states[0, 7 : 14 - depth, : 96 if variant is not None else 32]
        np.testing.assert_allclose(found, oracle.logits(states, batch.tokens[0, 7:]), atol=2e-3)


def test_a_new_vocabulary_keeps_what_the_head_has_learnt():
    drafter = random_drafter({})
    drafter = dataclasses.replace(drafter, vocab=np.arange(48))
    head = np.float32(np.arange(96 * 32).reshape(96, 32))
    changed = eagle.with_vocab(drafter, np.arange(40, 88), {"embed": -head, "head": head})
    np.testing.assert_array_equal(changed.params["head"][:8], drafter.params["head"][40:])
    np.testing.assert_array_equal(changed.params["head"][8:], head[48:88])


def test_ngrams_prefer_their_own_prompts_and_the_longest_context():
    table = jax.numpy.zeros((4096, 2), "uint32")
    for prompt, tokens in [(1, [1, 2, 3, 4, 5, 6, 7]), (1, [9, 3, 4, 8]), (2, [2, 3, 4, 9])]:
        ngrams = Ngrams(table, np.array([prompt]))
        table = ngrams.learn(np.array([[-1] * CONTEXT + tokens]), np.array([len(tokens)]))
    recent = np.array(
        [[-1, -1, -1, 1, 2, 3, 4], [0, 0, 0, 0, 0, 3, 4], [0, 0, 0, 0, 4, 5, 6], [0] * 7]
    )
    greedy = sampling.stack([sampling.settings(0, None, 1, 96)] * 4)

    @jax.jit
    def draft(table):
        ngrams = Ngrams(table, np.array([1, 1, 3, 1]))
        proposer = Proposer(ngrams, np.zeros((4, 2), "uint32"), greedy, np.zeros(4, "int32"))
        return proposer.grow(jax.numpy.asarray(recent), None, TreeShape(2, 1, 3)).tokens

    assert draft(table).tolist() == [[4, 5, 6], [4, 8, -1], [6, 7, -1], [0, -1, -1]]
