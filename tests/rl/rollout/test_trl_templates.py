"""Under each chat template that TRL ships, turns stop and are parsed as in TRL."""

import importlib.metadata
import json

import pytest

import jdelta
from jdelta.rl import GRPOConfig, GRPOTrainer, Sampler
from tests.rl import speakers, templates
from tests.rl.agents import needs_tools

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_batch_size")]

TRL = json.loads(templates.STORED.read_text(encoding="utf-8"))
# TRL takes the last token of a whole chat. In these templates, that comes after the turn's end.
ENDS_THAT_TRL_MISSES = {
    "llama3_1_v2": "<|eot_id|>",  # It always opens another turn, and TRL stops at its header.
    **dict.fromkeys(["phi3", "phi3_5", "phi4_mini", "phi4_mini_reasoning"], "<|end|>"),
}


@pytest.fixture(scope="module")
def texts():
    try:
        version, found = templates.installed()
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version != TRL["trl"]:
        pytest.skip(f"needs the templates of trl {TRL['trl']}, as `make test-slow` installs")
    return found


def end_of(name):
    end = ENDS_THAT_TRL_MISSES.get(name.removesuffix("_training"), TRL["templates"][name]["end"])
    return end or templates.EOS


def test_stop_tokens(texts, tmp_path):
    """The model repeats a prompt of one token, which shows whether it stops at that."""
    added = range(speakers.FIRST_ADDED, speakers.FIRST_ADDED + 64)
    for name, text in texts.items():
        tokenizer = templates.tokenizer_for(text)
        assert len(tokenizer) <= added.stop
        speakers.save(tmp_path, tokenizer, [[token, token] for token in added])
        sampler = Sampler.from_pretrained(tmp_path, dtype="float32")
        found = sampler.generate([[token] for token in added], max_new_tokens=1, temperature=0)
        assert [x.token_ids[0] for x in found] == list(added)
        stops = [x.token_ids[0] for x in found if x.finish_reason == "stop"]
        assert set(tokenizer.convert_ids_to_tokens(stops)) == {templates.EOS, end_of(name)}, name


@needs_tools
def test_parsed_messages(texts, tmp_path):
    def record(completion_ids, completions):
        parsed.update(zip(map(tuple, completion_ids), completions, strict=True))
        return [0] * len(completions)

    args = GRPOConfig(
        dtype="float32",
        max_completion_length=12,
        max_tool_calling_iterations=0,
        num_generations_eval=128,
    )
    rows = [{"prompt": templates.QUESTION}]
    accepted = {}
    for name, text in texts.items():
        tokenizer = templates.tokenizer_for(text)
        turns = [speakers.ids_of(tokenizer, [*turn, end_of(name)]) for turn in templates.TURNS]
        speakers.save(tmp_path, tokenizer, turns)
        parsed = {}
        try:
            GRPOTrainer(tmp_path, record, args, rows, tools=[templates.add]).evaluate(rows)
        except jdelta.UsageError as error:
            assert "the chat template" in str(error), name  # noqa: PT017
            assert not parsed
        else:
            accepted[name] = [parsed[tuple(turn)][0] for turn in turns]
    assert len(accepted) == 22  # Those of Qwen2.5, Qwen3, and Llama 3.1 and 3.2.
    for name, found in accepted.items():
        assert found == TRL["messages"][TRL["templates"][name]["messages"]], name
