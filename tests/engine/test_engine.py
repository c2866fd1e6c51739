"""The paged engine. Whatever it does with pages, the tokens are the first release's."""

import math

import jax
import numpy as np
import pytest

import jdelta
from benchmarks import job, meter
from benchmarks.forcing import Always
from jdelta.engine import kv_cache, runner
from jdelta.engine.decode import decode
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import PLAIN
from jdelta.models.huggingface import HFCheckpoint
from tests.engine.samplers import (
    MODEL,
    PROMPTS,
    as_on_an_accelerator,
    decoder,
    released_tokens,
    requests,
    spy,
    tiny,
)

slow = pytest.mark.slow
CASES = released_tokens()
EXPECTED = CASES[0][1]
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # Layers, keys and values, heads, their width, and float32.


@pytest.fixture(scope="module")
def policy():
    return Policy(HFCheckpoint(MODEL), "float32")


def engine_of(policy, max_batch=8, tokens=None, page_size=64, lag=0):
    cache_gb = tokens and (tokens + 1) * TOKEN_BYTES / 1e9
    engine = Engine(policy, Speculator(policy), max_batch, cache_gb, page_size)
    engine.lag = lag
    return engine


def completions(wanted):
    return [request.completion for request in wanted]


def prefilled(calls):
    return sum(segments.counts.sum() for *_, segments in calls)


@pytest.mark.parametrize(("page_size", "tokens", "lag"), [(5, 260, 0), (5, 260, 1), (64, 384, 0)])
@slow
@pytest.mark.usefixtures("one_batch_size")
def test_rows_that_lose_their_pages_go_on_with_the_same_tokens(
    policy, monkeypatch, page_size, tokens, lag
):
    engine = engine_of(policy, 4, tokens, page_size, lag)
    calls = spy(monkeypatch, runner, "prefill")
    wanted = requests()
    engine.run(wanted)
    assert completions(wanted) == EXPECTED
    assert prefilled(calls) > sum(len(prompt) - 1 for prompt in PROMPTS)
    assert engine._scheduler.pages.free == tokens // page_size - 1


def test_prompts_are_prefilled_together_and_a_group_shares_its_pages(policy, monkeypatch):
    engine, calls = engine_of(policy), spy(monkeypatch, runner, "prefill")
    wanted = requests()
    engine.add(wanted)
    engine.step()
    assert prefilled(calls) == sum(len(prompt) - 1 for prompt in PROMPTS)
    assert len(calls) == 3  # For five segments.
    first, second = wanted[4:6]  # Their prompt fills one page, and part of another.
    assert first.pages[0][0] == second.pages[0][0]
    assert first.pages[0][1] != second.pages[0][1]


@pytest.mark.parametrize("lag", [0, 1])
def test_requests_enter_pause_and_are_cancelled_while_others_run(policy, monkeypatch, lag):
    engine, wanted = engine_of(policy, lag=lag), requests()
    paused, cancelled = sorted(wanted[:6], key=lambda r: -len(EXPECTED[wanted.index(r)]))[:2]
    engine.add(wanted[:6])
    engine.step()
    engine.step()
    engine.pause(paused)
    engine.cancel(cancelled)
    held = len(paused.completion)
    engine.run(wanted[6:])
    assert 0 < len(paused.completion) == held
    assert (paused.finish_reason, cancelled.finish_reason, cancelled.pages) == (None, None, [])

    calls = spy(monkeypatch, runner, "prefill")
    engine.resume(paused)
    engine.run([])
    engine.cancel(paused)  # It has finished, which its client may not know yet.
    assert not calls
    for request, tokens in zip(wanted, EXPECTED, strict=True):
        assert request.completion == (tokens[:held] if request is cancelled else tokens)


@slow
@pytest.mark.usefixtures("one_batch_size")
def test_each_request_has_its_own_rules(policy):
    wanted = [requests(**settings)[index] for index, (settings, _) in enumerate(CASES)]
    engine_of(policy).run(wanted)
    assert completions(wanted) == [tokens[index] for index, (_, tokens) in enumerate(CASES)]


def test_a_request_that_could_never_fit_is_refused_at_once():
    sampler = tiny(cache_gb=200 * TOKEN_BYTES / 1e9)
    with pytest.raises(jdelta.UsageError, match=r"prompt of 70 tokens with up to 50 new.*cache_gb"):
        sampler.generate(PROMPTS, max_new_tokens=50)
    assert len(sampler.generate(PROMPTS[2], max_new_tokens=1)) == 1
    for bad in (0, -1, math.nan, "4"):
        with pytest.raises(jdelta.UsageError, match="cache_gb must be"):
            tiny(cache_gb=bad)


