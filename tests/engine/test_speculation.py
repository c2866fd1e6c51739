"""Speculation changes nothing that is sampled."""

import dataclasses
import threading
import time

import jax
import numpy as np
import pytest
import scipy.stats

from jdelta.drafter import files
from jdelta.drafter.eagle import EagleConfig
from jdelta.drafter.proposers import Proposer
from jdelta.engine import runner
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording
from jdelta.engine.speculation import Speculator
from jdelta.engine.step_costs import StepCosts
from jdelta.engine.strategies import CHAIN, NGRAM, PLAIN, SHARED_CHAIN, TREE
from jdelta.engine.switch import SpeculationPolicy
from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.models.huggingface import HFCheckpoint
from tests.drafter.drafters import Oracle, new_drafter, random_drafter, stored, taught
from tests.engine.samplers import (
    MODEL,
    PROMPTS,
    Forced,
    ids,
    oracle_logprobs,
    released_tokens,
    requests,
    spy,
    tiny,
)
from tests.sync.streams import publish

pytestmark = pytest.mark.usefixtures("one_batch_size")
slow = pytest.mark.slow
CHECKPOINT = HFCheckpoint(MODEL)


@pytest.fixture(scope="module")
def plain():
    return tiny()


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    files.save(
        new_drafter(CHECKPOINT, EagleConfig.eagle1(CHECKPOINT.config)), CHECKPOINT.hf_config, folder
    )
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, eagle1):
    folder = tmp_path_factory.mktemp("trained")
    files.save(eagle1, CHECKPOINT.hf_config, folder)
    return folder


def speculating(drafter, *strategies, at=1 << 30, **options):
    sampler = tiny(drafter=drafter, **options)
    sampler._speculator.strategy_policy = Forced(*strategies, at=at)
    return sampler


def tokens_per_step(completions):
    return sum(len(c.token_ids) for c in completions) / sum(c.steps for c in completions)


@pytest.mark.parametrize(
    "strategy",
    [pytest.param(NGRAM, marks=slow), SHARED_CHAIN, TREE],
    ids=["ngram", "shared chain", "tree"],
)
def test_tokens_are_the_same_with_any_drafter(plain, trained, strategy):
    sampler = speculating(trained, strategy)
    for temperature in (1, 0):
        options = {"n": 2, "max_new_tokens": 40, "seed": 3, "temperature": temperature}
        expected, found = (
            s.generate(PROMPTS, hidden_states=True, **options) for s in (plain, sampler)
        )
        assert ids(found) == ids(expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.finish_reason == theirs.finish_reason
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)
            np.testing.assert_allclose(ours.hidden_states, theirs.hidden_states, atol=1e-4)
        assert tokens_per_step(found) > (1.3 if strategy != NGRAM else 1 - temperature)


@slow
def test_eagle3_learns_and_speculates_in_a_pool_that_is_too_small(monkeypatch):
    monkeypatch.undo()  # Its batch shrinks.
    policy = Policy(CHECKPOINT, "float32", mesh=(1, 2))
    speculator = Speculator(policy, taught(EagleConfig.eagle3(policy.config, 96)))
    speculator.strategy_policy = Forced(TREE)
    engine, wanted = Engine(policy, speculator, 2, cache_gb=9e-5, page_size=7), requests()
    engine.lag = 1
    engine.run(wanted)
    assert [request.completion for request in wanted] == released_tokens()[0][1]
    assert sum(len(r.completion) for r in wanted) > 1.3 * sum(r.steps for r in wanted)


@pytest.mark.parametrize("variant", [None, {}], ids=["eagle", "eagle3"])
@slow
def test_drafts_are_those_of_the_plain_network(tmp_path, monkeypatch, variant):
    """For a group's second row, after a prefill and after steps, plain or not, across pages."""
    trees, grow = [], Proposer.grow

    def noting(self, *args):
        tree = grow(self, *args)
        if args[-1] == CHAIN.shape:
            jax.debug.callback(lambda *x: trees.append(x), self.lengths, tree.tokens)
        return tree

    monkeypatch.setattr(Proposer, "grow", noting)
    monkeypatch.setattr("jdelta.drafter.proposers.EVIDENCE", np.zeros(5, np.float32))
    monkeypatch.setattr("jdelta.drafter.proposers._UNRATED", -np.inf)
    policy, drafter = Policy(CHECKPOINT, "float32"), random_drafter(variant)
    speculator = Speculator(policy, drafter)
    speculator.strategy_policy = Forced(CHAIN, PLAIN)
    engine, wanted = Engine(policy, speculator, page_size=11), requests(temperature=0)[6:]
    engine.recording = Recording(drafter.config.taps(policy.config), rows=2)
    for request in wanted:
        request.recorded = request.limit = 45
    engine.run(wanted)
    oracle, tokens = Oracle(*stored(drafter, tmp_path)), wanted[1].tokens()
    assert len(trees) > 8
    for lengths, drafts in trees:
        states, known = wanted[1].states()[: lengths[1]], tokens[1 : lengths[1] + 1]
        for _ in range(3):
            known.append(drafter.vocab[oracle.logits(states, known).argmax()])
        assert drafts[1].tolist() == known[-4:]


