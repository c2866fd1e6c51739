"""A turn ends, and is read, as the model meant."""

import json

import pytest
import transformers

import jdelta
from jdelta.rl import GRPOConfig, GRPOTrainer, Sampler, tasks
from tests.rl.agents import TEMPLATES, TOOLS, ask, call, needs_tools
from tests.rl.speakers import speaker

pytestmark = pytest.mark.usefixtures("worker_thread", "one_batch_size", "no_figure")

END, EOT, END_OF_TEXT = "<|im_end|>", "<|eot_id|>", "<|endoftext|>"
QUESTION = ask("?")
ADD = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
ARGS = {"dtype": "float32", "max_completion_length": 300, "max_tool_calling_iterations": 1}


def episodes(model, row=QUESTION, count=1, **options):
    """The different completions that a reward gets."""

    def record(completions):
        seen.extend(x for x in completions if x not in seen)
        return [0] * len(completions)

    seen = []
    args = GRPOConfig(**ARGS, num_generations_eval=count)
    GRPOTrainer(model, record, args, [row], **options).evaluate([row])
    return seen


def results(episode):
    return [message["content"] for message in episode if message["role"] == "tool"]


def generate(model, **options):
    (found,) = Sampler.from_pretrained(model, dtype="float32").generate(
        QUESTION["prompt"], **options
    )
    return found


@pytest.fixture
def base_model(tmp_path):
    """Left alone, it would go on past its turn."""
    turn = [call("add", a=1, b=2), END, "And more", END_OF_TEXT]
    return speaker(tmp_path / "base", tasks.CHATML, [turn], END_OF_TEXT)


def test_a_base_model_stops_where_its_template_ends_a_turn(base_model):
    assert generate(base_model).text == call("add", a=1, b=2)
    assert episodes(base_model) == [[{"role": "assistant", "content": call("add", a=1, b=2)}]]


@needs_tools
def test_with_tools_too(base_model):
    assert list(map(results, episodes(base_model, tools=TOOLS))) == [["3"]]


@pytest.mark.slow
def test_the_saved_model_stops_there_and_has_its_named_templates(base_model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    named = tokenizer.chat_template = {"default": tasks.CHATML, "tool_use": TEMPLATES["qwen2_5"]}
    tokenizer.save_pretrained(base_model)
    args = GRPOConfig(str(tmp_path / "run"), max_steps=1, max_completion_length=48, save_steps=0)
    GRPOTrainer(base_model, lambda prompts: [0] * len(prompts), args, [QUESTION]).train()
    saved = tmp_path / "run" / "model"
    stops = transformers.GenerationConfig.from_pretrained(saved).eos_token_id
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {END, END_OF_TEXT}
    assert transformers.AutoTokenizer.from_pretrained(saved).chat_template == named


def test_the_generation_config_overrules_a_stale_eos(tmp_path):
    model = speaker(tmp_path, tasks.CHATML, [["One", " two", " three", END]], END)
    ids = generate(model).token_ids
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"eos_token_id": ids[0]}))
    assert generate(model).text == "One"
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[1]}))
    assert generate(model).text == "One two"


@needs_tools
@pytest.mark.parametrize("style", ["qwen3", "llama3_1"])
def test_a_call_that_a_thought_drafts_is_not_run(tmp_path, style):
    end = EOT if style == "llama3_1" else END
    draft, real = (call("add", style, a=a, b=2) for a in (40, 1))
    model = speaker(tmp_path, TEMPLATES[style], [[f"e call {draft}? No.</think>{real}", end]], end)
    thinking = {"role": "assistant", "content": "<think>\nShould w"}
    ((first, result, _),) = episodes(
        model, {"prompt": [*QUESTION["prompt"], thinking]}, tools=TOOLS
    )
    assert (first["tool_calls"], result["content"]) == ([ADD], "3")
    assert f"Should we call {draft}? No." in first.get("reasoning_content", first["content"])


