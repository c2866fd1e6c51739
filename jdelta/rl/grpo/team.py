"""Many hosts as one trainer. The first runs the loop, and the others repeat its calls to `Core`.

So rewards, callbacks, workers and the run's files have one owner, and no host can take a branch
that the others do not. Hosts talk through JAX's coordinator: a collective would keep a GPU
spinning for a whole rollout, and could not report that another collective had failed.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import orbax.checkpoint as ocp
from jax.experimental.compilation_cache import compilation_cache

from jdelta.errors import JdeltaError
from jdelta.rl.grpo.core import Core
from jdelta.rl.interrupts import Interrupts

P = ParamSpec("P")
T = TypeVar("T")

_FOREVER_SECONDS = 365 * 24 * 3600  # JAX ends the process anyway if another host dies.
_SECONDS_AFTER_FAILING = 300  # Hosts that have not ended the call by then are in a collective.
_messages = itertools.count()  # In step on all hosts, over all of a program's runs.

# Hosts' collectives match only if XLA takes their programs for the very same. It does not if they
# record different Python callers, or if one host's comes from a cache that another's missed.
_SAME_PROGRAMS = {"jax_traceback_in_locations_limit": 1, "jax_enable_compilation_cache": False}


class _End(NamedTuple):
    result: Any
    failure: str | None


class _News(NamedTuple):
    """What a host has to say after a call."""

    host: int
    failure: str | None
    signal: int | None


class Team:
    """On one host it only passes calls on."""

    def __init__(self, core: Core, interrupts: Interrupts) -> None:
        self._core = core
        self._interrupts = interrupts
        self._has_told_of_signal = False
        self._is_broken = False

    def lead(self, work: Callable[[], T]) -> T:
        """The first host does `work`, and the others its calls. All get its result, or an error."""
        if jax.process_count() == 1:
            return work()
        with _configured(_SAME_PROGRAMS):
            if not is_leader():
                return self._follow()
            try:
                result = work()
            except BaseException as error:
                _send(_End(None, _describe(error)))
                raise
            _send(_End(result, None))
            return result

    def run(
        self, method: Callable[Concatenate[Core, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a method of every host's core, and returns this one's result."""
        if jax.process_count() == 1:
            return method(self._core, *args, **kwargs)
        if self._is_broken:
            raise JdeltaError("the hosts are out of step")
        with self._interrupts.held():  # Or the others would be left in a collective.
            key = _send((method, args, kwargs))
            try:
                result = method(self._core, *args, **kwargs)
            except Exception as error:
                self._meet(key, error)
                raise
            others = self._meet(key, None)
            _coordinator().key_value_delete(key)
            for news in others:
                self._interrupts.pending = self._interrupts.pending or news.signal
                if news.failure:
                    raise JdeltaError(f"host {news.host} failed: {news.failure}")
        return result

    def _follow(self) -> Any:
        """The first host hears of any error or signal, and decides what comes next."""
        with self._interrupts.held():
            key, message = _receive()
            while not isinstance(message, _End):
                method, args, kwargs = message
                try:
                    method(self._core, *args, **kwargs)
                except Exception as error:
                    self._meet(key, error)
                else:
                    self._meet(key, None)
                key, message = _receive()
        if message.failure:
            raise JdeltaError(f"host 0 stopped the run: {message.failure}")
        return message.result

    def _meet(self, key: str, error: Exception | None) -> list[_News]:
        """Waits until every host has ended a call, and returns what the others have to say."""
        coordinator = _coordinator()
        folder = f"{key}-news"
        signal = None if self._has_told_of_signal else self._interrupts.pending
        if (error or signal) and not is_leader():
            news = _News(jax.process_index(), _describe(error) if error else None, signal)
            coordinator.key_value_set_bytes(f"{folder}/{news.host}", pickle.dumps(news))
            self._has_told_of_signal |= bool(signal)
        try:
            seconds = _SECONDS_AFTER_FAILING if error else _FOREVER_SECONDS
            coordinator.wait_at_barrier(key, 1000 * seconds)
        except RuntimeError as timeout:
            self._is_broken = True
            raise error or timeout from None
        found = coordinator.key_value_dir_get_bytes(folder) if is_leader() else []
        return [pickle.loads(data) for _, data in found]


def is_leader() -> bool:
    return jax.process_index() == 0


def _send(message: object) -> str:
    key = f"jdelta/team/{next(_messages)}"
    _coordinator().key_value_set_bytes(key, pickle.dumps(message))
    return key


def _receive() -> tuple[str, Any]:
    key = f"jdelta/team/{next(_messages)}"
    data = _coordinator().blocking_key_value_get_bytes(key, 1000 * _FOREVER_SECONDS)
    return key, pickle.loads(data)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _configured(options: dict[str, Any]) -> Iterator[None]:
    def update(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX decides once whether it has a cache.

    before = {name: getattr(jax.config, name) for name in options}
    update(options)
    try:
        yield
    finally:
        update(before)


def _coordinator() -> Any:
    return ocp.multihost.get_jax_distributed_client()
