import concurrent.futures
import json
import shutil

import numpy as np
import pytest

import jdelta
from jdelta.engine.decode import decode, prefill
from jdelta.interop import hf
from tests.engine.samplers import (
    MODEL,
    PROMPTS,
    ids,
    oracle_logprobs,
    released_tokens,
    tiny,
    with_tokenizer,
)
from tests.sync.streams import publish

pytestmark = pytest.mark.usefixtures("one_batch_size")


@pytest.fixture(scope="module")
def sampler():
    return tiny()


def edited(folder, **changes):
    shutil.copytree(MODEL, folder)
    (folder / "config.json").write_text(
        json.dumps(json.loads((MODEL / "config.json").read_text()) | changes)
    )
    return folder


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.6}, {"top_p": 0.8}, {"top_k": 3, "top_p": 0.9}, {"temperature": 0}],
)
def test_tokens_and_logprobs_follow_the_model(sampler, options):
    found = sampler.generate(PROMPTS, n=2, max_new_tokens=70, seed=0, eos_token_ids=[], **options)
    assert [c.prompt_ids for c in found] == [prompt for prompt in PROMPTS for _ in range(2)]
    for c in found:
        table = oracle_logprobs(c.prompt_ids + c.token_ids, options.get("temperature") or 1)[-71:-1]
        chosen = table[np.arange(70), c.token_ids]
        np.testing.assert_allclose(c.logprobs, chosen, atol=1e-3)
        k = 1 if options.get("temperature") == 0 else options.get("top_k", 96)
        better = table > chosen[:, None] + 1e-4
        assert (better.sum(1) < k).all()
        top = np.exp(np.sort(table)[:, -k:]).sum(1)
        assert ((np.exp(table) * better).sum(1) / top < options.get("top_p", 1)).all()


@pytest.mark.slow
def test_a_completion_does_not_depend_on_the_batch(sampler, monkeypatch):
    options = {"n": 3, "max_new_tokens": 40, "seed": 1}
    on_a_mesh = tiny(mesh=(2, 2), max_batch=8).generate(PROMPTS, **options)
    monkeypatch.undo()  # From here on, batches shrink.
    together = sampler.generate(PROMPTS, **options)
    assert len({len(c.token_ids) for c in together}) > 3
    for other in (
        [
            c
            for i, p in enumerate(PROMPTS)
            for c in sampler.generate([p], request_ids=[i], **options)
        ],
        tiny(max_batch=5).generate(PROMPTS, **options),
        on_a_mesh,
    ):
        assert ids(other) == ids(together)
        for ours, theirs in zip(other, together, strict=True):
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


def test_no_seed_gives_fresh_samples(sampler):
    assert (
        len(
            {
                tuple(sampler.generate([5], max_new_tokens=20, eos_token_ids=[])[0].token_ids)
                for _ in range(3)
            }
        )
        == 3
    )


@pytest.mark.slow
def test_either_eos_stops(sampler):
    found = sampler.generate(PROMPTS, n=2, max_new_tokens=100, seed=0, temperature=3)
    assert {c.token_ids[-1] for c in found if c.finish_reason == "stop"} == {2, 3}
    assert not any({2, 3} & set(c.token_ids[:-1]) for c in found)


def test_limits(tmp_path):
    sampler = tiny(edited(tmp_path / "model", max_position_embeddings=128))
    (one,) = sampler.generate([5, 6], max_new_tokens=1, eos_token_ids=[])
    assert (len(one.token_ids), one.finish_reason) == (1, "length")
    full = sampler.generate([[5] * 100, [5] * 127], eos_token_ids=[])
    assert [(len(c.token_ids), c.finish_reason) for c in full] == [(28, "length"), (1, "length")]
    with pytest.raises(jdelta.UsageError, match=r"prompt 1 has 128 tokens.*context of 128"):
        sampler.generate([[5], [5] * 128])


@pytest.mark.slow
def test_a_long_prompt_and_its_hidden_states(sampler, rng):
    prompt = rng.integers(96, size=700).tolist()
    (c,) = sampler.generate(prompt, max_new_tokens=5, eos_token_ids=[], hidden_states=True)
    logits = c.hidden_states @ np.float32(hf.read(MODEL)["lm_head.weight"]).T
    expected = oracle_logprobs(prompt + c.token_ids[:-1])
    np.testing.assert_allclose(logits - logits[:, :1], expected - expected[:, :1], atol=2e-3)


