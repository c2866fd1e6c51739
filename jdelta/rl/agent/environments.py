"""A run's tools and environments. An instance serves one episode at a time, and is then reused."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from jdelta import notices
from jdelta.engine.prompts import content_text, encodable
from jdelta.errors import UsageError
from jdelta.rl import lanes
from jdelta.rl.agent import chat, toolbox
from jdelta.rl.agent.parser import Schema
from jdelta.rl.agent.toolbox import Tool, Toolbox
from jdelta.rl.agent.transcript import Group
from jdelta.rl.copies import own_copy
from jdelta.rl.lanes import Lane

Row = Mapping[str, Any]
Factory = Callable[[], Any]

_COLUMN = "environment"  # It chooses among several.
_NOT_TOOLS = ("reset", "get_reward")
# The methods that close an environment, in order of preference, with their arguments.
_CLOSERS = {"close": (), "aclose": (), "__exit__": (None,) * 3, "__aexit__": (None,) * 3}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_FACTORY = "waiting for environment_factory"
_CLOSING_SECONDS = 60.0
_MOST_STUCK_CALLS = 2048  # Python cannot stop a thread, so each holds one, and its environment.


@dataclasses.dataclass
class _Kind:
    factory: Factory | None  # None if there are only tools.
    schemas: list[Schema]
    reward: str | None  # The name of its class, if that has `get_reward`.
    free: list[Toolbox]


class Environments:
    """Takes the arguments of `GRPOTrainer`. It makes one of each kind, to see its tools."""

    def __init__(
        self, tools: Iterable[Tool] | None, factory: Factory | Mapping[str, Factory] | None
    ) -> None:
        chat.check_transformers()
        if not isinstance(tools, Iterable | None) or isinstance(tools, str):
            raise UsageError(f"tools must be a list of functions, not {tools!r:.80}")
        self._tools = list(tools or ())
        self._warnings = notices.Once()
        self._open = _OpenToolboxes()
        weakref.finalize(self, self._open.close_all)  # For a trainer that never runs.
        self._stuck: list[concurrent.futures.Future] = []
        self._is_chosen = isinstance(factory, Mapping)
        factories: Mapping[Any, Any] = factory if isinstance(factory, Mapping) else {None: factory}
        if factory is not None and not (factories and all(map(callable, factories.values()))):
            raise UsageError(
                "environment_factory must be a class or a function that makes an environment, or a "
                f"dict of them, not {factory!r:.80}"
            )
        self._kinds = {name: self._probe(own) for name, own in factories.items()}

    @property
    def has_tools(self) -> bool:
        return any(kind.schemas for kind in self._kinds.values())

    @property
    def reward_names(self) -> list[str]:
        return list(dict.fromkeys(kind.reward for kind in self._kinds.values() if kind.reward))

    @property
    def functions(self) -> list[Callable[..., Any]]:
        """All that it was given."""
        return [*self._tools, *(kind.factory for kind in self._kinds.values() if kind.factory)]

    def schemas(self, group: Group) -> list[Schema]:
        return self._kind(group).schemas

    async def take(self, group: Group) -> Toolbox:
        kind = self._kind(group)
        if kind.free:
            return kind.free.pop()
        lane = Lane()
        if kind.factory is None:
            return self._make(None, lane)
        return await self._reminding(_FACTORY, lane.call(self._make, kind.factory, lane))

    def give_back(self, box: Toolbox, group: Group) -> None:
        """Frees a toolbox for another episode, or drops it if one of its calls timed out."""
        if not box.has_timed_out:
            self._kind(group).free.append(box)
            return
        self._open.close(box)
        self._stuck = [call for call in self._stuck + box.lane.abandoned if not call.done()]
        if len(self._stuck) > _MOST_STUCK_CALLS:
            raise UsageError(
                f"{len(self._stuck):,} tool calls have passed tool_timeout and are still running; "
                "make the tool async, or have it run its work in a process that it can kill"
            )

    def close(self) -> None:
        """Closes every environment, once no episode is in flight. Later episodes get new ones."""
        for kind in self._kinds.values():
            kind.free.clear()
        self._open.close_all()

    async def reset(self, box: Toolbox, row: Row) -> str:
        """Returns the text that is to be added to the prompt."""
        if box.environment is None:
            return ""
        columns = {key: x for key, x in row.items() if not (self._is_chosen and key == _COLUMN)}
        found = await self._call(box, "reset", own_copy(columns))
        if not isinstance(found, str | list | None):
            name = type(box.environment).__name__
            raise UsageError(f"{name}.reset must return text or None, not {found!r:.80}")
        return encodable(content_text(found or "", "what reset returned"))

    async def rewards(self, box: Toolbox, group: Group) -> dict[str, Any]:
        name = self._kind(group).reward
        try:
            return {name: await self._call(box, "get_reward", {})} if name else {}
        except Exception as error:
            if not box.has_timed_out:
                raise
            problem = f"after a tool's timeout, {name}.get_reward raised {error!r:.200}"
            self._warnings.warn(f"{problem}; such episodes get None from it", topic=name)
            return {}

    async def _call(self, box: Toolbox, method: str, columns: Row) -> Any:
        message = f"waiting for {type(box.environment).__name__}.{method}"
        call = box.lane.call(getattr(box.environment, method), **columns)
        return await self._reminding(message, call)

    async def _reminding(self, message: str, call: Awaitable[Any]) -> Any:
        loop = asyncio.get_running_loop()
        reminder = loop.call_later(notices.usual_wait(), self._warnings.warn, message)
        try:
            return await call
        finally:
            reminder.cancel()

    def _kind(self, group: Group) -> _Kind:
        name = group.row.get(_COLUMN) if self._is_chosen else None
        if name not in list(self._kinds):  # It need not be hashable.
            raise UsageError(
                f"the {_COLUMN!r} column beside {group.what} is {name!r:.80}, and "
                f"environment_factory has only {notices.listing(self._kinds)}"
            )
        return self._kinds[name]

    def _probe(self, factory: Factory | None) -> _Kind:
        lane = Lane()
        with notices.if_slow(self._warnings, _FACTORY):
            box = lane.submit(functools.partial(self._make, factory, lane)).result().unwrap()
        environment = box.environment
        name = type(environment).__name__
        if factory and not callable(getattr(environment, "reset", None)):
            raise UsageError(f"environment_factory made a {name}, which has no reset method")
        return _Kind(
            factory=factory,
            schemas=toolbox.schemas_of([*self._tools, *_methods(environment)]),
            reward=name if hasattr(environment, "get_reward") else None,
            free=[box],
        )

    def _make(self, factory: Factory | None, lane: Lane) -> Toolbox:
        """Makes an environment, which will be closed even if nobody waits for it any longer."""
        environment = factory() if factory else None
        tools = [*self._tools, *_methods(environment)]
        by_name = {getattr(tool, "__name__", ""): tool for tool in tools}
        box = Toolbox(by_name, environment, lane, self._warnings)
        self._open.add(box)
        return box


class _OpenToolboxes:
    """The toolboxes whose environments have yet to be closed. Each closes on its own thread."""

    def __init__(self) -> None:
        self._boxes: set[Toolbox] = set()
        self._closing: set[concurrent.futures.Future] = set()

    def add(self, box: Toolbox) -> None:
        if _closer(type(box.environment)):
            self._boxes.add(box)

    def close(self, box: Toolbox) -> None:
        """Begins to close one."""
        if box in self._boxes:
            self._boxes.remove(box)
            closing = box.lane.submit(functools.partial(_close, box))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)

    def close_all(self) -> None:
        for box in list(self._boxes):
            self.close(box)
        if late := concurrent.futures.wait(list(self._closing), _CLOSING_SECONDS).not_done:
            notices.logger.warning("%d environments are still closing, and are left", len(late))
        self._closing.clear()


def _closer(kind: type) -> str | None:
    """The name of the method that closes an environment of this class, if it has one."""
    return next((name for name in _CLOSERS if _is_closer(kind, name)), None)


def _is_closer(kind: type, name: str) -> bool:
    """Whether a method closes the environment. A `close` that needs arguments is a tool."""
    method = getattr(kind, name, None)
    if name not in _CLOSERS or not inspect.isfunction(method):
        return False
    parameters = list(inspect.signature(method).parameters.values())[1:]
    needed = [p for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]
    return len(needed) <= len(_CLOSERS[name])


def _close(box: Toolbox) -> None:
    kind = type(box.environment)
    name = _closer(kind) or ""
    try:
        result = getattr(box.environment, name)(*_CLOSERS[name])
        if inspect.isawaitable(result):
            lanes.in_shared_loop(result).result().unwrap()
    except Exception as error:
        box.warnings.warn(f"{kind.__name__}.{name} raised {error!r:.200}", topic=(kind, name))


def _methods(environment: Any) -> list[Tool]:
    """They are looked for in the class, since looking in the instance would run its properties."""
    kind = type(environment)
    return [
        getattr(environment, name)
        for name, _ in inspect.getmembers(kind, inspect.isfunction)
        if not (name in _NOT_TOOLS or name.startswith("_") or _is_closer(kind, name))
    ]
