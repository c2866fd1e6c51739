"""Reads a model's turn as a message: its thought, its text and its tool calls.

Transformers does the parsing, from a response template. jdelta has one for each of two forms of
call, and in those it also finds the valid calls that a template's patterns miss.
"""

import contextlib
import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jdelta.engine.prompts import Message
from jdelta.models.huggingface import HFCheckpoint

Schema = dict[str, Any]

THINK = "<think>"
_END_OF_THOUGHT = "</think>"
_TAG = re.compile(r"<tool_call>\s*")
_OBJECT = re.compile(r'(?=\{\s*"(?:type|name|parameters|arguments)")')
# Given a call as JSON, Transformers converts its arguments to the types in its tool's schema.
_WHOLE_JSON = {"start_anchor": "\0", "fields": {"call": {"content": "json"}}}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    problem: str | None = None  # Why it cannot be made.


class Reply(NamedTuple):
    """One of the model's turns."""

    message: Message
    calls: list[Call]


class _Found(NamedTuple):
    """A call, and its place in a text."""

    call: Call
    start: int
    end: int


class Form(NamedTuple):
    """A way of writing turns."""

    template: Mapping[str, Any]  # Transformers' response template.
    # Finds the calls in an answer, given the tools' names, where the template has failed.
    find_calls: Callable[[str, Collection[str]], list[_Found]] | None = None
    is_bare: bool = False  # Nothing marks a call, so one that fails to parse may be prose.


class Parser:
    """Reads one model's turns.

    Args:
        checkpoint: The model.
        form: By default, the tokenizer's response template. With neither, a turn is all text.
    """

    def __init__(self, checkpoint: HFCheckpoint, form: Form | None = None) -> None:
        self._checkpoint = checkpoint
        own = checkpoint.has_tokenizer and getattr(checkpoint.tokenizer, "response_template", None)
        self.form = form or (Form(own) if own else None)

    def read(self, turn: list[int], before: Sequence[int], schemas: Sequence[Schema] = ()) -> Reply:
        """Parses a turn. One that cannot be parsed is all text, and may count as one bad call.

        Args:
            turn: The tokens that the model sampled.
            before: The prompt or the results that they follow, which may have begun the turn.
            schemas: Of the tools that it may call.
        """
        if self.form is None or not turn:
            return Reply(self._as_text(turn), [])
        tools = {"tools": list(schemas)} if schemas else {}
        try:
            parsed = self._checkpoint.tokenizer.parse_response(
                turn, self.form.template, prefix=list(before), **tools
            )
        except (ValueError, TypeError, RecursionError) as error:
            return self._recover(turn, before, schemas) or self._unreadable(turn, error)
        if turn[-1] in self._checkpoint.eos_ids and isinstance(parsed.get("content"), str):
            ending = self._checkpoint.tokenizer.decode(turn[-1:])  # The template may not know it.
            parsed["content"] = parsed["content"].removesuffix(ending)
        reply = _reply(parsed, list(map(_call, parsed.pop("tool_calls", None) or ())))
        if self.form.is_bare and not reply.calls:
            return self._recover(turn, before, schemas) or reply
        return reply

    def _as_text(self, turn: list[int]) -> Message:
        return {"role": "assistant", "content": self._checkpoint.decode(turn)}

    def _unreadable(self, turn: list[int], error: Exception) -> Reply:
        message = self._as_text(turn)
        if self.form and self.form.is_bare and not _OBJECT.match(message["content"].lstrip()):
            return Reply(message, [])
        reason = str(error).partition("\n")[0]
        return Reply(message, [Call("unknown", {}, f"The call is malformed: {reason:.200}")])

    def _recover(
        self, turn: list[int], before: Sequence[int], schemas: Sequence[Schema]
    ) -> Reply | None:
        """Reads the calls that follow any thought as JSON. None if there are no valid ones."""
        form = self.form
        if not (form and form.find_calls):
            return None
        tokenizer = self._checkpoint.tokenizer
        begun = re.sub(form.template["start_anchor_pattern"], "", tokenizer.decode(list(before)))
        text = begun + tokenizer.decode(turn[:-1] if turn[-1] in self._checkpoint.eos_ids else turn)
        thought, answer = _split_thought(text)
        found = form.find_calls(answer, {schema["function"]["name"] for schema in schemas})
        if not found:
            return None
        calls = [self._typed(x.call, schemas) for x in found]
        content = answer[: found[0].start]
        if form.is_bare:  # As its template does, this leaves the thought in the text.
            return _reply({"content": (thought + content).strip()}, calls)
        thought = thought.strip().removeprefix(THINK).removesuffix(_END_OF_THOUGHT).strip()
        reasoning = {"reasoning_content": thought} if thought else {}
        return _reply(reasoning | {"content": content.strip()}, calls)

    def _typed(self, call: Call, schemas: Sequence[Schema]) -> Call:
        text = json.dumps({"function": {"name": call.name, "arguments": call.arguments}})
        parse = self._checkpoint.tokenizer.parse_response
        return _call(parse(text, _WHOLE_JSON, prefix="", tools=list(schemas))["call"])


