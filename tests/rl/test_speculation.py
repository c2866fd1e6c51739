"""Speculation changes nothing that is sampled."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.stats

from jdelta.drafter import eagle, files
from jdelta.drafter.buffer import Buffer
from jdelta.drafter.training import DrafterTrainer
from jdelta.interop import hf
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl.rollout import steps
from jdelta.rl.rollout.speculation import CHAIN, LARGE_TREE, NGRAM, TREE
from jdelta.rl.rollout.steps import PLAIN
from tests.rl.samplers import MODEL, PROMPTS, Forced, ids, oracle_logprobs, tiny
from tests.sync.streams import publish

CHECKPOINT = Checkpoint(MODEL)


@pytest.fixture(scope="module")
def plain():
    return tiny()


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    files.save(eagle.initial(CHECKPOINT.config, np.arange(0, 96, 2)), CHECKPOINT.hf_config, folder)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, plain):
    folder, buffer = tmp_path_factory.mktemp("trained"), Buffer(1 << 16)
    for c in plain.generate(
        PROMPTS, n=16, max_new_tokens=50, seed=9, eos_token_ids=[], hidden_states=True
    ):
        buffer.add(c.prompt_ids, c.token_ids, c.hidden_states)
    trainer = DrafterTrainer(eagle.initial(CHECKPOINT.config, np.arange(96)), steps=2, length=128)
    params = jax.device_get(plain._policy.params)
    for _ in range(300):
        trainer.update(buffer, CHECKPOINT.config, params, 1e-2)
    files.save(trainer.eagle, CHECKPOINT.hf_config, folder)
    return folder


def speculating(drafter, *strategies, at=1 << 30, **options):
    sampler = tiny(drafter=drafter, **options)
    sampler._speculation.tuner = Forced(*strategies, at=at)
    return sampler


def tokens_per_step(completions):
    return sum(len(c.token_ids) for c in completions) / sum(c.steps for c in completions)


@pytest.mark.parametrize(
    "strategy", [NGRAM, CHAIN, TREE, LARGE_TREE], ids=["ngram", "chain", "tree", "large"]
)
@pytest.mark.parametrize("temperature", [0, 1])
def test_tokens_are_the_same_with_any_drafter_and_batch(plain, trained, strategy, temperature):
    options = {
        "n": 2,
        "max_new_tokens": 40,
        "seed": 3,
        "temperature": temperature,
        "hidden_states": True,
    }
    expected = plain.generate(PROMPTS, **options)
    for max_batch in (1, 8):
        found = speculating(trained, strategy, max_batch=max_batch).generate(PROMPTS, **options)
        assert ids(found) == ids(expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.finish_reason == theirs.finish_reason
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
            np.testing.assert_allclose(ours.hidden_states, theirs.hidden_states, atol=1e-4)
    assert tokens_per_step(found) > (1.3 if strategy != NGRAM else 1 - (temperature > 0))


def test_eos_or_the_limit_inside_an_accepted_draft(plain):
    sampler, options = speculating("ngram", NGRAM), {"seed": 0, "eos_token_ids": []}
    (whole,) = sampler.generate(PROMPTS[0], max_new_tokens=24, **options)  # The drafter learns it.
    for count in range(1, 10):
        (cut,) = sampler.generate(PROMPTS[0], max_new_tokens=count, **options)
        assert (cut.token_ids, len(cut.logprobs), cut.steps) == (
            whole.token_ids[:count],
            count,
            -(-count // 4),
        )
        eos = whole.token_ids[count]
        (stopped,) = sampler.generate(PROMPTS[0], seed=0, eos_token_ids=[eos])
        assert stopped.token_ids == whole.token_ids[: whole.token_ids.index(eos) + 1]
        assert stopped.finish_reason == "stop"


@pytest.mark.parametrize("total", [128, 129, 140])
def test_speculating_at_the_end_of_the_cache(plain, trained, total):
    options = {"max_new_tokens": total - 110, "seed": 0, "eos_token_ids": [], "hidden_states": True}
    prompt = list(range(4, 59)) * 2
    (found,), (expected,) = (
        s.generate(prompt, **options) for s in (speculating(trained, TREE), plain)
    )
    assert found.token_ids == expected.token_ids
    np.testing.assert_allclose(found.hidden_states, expected.hidden_states, atol=1e-4)


def test_switching_on_and_off_needs_no_second_prefill(plain, trained, monkeypatch):
    options = {"n": 2, "max_new_tokens": 40, "seed": 3, "hidden_states": True}
    expected, calls, prefill = plain.generate(PROMPTS, **options), [], steps.prefill
    monkeypatch.setattr(steps, "prefill", lambda *args: calls.append(1) or prefill(*args))
    sampler = speculating(trained, *[PLAIN] * 6, CHAIN, NGRAM, TREE, at=5)
    for _ in range(2):  # The second rollout takes the batch back above the threshold.
        assert ids(sampler.generate(PROMPTS, **options)) == ids(expected)
    assert len(calls) == 2 * sum(len(prompt) > 1 for prompt in PROMPTS)
    assert {CHAIN, TREE} < set(sampler._speculation.tuner.used)


def test_the_real_tuner_on_a_mesh_with_top_p(plain, trained):
    options = {"max_new_tokens": 30, "seed": 0, "top_p": 0.9, "eos_token_ids": []}
    found = tiny(drafter=trained, mesh=(1, 2)).generate(PROMPTS[0], **options)
    assert ids(found) == ids(plain.generate(PROMPTS[0], **options))
    assert found[0].steps < 30


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_samples_with_a_bad_drafter_pass_a_chi_square_test(untrained, dtype):
    sampler, prompt, count = (
        speculating(untrained, TREE, dtype=dtype, max_batch=256),
        [5, 6, 7],
        4096,
    )
    found = np.array(
        ids(
            sampler.generate(
                prompt, n=count, max_new_tokens=2, temperature=0.3, seed=0, eos_token_ids=[]
            )
        )
    )
    first = np.exp(oracle_logprobs(prompt, 0.3)[-1])
    joint = first[:, None] * np.exp(
        [oracle_logprobs([*prompt, token], 0.3)[-1] for token in range(96)]
    )
    seen, expected = (
        np.bincount(found[:, 0] * 96 + found[:, 1], minlength=96**2),
        count * joint.ravel(),
    )
    common = expected >= 5
    assert common.sum() > 50
    pooled = [np.append(x[common], x[~common].sum()) for x in (seen, expected)]
    assert scipy.stats.chisquare(*pooled).pvalue > 0.01


def test_the_drafter_survives_syncs_and_new_params(tmp_path, trained):
    """The stream's version 1 negates the embedding's first row, and so donates the embedding."""
    old = dict(hf.read(MODEL))
    embed = old["model.embed_tokens.weight"].copy()
    embed[0] = -embed[0]
    publish(
        tmp_path,
        [
            {n: np.float32(x) for n, x in t.items()}
            for t in (old, old | {"model.embed_tokens.weight": embed})
        ],
    )
    sampler, rates = speculating(trained, CHAIN, stream=tmp_path), []
    for move in (lambda: sampler.sync(0), sampler.sync, lambda: sampler.set_params(old)):
        move()
        found = sampler.generate(PROMPTS, n=2, max_new_tokens=40, seed=3, hidden_states=True)
        rates.append(tokens_per_step(found))
    assert min(rates) > 0.9 * rates[0] > 1.2


def test_a_drafter_that_gives_nans_does_no_harm(plain, untrained, tmp_path):
    drafter, config = files.load(untrained)
    broken = dataclasses.replace(drafter, params=jax.tree.map(lambda x: x * np.nan, drafter.params))
    files.save(broken, config, tmp_path)
    options = {"max_new_tokens": 20, "seed": 0, "hidden_states": True}
    assert ids(speculating(tmp_path, TREE).generate(PROMPTS[0], **options)) == ids(
        plain.generate(PROMPTS[0], **options)
    )
