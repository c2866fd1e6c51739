"""The chat templates in TRL's package, each with a tokenizer and some turns to parse."""

import importlib.metadata
import pathlib

from tests.rl import speakers

STORED = pathlib.Path(__file__).parent / "reference" / "trl-templates.json"
QUESTION = [{"role": "user", "content": "What is 1 + 2?"}]
EOS = "<eos>"

_ARGUMENTS = '{"a": "1", "b": 2}'
_CALLS = [
    ["<tool_call>", f'\n{{"name": "add", "arguments": {_ARGUMENTS}}}\n', "</tool_call>"],
    ["<tool_call>", '{"name": "add", "arguments": {', "</tool_call>"],
]
_THOUGHT = ["<think>", "\nI should add.\n", "</think>"]
# No piece is followed by two others unless both turns are here, so a speaker says only these.
TURNS = [
    [" It is 3. "],
    [f'{{"name": "add", "parameters": {_ARGUMENTS}}}'],
    ['One could write {"name": "x", "arguments": 3}'],
    [*_THOUGHT, "\n\nSo it is 3."],
    *(
        [*before, *call]
        for before in ([], ["I will add.\n"], [*_THOUGHT, "\n\n"])
        for call in _CALLS
    ),
]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def installed():
    """TRL's version and its templates by name. It is not imported, since that needs PyTorch."""
    trl = importlib.metadata.distribution("trl")
    paths = sorted(pathlib.Path(trl.locate_file("trl/chat_templates")).glob("*.jinja"))
    return trl.version, {path.stem: path.read_text(encoding="utf-8") for path in paths}


def tokenizer_for(template):
    """As a base model's, whose EOS is not the token that ends a turn."""
    pieces = [piece for turn in TURNS for piece in turn]
    return speakers.make_tokenizer(template, speakers.markers_in(template), EOS, pieces)