LLAMAS_ADD = call("add", "llama3_1", a=1, b=2)
# Each turn, with its tools' results.
LLAMAS_TURNS = {
    'It is written {"name": "x", "arguments": 3}': [],
    f"I sent {LLAMAS_ADD} and got 3.": [],
    f"<think>Hm.</think>{LLAMAS_ADD}": ["3"],
    # These are from vllm-project/vllm#19024 and ai-dynamo/dynamo#9536.
    '{"type": "function", "name": "add", "parameters": {"a": "1", "b": 3}}': ["4"],
    f"{LLAMAS_ADD}\nThat adds them.": ["3"],
    f'{LLAMAS_ADD}; {{ "name": "add", "arguments": {{"a": 2, "b": 3}} }}': ["3", "5"],
}
QWENS_TURNS = {
    # These are from vllm-project/vllm#45167 and huggingface/smolagents#1003.
    call("repeat", text="a </tool_call> b", times=1): ["a </tool_call> b"],
    "<tool_call>" + json.dumps({"name": "add", "arguments": '{"a": 1, "b": 2}'}) + "</tool_call>": [
        "3"
    ],
    f"<think>Perhaps {call('add', a=1, b=2)}": [],
}


@needs_tools
@pytest.mark.parametrize(
    ("style", "end", "turns"), [("llama3_1", EOT, LLAMAS_TURNS), ("qwen3", END, QWENS_TURNS)]
)
def test_every_valid_call_is_run_and_no_other(tmp_path, style, end, turns):
    def record(completion_ids, completions):
        for ids, episode in zip(completion_ids, completions, strict=True):
            found[trainer.processing_class.decode(ids[0])] = episode
        return [0] * len(completions)

    found = {}
    model = speaker(tmp_path, TEMPLATES[style], [[turn, end] for turn in turns], end)
    args = GRPOConfig(**ARGS, num_generations_eval=40)
    trainer = GRPOTrainer(model, record, args, [QUESTION], tools=TOOLS)
    trainer.evaluate([QUESTION])
    assert {turn: results(episode) for turn, episode in found.items()} == turns
    if style == "llama3_1":  # It has no thoughts, so a reward finds the tags where they were.
        assert found[f"<think>Hm.</think>{LLAMAS_ADD}"][0]["content"] == "<think>Hm.</think>"


def sample(prompts, trainer):
    found = trainer.generate(prompts)
    return {
        "prompt_ids": [x.prompt_ids for x in found],
        "completion_ids": [x.token_ids for x in found],
        "logprobs": None,
    }


@needs_tools
@pytest.mark.parametrize("agent", [{}, {"rollout_func": sample}])
def test_a_response_template_is_used_with_no_tools(tmp_path, agent):
    template = TEMPLATES["qwen2_5"].replace('assistant\\n" }}', 'assistant\\n<think>" }}')
    model = speaker(tmp_path, template, [["Hm.</think>3", END_OF_TEXT]], END_OF_TEXT)
    assert episodes(model, **agent) == [[{"role": "assistant", "content": "Hm.</think>3"}]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "content": {"close": END},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    expected = {"role": "assistant", "reasoning_content": "Hm.", "content": "3"}
    assert episodes(model, processing_class=tokenizer, **agent) == [[expected]]


@needs_tools
def test_the_template_named_tool_use_is_for_chats_with_tools(tmp_path):
    plain = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}:"
    # As in Hermes', it fails without tools.
    named = {
        "default": plain,
        "tool_use": "{% for _ in tools %}{% endfor %}" + TEMPLATES["qwen2_5"],
    }
    model = speaker(tmp_path, named, [[call("add", a=1, b=2), END]], END)
    assert list(map(results, episodes(model, tools=TOOLS))) == [["3"]]
    assert len(generate(model).prompt_ids) == len(["?", END, ":"])


def test_a_template_that_would_drop_a_worked_call_is_refused(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    sampler = Sampler.from_pretrained(speaker(tmp_path, template, [["Hi", END]], END))
    worked = [{"role": "assistant", "tool_calls": [ADD]}, {"role": "tool", "content": "3"}]
    with pytest.raises(jdelta.UsageError, match="ignores 'tool_calls' in message 2"):
        sampler.generate([*QUESTION["prompt"], *worked])
