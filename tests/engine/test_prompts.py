"""The model gets a prompt's text, in whatever form that comes, or an error says why not."""

import numpy as np
import pytest

import jdelta
from tests.engine.samplers import tiny, with_tokenizer

BOS, EOS, USER, ASSISTANT, HI = 1, 2, 4, 5, 6
# As Qwen3's does, it takes only strings, knows only some roles, and drops earlier reasoning.
TEMPLATE = (
    "<s> {% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system messages') }}{% endif %}"
    "{% if m.role in ['user', 'assistant'] %}{{ m.role }} "
    "{{ m.content.split('</think>')[-1] if m.content is string else '' }} </s> {% endif %}"
    "{% endfor %}{{ 'assistant' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("prompts") / "model", TEMPLATE, eos="</s>")


def ids(model, prompts):
    (completion,) = tiny(model).generate(prompts, max_new_tokens=1)
    return completion.prompt_ids


def user(content, **others):
    return {"role": "user", "content": content} | others


@pytest.mark.parametrize(
    "prompts",
    [
        [[user([{"type": "text", "text": "hi hi"}])]],
        [[user([{"type": "text", "text": "hi "}, {"type": "text", "text": "hi", "image": None}])]],
        [[user([{"type": "input_text", "text": "hi hi"}])]],
        [[user({"type": "text", "text": "hi hi"})]],
        [[user(["hi ", "hi"])]],
        [np.array([user(np.array([{"type": "text", "text": "hi hi"}]))])],  # From Parquet.
        [[user("hi hi", tool_calls=None)]],
        [[user("hi hi"), {"role": "assistant", "content": ""}]],
        user("hi hi"),
        "<s> user hi hi </s> assistant",
        "user hi hi </s> assistant",
    ],
    ids=lambda prompts: str(prompts)[:70],
)
def test_every_form_gives_the_same_ids(model, prompts, caplog):
    assert ids(model, prompts) == [BOS, USER, HI, HI, EOS, ASSISTANT]
    assert not caplog.messages


def test_an_assistants_last_message_is_continued(model):
    chat = [user("hi"), {"role": "assistant", "content": "hi hi", "tool_calls": []}]
    assert ids(model, [chat]) == [BOS, USER, HI, EOS, ASSISTANT, HI, HI]


def test_a_tools_json_goes_to_the_template_as_it_is(tmp_path):
    model = with_tokenizer(tmp_path / "model", "{{ messages[0].content.values() | join(' ') }}")
    assert ids(model, [[{"role": "tool", "content": {"a": "hi", "b": "user"}}]]) == [HI, USER]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([user([{"type": "image", "url": "a.png"}])], "message 1 of prompt 0 .* type 'image'"),
        ([user(None)], "content of message 1 of prompt 0 is None"),
        ([user(float("nan"))], "content of message 1 of prompt 0 is nan"),
        ([{"role": "human", "content": "hi"}, user("hi")], "leaves out message 1 .* 'human'"),
        ([{"role": "system", "content": "hi"}], "refuses prompt 0: no system messages"),
        ([{"from": "human", "value": "hi"}], "has the keys .'from', 'value'"),
        ([user("hi \ud83d")], "prompt 0 has a broken character"),
        ([[5], [6, 7]], "prompt 0 is not a string"),
    ],
)
def test_what_cannot_arrive_is_named(model, prompt, message):
    with pytest.raises(jdelta.UsageError, match=message):
        ids(model, [prompt])


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({"role": "assistant", "content": "<think> a </think> hi"}, "alters the text of message 1"),
        (user("hi", reasoning_content="a"), "ignores 'reasoning_content' in message 1"),
        (user("user hi </s> assistant"), "has it been through a template"),
    ],
)
def test_a_lesser_loss_is_mentioned_once(model, caplog, first, message):
    tiny(model).generate([[first, user("hi")]] * 2, max_new_tokens=1)
    assert [message in said for said in caplog.messages] == [True]


def test_a_broken_template_is_blamed_rather_than_the_prompt(tmp_path):
    model = with_tokenizer(tmp_path / "model", "<s>\n{{ messages }", eos="</s>")
    with pytest.raises(jdelta.UsageError, match="not valid Jinja at line 2"):
        ids(model, [[user("hi")]])