def test_eos_or_the_limit_inside_an_accepted_draft(plain, monkeypatch):
    monkeypatch.undo()  # A launch takes several steps.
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
@slow
def test_speculating_at_the_end_of_a_page(plain, trained, monkeypatch, total):
    monkeypatch.undo()  # A launch takes several steps.
    options = {"max_new_tokens": total - 110, "seed": 0, "eos_token_ids": [], "hidden_states": True}
    prompt = list(range(4, 59)) * 2
    (found,), (expected,) = (
        s.generate(prompt, **options) for s in (speculating(trained, TREE), plain)
    )
    assert found.token_ids == expected.token_ids
    np.testing.assert_allclose(found.hidden_states, expected.hidden_states, atol=1e-4)


def test_switching_on_and_off_needs_no_second_prefill(plain, trained, monkeypatch):
    options = {"max_new_tokens": 60, "seed": 3, "hidden_states": True, "eos_token_ids": []}
    expected = plain.generate(PROMPTS[2], **options)
    calls = spy(monkeypatch, runner, "prefill")
    sampler = speculating(trained, PLAIN, NGRAM, TREE)
    assert ids(sampler.generate(PROMPTS[2], **options)) == ids(expected)
    assert sum(segments.counts.sum() for *_, segments in calls) == len(PROMPTS[2]) - 1
    assert sampler._speculator.strategy_policy.used[:4] == [PLAIN, NGRAM, TREE, PLAIN]


@slow
def test_the_real_switch_compiles_nothing_for_a_useless_drafter(untrained, monkeypatch):
    monkeypatch.undo()  # The switch goes by the batch's size.
    calls = spy(monkeypatch, runner, "decode")
    tiny(drafter=untrained).generate(PROMPTS[0], max_new_tokens=100, seed=0, eos_token_ids=[])
    assert {strategy for _, strategy, *_ in calls} == {PLAIN}


@slow
def test_the_real_switch_compiles_in_the_background_on_a_mesh_with_top_p(
    plain, trained, monkeypatch
):
    monkeypatch.undo()  # The switch goes by the batch's size.
    monkeypatch.setattr(StepCosts, "step", lambda *_: 1)  # So that no timing decides.
    monkeypatch.setattr(StepCosts, "compilation", lambda *_: 0)
    monkeypatch.setattr(SpeculationPolicy, "_calibrate", lambda *_: None)
    options = {"max_new_tokens": 200, "seed": 0, "top_p": 0.9, "eos_token_ids": []}
    sampler, expected = tiny(drafter=trained, mesh=(1, 2)), plain.generate(PROMPTS[0], **options)
    sampler.generate(PROMPTS[0], **options | {"max_new_tokens": 1})
    threads = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "decode" in fun_name:
            threads.append(threading.current_thread().name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for _ in range(3):  # It decodes plainly while it compiles.
            found = sampler.generate(PROMPTS[0], **options)
            assert ids(found) == ids(expected)
            while sampler._speculator.compiler.is_busy:
                time.sleep(0.01)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert found[0].steps < 150
    assert set(threads) == {"jdelta-compiler"}


@pytest.mark.parametrize("drafter", [False, "off", "eagle", ""])
def test_an_unknown_drafter_gets_the_choices(drafter):
    with pytest.raises(UsageError, match=r"there is no drafter .* 'ngram', 'mtp', 'none'"):
        tiny(drafter=drafter)


def test_by_default_it_begins_with_the_first_request_that_may_be_long():
    sampler, off = tiny(), tiny(drafter=None)
    sampler.generate(PROMPTS[0], max_new_tokens=1023, eos_token_ids=range(96))
    assert sampler._speculator.strategy_policy is None
    for x in (sampler, off):
        x.generate(PROMPTS[0], max_new_tokens=1024, eos_token_ids=range(96))
    assert (sampler._speculator.strategy_policy is None, off._speculator.ngrams) == (False, None)


@slow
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


@slow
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


@slow
def test_a_drafter_that_gives_nans_does_no_harm(plain, trained, tmp_path):
    drafter, config = files.load(trained)
    broken = dataclasses.replace(drafter, params=jax.tree.map(lambda x: x * np.nan, drafter.params))
    files.save(broken, config, tmp_path)
    options = {"max_new_tokens": 20, "seed": 0, "hidden_states": True}
    assert ids(speculating(tmp_path, TREE).generate(PROMPTS[0], **options)) == ids(
        plain.generate(PROMPTS[0], **options)
    )
