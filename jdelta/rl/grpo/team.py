"""Many hosts as one trainer. The first runs the loop, and the others repeat its calls to `Core`.

So rewards, callbacks, workers and the run's files have one owner, and no host can take a branch
that the others do not.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh

from jdelta.errors import JdeltaError
from jdelta.format.tensor import Tensor
from jdelta.layout.processes import Processes
from jdelta.layout.shards import Placed
from jdelta.models import layout
from jdelta.rl.grpo.core import Core
from jdelta.rl.interrupts import Interrupts

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_MS = 365 * 24 * 3600 * 1000  # JAX ends the process anyway if the first host dies.
_messages = itertools.count()  # In step on all hosts, over all of a program's runs.


class _End(NamedTuple):
    result: Any
    failure: str | None


class Team:
    """On one host it only passes calls on."""

    def __init__(self, core: Core, mesh: Mesh, interrupts: Interrupts) -> None:
        self._core = core
        self._interrupts = interrupts
        self._hosts = Processes([Placed(Tensor("", "uint8", ()), layout.everywhere(mesh))])

    def lead(self, work: Callable[[], T]) -> T:
        """The first host does `work`, and the others its calls. All get its result, or an error."""
        if self._hosts.count == 1:
            return work()
        with _short_tracebacks():
            if self._hosts.index:
                return self._follow()
            try:
                result = work()
            except BaseException as error:
                self._send(_End(None, f"{type(error).__name__}: {error}"))
                raise
            self._send(_End(result, None))
            return result

    def run(
        self, method: Callable[Concatenate[Core, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a method of every host's core, and returns this one's result."""
        if self._hosts.count == 1:
            return method(self._core, *args, **kwargs)
        with self._interrupts.held():  # Or the others would be left in a collective.
            key = self._send((method, args, kwargs))
            with self._agreeing():
                result = method(self._core, *args, **kwargs)
            _coordinator().key_value_delete(key)
        return result

    def _follow(self) -> Any:
        with self._interrupts.held():  # The first host hears of a signal, and saves the run.
            while not isinstance(message := self._receive(), _End):
                method, args, kwargs = message
                # The first host has such an error too, and decides what comes next.
                with contextlib.suppress(JdeltaError), self._agreeing():
                    method(self._core, *args, **kwargs)
        if message.failure:
            raise JdeltaError(f"host 0 stopped the run: {message.failure}")
        return message.result

    @contextlib.contextmanager
    def _agreeing(self) -> Iterator[None]:
        """After the block, any host's error or signal is every host's."""
        with self._hosts.together():
            yield
        if number := self._hosts.gather(np.array([self._interrupts.pending or 0])).max():
            self._interrupts.pending = int(number)

    def _send(self, message: object) -> str:
        """Through JAX's coordinator. A collective would keep a GPU spinning for a whole rollout."""
        key = f"jdelta/team/{next(_messages)}"
        _coordinator().key_value_set_bytes(key, pickle.dumps(message))
        return key

    def _receive(self) -> Any:
        key = f"jdelta/team/{next(_messages)}"
        return pickle.loads(_coordinator().blocking_key_value_get_bytes(key, _PATIENCE_MS))


def is_leader() -> bool:
    return jax.process_index() == 0


@contextlib.contextmanager
def _short_tracebacks() -> Iterator[None]:
    """Hosts reach a program by different calls, and JAX would write those into it.

    XLA would then take the hosts' programs for different ones, and never match their collectives.
    """
    name = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, name)
    jax.config.update(name, 1)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _coordinator() -> Any:
    return ocp.multihost.get_jax_distributed_client()
