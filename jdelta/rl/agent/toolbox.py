"""One episode's tools. Whatever they do, each call gets a message."""

import asyncio
import dataclasses
import functools
import inspect
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jdelta import notices
from jdelta.engine.prompts import Message, encodable
from jdelta.errors import UsageError
from jdelta.models.huggingface import import_transformers
from jdelta.rl.agent.parser import Call, Schema
from jdelta.rl.agent.transcript import ToolUse
from jdelta.rl.copies import own_copy
from jdelta.rl.lanes import Lane

Tool = Callable[..., Any]


class Answer(NamedTuple):
    message: Message
    use: ToolUse


def schemas_of(tools: Iterable[Tool]) -> list[Schema]:
    """What the model is told of each, from its type hints and its docstring."""
    found = {}
    for tool in tools:
        if not inspect.isroutine(tool):
            raise UsageError(f"a tool must be a function or a method, not {tool!r:.80}")
        if tool.__name__ in found:
            raise UsageError(f"two tools are named {tool.__name__!r}")
        try:
            found[tool.__name__] = import_transformers().utils.get_json_schema(tool)
        except Exception as error:  # Its errors have no common base.
            hint = ". To hide a method, begin its name with '_'" if inspect.ismethod(tool) else ""
            raise UsageError(
                f"the tool {tool.__qualname__} needs type hints, and a docstring with an 'Args:' "
                f"section if it takes any: {str(error).removesuffix('.')}{hint}"
            ) from None
    return list(found.values())


@dataclasses.dataclass(eq=False)
class Toolbox:
    """Its plain functions all run on one thread, to which an environment may be tied."""

    tools: Mapping[str, Tool]
    environment: Any
    lane: Lane
    warnings: notices.Once
    has_timed_out: bool = False  # The call may still be running.

    async def answer(self, calls: Sequence[Call], timeout: float) -> list[Answer]:
        """Plain functions run one after another, and async ones together."""
        answers = []
        async with asyncio.TaskGroup() as tasks:
            for call in calls:
                answers.append(tasks.create_task(self._answer(call, timeout)))
                if not inspect.iscoroutinefunction(self.tools.get(call.name)):
                    await answers[-1]
        return [answer.result() for answer in answers]

    async def _answer(self, call: Call, timeout: float) -> Answer:
        started = time.perf_counter()
        content = ""
        problem = call.problem
        if problem is None and call.name not in self.tools:
            problem = f"Tool {call.name} not found."  # In TRL's words, as a model may know them.
        if problem is None:
            content, problem = await self._run(call, timeout)
        if problem is not None:
            content = str({"error": problem})
        message = {"role": "tool", "name": encodable(call.name), "content": encodable(content)}
        return Answer(message, ToolUse(problem is not None, time.perf_counter() - started))

    async def _run(self, call: Call, timeout: float) -> tuple[str, str | None]:
        """The result, or else what went wrong."""
        try:
            async with asyncio.timeout(timeout):
                tool = functools.partial(self.tools[call.name], **own_copy(call.arguments))
                value, error = await self.lane.attempt(tool)
                if error is None and not isinstance(value, str):  # `str` runs the user's code too.
                    value, error = await self.lane.attempt(functools.partial(_as_text, value))
        except TimeoutError:
            self.has_timed_out = True
            self._warn(call, f"took more than tool_timeout, {timeout:g} s")
            return "", f"Tool {call.name} gave no result within {timeout:g} seconds."
        if error is None:
            return value, None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        self._warn(call, f"raised {error!r:.200} at {frame.filename}:{frame.lineno}")
        return "", str(error) or type(error).__name__

    def _warn(self, call: Call, problem: str) -> None:
        message = f"the tool {call.name} {problem}. The model is told of this and of later failures"
        self.warnings.warn(message, topic=(call.name, problem.partition("(")[0]))


def _as_text(result: Any) -> str:
    """A list of text blocks is their text, as in a message."""
    blocks = result if isinstance(result, list) else []
    if blocks and all(
        isinstance(x, dict) and x.get("type") == "text" and "text" in x for x in blocks
    ):
        return "".join(str(block["text"]) for block in blocks)
    return str(result)
