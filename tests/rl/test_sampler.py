import json
import shutil

import numpy as np
import pytest

import jdelta
from jdelta.interop import hf
from jdelta.rl.rollout import steps
from tests.rl.samplers import MODEL, PROMPTS, ids, oracle_logprobs, tiny, with_tokenizer
from tests.sync.streams import publish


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


def test_a_completion_does_not_depend_on_the_batch(sampler):
    options = {"n": 3, "max_new_tokens": 40, "seed": 1}
    together = sampler.generate(PROMPTS, **options)
    assert len({len(c.token_ids) for c in together}) > 3
    for other in (
        [
            c
            for i, p in enumerate(PROMPTS)
            for c in sampler.generate([p], request_ids=[i], **options)
        ],
        tiny(max_batch=5).generate(PROMPTS, **options),
        tiny(mesh=(2, 2)).generate(PROMPTS, **options),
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


def test_either_eos_stops(sampler):
    found = sampler.generate(PROMPTS, n=4, max_new_tokens=100, seed=0, temperature=3)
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


def test_a_long_prompt_and_its_hidden_states(sampler, rng):
    prompt = rng.integers(96, size=700).tolist()
    (c,) = sampler.generate(prompt, max_new_tokens=5, eos_token_ids=[], hidden_states=True)
    logits = c.hidden_states @ np.float32(hf.read(MODEL)["lm_head.weight"]).T
    expected = oracle_logprobs(prompt + c.token_ids[:-1])
    np.testing.assert_allclose(logits - logits[:, :1], expected - expected[:, :1], atol=2e-3)


def test_twenty_prompt_lengths_compile_a_few_programs_and_a_group_prefills_once(
    sampler, monkeypatch
):
    calls, prefill = [], steps.prefill
    monkeypatch.setattr(steps, "prefill", lambda *args: calls.append(1) or prefill(*args))
    before = steps.step._cache_size() + prefill._cache_size()
    for length in range(2, 122, 6):
        sampler.generate(
            [7] * length, n=4, max_new_tokens=2, eos_token_ids=[], temperature=length / 50
        )
    assert steps.step._cache_size() + prefill._cache_size() - before <= 3
    assert len(calls) == 20


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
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
        ({"request_ids": [1, 2]}, "2 request ids for 1 prompts"),
    ],
)
def test_bad_arguments(sampler, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        sampler.generate(**{"prompts": [[5]]} | options)
