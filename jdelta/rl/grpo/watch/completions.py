"""What the model wrote, for `log_completions`."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from jdelta.engine.prompts import Message, encodable, is_chat, plain_messages
from jdelta.notices import printable
from jdelta.rl.grpo.rewards import Scored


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


def of_round(scored: Scored, advantages: np.ndarray) -> list[Shown]:
    return [
        Shown(
            prompt=_as_text(transcript.columns.get("prompts", transcript.row["prompt"])),
            completion=transcript.text
            if transcript.tool_uses is None
            else _chat_as_text(transcript.messages or ()),
            rewards={name: float(column[index]) for name, column in scored.scores.items()},
            advantage=float(advantages[index]),
        )
        for index, transcript in enumerate(scored.transcripts)
    ]


def _as_text(prompt: object) -> str:
    if is_chat(prompt):
        return _chat_as_text(plain_messages(prompt, "a prompt"))
    return str(prompt)


def _chat_as_text(chat: Sequence[Message]) -> str:
    lines = []
    for message in chat:
        role = message["role"]
        calls = [call.get("function", call) for call in message.get("tool_calls", ())]
        if thought := message.get("reasoning_content"):
            lines.append(f"{role} thinks: {thought}")
        if message["content"] or not calls:
            lines.append(f"{role}: {message['content']}")
        lines += [f"{role} calls {call.get('name')}: {call.get('arguments')}" for call in calls]
    return encodable("\n".join(lines))
