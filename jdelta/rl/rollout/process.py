"""A sampler in a process of its own. Prompts and completions use pipes; weights use the stream."""

import dataclasses
import os
import subprocess
import sys
import threading
from queue import SimpleQueue
from types import TracebackType
from typing import Any, Self

import jax
import msgspec

from jdelta import errors
from jdelta.rl.rollout.sampler import Completion, Sampler
from jdelta.sync.subscriber import SyncReport


@dataclasses.dataclass(frozen=True)
class _Failure:
    kind: str
    message: str


class SamplerProcess:
    """Takes the arguments of `Sampler.from_pretrained`. The process dies with this one."""

    def __init__(self, **options: Any) -> None:
        # On a GPU the two share the memory, of which JAX would claim three quarters at once.
        env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        if jax.default_backend() == "cpu":
            env["JAX_NUM_CPU_DEVICES"] = str(jax.local_device_count())
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | env,
            start_new_session=True,  # Ctrl-C goes to the trainer alone, which then stops it.
        )
        self._send(options)

    def sync(self, version: int) -> SyncReport:
        return msgspec.convert(self._call("sync", {"version": version}), SyncReport)

    def generate(self, **arguments: Any) -> list[Completion]:
        return [Completion(**fields) for fields in self._call("generate", arguments)]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._process.kill()
        self._process.communicate()

    def _send(self, message: object) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError:  # Its last answer, or the lack of one, says why.
            pass

    def _call(self, method: str, arguments: dict[str, Any]) -> Any:
        assert self._process.stdout
        self._send((method, arguments))
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise errors.JdeltaError(
                f"the sampler's process ended with status {self._process.wait()}"
            )
        result, failure = msgspec.json.decode(line, type=tuple[Any, _Failure | None])
        if failure:
            raise getattr(errors, failure.kind, errors.JdeltaError)(
                f"in the sampler: {failure.message}"
            )
        return result


def serve() -> None:
    """The other end."""
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Whatever a library prints must not pass for an answer.
    requests: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        with os.fdopen(0, "rb") as lines:
            for line in lines:
                requests.put(msgspec.json.decode(line))
        os._exit(0)  # The trainer is gone, even if it was killed.

    threading.Thread(target=listen, daemon=True).start()
    try:
        sampler = Sampler.from_pretrained(**requests.get())
        while True:
            method, arguments = requests.get()
            answers.write(
                msgspec.json.encode((getattr(sampler, method)(**arguments), None)) + b"\n"
            )
    except errors.JdeltaError as error:
        answers.write(
            msgspec.json.encode((None, _Failure(type(error).__name__, str(error)))) + b"\n"
        )
