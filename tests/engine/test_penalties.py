"""`min_p` and `repetition_penalty`, against a NumPy sampler that has no cache, batch or drafts."""

import json

import jax
import numpy as np
import pytest

from jdelta.cli.generate import generate
from jdelta.engine import runner
from jdelta.engine.engine import Engine
from jdelta.engine.policy import Policy
from jdelta.engine.request import Request, SamplingParams
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import LARGE_TREE, NGRAM, PLAIN
from jdelta.models import sampling
from jdelta.models.huggingface import HFCheckpoint
from tests.engine.samplers import (
    MODEL,
    PROMPTS,
    Forced,
    oracle_logits,
    oracle_logprobs,
    spy,
    tiny,
    with_tokenizer,
)

pytestmark = pytest.mark.usefixtures("one_batch_size")
EVERYTHING = {"temperature": 1.5, "min_p": 0.1, "top_k": 9, "top_p": 0.8, "repetition_penalty": 2}


def oracle(tokens, key, temperature=1, top_k=96, top_p=1, min_p=0, repetition_penalty=1):
    """Returns what is sampled after each of `tokens`. Only the noise is jdelta's."""
    positions = np.arange(1, 257)[None]
    noises = np.asarray(jax.jit(sampling.gumbel)(key[None], positions, np.arange(96)))[0]
    sampled = []
    for count, (logits, noise) in enumerate(zip(oracle_logits(tokens), noises, strict=False), 1):
        for token in set(tokens[:count]):
            logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
        chances = np.exp((logits - logits.max()) / (temperature or 1))
        kept = [token for token in np.argsort(-chances)[:top_k] if chances[token] >= min_p]
        shares = chances[kept] / chances[kept].sum()
        kept = np.array(kept)[np.cumsum(shares) - shares <= top_p]
        sampled.append(kept[(np.log(chances[kept]) + bool(temperature) * noise[kept]).argmax()])
    return sampled


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 0.3, "temperature": 2},
        {"min_p": 1},
        {"repetition_penalty": 1.3, "temperature": 0},
        {"repetition_penalty": 0.7},
        EVERYTHING,
    ],
)
def test_tokens_follow_the_oracle_and_logprobs_the_model(options):
    completions = tiny().generate(PROMPTS, max_new_tokens=30, seed=0, eos_token_ids=[], **options)
    differences = 0
    for index, completion in enumerate(completions):
        tokens, key = (
            completion.prompt_ids + completion.token_ids,
            sampling.sequence_key(0, index, 0),
        )
        assert completion.token_ids == oracle(tokens, key, **options)[-31:-1]
        unfiltered = oracle(tokens, key, options.get("temperature", 1))[-31:-1]
        differences += completion.token_ids != unfiltered
        logits = oracle_logits(tokens)[-31:-1] / (options.get("temperature") or 1)
        expected = logits[range(30), completion.token_ids] - np.log(np.exp(logits).sum(1))
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-3)
    assert differences


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.slow
def test_a_mixed_batch_is_lossless_through_drafts_turns_and_preemption(eagle1, monkeypatch, lag):
    policy = Policy(HFCheckpoint(MODEL), "float32")
    speculator = Speculator(policy, eagle1)
    speculator.strategy_policy = Forced(LARGE_TREE, NGRAM, PLAIN)
    engine = Engine(policy, speculator, max_batch=3, cache_gb=2.6e-4, page_size=16)
    engine.lag, prefills = lag, spy(monkeypatch, runner, "prefill")
    mixed = [{"repetition_penalty": 1.5}, {"repetition_penalty": 0.6, "min_p": 0.1}, {"min_p": 0.2}]
    options, given, requests = {}, {}, []
    for index, own in enumerate(mixed * 2):
        params = SamplingParams(sampling.settings(1, None, 1, 96, **own), frozenset([2, 3, 40]))
        key = sampling.sequence_key(0, index, 0)
        requests.append(Request(tuple(PROMPTS[index % 4]), key, 150, params, has_turns=True))
        options[requests[-1]], given[requests[-1]] = own, set()
    monkeypatch.setattr(sampling, "stack", both_filters(sampling.stack))
    engine.add(requests)
    while engine.is_busy:
        for request in engine.step():
            if request.remaining > 3:
                given[request] |= {request.cached + 1 + offset for offset in range(3)}
                request.give([90, 91, len(request.completion) % 96])
                engine.resume(request)
            else:
                engine.cancel(request)

    for request in requests:
        tokens = request.tokens()
        expected = oracle(tokens, request.key, **options[request])
        sampled = sorted(set(range(len(request.prompt), len(tokens))) - given[request])
        assert [tokens[i] for i in sampled] == [expected[i - 1] for i in sampled]
        last_turn = sampled[len(sampled) - len(request.logprobs) :]
        logprobs = oracle_logprobs(tokens)[
            [i - 1 for i in last_turn], [tokens[i] for i in last_turn]
        ]
        np.testing.assert_allclose(request.logprobs, logprobs, atol=1e-3)
    once = sum(len(r.prompt) + len(given[r]) for r in requests)
    assert sum(segments.counts.sum() for *_, segments in prefills) > once  # Some were preempted.
    assert sum(map(bool, given.values())) > 3
    assert any(request.steps < len(request.logprobs) for request in requests)


def both_filters(stack):
    """Gives every batch a mixed one's program, so that each strategy is compiled only once."""
    extra = sampling.settings(1, None, 1, 96, min_p=0.5, repetition_penalty=2)
    return lambda rows: jax.tree.map(lambda column: column[:-1], stack([*rows, extra]))


def test_each_node_of_a_tree_has_seen_its_own_ancestors(rng):
    seen, tokens = rng.random((2, 20)) < 0.2, rng.integers(-1, 20, (2, 32), np.int32)
    masks = rng.integers(0, 2**32, (2, 32), np.uint32) & rng.integers(0, 2**32, (2, 32), np.uint32)
    by_node = np.asarray(jax.jit(sampling.seen_in_tree)(seen, tokens, masks.view(np.int32)))
    for row, node in np.ndindex(2, 32):
        above = {tokens[row, j] for j in range(32) if int(masks[row, node]) >> j & 1} - {-1}
        assert set(np.flatnonzero(by_node[row, node])) == above | set(np.flatnonzero(seen[row]))


def test_the_host_sends_seen_tokens_once_and_nothing_when_they_are_unused(monkeypatch):
    sampler, options = tiny(), {"max_new_tokens": 20, "seed": 0, "eos_token_ids": []}
    launches, uploads = (spy(monkeypatch, runner, name) for name in ("decode", "_set_seen"))
    plain = sampler.generate(PROMPTS, min_p=0, repetition_penalty=1, **options)
    assert {(len(jax.tree.leaves(x.sampling)), seen) for *_, x, seen in launches} == {(4, None)}
    assert sampler._engine._runner._seen is None
    sampler.generate(PROMPTS, repetition_penalty=2, **options)
    assert len(uploads) == 1
    assert sampler.generate(PROMPTS, **options) == plain


def test_the_command_takes_both(tmp_path, capsys):
    model, options = with_tokenizer(tmp_path / "model"), EVERYTHING | {"seed": 0}
    generate(["hi"], str(model), chat=False, dtype="float32", as_json=True, **options)
    (row,) = json.loads(capsys.readouterr().out)
    assert row["token_ids"] == tiny(model).generate("hi", **options)[0].token_ids
