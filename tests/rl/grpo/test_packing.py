"""Micro-batches: all that is put in comes out, in few shapes, in memory linear in the length."""

import dataclasses

import jax
import numpy as np
import pytest

from benchmarks.job import loaded_learner, long_tail
from jdelta.models import sharding
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig
from jdelta.rl.grpo.packing import BatchShapes, pack
from jdelta.rl.rollout.episodes import Episode
from tests.engine.samplers import MODEL

SOURCES = {
    "targets": "tokens",
    "sampler_logprobs": "logprobs",
    "old_logprobs": "old_logprobs",
    "advantages": "advantage",
}


def group(rng, prompt, lengths):
    prompt = tuple(rng.integers(96, size=prompt).tolist())
    episodes = []
    for n in lengths:
        sampled, old, advantages = np.float32(-rng.random((3, n)))
        tokens = rng.integers(96, size=n).tolist()
        for_loss = {"advantage": advantages, "weight": 1 / n, "old_logprobs": old}
        episodes.append(Episode({}, prompt, tokens, sampled.tolist(), [0] * n, **for_loss))
    return episodes


@pytest.mark.parametrize("rows", [1, 3])
def test_each_token_sees_its_own_sequence_and_nothing_else(rng, rows):
    groups = [group(rng, prompt, rng.integers(1, 200, 6)) for prompt in (1, 40, 90, 700)]
    episodes = [episode for some in groups for episode in some]
    batches, places = pack(episodes, BatchShapes(sharding.make_mesh(rows), (128, 256, 512)))
    assert sum(np.count_nonzero(x.weights) for x in batches) == sum(len(x.tokens) for x in episodes)
    for episode, (number, row, span) in zip(episodes, places, strict=True):
        found = jax.tree.map(lambda x, row=row: x[row], batches[number])
        is_seen = (np.arange(len(found.ends)) < span.stop) & (found.ends >= span.stop)
        assert found.tokens[is_seen].tolist() == [*episode.prompt, *episode.tokens[:-1]]
        assert found.positions[is_seen].tolist() == list(range(is_seen.sum()))
        for name, expected in SOURCES.items():
            np.testing.assert_array_equal(getattr(found, name)[span], getattr(episode, expected))


def test_a_group_that_fits_reads_its_prompt_once(rng):
    (batch,), _ = pack(group(rng, 100, [7] * 4), BatchShapes(sharding.make_mesh(), (128, 256)))
    assert batch.tokens.shape == (1, 128)


@pytest.mark.slow
def test_25_steps_of_long_tailed_lengths_compile_the_gradient_4_times(rng):
    args = GRPOConfig(max_completion_length=1024, dtype="float32")
    shapes = BatchShapes.of(args, sharding.make_mesh(), 60, HFCheckpoint(MODEL).config)
    learner = loaded_learner(HFCheckpoint(MODEL), args, shapes, [])
    used = held = 0
    for step, lengths in enumerate(np.reshape(long_tail(200, 100, 1024), (25, 8))):
        learner.load_batches(pack(group(rng, rng.integers(10, 61), lengths), shapes)[0])
        learner.differentiate(step)
        learner.apply(1e-3)
        used += lengths.sum()
        held += sum(batch.tokens.size for batch in learner._batches)
    assert 1 < learner.programs.gradient._cache_size() <= 4
    assert held < 1.3 * used


@pytest.mark.slow
def test_memory_is_linear_in_the_length(rng):
    def scratch(tokens):
        args = GRPOConfig(max_completion_length=tokens, dtype="float32")
        config = dataclasses.replace(HFCheckpoint(MODEL).config, max_position_embeddings=10**6)
        shapes = BatchShapes.of(args, sharding.make_mesh(), 50, config)
        learner = loaded_learner(HFCheckpoint(MODEL), args, shapes, group(rng, 50, [tokens]))
        arguments = learner.state.params, None, *learner._batches, jax.random.key(0)
        compiled = learner.programs.gradient.lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = scratch(10_000), scratch(80_000)
    assert short < 1 << 28
    assert long < 10 * short
