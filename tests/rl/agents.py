"""Tiny models with three families' ways of calling tools, and scripted turns for them."""

import collections
import functools
import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy
import transformers
from packaging.version import Version

from jdelta.interop import hf
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOConfig, GRPOTrainer
from jdelta.rl.rollout.backend import Turn
from jdelta.rl.rollout.chat import LEAST_TRANSFORMERS
from jdelta.rl.rollout.episodes import Example
from tests.engine.samplers import MODEL
from tests.models.tiny import SMOL, SMOL_COMMIT

STORED = pathlib.Path(__file__).parent / "reference" / "trl-episodes.json"

needs_tools = pytest.mark.skipif(
    Version(transformers.__version__) < Version(LEAST_TRANSFORMERS),
    reason=f"tools need Transformers {LEAST_TRANSFORMERS}",
)

# Each marks turns, calls and results as its family's own template does, with a shorter preamble.
_QWEN = """
{%- if tools %}{{ "<|im_start|>system\\n" ~ tools | tojson ~ "<|im_end|>\\n" }}{% endif %}
{%- for m in messages %}
  {%- if m.role == "tool" %}
    {%- if loop.previtem.role != "tool" %}{{ "<|im_start|>user" }}{% endif %}
    {{- "\\n<tool_response>\\n" ~ m.content ~ "\\n</tool_response>" }}
    {%- if loop.last or loop.nextitem.role != "tool" %}{{ "<|im_end|>\\n" }}{% endif %}
  {%- else %}
    {{- "<|im_start|>" ~ m.role ~ "\\n" }}THOUGHT{{ m.content }}
    {%- for call in m.tool_calls or [] %}
      {{- "<tool_call>\\n" ~ call.function | tojson ~ "\\n</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}OPENING{% endif %}
"""
# Only the last turn has a thought, so adding a result rewrites the call before it.
_THOUGHT = (
    '{% if m.role == "assistant" and loop.last %}{{ "<think>\\n\\n</think>\\n\\n" }}{% endif %}'
)
_NO_THINKING = '{% if enable_thinking is false %}{{ "<think>\\n\\n</think>\\n\\n" }}{% endif %}'
_LLAMA = """
{%- macro turn(role, text) %}
  {{- "<|start_header_id|>" ~ role ~ "<|end_header_id|>\\n\\n" ~ text }}
{%- endmacro %}
{%- if tools %}{{ turn("system", tools | tojson ~ "<|eot_id|>") }}{% endif %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {%- set call = m.tool_calls[0].function %}
    {{- turn(m.role, {"name": call.name, "parameters": call.arguments} | tojson) }}
  {%- elif m.role == "tool" %}{{ turn("ipython", m.content | tojson) }}
  {%- else %}{{ turn(m.role, m.content) }}
  {%- endif %}
  {{- "<|eot_id|>" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ turn("assistant", "") }}{% endif %}
"""
TEMPLATES = {
    "qwen2_5": _QWEN.replace("THOUGHT", "").replace("OPENING", ""),
    "qwen3": _QWEN.replace("THOUGHT", _THOUGHT).replace("OPENING", _NO_THINKING),
    "llama3_1": _LLAMA,
}


def make_model(folder, style, template=None):
    """The tiny model with random tables for SmolLM2's tokenizer, to which a style's tokens come."""
    tokenizer = HFCheckpoint(SMOL, SMOL_COMMIT, lazy=True).tokenizer
    if style == "llama3_1":
        tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>"], special_tokens=True)
        tokenizer.add_special_tokens({"eos_token": "<|eot_id|>"})
    else:
        tags = ["tool_call"] + ["tool_response", "think"] * (style == "qwen3")
        tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.chat_template = template or TEMPLATES[style]
    tokenizer.save_pretrained(folder)
    config = json.loads((MODEL / "config.json").read_text())
    config |= {"vocab_size": 49160, "eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: np.float32(x) for name, x in hf.read(MODEL).items()}
    rng = np.random.default_rng(0)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.float32(rng.normal(0, 0.2, (49160, 32)))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: The text.
        times: How often.
    """
    return text * times


TOOLS = [add, repeat]


def call(name, style="qwen3", /, **arguments):
    if style == "llama3_1":
        return json.dumps({"name": name, "parameters": arguments})
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# For each case its style and its settings.
CASES = {
    "qwen2_5": ("qwen2_5", {}),
    "qwen3": ("qwen3", {}),
    "qwen3 with no thinking": ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}),
    "llama3_1": ("llama3_1", {}),
    "llama3_1 with two iterations": ("llama3_1", {"max_tool_calling_iterations": 2}),
}
LIMIT = 260


def scripts(style):
    """The model's turns, by question."""

    def use(name, **arguments):
        return call(name, style, **arguments)

    thought = "<think>\nI should add.\n</think>\n\n" * (style == "qwen3")
    both = [use("add", a=1, b=2)] + [use("add", a=3, b=4)] * (style != "llama3_1")
    return {
        "None?": ["No tool is needed."],
        "One?": [thought + use("add", a=17, b=25), "It is 42."],
        "Five?": [
            use("repeat", text='\n "é" ', times=2),
            use("add", a=1),
            use("subtract", a=1, b=2),
            use("add", a="1", b=2),
            "That was all.",
        ],
        "Two at once?": ["\n".join(both), "3 and 7"],
        "Too much?": [use("repeat", text="word ", times=LIMIT), "It is never asked for this."],
        "Cut off?": [use("add", a=1, b=1), "and so on " * LIMIT],
    }


def sampled_ids(tokenizer, text):
    """Not what the text would be tokenised as: its first word that can be is spelt out."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    added = tokenizer.get_added_vocab().values()
    for index, token in enumerate(tokenizer.convert_ids_to_tokens(ids)):
        if len(token) > 1 and token.isascii() and token.isalpha() and ids[index] not in added:
            ids[index : index + 1] = tokenizer.convert_tokens_to_ids(list(token))
            break
    return [*ids, tokenizer.eos_token_id]


class Scripted:
    """A backend that gives each prompt the turns of the question that it has."""

    def __init__(self, tokenizer, script):
        self._tokenizer, self._script = tokenizer, script
        self._taken = collections.Counter()

    async def serve(self):
        pass

    async def generate(self, request):
        prompt = self._tokenizer.decode(request.prompt)
        (turns,) = [turns for question, turns in self._script.items() if question in prompt]
        whole = sampled_ids(self._tokenizer, turns[self._taken[request.episode]])
        self._taken[request.episode] += 1
        ids = whole[: request.limit - len(request.prompt) - len(request.completion)]
        reason = "stop" if ids == whole else "length"
        return Turn(ids, [-10.0] * len(ids), [0] * len(ids), reason, len(ids), "", None)

    def release(self, episode):
        pass


def ask(question, **columns):
    return {"prompt": [{"role": "user", "content": question}]} | columns


def nothing(completions):
    return [0] * len(completions)


def play(model, script, rows=None, reward=nothing, size=1, settings=(), **agent):
    """The scored batch of a script. `agent` is the trainer's tools or environments."""
    rows = rows or list(map(ask, script))
    args = GRPOConfig(**{"max_completion_length": LIMIT} | dict(settings))
    trainer = GRPOTrainer(model, reward, args, rows, **agent)
    examples = [Example(row, f"row {index}", index) for index, row in enumerate(rows)]
    backend, setup = Scripted(trainer.processing_class, script), trainer._setup
    with setup.running(backend, setup.runner(), trainer) as rollouts:
        return rollouts.score(rollouts.begin(examples, size, None, len(examples)).result(60))


@functools.cache
def trls():
    return json.loads(STORED.read_text())
