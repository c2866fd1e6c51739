import jax
import numpy as np

from jdelta.drafter import eagle, training
from jdelta.drafter.buffer import Buffer
from jdelta.drafter.ngram import Ngrams
from jdelta.models.attention import KV
from tests.rl.samplers import decoder


def filled(rng, lengths, capacity=1000):
    """In rollout r, token t is 10 r + t and feature t starts with that number."""
    buffer = Buffer(capacity)
    for r, length in enumerate(lengths):
        tokens, features = 10 * r + np.arange(length), rng.normal(size=(length - 1, 32))
        features[:, 0] = tokens[:-1]
        buffer.add(tokens[:3], tokens[3:], np.float32(features))
    return buffer


def test_a_feature_is_paired_with_the_next_token(rng):
    batch = filled(rng, [9, 6, 8]).batch(rng, rows=2, length=20)
    np.testing.assert_array_equal(batch.tokens, batch.features[..., 0] + 1)
    np.testing.assert_array_equal(batch.tokens, batch.targets[..., 0])
    np.testing.assert_array_equal(batch.positions, batch.features[..., 0] % 10)
    np.testing.assert_array_equal(batch.weights, batch.positions > 0)


def test_the_buffer_drops_only_the_oldest(rng):
    buffer = filled(rng, [9, 6, 8], capacity=15)
    assert buffer.size == 14
    assert buffer.commonest(14, 96).tolist() == [*range(10, 16), *range(20, 28)]


def test_packed_training_sees_what_drafting_will(rng):
    """So nothing crosses from one packed rollout to the next, at any depth."""
    policy = decoder()
    drafter = eagle.initial(policy.config, np.arange(96))
    drafter = jax.tree.map(lambda x: x * 5 if x.ndim == 2 else x, drafter)
    batch = filled(rng, [9]).batch(rng, rows=1, length=14)
    first, second = jax.jit(lambda: list(training.predictions(drafter, policy, batch, steps=2)))()

    def drafting(features):
        empty = KV(*np.zeros((2, 1, 2, 1, 16), np.float32))
        return eagle.read(drafter, policy, empty, np.int32([0]), batch.tokens[:, 7:], features)[0]

    features = batch.features[:, 7:].copy()
    alone = jax.jit(drafting)(features)
    np.testing.assert_allclose(first[:, 7:], alone, atol=1e-4)
    features[:, -1] = alone[:, -2]
    np.testing.assert_allclose(second[:, -1], jax.jit(drafting)(features)[:, -1], atol=1e-4)


def test_ngrams_prefer_the_longest_context_and_stay_bounded():
    ngrams = Ngrams(capacity=64)
    ngrams.learn([1, 2, 3, 4, 5, 6], 0)
    ngrams.learn([9, 2, 3, 7], 0)
    assert ngrams.propose([1, 2, 3], 2) == [4, 5]
    assert ngrams.propose([8, 2, 3], 2) == [7]
    assert ngrams.propose([8, 8], 2) == []
    ngrams.learn(range(100, 200), 0)
    assert (ngrams.propose([1, 2, 3], 2), ngrams.propose([196, 197], 3)) == ([], [198, 199])