def test_twenty_prompt_lengths_compile_a_few_programs(sampler):
    programs = lambda: decode._cache_size() + prefill._cache_size()
    before = programs()
    for length in range(2, 122, 6):
        sampler.generate(
            [7] * length, n=4, max_new_tokens=2, eos_token_ids=[], temperature=length / 50
        )
    assert programs() - before <= 2


@pytest.mark.parametrize(("settings", "tokens"), released_tokens())
def test_a_seed_gives_the_tokens_of_the_first_release(sampler, settings, tokens):
    assert ids(sampler.generate(PROMPTS, n=2, max_new_tokens=70, seed=3, **settings)) == tokens


def test_a_tiny_top_p_is_greedy(sampler):
    options = {"n": 2, "max_new_tokens": 9, "seed": 0}
    found = sampler.generate(PROMPTS, top_p=1e-46, **options)
    assert ids(found) == ids(sampler.generate(PROMPTS, temperature=0, **options))


def test_stop_strings(tmp_path, monkeypatch):
    monkeypatch.undo()  # A launch takes several steps.
    sampler = tiny(with_tokenizer(tmp_path / "model", more_words=89))
    decode = sampler._policy.checkpoint.tokenizer.decode
    options = {"max_new_tokens": 30, "seed": 0, "eos_token_ids": []}
    (whole,) = sampler.generate([5], **options)
    for last in (0, 7, 8, 20):  # A match may span tokens, and launches.
        stop = decode(whole.token_ids[max(last - 2, 0) : last + 1])[1:]
        (cut,) = sampler.generate([5], stop=["never", stop], **options)
        count = next(n for n in range(31) if stop in decode(whole.token_ids[:n]))
        assert (cut.token_ids, cut.logprobs) == (whole.token_ids[:count], whole.logprobs[:count])
        assert (cut.finish_reason, cut.steps) == ("stop", count)
        assert count == last + 1
    assert sampler.generate([5], stop="assistant", **options) == [
        whole
    ]  # The prompt's is no match.


def test_more_eos_ids_than_the_device_looks_for(sampler):
    options = {"n": 8, "max_new_tokens": 40, "seed": 0}
    eos = set(range(0, 96, 8))
    whole = ids(sampler.generate([5], eos_token_ids=[], **options))
    ends = [next((i + 1 for i, token in enumerate(x) if token in eos), 40) for x in whole]
    found = ids(sampler.generate([5], eos_token_ids=eos, **options))
    assert found == [x[:end] for x, end in zip(whole, ends, strict=True)]


def test_threads_may_share_a_sampler(sampler):
    generate = lambda seed: ids(sampler.generate(PROMPTS, n=2, max_new_tokens=20, seed=seed))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(3))) == list(map(generate, range(3)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow
def test_no_cache_outlives_the_weights(tmp_path, dtype):
    old = dict(hf.read(MODEL))
    new = old | {name: -x for name, x in old.items() if "v_proj" in name}
    publish(tmp_path, [old, new])
    following, manual = tiny(stream=tmp_path, dtype=dtype), tiny(dtype=dtype)
    generate = lambda sampler: sampler.generate(
        PROMPTS[0], max_new_tokens=12, seed=0, eos_token_ids=[]
    )
    first = generate(following)
    assert (ids(first), first[0].version) == (ids(generate(manual)), None)
    following.sync(0)
    assert ids(generate(following)) == ids(first)
    assert following.sync().version == generate(following)[0].version == 1
    manual.set_params(new)
    assert ids(generate(following)) == ids(generate(manual)) != ids(first)


def test_a_chat_template_with_its_own_bos(tmp_path):
    found = tiny(with_tokenizer(tmp_path / "model")).generate(
        [[{"role": "user", "content": "hi"}], "hi hi"], max_new_tokens=1
    )
    assert [c.prompt_ids for c in found] == [[1, 4, 6, 2, 5], [1, 6, 6]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [[]]}, "prompt 0 is empty"),
        ({"prompts": [[96]]}, "token ids below 96"),
        ({"prompts": "text"}, "no tokenizer"),
        ({"n": 0}, "at least 1"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"min_p": "0.1"}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "1 is no penalty"),
        ({"repetition_penalty": np.nan}, "1 is no penalty"),
        ({"repetition_penalty": None}, "1 is no penalty"),
        ({"stop": [""]}, "not empty"),
        ({"stop": 2}, "go in eos_token_ids"),
        ({"stop": "end"}, "no tokenizer"),
        ({"request_ids": [1, 2]}, "2 request ids for 1 prompts"),
    ],
)
def test_bad_arguments(sampler, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        sampler.generate(**{"prompts": [[5]]} | options)
