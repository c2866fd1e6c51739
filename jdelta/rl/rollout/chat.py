"""Reads tool calls from a model's turn, and writes their results as token ids.

Transformers parses a turn, from a response template. jdelta has one for each of two forms of call,
and in those it also finds the valid calls that a template's patterns miss.

A chat is never rendered twice. Each result's ids are appended to those that were sampled, so it
does not matter if the template would write an earlier turn in another way.
"""

import contextlib
import functools
import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.version import Version

from jdelta.engine.prompts import PROBE_CHAT, PROBE_TOOLS, Message, PromptEncoder
from jdelta.errors import UsageError
from jdelta.models.huggingface import HFCheckpoint, import_transformers

Schema = dict[str, Any]

THINK = "<think>"
_END_OF_THOUGHT = "</think>"
_TAG = re.compile(r"<tool_call>\s*")
_OBJECT = re.compile(r'(?=\{\s*"(?:type|name|parameters|arguments)")')
# Given a call as JSON, Transformers converts its arguments to the types in its tool's schema.
_WHOLE_JSON = {"start_anchor": "\0", "fields": {"call": {"content": "json"}}}

LEAST_TRANSFORMERS = "5.20"  # The first that can keep a message's text from becoming a role marker.

_QUESTION, _CALLING, _RESULT = PROBE_CHAT


class ToolCall(NamedTuple):
    """A call of a tool, as the model wrote it."""

    name: str
    arguments: Mapping[str, Any]
    problem: str | None = None  # Why it cannot be made.


class Reply(NamedTuple):
    """One of the model's turns, parsed."""

    message: Message
    calls: list[ToolCall]


class _CallSpan(NamedTuple):
    """A call, and its place in a text."""

    call: ToolCall
    start: int
    end: int


class CallFormat(NamedTuple):
    """A way in which models write their turns and calls."""

    template: Mapping[str, Any]  # Transformers' response template.
    # Finds the calls in an answer, given the tools' names, where the template has failed.
    find_calls: Callable[[str, Collection[str]], list[_CallSpan]] | None = None
    is_bare: bool = False  # Nothing marks a call, so one that fails to parse may be prose.


