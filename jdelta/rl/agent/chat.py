"""How a model's chat template writes tool calls, and their results as token ids.

A chat is never rendered twice. Each result's ids are appended to those that were sampled, so it
does not matter if the template would write an earlier turn in another way.
"""

import functools
from collections.abc import Sequence

from packaging.version import Version

from jdelta.engine.prompts import PROBE_CHAT, PROBE_TOOLS, Message, PromptEncoder
from jdelta.errors import UsageError
from jdelta.models.huggingface import HFCheckpoint, import_transformers
from jdelta.rl.agent import parser
from jdelta.rl.agent.parser import Call, Parser

LEAST_TRANSFORMERS = "5.20"  # The first that can keep a message's text from becoming a role marker.

_QUESTION, _CALLING, _RESULT = PROBE_CHAT
_CALL = Call(**_CALLING["tool_calls"][0]["function"])


def check_transformers() -> None:
    if Version(found := import_transformers().__version__) < Version(LEAST_TRANSFORMERS):
        raise UsageError(
            f"tools and environments need Transformers {LEAST_TRANSFORMERS} or later, not {found}: "
            "pip install --upgrade transformers"
        )


class ToolChat:
    """A model's way with tools. Making one raises unless its chat template can express them.

    Attributes:
        parser: Reads the model's turns.
    """

    def __init__(self, checkpoint: HFCheckpoint, encoder: PromptEncoder) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer
        self._encoder = encoder
        self._head = self._probe_head()
        self.parser = self._probe_parser()

    def write(self, results: Sequence[Message], room: int) -> list[int] | None:
        """The ids from the end of a turn to the start of the next. None if over `room` of them."""
        if sum(len(result["content"]) for result in results) > room * self._longest_token:
            return None  # Tokenising it could take minutes.
        ids = self._encode([_QUESTION, _CALLING, *results], "a tool's result")
        if ids[: len(self._head)] != self._head:
            raise self._refusal("writes a call in different ways, depending on its results")
        ids = ids[len(self._head) :]
        return ids if len(ids) <= room else None

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _encode(self, chat: Sequence[Message], what: str) -> list[int]:
        return self._encoder.literally(list(chat), what, {"tools": PROBE_TOOLS})

    def _probe_head(self) -> list[int]:
        """The made-up chat's ids, as far as the token at which a model would stop its call."""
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

    def _probe_parser(self) -> Parser:
        """Makes the parser: the tokenizer's own, or the known form that reads the made-up call."""
        if (own := Parser(self._checkpoint)).form:
            return own
        asked = self._encode([_QUESTION], "a question")
        start = _shared_length(asked, self._head)
        ends = self._tokenizer.convert_ids_to_tokens(sorted(self._checkpoint.eos_ids))
        for form in parser.known_forms(self._probe_header(), list(filter(None, ends))):
            known = Parser(self._checkpoint, form)
            if known.read(self._head[start:], self._head[:start]).calls == [_CALL]:
                return known
        raise self._refusal(
            "writes tool calls in a form that jdelta does not know",
            advice="set the tokenizer's response_template, and pass it as processing_class",
        )

    def _probe_header(self) -> str:
        """What opens the model's turn, after a question and after a result, up to any thought."""
        backwards = []
        for chat in ([_QUESTION], PROBE_CHAT):
            text = self._tokenizer.decode(self._encode(chat, "a question"))
            ending = text.rpartition(chat[-1]["content"])[2]
            backwards.append(ending.partition(parser.THINK)[0][::-1])
        return backwards[0][: _shared_length(*backwards)][::-1]

    def _refusal(
        self,
        problem: str,
        advice: str = "pass a processing_class that has another, or use --chat-template",
    ) -> UsageError:
        return UsageError(f"the chat template of {self._checkpoint.name} {problem}; {advice}")


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest prefix that both have."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
