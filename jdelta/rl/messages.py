"""Chat messages, in the forms that datasets have them in, as the one form that templates take."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jdelta.errors import UsageError

Message = dict[str, Any]

_LIST_OF_DICTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_SPEAKER = re.compile(r"""(['"])(role|from)\1\s*:""")
_TOOL_ROLES = ("tool", "ipython")  # Their content may be any JSON, which templates write out.
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_chat(prompt: Any) -> bool:
    """Whether it is a sequence of messages, or one message."""
    prompt = _unwrapped(prompt)
    if isinstance(prompt, list | tuple):
        return len(prompt) > 0 and isinstance(prompt[0], Mapping)
    return isinstance(prompt, Mapping)


def plain(chat: Any, what: str, tools: Any = None) -> list[Message]:
    """Messages whose content is a string or a tool's JSON, and whose calls have dicts of arguments.

    Args:
        chat: Messages, or one message.
        what: Names the prompt in errors.
        tools: Any schemas that go to the template with it.
    """
    found = []
    for number, message in enumerate([chat] if isinstance(chat, Mapping) else chat, 1):
        where = f"message {number} of {what}"
        keys = list(message) if isinstance(message, Mapping) else []
        is_call = "tool_calls" in keys and message["tool_calls"] is not None
        if "role" not in keys or not ("content" in keys or is_call):
            raise UsageError(f"{where} needs a 'role' and a 'content', and has the keys {keys}")
        # A table's column of messages gives each of them every key, empty where it had none.
        given = {
            key: value for key, value in message.items() if _unwrapped(value) not in (None, [])
        }
        content = given.get("content", "" if is_call or message["role"] == "assistant" else None)
        try:
            content = as_text(content, where)
        except UsageError:
            if message["role"] not in _TOOL_ROLES or content is None:
                raise
        found.append(given | {"role": message["role"], "content": content})
    parameters = _parameters(tools)
    return with_arguments(found, lambda function: _own_arguments(function, parameters, what))


def with_arguments(chat: Any, change: Callable[[Mapping[str, Any]], Any]) -> list[Message]:
    """A copy of some messages, with other arguments in their tool calls.

    Args:
        change: Gives the new ones, from a call's dict of `name` and `arguments`.
    """

    def changed(call: Any) -> Any:
        if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
            return {**call, "function": changed(call["function"])}
        has_arguments = isinstance(call, Mapping) and "arguments" in call
        return {**call, "arguments": change(call)} if has_arguments else call

    return [
        {**message, "tool_calls": list(map(changed, calls))}
        if isinstance(calls := _unwrapped(message.get("tool_calls")), list | tuple)
        else message
        for message in chat
    ]


def _parameters(tools: Any) -> dict[str, Collection[str]]:
    """The names of each tool's parameters, for those that are given as schemas."""
    functions = [x.get("function", x) for x in tools or () if isinstance(x, Mapping)]
    return {
        function["name"]: function["parameters"].get("properties", ())
        for function in functions
        if "name" in function and isinstance(function.get("parameters"), Mapping)
    }


def _own_arguments(
    function: Mapping[str, Any], parameters: Mapping[str, Collection[str]], what: str
) -> Any:
    """A call's arguments as a dict, less the nulls that a table has added for other tools' keys."""
    name, arguments = function.get("name"), function["arguments"]
    if isinstance(arguments, str):  # As in OpenAI's API.
        try:
            arguments = json.loads(arguments or "{}")
        except ValueError as error:
            raise UsageError(
                f"in {what}, the arguments of a call to {name!r} are not JSON: {error}"
            ) from None
    if not isinstance(arguments, Mapping):
        return {} if arguments is None else arguments
    own = parameters.get(str(name), arguments)
    return {key: _unwrapped(x) for key, x in arguments.items() if x is not None or key in own}


def is_written_out(text: str) -> bool:
    """Whether a string is messages as JSON or Python writes them, rather than a prompt's text."""
    return bool(_LIST_OF_DICTS.fullmatch(text) and _SPEAKER.search(text))


def parse(text: str, what: str) -> Any:
    """Messages that are written out as JSON."""
    try:
        return json.loads(text)
    except ValueError:
        raise UsageError(
            f"{what} looks like chat messages, but is not JSON. pandas writes a list into a CSV "
            "as Python's text; save the table with to_json(orient='records', lines=True) instead"
        ) from None


def whole(text: str) -> str:
    """Half of a surrogate pair, as from a file's name or a model's JSON, cannot be encoded."""
    return text.encode(errors="replace").decode()


def _unwrapped(value: Any) -> Any:
    """pandas gives a Parquet file's lists as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_text(content: Any, where: str) -> str:
    """A message's content. A template may drop a list of parts, or print it as Python would."""
    content = _unwrapped(content)
    if isinstance(content, str):
        return content
    if isinstance(content, int) or (isinstance(content, float) and math.isfinite(content)):
        return str(content)
    if isinstance(content, list | tuple):
        return "".join(as_text(part, where) for part in content)
    if isinstance(content, Mapping):
        if content.get("type", "text") in _TEXT_PARTS and isinstance(content.get("text"), str):
            return content["text"]
        kind = f"a part of type {content['type']!r}" if "type" in content else "a dict"
        raise UsageError(f"{where} has {kind} with no text, and the model reads only text")
    raise UsageError(f"the content of {where} is {content!r:.40}, not text")