class TurnParser:
    """Reads one model's turns.

    Args:
        checkpoint: The model.
        call_format: By default, the tokenizer's response template. With none, a turn is text.
    """

    def __init__(self, checkpoint: HFCheckpoint, call_format: CallFormat | None = None) -> None:
        self._checkpoint = checkpoint
        own = checkpoint.has_tokenizer and getattr(checkpoint.tokenizer, "response_template", None)
        self.call_format = call_format or (CallFormat(own) if own else None)

    def read(self, turn: list[int], before: Sequence[int], schemas: Sequence[Schema] = ()) -> Reply:
        """Parses a turn. One that cannot be parsed is all text, and may count as one bad call.

        Args:
            turn: The tokens that the model sampled.
            before: The prompt or the results that they follow, which may have begun the turn.
            schemas: Of the tools that it may call.
        """
        if self.call_format is None or not turn:
            return Reply(self._as_text(turn), [])
        tools = {"tools": list(schemas)} if schemas else {}
        try:
            parsed = self._checkpoint.tokenizer.parse_response(
                turn, self.call_format.template, prefix=list(before), **tools
            )
        except (ValueError, TypeError, RecursionError) as error:
            return self._recover(turn, before, schemas) or self._unreadable(turn, error)
        if turn[-1] in self._checkpoint.eos_ids and isinstance(parsed.get("content"), str):
            ending = self._checkpoint.tokenizer.decode(turn[-1:])  # The template may not know it.
            parsed["content"] = parsed["content"].removesuffix(ending)
        reply = _reply(parsed, list(map(_call, parsed.pop("tool_calls", None) or ())))
        if self.call_format.is_bare and not reply.calls:
            return self._recover(turn, before, schemas) or reply
        return reply

    def _as_text(self, turn: list[int]) -> Message:
        return {"role": "assistant", "content": self._checkpoint.decode(turn)}

    def _unreadable(self, turn: list[int], error: Exception) -> Reply:
        message = self._as_text(turn)
        if (
            self.call_format
            and self.call_format.is_bare
            and not _OBJECT.match(message["content"].lstrip())
        ):
            return Reply(message, [])
        reason = str(error).partition("\n")[0]
        return Reply(message, [ToolCall("unknown", {}, f"The call is malformed: {reason:.200}")])

    def _recover(
        self, turn: list[int], before: Sequence[int], schemas: Sequence[Schema]
    ) -> Reply | None:
        """Reads the calls that follow any thought as JSON. None if there are no valid ones."""
        call_format = self.call_format
        if not (call_format and call_format.find_calls):
            return None
        tokenizer = self._checkpoint.tokenizer
        begun = re.sub(
            call_format.template["start_anchor_pattern"], "", tokenizer.decode(list(before))
        )
        text = begun + tokenizer.decode(turn[:-1] if turn[-1] in self._checkpoint.eos_ids else turn)
        thought, answer = _split_thought(text)
        spans = call_format.find_calls(answer, {schema["function"]["name"] for schema in schemas})
        if not spans:
            return None
        calls = [self._typed(x.call, schemas) for x in spans]
        content = answer[: spans[0].start]
        if call_format.is_bare:  # As its template does, this leaves the thought in the text.
            return _reply({"content": (thought + content).strip()}, calls)
        thought = thought.strip().removeprefix(THINK).removesuffix(_END_OF_THOUGHT).strip()
        reasoning = {"reasoning_content": thought} if thought else {}
        return _reply(reasoning | {"content": content.strip()}, calls)

    def _typed(self, call: ToolCall, schemas: Sequence[Schema]) -> ToolCall:
        text = json.dumps({"function": {"name": call.name, "arguments": call.arguments}})
        parse = self._checkpoint.tokenizer.parse_response
        return _call(parse(text, _WHOLE_JSON, prefix="", tools=list(schemas))["call"])


