"""Prompts and chat messages as token ids, with none of their text lost on the way."""

import datetime
import functools
import json
import math
import re
import reprlib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from jdelta import notices
from jdelta.errors import UsageError

if TYPE_CHECKING:  # A dataset's messages are checked before JAX, which takes seconds, is imported.
    from jdelta.models.huggingface import HFCheckpoint

Message = dict[str, Any]
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray
Variables = Mapping[str, Any]  # A chat template's keyword arguments.
_Render = Callable[[list[Message]], str]

_LIST_OF_DICTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_SPEAKER = re.compile(r"""(['"])(role|from)\1\s*:""")
_DATE = re.compile(r"""\bstrftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TOOL_ROLES = ("tool", "ipython")  # Their content may be any JSON, which templates write out.
_TEXT_PARTS = ("text", "input_text", "output_text")
_LABELS = ("role", "content", "name", "tool_call_id")  # A message's other keys may hold its text.

# A made-up chat with one tool, which shows how a template writes a call and what follows it.
_PROBE_CALL = {"name": "probe_name", "arguments": {"probe_key": "probe_value"}}
_PROBE_CALLS = [{"type": "function", "function": _PROBE_CALL}]
PROBE_CHAT: list[Message] = [
    {"role": "user", "content": "probe question"},
    {"role": "assistant", "content": "", "tool_calls": _PROBE_CALLS},
    {"role": "tool", "name": "probe_name", "content": "probe_result"},
]
_PROBE_PROPERTIES = {"probe_key": {"type": "string", "description": "Text."}}
_PROBE_PARAMETERS = {"type": "object", "properties": _PROBE_PROPERTIES, "required": ["probe_key"]}
_PROBE_TOOL = {"name": "probe_name", "description": "A tool.", "parameters": _PROBE_PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _PROBE_TOOL}]


def is_chat(prompt: Any) -> bool:
    """Returns whether a prompt is a sequence of messages, or one message."""
    prompt = _unwrapped(prompt)
    if isinstance(prompt, list | tuple):
        return len(prompt) > 0 and isinstance(prompt[0], Mapping)
    return isinstance(prompt, Mapping)


def plain_messages(chat: Any, what: str, tools: Any = None) -> list[Message]:
    """Returns messages whose content is a string or a tool's JSON, and whose arguments are dicts.

    Args:
        chat: Messages, or one message.
        what: Names the prompt in errors.
        tools: Any schemas that go to the template with it.
    """
    messages = []
    for number, message in enumerate([chat] if isinstance(chat, Mapping) else chat, 1):
        where = f"message {number} of {what}"
        keys = list(message) if isinstance(message, Mapping) else []
        is_call = "tool_calls" in keys and message["tool_calls"] is not None
        if "role" not in keys or not ("content" in keys or is_call):
            raise UsageError(f"{where} needs a 'role' and a 'content', and has the keys {keys}")
        # A table's column of messages gives each of them every key, empty where it had none.
        given = {key: x for key, x in message.items() if _unwrapped(x) not in (None, [])}
        content = given.get("content", "" if is_call or message["role"] == "assistant" else None)
        try:
            content = content_text(content, where)
        except UsageError:
            if message["role"] not in _TOOL_ROLES or content is None:
                raise
        messages.append(given | {"role": message["role"], "content": content})
    parameters = _parameters(tools)
    return with_arguments(messages, lambda function: _own_arguments(function, parameters, what))


def with_arguments(chat: Any, change: Callable[[Mapping[str, Any]], Any]) -> list[Message]:
    """Returns a copy of messages, in which each call has the arguments that `change` gives it."""

    def changed(call: Any) -> Any:
        if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
            return {**call, "function": changed(call["function"])}
        has_arguments = isinstance(call, Mapping) and "arguments" in call
        return {**call, "arguments": change(call)} if has_arguments else call

    def copied(message: Message) -> Message:
        calls = _unwrapped(message.get("tool_calls"))
        is_list = isinstance(calls, list | tuple)
        return {**message, "tool_calls": list(map(changed, calls))} if is_list else message

    return list(map(copied, chat))


def _parameters(tools: Any) -> dict[str, Collection[str]]:
    """Returns the names of each tool's parameters, for the tools that are given as schemas."""
    functions = [x.get("function", x) for x in tools or () if isinstance(x, Mapping)]
    return {
        function["name"]: function["parameters"].get("properties", ())
        for function in functions
        if "name" in function and isinstance(function.get("parameters"), Mapping)
    }


def _own_arguments(
    function: Mapping[str, Any], parameters: Mapping[str, Collection[str]], what: str
) -> Any:
    """Returns a call's arguments as a dict, less the nulls that a table added for other tools."""
    name, arguments = function.get("name"), function["arguments"]
    if isinstance(arguments, str):  # As in OpenAI's API.
        try:
            arguments = json.loads(arguments or "{}")
        except ValueError as error:
            problem = f"in {what}, the arguments of a call to {name!r} are not JSON: {error}"
            raise UsageError(problem) from None
    if not isinstance(arguments, Mapping):
        return {} if arguments is None else arguments
    own = parameters.get(str(name), arguments)
    return {key: _unwrapped(x) for key, x in arguments.items() if x is not None or key in own}


def is_written_out(text: str) -> bool:
    """Returns whether a string is messages as JSON or Python writes them, not a prompt's text."""
    return bool(_LIST_OF_DICTS.fullmatch(text) and _SPEAKER.search(text))


def parse_messages(text: str, what: str) -> Any:
    """Returns the messages that are written out as JSON in `text`, which errors call `what`."""
    try:
        return json.loads(text)
    except ValueError:
        raise UsageError(
            f"{what} looks like chat messages, but is not JSON. pandas writes a list into a CSV "
            "as Python's text; save the table with to_json(orient='records', lines=True) instead"
        ) from None


def encodable(text: str) -> str:
    """Replaces each half of a surrogate pair, as from a file's name, since UTF-8 has none."""
    return text.encode(errors="replace").decode()


def _unwrapped(value: Any) -> Any:
    """Turns an array into a list, since pandas gives a Parquet file's lists as NumPy arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def content_text(content: Any, where: str) -> str:
    """Returns a message's content as text. A template may drop or misprint a list of parts."""
    content = _unwrapped(content)
    if isinstance(content, str):
        return content
    if isinstance(content, int) or (isinstance(content, float) and math.isfinite(content)):
        return str(content)
    if isinstance(content, list | tuple):
        return "".join(content_text(part, where) for part in content)
    if isinstance(content, Mapping):
        if content.get("type", "text") in _TEXT_PARTS and isinstance(content.get("text"), str):
            return content["text"]
        kind = f"a part of type {content['type']!r}" if "type" in content else "a dict"
        raise UsageError(f"{where} has {kind} with no text, and the model reads only text")
    raise UsageError(f"the content of {where} is {content!r:.40}, not text")


def prompt_list(prompts: Any) -> list[Prompt]:
    """Returns a list of prompts, from that or from a single one."""
    if isinstance(prompts, str | Mapping | int | None):
        return [prompts]  # type: ignore[list-item]
    items = list(_unwrapped(prompts))
    return [items] if items and isinstance(items[0], Mapping | int | np.integer) else items


class PromptEncoder:
    """Turns one model's prompts into token ids.

    Args:
        checkpoint: The model.
        today: The date, for a chat template that prints it. By default, that at each prompt.
        variables: The chat template's variables.
        most: The most tokens in a prompt. A longer one loses its first ones.
    """

    def __init__(
        self,
        checkpoint: "HFCheckpoint",
        today: datetime.datetime | None = None,
        variables: Variables | None = None,
        most: int | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._today = today
        self._variables = variables or {}
        self._most = most
        self._json_text: dict[str, bool] = {}  # By template.
        self._mark = secrets.token_hex(8)
        self._warnings = notices.Once()

    def encode(
        self, prompt: Any, what: str, variables: Variables | None = None, untrusted: str = ""
    ) -> list[int]:
        """Returns a prompt's token ids. A string or an assistant's last message is left open.

        `what` names the prompt in errors, and `variables` add to the encoder's. `untrusted` is
        others' text in a chat. If it spells a role marker, the chat is encoded `literally`.
        """
        config = self._checkpoint.config
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, what, add_bos=True)
        elif is_chat(prompt):
            if not isinstance(variables, Mapping | None):
                given = reprlib.repr(variables)
                raise UsageError(f"chat_template_kwargs must be a dict, not {given}")
            variables = {**self._variables, **(variables or {})}
            chat = plain_messages(prompt, what, variables.get("tools"))
            text = self._render_whole(chat, what, variables)
            prompt = self._tokenize(text, what, add_bos=False)  # The template has any BOS.
            if untrusted and any(token in untrusted for token in self._added_tokens):
                prompt = self.literally(chat, what, variables)
        ids = _token_ids(prompt, config.vocab_size, f"{what} is not a string, chat messages,")
        if not ids.size:
            raise UsageError(f"{what} is empty")
        if self._most and ids.size > self._most:
            loss = f"{what} has {ids.size} tokens, and keeps only its last {self._most}"
            self._warnings.warn(f"{loss}, as will any others past max_prompt_length", "shortened")
            ids = ids[-self._most :]
        if ids.size >= config.max_position_embeddings:
            raise UsageError(
                f"{what} has {ids.size} tokens, which leaves no room in a context of "
                f"{config.max_position_embeddings}"
            )
        return ids.tolist()

    def encode_completion(self, completion: Any, what: str) -> list[int]:
        """Returns the token ids of a completion, which may be empty. Text gets no BOS or EOS."""
        if isinstance(completion, str):
            return self._tokenize(completion, what, add_bos=False) if completion else []
        vocab = self._checkpoint.config.vocab_size
        return _token_ids(completion, vocab, f"{what} is not a string").ravel().tolist()

    def literally(
        self, chat: list[Message], what: str, variables: Variables | None = None
    ) -> list[int]:
        """Returns a chat's ids, in which only the template's own text gives control tokens."""
        options = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True}
        return self._apply(chat, what, {**self._variables, **(variables or {}), **options})

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        return [token for token in self._checkpoint.tokenizer.get_added_vocab() if token.strip()]

    def _template(self, variables: Variables) -> str:
        """Returns the chat template with the date written in, as it can be passed no function."""
        template = self._checkpoint.chat_template(has_tools=bool(variables.get("tools")))
        today = self._today
        if today is None:
            return template
        return _DATE.sub(lambda call: json.dumps(today.strftime(call[2])), template)

    def _tokenize(self, text: str, what: str, *, add_bos: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"{what} has a broken character, {text[error.start]!r}") from None
        tokenizer = self._checkpoint.tokenizer
        encoding = tokenizer(
            text, add_special_tokens=add_bos, return_special_tokens_mask=True, verbose=False
        )
        ids, is_added = encoding["input_ids"], encoding["special_tokens_mask"]
        # A string that has been through a template has its BOS already.
        return ids[1:] if len(ids) > 1 and is_added[0] and ids[0] == ids[1] else ids

    def _render_whole(self, chat: list[Message], what: str, variables: Variables) -> str:
        """Renders a chat. It raises if a message or call is dropped, and warns of lesser losses."""
        template = self._template(variables)
        if not template:
            model = self._checkpoint.name
            raise UsageError(f"{model} has no chat template; give {what} as a string")
        unused = [name for name in variables if str(name) not in template]
        if unused:
            self._warnings.warn(f"the chat template has no use for {notices.listing(unused)}")
        render = functools.partial(self._render, what=what, variables=variables)
        if len(chat) > 1 and chat[-1] == {"role": "assistant", "content": ""}:
            chat = chat[:-1]
        text = render(chat)
        self._check_contents(chat, text, render, what)
        self._check_other_keys(chat, text, render, what)
        return text

    def _check_contents(self, chat: list[Message], text: str, render: _Render, what: str) -> None:
        # The same words may be in the result by chance, so marks show where each message goes.
        marks = [f"{self._mark}{number}." for number in range(len(chat))]
        shown = set(re.findall(rf"{self._mark}\d+\.", render(list(map(_marked, chat, marks)))))
        eos = self._checkpoint.tokenizer.eos_token
        position = 0
        for index, (message, mark) in enumerate(zip(chat, marks, strict=True)):
            where = f"message {index + 1} of {what}"
            content = message["content"].strip() if isinstance(message["content"], str) else ""
            if message["content"] and mark not in shown:
                role = message["role"]
                raise UsageError(f"the chat template leaves out {where}, whose role is {role!r}")
            start = text.find(content, position)
            if start >= 0:
                position = start
            elif content not in text:
                self._warnings.warn(f"the chat template alters the text of {where}", "altered")
            if eos and eos in content:
                problem = f"{where} holds {eos}; has it been through a template?"
                self._warnings.warn(problem, "templated")

    def _check_other_keys(self, chat: list[Message], text: str, render: _Render, what: str) -> None:
        """Renders the chat once without each key, however many of its messages have it."""
        numbers = {key: n for n, message in reversed(list(enumerate(chat, 1))) for key in message}
        for key in numbers.keys() - _LABELS:
            try:
                without = render([{k: x for k, x in m.items() if k != key} for m in chat])
            except UsageError:  # Then the template reads it.
                continue
            if without != text:
                continue
            loss = f"the chat template ignores {key!r} in message {numbers[key]} of {what}"
            if key == "tool_calls":
                raise UsageError(f"{loss}; give it one that has tools, as --chat-template chatml")
            self._warnings.warn(loss, key)

    def _render(self, chat: list[Message], what: str, variables: Variables) -> str:
        return self._apply(chat, what, {**variables, "tokenize": False})

    def _apply(self, chat: list[Message], what: str, options: Variables) -> Any:
        template = self._template(options)
        is_open = chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls")
        if any(m.get("tool_calls") for m in chat) and self._wants_json_text(template):
            chat = with_arguments(chat, _as_json_text)
        try:
            return self._checkpoint.tokenizer.apply_chat_template(
                chat,
                add_generation_prompt=not is_open,
                continue_final_message=is_open,
                chat_template=template,
                **options,
            )
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja at line {error.lineno}: {error.message}"
            raise UsageError(f"the chat template {problem}") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise UsageError(f"the chat template refuses {what}: {error!s:.300}") from error

    def _wants_json_text(self, template: str) -> bool:
        """Returns whether a template takes a call's arguments only as a string, like DeepSeek's."""

        def has_json(chat: list[Message]) -> bool:
            try:
                text = self._checkpoint.tokenizer.apply_chat_template(
                    chat, PROBE_TOOLS, chat_template=template, tokenize=False
                )
            except Exception:
                return False
            return re.search(r'"probe_key": ?"probe_value"', text) is not None

        if template not in self._json_text:
            as_text = with_arguments(PROBE_CHAT, _as_json_text)
            self._json_text[template] = has_json(as_text) and not has_json(PROBE_CHAT)
        return self._json_text[template]


def _as_json_text(function: Mapping[str, Any]) -> str:
    return json.dumps(function["arguments"], ensure_ascii=False)


def _token_ids(value: Any, vocab: int, problem: str) -> np.ndarray:
    """Returns int[tokens], or raises `problem` with the first item that is no token id."""
    try:
        ids = np.asarray(value)
    except ValueError:  # It is ragged.
        ids = np.array(None)
    is_whole = ids.ndim == 1 and ids.dtype.kind in "iu"
    if not ids.size or (is_whole and ids.min() >= 0 and ids.max() < vocab):
        return ids
    items = _unwrapped(value)
    items = items if isinstance(items, list | tuple) else [value]
    culprit = next((x for x in items if not (isinstance(x, int) and 0 <= x < vocab)), value)
    described = reprlib.repr(culprit)
    if isinstance(culprit, list):
        described = f"it has the list {described} inside it, where a token id should be"
    elif hasattr(culprit, "token_ids"):
        described = f"it is a {type(culprit).__name__}; give its token_ids"
    raise UsageError(f"{problem} or token ids below {vocab}: {described}")


def _marked(message: Message, mark: str) -> Message:
    return message | {"content": mark if isinstance(message["content"], str) else {"mark": mark}}
