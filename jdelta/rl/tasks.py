"""Built-in tasks, for demonstrations and benchmarks."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

Chat = list[dict[str, str]]


def arithmetic(seed: int = 0) -> list[dict[str, Any]]:
    """Every sum of two numbers from 2 to 30, shuffled."""
    pairs = [(a, b) for a in range(2, 31) for b in range(2, 31)]
    random.Random(seed).shuffle(pairs)
    return [{"prompt": _chat(f"What is {a} + {b}?"), "answer": a + b} for a, b in pairs]


def arithmetic_reward(completions: Sequence[Chat], answer: Sequence[int], **_: Any) -> list[float]:
    """1 if the last number is the answer, less 0.002 for each character."""
    texts = [completion[0]["content"] for completion in completions]
    return [
        (re.findall(r"\d+", text)[-1:] == [str(right)]) - 0.002 * len(text)
        for text, right in zip(texts, answer, strict=True)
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
    """Distinct word problems, without end. Their answers vary widely in length."""
    rng, seen = random.Random(seed), set()
    while True:
        a, b, c = rng.randint(11, 99), rng.randint(3, 49), rng.randint(2, 9)
        words = {"place": rng.choice(_PLACES), "things": rng.choice(_THINGS)}
        text = rng.choice(_PROBLEMS).format(a=a, b=b, c=c, total=a + b, product=a * c, **words)
        if text not in seen:
            seen.add(text)
            yield _chat(f"{text} Think step by step.")


def _chat(question: str) -> Chat:
    return [{"role": "user", "content": question}]