def test_an_interrupt_after_the_pool_was_donated_spoils_nothing(policy, monkeypatch):
    engine, wanted = engine_of(policy), requests()

    def interrupted(*args):
        decode(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.run(wanted)
    engine.run(wanted)
    assert completions(wanted) == EXPECTED


def test_weights_that_gave_nans_leave_nothing_in_the_pool():
    sampler, tensors = tiny(), dict(HFCheckpoint(MODEL).tensors())
    options = {"n": 2, "max_new_tokens": 70, "seed": 3}
    overflowing = ["model.layers.0.self_attn.v_proj.weight", "lm_head.weight"]
    sampler.set_params(tensors | {name: np.float32(tensors[name]) * 1e38 for name in overflowing})
    with pytest.raises(jdelta.UsageError, match="logits are NaN or infinite"):
        sampler.generate(PROMPTS, **options)
    sampler.set_params(tensors)
    assert [c.token_ids for c in sampler.generate(PROMPTS, **options)] == EXPECTED


@pytest.mark.parametrize("lag", [0, 1])
@slow
def test_eight_tokens_take_one_launch_and_one_read_at_any_length(policy, lag):
    engine, (request, *_) = engine_of(policy, lag=lag), requests()
    request.limit, request.params = 1200, type(request.params)(request.params.sampling, frozenset())
    engine.add([request])
    engine.step()
    engine.step()
    before, programs = len(request.completion), decode._cache_size()
    with meter.counted() as cost:
        for _ in range(140):
            engine.step()
    assert (len(request.completion) - before, cost.launches, cost.reads) == (8 * 140, 140, 140)
    assert decode._cache_size() == programs


def test_a_launch_that_is_read_after_another_kind_was_queued_is_not_timed(policy):
    """On an accelerator, compiling the next program would count as its time."""
    engine, wanted = engine_of(policy, lag=1), requests()[:2]
    for request, limit in zip(wanted, (3 + 32, 3 + 64), strict=True):
        request.limit, request.params = (
            limit,
            type(request.params)(request.params.sampling, frozenset()),
        )
    engine._speculator.strategy_policy = forced = Always(PLAIN)
    engine.run(wanted)
    assert [launch.program.rows for launch in forced.launches] == [2, 2, 1, 1, 1]  # Of four each.


def test_a_generous_limit_does_not_fill_a_cpus_memory(policy, monkeypatch):
    monkeypatch.setattr("jdelta.engine.engine._MODEST_BYTES", 200 * 64 * TOKEN_BYTES)
    engine = engine_of(policy, max_batch=64)
    engine.add(job.requests([4000] * 64, 3, 96))
    assert len(engine._scheduler.pages) == 200


@slow
@pytest.mark.usefixtures("one_batch_size")
def test_only_the_chosen_requests_states_reach_the_host(policy):
    """Even when they share a prompt with one that is not chosen, or lose their pages."""
    engine, wanted = engine_of(policy, 4, 260, page_size=5, lag=1), requests()
    engine.recording = Recording(taps=(1, 2), rows=2)
    chosen = wanted[5:7]
    for request in chosen:
        request.recorded = 20
    engine.run(wanted)
    assert completions(wanted) == EXPECTED
    assert [r for r in wanted if r.prompt_states or r.later_states] == chosen
    for request in chosen:
        tokens = request.tokens()[:-1][: len(request.prompt) + 19]
        logits = decoder().logits(request.states()[:, 32:])
        np.testing.assert_allclose(logits, decoder()(np.array([tokens]))[0], atol=2e-3)


@slow
def test_as_on_an_accelerator(policy, monkeypatch):
    """The pool follows free memory and is given back, and every launch takes all of its steps."""
    as_on_an_accelerator(monkeypatch)
    monkeypatch.setattr(kv_cache, "_free_bytes", lambda device, share: 100 * 24 * TOKEN_BYTES)
    engine, wanted = Engine(policy, Speculator(policy), 3, page_size=24), requests()
    pools = lambda: [x for x in jax.live_arrays() if x.shape == (96, 2, 24, 16)]
    engine.add(wanted)
    assert (engine.lag, len(pools())) == (1, 4)
    engine.run([])
    assert completions(wanted) == EXPECTED
    assert not pools()
    monkeypatch.setattr(
        kv_cache, "_free_bytes", lambda device, share: share * 110 * 24 * TOKEN_BYTES
    )
    engine.add(requests())
    assert len(pools()) == 4  # A little less is free, which is no reason to compile anew.
