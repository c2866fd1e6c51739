"""Prompts as token ids, with none of their text lost on the way."""

import datetime
import functools
import json
import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl import messages
from jdelta.rl.messages import Message

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray

_DATE = re.compile(r"""\bstrftime_now\(\s*(['"])(.*?)\1\s*\)""")
_LABELS = ("role", "content", "name", "tool_call_id")  # A message's other keys may hold its text.


def as_list(prompts: Any) -> list[Prompt]:
    """A list of prompts, from that or from a single one."""
    if isinstance(prompts, str | Mapping):
        return [prompts]  # type: ignore[list-item]
    found = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [found] if found and isinstance(found[0], Mapping | int | np.integer) else found


class Encoder:
    """Turns one model's prompts into ids, and its ids into text.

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

        `what` names the prompt in errors, and `variables` replace the encoder's. `untrusted` is
        others' text in a chat. If it spells a role marker, the chat is encoded `literally`.
        """
        config = self._checkpoint.config
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt, what, add_bos=True)
        elif messages.is_chat(prompt):
            chat = messages.plain(prompt, what)
            text = self._render_whole(chat, what, variables or self._variables)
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
        return self._apply(chat, what, {**(variables or self._variables), **how})

    def decode(self, ids: Sequence[int]) -> str:
        """Empty for a model that has no tokenizer."""
        if not self._checkpoint.has_tokenizer:
            return ""
        return self._checkpoint.tokenizer.decode(ids, skip_special_tokens=True)

    @functools.cached_property
    def _added_tokens(self) -> list[str]:
        return [token for token in self._checkpoint.tokenizer.get_added_vocab() if token.strip()]

    @functools.cached_property
    def _template(self) -> str:
        """With the date written into it, as Transformers lets no function be passed to one."""
        template, today = self._checkpoint.chat_template, self._today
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
        """Raises if the template drops a message, and warns once of each lesser loss."""
        tokenizer = self._checkpoint.tokenizer
        if not self._template:
            raise UsageError(
                f"{self._checkpoint.name} has no chat template; give {what} as a string"
            )
        if not isinstance(variables, Mapping):
            raise UsageError(f"chat_template_kwargs must be a dict, not {reprlib.repr(variables)}")
        if unused := [name for name in variables if str(name) not in self._template]:
            self._warnings.warn(f"the chat template has no use for {notices.listing(unused)}")
        render = functools.partial(self._render, what=what, variables=variables)
        last = chat[-1]
        if len(chat) > 1 and last == {"role": "assistant", "content": ""}:
            chat = chat[:-1]
        text = render(chat)
        # The same words may be in the result by chance, so marks show where each message goes.
        marks = [f"{self._mark}{number}." for number in range(len(chat))]
        marked = render(list(map(_marked, chat, marks)))
        for index, (message, mark) in enumerate(zip(chat, marks, strict=True)):
            where = f"message {index + 1} of {what}"
            content = message["content"].strip() if isinstance(message["content"], str) else ""
            if message["content"] and mark not in marked:
                raise UsageError(
                    f"the chat template leaves out {where}, whose role is {message['role']!r}"
                )
            if content not in text:
                self._warnings.warn(f"the chat template alters the text of {where}", "altered")
            if tokenizer.eos_token and tokenizer.eos_token in content:
                problem = f"{where} holds {tokenizer.eos_token}; has it been through a template?"
                self._warnings.warn(problem, "templated")
            for key in message.keys() - _LABELS:
                without = {k: value for k, value in message.items() if k != key}
                if render([*chat[:index], without, *chat[index + 1 :]]) == text:
                    self._warnings.warn(f"the chat template ignores {key!r} in {where}", key)
        return text

    def _render(self, chat: list[Message], what: str, variables: Mapping[str, Any]) -> str:
        return self._apply(chat, what, {**variables, "tokenize": False})

    def _apply(self, chat: list[Message], what: str, options: Mapping[str, Any]) -> Any:
        is_open = chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls")
        try:
            return self._checkpoint.tokenizer.apply_chat_template(
                chat,
                add_generation_prompt=not is_open,
                continue_final_message=is_open,
                chat_template=self._template,
                **options,
            )
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja at line {error.lineno}: {error.message}"
            raise UsageError(f"the chat template {problem}") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise UsageError(f"the chat template refuses {what}: {error!s:.300}") from error


def _culprit(prompt: Any, vocab: int) -> Any:
    """The first item that is no token id, or else the whole prompt."""
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    items = items if isinstance(items, list | tuple) else [prompt]
    return next((x for x in items if not (isinstance(x, int) and 0 <= x < vocab)), prompt)


def _marked(message: Message, mark: str) -> Message:
    return message | {"content": mark if isinstance(message["content"], str) else {"mark": mark}}
