"""The engine's requests of many turns, and weights that change while they run."""

import numpy as np
import pytest

from jdelta.engine import runner
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Recording, Request, SamplingParams, StopStrings
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import CHAIN
from jdelta.models import sampling
from jdelta.models.huggingface import HFCheckpoint
from tests.drafter.drafters import random_drafter
from tests.engine.samplers import MODEL, Forced, decoder, oracle_logprobs, requests, spy
from tests.engine.test_engine import engine_of, prefilled
from tests.sync.streams import publish

PROMPT = tuple(range(10, 80))
RESULTS = [[7], list(range(20, 90)), [8, 9, 10], [11] * 32]
PARAMS = SamplingParams(sampling.settings(1.0, None, 1.0, 96), eos=frozenset([2, 3, 40, 41]))


@pytest.fixture(scope="module")
def policy():
    return Policy(HFCheckpoint(MODEL), "float32")


def episode(sample):
    return Request(PROMPT, sampling.sequence_key(0, 0, sample), 1000, PARAMS, has_turns=True)


def play(engine, wanted):
    """Five turns each. Returns every request's log-probabilities, with NaN for given tokens."""
    results = {request: iter(RESULTS) for request in wanted}
    logprobs = {request: [] for request in wanted}
    engine.add(wanted)
    while engine.is_busy:
        for request in engine.step():
            logprobs[request] += request.logprobs
            if given := next(results[request], None):
                logprobs[request] += [np.nan] * len(given)
                request.give(given)
                engine.resume(request)
            else:
                engine.cancel(request)
    return list(logprobs.values())


def assert_is_the_models(request, logprobs):
    table = oracle_logprobs(request.tokens())[len(PROMPT) - 1 : -1]
    expected = table[np.arange(len(table)), request.completion]
    assert np.isnan(logprobs).sum() == sum(map(len, RESULTS))
    np.testing.assert_allclose(
        np.where(np.isnan(logprobs), expected, logprobs), expected, atol=1e-3
    )


@pytest.mark.parametrize("lag", [0, 1])
def test_five_turns_prefill_each_token_once(policy, monkeypatch, lag):
    engine, calls = engine_of(policy, lag=lag), spy(monkeypatch, runner, "prefill")
    wanted = [episode(0), episode(1)]
    for request, logprobs in zip(wanted, play(engine, wanted), strict=True):
        assert_is_the_models(request, logprobs)
    assert prefilled(calls) == len(PROMPT) - 1 + 2 * sum(map(len, RESULTS))
    assert engine._scheduler.pages.free == len(engine._scheduler.pages) - 1


def test_another_engine_goes_on_from_the_tokens_alone(policy):
    whole, rest = episode(0), episode(0)
    (logprobs,) = play(engine_of(policy), [whole])
    last_turn = np.flatnonzero(np.isnan(logprobs))[-1] + 1
    rest.give(whole.completion[:last_turn])
    engine_of(policy).run([rest])
    assert rest.completion == whole.completion


@pytest.mark.slow
def test_every_turn_speculates_and_is_recorded_for_the_drafter(policy):
    expected, found = episode(0), episode(0)
    play(engine_of(policy), [expected])
    speculator = Speculator(policy, random_drafter({}))
    speculator.strategy_policy = Forced(CHAIN)
    engine = Engine(policy, speculator, 8)
    engine.recording = Recording(taps=(2,), rows=1)
    found.recorded = 1000
    play(engine, [found])
    assert found.completion == expected.completion
    logits = decoder()(np.array([found.tokens()[:-1]]))[0]
    np.testing.assert_allclose(decoder().logits(found.states()), logits, atol=2e-3)


def test_tokens_record_their_version_and_only_its_prompt_pages_are_shared(tmp_path):
    weights = dict(HFCheckpoint(MODEL).tensors())
    publish(tmp_path, [{name: x * 1.5 for name, x in weights.items()}, weights])
    policy = Policy(HFCheckpoint(MODEL), "float32", stream=tmp_path)
    policy.sync(0)
    engine, (early, late) = engine_of(policy), requests()[4:6]
    early.params = SamplingParams(PARAMS.sampling, frozenset())
    engine.add([early])
    engine.step()
    policy.sync(1)
    engine.run([late])
    assert early.versions == [0] * 8 + [1] * 62
    table = oracle_logprobs(late.tokens())[len(late.prompt) - 1 : -1]
    expected = table[np.arange(len(table)), late.completion]
    np.testing.assert_allclose(late.logprobs, expected, atol=1e-3)


def test_a_stop_string_in_given_tokens_does_not_end_the_next_turn():
    stop = StopStrings(("ab",), lambda tokens: bytes(tokens).decode())
    request = Request((0,), None, 100, SamplingParams(None, frozenset(), stop))
    request.give(b"ab a")
    request.extend(list(b"ba"), [0.0] * 2, steps=np.arange(2))
    assert request.finish_reason is None
    request.extend(list(b"bc"), [0.0] * 2, steps=np.arange(2))
    assert (bytes(request.completion), request.finish_reason) == (b"ab abab", "stop")
