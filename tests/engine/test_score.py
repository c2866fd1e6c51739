"""`Sampler.score`, against the model with no cache."""

import numpy as np
import pytest

import jdelta
from jdelta.engine import runner
from jdelta.interop import hf
from jdelta.rl import Completion
from tests.engine.samplers import (
    MODEL,
    PROMPTS,
    TEMPLATE,
    ids,
    oracle_logprobs,
    spy,
    tiny,
    with_tokenizer,
)
from tests.engine.test_engine import prefilled
from tests.rl.test_lora import PEFTS

pytestmark = pytest.mark.usefixtures("one_batch_size")


@pytest.fixture(scope="module")
def sampler():
    return tiny(cache_gb=0.0021)


def assert_is_the_models(prompt, completion, scores, temperature=1):
    table = oracle_logprobs(prompt + completion, temperature)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(scores, table[range(len(table)), completion], atol=1e-3)


def test_scores_are_the_models_at_any_lengths_and_compile_two_programs(sampler, rng):
    lengths = [(1, 1), (32, 1), (33, 32), (64, 65), (65, 0), (129, 31), (3, 250), (600, 160)]
    prompts, completions = (
        [rng.integers(96, size=size).tolist() for size in sizes]
        for sizes in zip(*lengths, strict=True)
    )
    before = runner.score._cache_size()
    together = sampler.score(prompts, completions, temperature=0.7)
    for prompt, completion, scores in zip(prompts, completions, together, strict=True):
        assert_is_the_models(prompt, completion, scores, 0.7)
        assert_is_the_models(prompt, completion, *sampler.score([prompt], [completion]))
    assert runner.score._cache_size() - before <= 2
    assert (together[4], sampler.score([], [])) == ([], [])


def test_a_shared_prompt_is_computed_once_and_only_completions_reach_the_head(sampler, monkeypatch):
    prefills, heads = (spy(monkeypatch, runner, name) for name in ("prefill", "score"))
    prompt, completions = list(range(64)) * 10 + [7], [[8, 9], [10], [11, 12, 13], [14]]
    prompts = [prompt, [5], prompt, prompt]
    for pair in zip(prompts, completions, sampler.score(prompts, completions), strict=True):
        assert_is_the_models(*pair)
    assert prefilled(prefills) == 640 + 7
    assert 0 < len(heads) < len(prefills)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"model": PEFTS, "mesh": (2, 2), "dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=["plain", "lora on a mesh"],
)
def test_it_gives_the_logprobs_of_generate_while_another_request_runs(options):
    sampler, endless = tiny(cache_gb=0.0021, **options), {"eos_token_ids": [], "seed": 0}
    prompts = PROMPTS[:2]  # Longer ones would compile a larger prefill.
    sampled = sampler.generate(prompts, max_new_tokens=20, temperature=0.8, **endless)
    running = sampler.submit(prompts[0], max_new_tokens=3000, **endless)
    scores = sampler.score(prompts, ids(sampled), temperature=0.8)
    running.cancel()
    np.testing.assert_allclose(scores, [x.logprobs for x in sampled], atol=0.2 if options else 1e-4)


def test_text_gets_no_special_tokens_and_a_chat_its_template(tmp_path):
    sampler = tiny(with_tokenizer(tmp_path / "model", TEMPLATE + " {{ opening }}"))
    chat = [{"role": "user", "content": "hi"}]
    scores = sampler.score(
        [chat, "hi", "hi"], ["hi user", "hi", ""], chat_template_kwargs={"opening": "hi"}
    )
    assert_is_the_models([1, 4, 6, 2, 5, 6], [6, 4], scores[0])
    assert_is_the_models([1, 6], [6], scores[1])
    assert scores[2] == []


@pytest.mark.parametrize(
    ("completions", "message"),
    [
        ([[6], [7]], "2 completions for 1 prompts"),
        ([[6, 96]], "completion 0 is not a string or token ids below 96: 96"),
        (None, "completion 0 is not a string"),
        ([Completion("", [6], [0], "stop", [5], None, 1, None)], "give its token_ids"),
        ([[6] * 4096], "4097 tokens, which is more than the context of 4096"),
        ([[6] * 4095], "raise cache_gb"),
        (["text"], "no tokenizer"),
    ],
)
def test_bad_pairs(sampler, completions, message):
    with pytest.raises(jdelta.UsageError, match=message):
        sampler.score([[5]], completions)


def test_logits_that_overflow_are_an_error():
    sampler, tensors = tiny(), dict(hf.read(MODEL))
    sampler.set_params(tensors | {"lm_head.weight": np.float32(tensors["lm_head.weight"]) * 1e38})
    with pytest.raises(jdelta.UsageError, match="NaN or infinite"):
        sampler.score([5], list(range(60)))
