"""Prompts as token ids, with none of their text lost on the way."""

import datetime
import functools
import json
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl import messages
from jdelta.rl.messages import Message

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray
_Render = Callable[[list[Message]], str]

_DATE = re.compile(r"""\bstrftime_now\(\s*(['"])(.*?)\1\s*\)""")
_LABELS = ("role", "content", "name", "tool_call_id")  # A message's other keys may hold its text.

# A made-up chat with one tool, which shows how a template writes a call and what follows it.
_PROBE_CALL = {"name": "probe_name", "arguments": {"probe_key": "probe_value"}}
PROBE_CHAT: list[Message] = [
    {"role": "user", "content": "probe question"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "name": "probe_name", "content": "probe_result"},
]
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "Text."}},
    "required": ["probe_key"],
}
_PROBE_TOOL = {"name": "probe_name", "description": "A tool.", "parameters": _PROBE_PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _PROBE_TOOL}]


def as_list(prompts: Any) -> list[Prompt]:
    """A list of prompts, from that or from a single one."""
    if isinstance(prompts, str | Mapping):
        return [prompts]  # type: ignore[list-item]
    found = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [found] if found and isinstance(found[0], Mapping | int | np.integer) else found


class Encoder:
    """Turns one model's prompts into token ids.

    Args:
        checkpoint: The model.
        today: For a chat template that prints the date. By default, the date at each prompt.
        variables: For the chat template.
        most: Tokens. A longer prompt loses its first ones.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        today: datetime.datetime | None = None,
        variables: Mapping[str, Any] | None = None,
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
        self,
        prompt: Any,
        what: str,
        variables: Mapping[str, Any] | None = None,
        untrusted: str = "",
    ) -> list[int]:
        """A string is continued as it is, and so is an assistant's last message.

        `what` names the prompt in errors, and `variables` add to the encoder's. `untrusted` is
        others' text in a chat. If it spells a role marker, the chat is encoded `literally`.
        """
        config = self._checkpoint.config
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, what, add_bos=True)
        elif messages.is_chat(prompt):
            if not isinstance(variables, Mapping | None):
                raise UsageError(
                    f"chat_template_kwargs must be a dict, not {reprlib.repr(variables)}"
                )
            variables = {**self._variables, **(variables or {})}
            chat = messages.plain(prompt, what, variables.get("tools"))
            text = self._render_whole(chat, what, variables)
            prompt = self._tokenize(text, what, add_bos=False)  # The template has any BOS.
            if untrusted and any(token in untrusted for token in self._added_tokens):
                prompt = self.literally(chat, what, variables)
        try:
            ids = np.asarray(prompt)
        except ValueError:  # It is ragged.
            ids = np.array(None)
        if not ids.size:
            raise UsageError(f"{what} is empty")
        if (
            ids.ndim != 1
            or ids.dtype.kind not in "iu"
            or ids.min() < 0
            or ids.max() >= config.vocab
        ):
            raise UsageError(
                f"{what} is not a string, chat messages, or token ids below {config.vocab}: "
                f"{reprlib.repr(_culprit(prompt, config.vocab))}"
            )
        if self._most and ids.size > self._most:
            loss = f"{what} has {ids.size} tokens, and keeps only its last {self._most}"
            self._warnings.warn(f"{loss}, as will any others past max_prompt_length", "shortened")
            ids = ids[-self._most :]
        if ids.size >= config.context:
            raise UsageError(
                f"{what} has {ids.size} tokens, which leaves no room in a context of "
                f"{config.context}"
            )
        return ids.tolist()

    def literally(
        self, chat: list[Message], what: str, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """A chat's ids, of which only those that the template itself writes are control tokens."""
        how = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True}
        return self._apply(chat, what, {**self._variables, **(variables or {}), **how})

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        return [token for token in self._checkpoint.tokenizer.get_added_vocab() if token.strip()]

    def _template(self, variables: Mapping[str, Any]) -> str:
        """With the date written into it, as Transformers lets no function be passed to one."""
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
        found = tokenizer(
            text, add_special_tokens=add_bos, return_special_tokens_mask=True, verbose=False
        )
        ids, is_added = found["input_ids"], found["special_tokens_mask"]
        # A string that has been through a template has its BOS already.
        return ids[1:] if len(ids) > 1 and is_added[0] and ids[0] == ids[1] else ids

    def _render_whole(self, chat: list[Message], what: str, variables: Mapping[str, Any]) -> str:
        """Raises if the template drops a message or a call, and warns once of each lesser loss."""
        template = self._template(variables)
        if not template:
            raise UsageError(
                f"{self._checkpoint.name} has no chat template; give {what} as a string"
            )
        if unused := [name for name in variables if str(name) not in template]:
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
                raise UsageError(
                    f"the chat template leaves out {where}, whose role is {message['role']!r}"
                )
            if (found := text.find(content, position)) >= 0:
                position = found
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

    def _render(self, chat: list[Message], what: str, variables: Mapping[str, Any]) -> str:
        return self._apply(chat, what, {**variables, "tokenize": False})

    def _apply(self, chat: list[Message], what: str, options: Mapping[str, Any]) -> Any:
        template = self._template(options)
        is_open = chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls")
        if any(m.get("tool_calls") for m in chat) and self._wants_json_text(template):
            chat = messages.with_arguments(chat, _as_json_text)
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
        """Whether a template takes a call's arguments only as a string, as DeepSeek's does."""

        def has_json(chat: list[Message]) -> bool:
            try:
                text = self._checkpoint.tokenizer.apply_chat_template(
                    chat, PROBE_TOOLS, chat_template=template, tokenize=False
                )
            except Exception:
                return False
            return re.search(r'"probe_key": ?"probe_value"', text) is not None

        if template not in self._json_text:
            as_text = messages.with_arguments(PROBE_CHAT, _as_json_text)
            self._json_text[template] = has_json(as_text) and not has_json(PROBE_CHAT)
        return self._json_text[template]


def _as_json_text(function: Mapping[str, Any]) -> str:
    return json.dumps(function["arguments"], ensure_ascii=False)


def _culprit(prompt: Any, vocab: int) -> Any:
    """The first item that is no token id, or else the whole prompt."""
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    items = items if isinstance(items, list | tuple) else [prompt]
    return next((x for x in items if not (isinstance(x, int) and 0 <= x < vocab)), prompt)


def _marked(message: Message, mark: str) -> Message:
    return message | {"content": mark if isinstance(message["content"], str) else {"mark": mark}}
