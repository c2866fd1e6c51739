"""What the model wrote, for `log_completions`."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from jdelta.rl import messages
from jdelta.rl.grpo.rewards import Scored
from jdelta.rl.grpo.rows import Row


class Shown(msgspec.Struct, frozen=True):
    prompt: str
    completion: str
    rewards: dict[str, float]
    advantage: float

    def lines(self, with_prompt: bool = True) -> Iterator[str]:
        """With nothing in them that a terminal would obey."""
        if with_prompt:
            yield from (f"> {printable(line)}" for line in self.prompt.split("\n"))
        rewards = "".join(
            f"{printable(name)} {value:.3g}, " for name, value in self.rewards.items()
        )
        yield f"--- {rewards}advantage {self.advantage:+.2f}"
        yield from (f"  {printable(line)}" for line in self.completion.split("\n"))


def of_round(rows: Sequence[Row], scored: Scored, advantages: np.ndarray) -> list[Shown]:
    size = scored.totals.shape[1]
    return [
        Shown(
            prompt=_as_text(rows[index // size]["prompt"]),
            completion=text,
            rewards={name: float(column[index]) for name, column in scored.scores.items()},
            advantage=float(advantages[index]),
        )
        for index, text in enumerate(scored.texts)
    ]


def printable(text: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text.expandtabs(4))


def _as_text(prompt: object) -> str:
    if messages.is_chat(prompt):
        chat = messages.plain(prompt, "a prompt")
        return "\n".join(f"{message['role']}: {message['content']}" for message in chat)
    return str(prompt)
