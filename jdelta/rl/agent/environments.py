"""A run's tools and environments. An instance serves one episode at a time, and is then reused."""

import asyncio
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.rl import messages
from jdelta.rl.agent import chat, toolbox
from jdelta.rl.agent.chat import Schema
from jdelta.rl.agent.toolbox import Tool, Toolbox
from jdelta.rl.agent.transcript import Group
from jdelta.rl.lanes import Lane

Row = Mapping[str, Any]
Factory = Callable[[], Any]

_COLUMN = "environment"  # It chooses among several.
_NOT_TOOLS = ("reset", "get_reward")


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
        return self._toolbox(await lane.call(kind.factory) if kind.factory else None, lane)

    def give_back(self, box: Toolbox, group: Group) -> None:
        if not box.has_timed_out:
            self._kind(group).free.append(box)

    async def reset(self, box: Toolbox, row: Row) -> str:
        """Returns the text that is to be added to the prompt."""
        if box.environment is None:
            return ""
        columns = {key: x for key, x in row.items() if not (self._is_chosen and key == _COLUMN)}
        found = await self._call(box, "reset", columns)
        if not isinstance(found, str | list | None):
            name = type(box.environment).__name__
            raise UsageError(f"{name}.reset must return text or None, not {found!r:.80}")
        return messages.whole(messages.as_text(found or "", "what reset returned"))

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
        loop = asyncio.get_running_loop()
        reminder = loop.call_later(notices.usual_wait(), self._warnings.warn, message)
        try:
            return await box.lane.call(getattr(box.environment, method), **columns)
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
        environment = lane.submit(factory).result().unwrap() if factory else None
        name = type(environment).__name__
        if factory and not callable(getattr(environment, "reset", None)):
            raise UsageError(f"environment_factory made a {name}, which has no reset method")
        return _Kind(
            factory=factory,
            schemas=toolbox.schemas_of([*self._tools, *_methods(environment)]),
            reward=name if hasattr(environment, "get_reward") else None,
            free=[self._toolbox(environment, lane)],
        )

    def _toolbox(self, environment: Any, lane: Lane) -> Toolbox:
        tools = {tool.__name__: tool for tool in [*self._tools, *_methods(environment)]}
        return Toolbox(tools, environment, lane, self._warnings)


def _methods(environment: Any) -> list[Tool]:
    """They are looked for in the class, since looking in the instance would run its properties."""
    members = inspect.getmembers(type(environment), inspect.isfunction)
    names = [name for name, _ in members if name not in _NOT_TOOLS and not name.startswith("_")]
    return [getattr(environment, name) for name in names]
