"""Built-in tasks, for demonstrations and benchmarks."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

Chat = list[dict[str, Any]]

HELD_OUT = 100  # Sums. An accuracy on so many has a standard error of 5 points at most.
_TERMS = range(2, 31)

# A short chat template with tools, for a model that has ChatML's tokens, as SmolLM2 does.
CHATML = r"""
{%- if tools %}
    {{- "<|im_start|>system\nYou can call these tools:" }}
    {%- for tool in tools | map(attribute="function") %}
        {{- "\n" ~ tool.name ~ "(" ~ tool.parameters.properties | join(", ") ~ "): " }}
        {{- tool.description }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
{%- endif %}
{%- for message in messages %}
    {{- "<|im_start|>" ~ message.role ~ "\n" ~ message.content }}
    {%- for call in (message.tool_calls or []) | map(attribute="function") %}
        {{- "<tool_call>" ~ {"name": call.name, "arguments": call.arguments} | tojson }}
        {{- "</tool_call>" }}
    {%- endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|im_start|>assistant\n" }}
{%- endif %}
"""


def arithmetic(seed: int = 0) -> list[dict[str, Any]]:
    """Returns every sum of two numbers from 2 to 30, shuffled."""
    pairs = list(itertools.product(_TERMS, repeat=2))
    random.Random(seed).shuffle(pairs)
    return [_sum(a, b) for a, b in pairs]


def held_out_sums() -> list[dict[str, Any]]:
    """Returns the sums to evaluate on. No two of them have the same pair of numbers."""
    return [_sum(a, b) for a, b in _held_out_pairs()]


def training_sums() -> list[dict[str, Any]]:
    """Returns the other sums. With 17 + 25 held out, 25 + 17 is not trained on either."""
    held_out = [{a, b} for a, b in _held_out_pairs()]
    return [_sum(a, b) for a, b in itertools.product(_TERMS, repeat=2) if {a, b} not in held_out]


def accuracy(completions: Sequence[Chat], answer: Sequence[int], **_: Any) -> list[bool]:
    """Whether a completion's last number is the answer."""
    return [
        re.findall(r"\d+", completion[0]["content"])[-1:] == [str(right)]
        for completion, right in zip(completions, answer, strict=True)
    ]


def arithmetic_reward(completions: Sequence[Chat], answer: Sequence[int], **_: Any) -> list[float]:
    """Gives 1 if the last number is the answer, less 0.002 for each character."""
    return [
        is_right - 0.002 * len(completion[0]["content"])
        for completion, is_right in zip(completions, accuracy(completions, answer), strict=True)
    ]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def products(seed: int = 0) -> list[dict[str, Any]]:
    """Returns products of numbers from 12 to 99, which a small model gets right only by a tool.

    Each prompt has one worked example, since SmolLM2 was not taught to call tools.
    """
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 23, "b": 41}}}
    example: Chat = [
        *_chat("What is 23 times 41?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "multiply", "content": "943"},
        {"role": "assistant", "content": "It is 943."},
    ]
    pairs = [(a, b) for a in range(12, 100) for b in range(12, 100) if a * b != 943]
    return [
        {"prompt": example + _chat(f"What is {a} times {b}?"), "answer": a * b}
        for a, b in random.Random(seed).sample(pairs, 1000)
    ]


def products_reward(completions: Sequence[Chat], answer: Sequence[int], **_: Any) -> list[bool]:
    """Gives 1 for a last turn like the example's. A bare number may be a call, cut short."""
    return [
        completion[-1]["content"].strip() == f"It is {right}."
        for completion, right in zip(completions, answer, strict=True)
    ]


_THINGS = ["apples", "pencils", "marbles", "books", "stickers", "cookies", "stamps", "coins"]
_PLACES = ["shop", "school", "library", "club", "market stall", "warehouse"]
_PROBLEMS = [
    "A {place} has {a} {things} and gets {b} more. How many {things} does it have now?",
    "A {place} had {total} {things} and gave away {b}. How many {things} are left?",
    "There are {c} boxes with {a} {things} in each. How many {things} are there in all?",
    "{product} {things} are shared equally among {c} children. How many does each child get?",
    "A {place} sells {things} at {c} dollars each. What do {b} {things} cost?",
    "A train travels at {a} km per hour for {c} hours. How far does it go?",
    "A garden is {a} metres long and {b} metres wide. What is its area?",
    "A {place} has {a} {things}, buys {c} packs of {b}, and then loses {c}. How many remain?",
]


def word_problems(seed: int = 0) -> Iterator[Chat]:
    """Yields distinct word problems, without end. Their answers vary widely in length."""
    rng, seen = random.Random(seed), set()
    while True:
        a, b, c = rng.randint(11, 99), rng.randint(3, 49), rng.randint(2, 9)
        words = {"place": rng.choice(_PLACES), "things": rng.choice(_THINGS)}
        text = rng.choice(_PROBLEMS).format(a=a, b=b, c=c, total=a + b, product=a * c, **words)
        if text not in seen:
            seen.add(text)
            yield _chat(f"{text} Think step by step.")


def _held_out_pairs() -> list[tuple[int, int]]:
    rng = random.Random(0)
    pairs = rng.sample(list(itertools.combinations_with_replacement(_TERMS, 2)), HELD_OUT)
    return [rng.choice([(a, b), (b, a)]) for a, b in pairs]


def _sum(a: int, b: int) -> dict[str, Any]:
    return {"prompt": _chat(f"What is {a} + {b}?"), "answer": a + b}


def _chat(question: str) -> Chat:
    return [{"role": "user", "content": question}]