def known_forms(header: str, ends: Collection[str]) -> Iterator[Form]:
    """The forms of Qwen2.5, Qwen3 and Hermes, and of Llama 3.1 to 3.3.

    Args:
        header: The text that the chat template writes before each of the model's turns.
        ends: The tokens that end one.
    """
    end = f"(?:{'|'.join(map(re.escape, ends))})"
    # What follows the last header is part of the turn. With none, so is a thought just opened.
    to_header = f".*{re.escape(header)}|" if header.strip() else ""
    anchor = {"start_anchor_pattern": rf"(?s)\A(?:{to_header}.*?(?={THINK}\s*\Z|\Z))"}
    calls = {"content": "json", "repeats": True}
    tagged = {
        "reasoning_content": {"open": THINK, "close_pattern": rf"{_END_OF_THOUGHT}\s*"},
        "tool_calls": {
            **calls,
            "open_pattern": r"\n?<tool_call>",
            "close_pattern": r"</tool_call>\s*",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close_pattern": end, "content_args": {"strip": False}},
    }
    bare = {
        "tool_calls": {
            **calls,
            "open_pattern": r'\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
            "close_pattern": rf"\}}{end}",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close_pattern": end},
    }
    yield Form(anchor | {"fields": tagged}, _tagged_calls)
    yield Form(anchor | {"fields": bare}, _bare_calls, is_bare=True)


def _split_thought(text: str) -> tuple[str, str]:
    """The thought with its tags, and the answer. A thought that is never closed leaves none."""
    if not text.lstrip().startswith(THINK):
        return "", text
    thought, end, answer = text.partition(_END_OF_THOUGHT)
    return thought + end, answer


def _tagged_calls(answer: str, names: Collection[str]) -> list[_Found]:
    """The call after each opening tag, if all are valid. An argument may hold a closing tag."""
    found = list(_calls_after(_TAG, answer))
    return [] if any(x.call.problem for x in found) else found


def _bare_calls(answer: str, names: Collection[str]) -> list[_Found]:
    """The calls of known tools that begin the answer, or else one that ends it.

    Any others are quoted in its prose.
    """
    found = [
        x for x in _calls_after(_OBJECT, answer) if x.call.name in names and not x.call.problem
    ]
    leading: list[_Found] = []
    for x in found:
        gap = answer[leading[-1].end if leading else 0 : x.start]
        if gap.replace("<|python_tag|>", "").strip(" \n;,"):
            break
        leading.append(x)
    return leading or [x for x in found[-1:] if not answer[x.end :].strip()]


def _calls_after(opening: re.Pattern[str], text: str) -> Iterator[_Found]:
    """Reads the JSON after each match that is not within an earlier one's."""
    end = 0
    for match in opening.finditer(text):
        if match.start() < end:
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(text, match.end())
        except (ValueError, RecursionError):
            value = None
        if isinstance(value, dict) and "parameters" in value:
            value.setdefault("arguments", value["parameters"])
        is_whole = opening is _TAG or (isinstance(value, dict) and "arguments" in value)
        yield _Found(_call(value if is_whole else None), match.start(), end)


def _reply(fields: Mapping[str, Any], calls: list[Call]) -> Reply:
    message = {"role": "assistant", **fields, "content": fields.get("content") or ""}
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return Reply(message, calls)


def _call(parsed: Any) -> Call:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return Call("unknown", {}, "The call is malformed: it has no name.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # As in OpenAI's API.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(arguments, dict | None):
        return Call(function["name"], arguments or {})
    problem = f"The arguments must be a JSON object, not {reprlib.repr(arguments)}."
    return Call(function["name"], {}, problem)
