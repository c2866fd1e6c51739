"""A model's way of calling tools: reading its calls, and writing their results as token ids.

A chat is never rendered twice. Each result's ids are appended to those that were sampled, so it
does not matter if the template would write an earlier turn in another way.
"""

import functools
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.version import Version

from jdelta.errors import UsageError
from jdelta.models.checkpoint import Checkpoint, import_transformers
from jdelta.rl.messages import Message
from jdelta.rl.rollout.prompts import Encoder

LEAST_TRANSFORMERS = "5.20"  # The first that can keep a message's text from becoming a role marker.

Schema = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    problem: str | None = None  # Why it cannot be made.


class Reply(NamedTuple):
    """One of the model's turns."""

    message: Message
    calls: list[Call]


# A made-up chat, which shows how a template writes a call and what follows it.
_CALL = Call("probe_name", {"probe_key": "probe_value"})
_QUESTION = {"role": "user", "content": "probe question"}
_CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
    ],
}
_RESULT = {"role": "tool", "name": _CALL.name, "content": "probe_result"}


def check_transformers() -> None:
    if Version(found := import_transformers().__version__) < Version(LEAST_TRANSFORMERS):
        raise UsageError(
            f"tools and environments need Transformers {LEAST_TRANSFORMERS} or later, not {found}: "
            "pip install --upgrade transformers"
        )


class ToolChat:
    """Making one raises unless the model's chat template can express tools."""

    def __init__(self, checkpoint: Checkpoint, encoder: Encoder) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer
        self._encoder = encoder
        self._head = self._probe_head()
        self._format = self._probe_format()

    def read(self, turn: list[int], before: Sequence[int], schemas: Sequence[Schema]) -> Reply:
        """A turn that cannot be parsed counts as one bad call.

        Args:
            before: The prompt or the results that it follows, which may have begun it.
        """
        return self._read(self._format, turn, before, schemas)

    def write(self, results: Sequence[Message], room: int) -> list[int] | None:
        """The ids from the end of a turn to the start of the next. None if over `room` of them."""
        if sum(len(result["content"]) for result in results) > room * self._longest_token:
            return None  # Tokenising it could take minutes.
        ids = self._encoder.literally([_QUESTION, _CALLING, *results], "a tool's result")
        if ids[: len(self._head)] != self._head:
            raise self._refusal("writes a call in different ways, depending on its results")
        ids = ids[len(self._head) :]
        return ids if len(ids) <= room else None

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _read(
        self,
        how: Mapping[str, Any],
        turn: list[int],
        before: Sequence[int],
        schemas: Sequence[Schema],
    ) -> Reply:
        try:
            parsed = self._tokenizer.parse_response(
                turn, how, prefix=list(before), tools=list(schemas)
            )
        except (ValueError, TypeError, RecursionError) as error:
            reason = str(error).partition("\n")[0]
            problem = f"The call is malformed: {reason:.200}"
            message = {"role": "assistant", "content": self._encoder.decode(turn)}
            return Reply(message, [Call("unknown", {}, problem)])
        message = {"role": "assistant"} | parsed | {"content": parsed.get("content") or ""}
        calls = list(map(_call, message.pop("tool_calls", None) or ()))
        if calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        return Reply(message, calls)

    def _probe_head(self) -> list[int]:
        """The made-up chat's ids, as far as the token at which a model would stop its call."""
        if not self._checkpoint.chat_template:
            raise self._refusal("is missing")
        try:
            ids = self._encoder.literally([_QUESTION, _CALLING, _RESULT], "a tool call")
        except UsageError as error:
            raise self._refusal(f"cannot express tools ({error})") from None
        text = self._tokenizer.decode(ids)
        if "probe_value" not in text or _RESULT["content"] not in text:
            raise self._refusal("cannot express tools: it leaves out their calls or their results")
        for end, token in enumerate(ids, 1):
            head = self._tokenizer.decode(ids[:end]) if token in self._checkpoint.eos_ids else ""
            if "probe_value" in head and _RESULT["content"] not in head:
                return ids[:end]
        raise self._refusal(
            "does not end a tool call with an EOS token, so sampling would not stop"
        )

    def _probe_format(self) -> Mapping[str, Any]:
        """The tokenizer's response template, or the known one that reads the made-up call."""
        if own := self._tokenizer.response_template:
            return own
        asked = self._encoder.literally([_QUESTION], "a question")
        start = next(
            (i for i, (a, b) in enumerate(zip(asked, self._head, strict=False)) if a != b),
            len(asked),
        )
        ends = self._tokenizer.convert_ids_to_tokens(sorted(self._checkpoint.eos_ids))
        for how in _known_formats(list(filter(None, ends))):
            if self._read(how, self._head[start:], self._head[:start], []).calls == [_CALL]:
                return how
        raise self._refusal(
            "writes tool calls in a form that jdelta does not know",
            advice="set the tokenizer's response_template, and pass it as processing_class",
        )

    def _refusal(
        self,
        problem: str,
        advice: str = "pass a processing_class that has another, or use --chat-template",
    ) -> UsageError:
        return UsageError(f"the chat template of {self._checkpoint.name} {problem}; {advice}")


def _call(parsed: Any) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return Call("unknown", {}, "The call is malformed: it has no name.")
    arguments = function.get("arguments")
    if isinstance(arguments, dict | None):
        return Call(function["name"], arguments or {})
    problem = f"The arguments must be a JSON object, not {reprlib.repr(arguments)}."
    return Call(function["name"], {}, problem)


def _known_formats(ends: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Transformers' response templates, for a model whose turns end with any of `ends`."""
    end = f"(?:{'|'.join(map(re.escape, ends))})"
    in_tags = {  # Qwen2.5, Qwen3 and Hermes.
        "open_pattern": r"\n?<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "transform": {"type": "function", "function": "{content}"},
    }
    bare = {  # Llama 3.1 to 3.3.
        "open_pattern": r'\{\s*"name"\s*:\s*"(?P<name>[^"]*)"\s*,\s*"(?:parameters|arguments)"\s*:',
        "close_pattern": rf"\}}\s*{end}",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    for calls in (in_tags, bare):
        yield {
            # Of what comes before a turn, only a thought that has been opened is part of it.
            "start_anchor_pattern": r"(?s)\A.*?(?=<think>\s*\Z|\Z)",
            "fields": {
                "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
                "tool_calls": calls | {"content": "json", "repeats": True},
                "content": {"close_pattern": end, "content_args": {"strip": False}},
            },
        }