def _known_formats(header: str, ends: Collection[str]) -> Iterator[CallFormat]:
    """Yields the formats of Qwen2.5, Qwen3 and Hermes, and of Llama 3.1 to 3.3.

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
    yield CallFormat(anchor | {"fields": tagged}, _tagged_calls)
    yield CallFormat(anchor | {"fields": bare}, _bare_calls, is_bare=True)


def _split_thought(text: str) -> tuple[str, str]:
    """Splits a turn into its tagged thought and its answer. An open thought leaves no answer."""
    if not text.lstrip().startswith(THINK):
        return "", text
    thought, end, answer = text.partition(_END_OF_THOUGHT)
    return thought + end, answer


def _tagged_calls(answer: str, names: Collection[str]) -> list[_CallSpan]:
    """Finds the call after each opening tag, if all are valid. One may hold a closing tag."""
    spans = list(_calls_after(_TAG, answer))
    return [] if any(x.call.problem for x in spans) else spans


def _bare_calls(answer: str, names: Collection[str]) -> list[_CallSpan]:
    """Finds the calls of known tools that begin the answer, or else one that ends it.

    Any others are quoted in its prose.
    """
    spans = [
        x for x in _calls_after(_OBJECT, answer) if x.call.name in names and not x.call.problem
    ]
    leading: list[_CallSpan] = []
    for x in spans:
        gap = answer[leading[-1].end if leading else 0 : x.start]
        if gap.replace("<|python_tag|>", "").strip(" \n;,"):
            break
        leading.append(x)
    return leading or [x for x in spans[-1:] if not answer[x.end :].strip()]


def _calls_after(opening: re.Pattern[str], text: str) -> Iterator[_CallSpan]:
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
        yield _CallSpan(_call(value if is_whole else None), match.start(), end)


def _reply(fields: Mapping[str, Any], calls: list[ToolCall]) -> Reply:
    message = {"role": "assistant", **fields, "content": fields.get("content") or ""}
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return Reply(message, calls)


def _call(parsed: Any) -> ToolCall:
    function = parsed.get("function", parsed) if isinstance(parsed, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return ToolCall("unknown", {}, "The call is malformed: it has no name.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # As in OpenAI's API.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(arguments, dict | None):
        return ToolCall(function["name"], arguments or {})
    problem = f"The arguments must be a JSON object, not {reprlib.repr(arguments)}."
    return ToolCall(function["name"], {}, problem)


_CALL = ToolCall(**_CALLING["tool_calls"][0]["function"])


def check_transformers() -> None:
    if Version(installed := import_transformers().__version__) < Version(LEAST_TRANSFORMERS):
        raise UsageError(
            f"tools and environments need Transformers {LEAST_TRANSFORMERS} or later, not "
            f"{installed}: pip install --upgrade transformers"
        )


class ToolChat:
    """Reads and writes a model's tool calls. It refuses a chat template that cannot express them.

    Attributes:
        parser: Reads the model's turns.
    """

    def __init__(self, checkpoint: HFCheckpoint, encoder: PromptEncoder) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer
        self._encoder = encoder
        self._head = self._probe_head()
        self.parser = self._probe_parser()

    def write(self, results: Sequence[Message], room: int, after: int) -> list[int] | None:
        """Returns the ids from the end of a turn to the start of the next, or None if too many.

        Args:
            results: The tools' messages.
            room: The most ids.
            after: The turn's last token. If a stop string ended it, it is given its EOS here.
        """
        if sum(len(result["content"]) for result in results) > room * self._longest_token:
            return None  # Tokenising it could take minutes.
        ids = self._encode([_QUESTION, _CALLING, *results], "a tool's result")
        if ids[: len(self._head)] != self._head:
            raise self._refusal("writes a call in different ways, depending on its results")
        ids = ids[len(self._head) - (after not in self._checkpoint.eos_ids) :]
        return ids if len(ids) <= room else None

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _encode(self, chat: Sequence[Message], what: str) -> list[int]:
        return self._encoder.literally(list(chat), what, {"tools": PROBE_TOOLS})

    def _probe_head(self) -> list[int]:
        """Returns the made-up chat's ids, up to the token at which a model would stop its call."""
        if not self._checkpoint.chat_template(has_tools=True):
            raise self._refusal("is missing")
        try:
            ids = self._encode(PROBE_CHAT, "a tool call")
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

    def _probe_parser(self) -> TurnParser:
        """Makes the parser: the tokenizer's own, or the known form that reads the made-up call."""
        if (own := TurnParser(self._checkpoint)).call_format:
            return own
        asked = self._encode([_QUESTION], "a question")
        start = _shared_length(asked, self._head)
        ends = self._tokenizer.convert_ids_to_tokens(sorted(self._checkpoint.eos_ids))
        for call_format in _known_formats(self._probe_header(), list(filter(None, ends))):
            known = TurnParser(self._checkpoint, call_format)
            if known.read(self._head[start:], self._head[:start]).calls == [_CALL]:
                return known
        raise self._refusal(
            "writes tool calls in a form that jdelta does not know",
            advice="set the tokenizer's response_template, and pass it as processing_class",
        )

    def _probe_header(self) -> str:
        """Returns the text that opens the model's turn, up to any thought."""
        backwards = []
        for chat in ([_QUESTION], PROBE_CHAT):
            text = self._tokenizer.decode(self._encode(chat, "a question"))
            ending = text.rpartition(chat[-1]["content"])[2]
            backwards.append(ending.partition(THINK)[0][::-1])
        return backwards[0][: _shared_length(*backwards)][::-1]

    def _refusal(
        self,
        problem: str,
        advice: str = "pass a processing_class that has another, or use --chat-template",
    ) -> UsageError:
        return UsageError(f"the chat template of {self._checkpoint.name} {problem}; {advice}")


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the longest prefix that both have."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
