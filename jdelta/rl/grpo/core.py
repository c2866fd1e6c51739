"""The part of a run that every host has: the learner, its publisher and its checkpoints."""

import contextlib
import functools
import pathlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from jax.sharding import Mesh

from jdelta.interop import hf
from jdelta.models import layout, lora, peft
from jdelta.models.checkpoint import Checkpoint
from jdelta.models.lora import Lora
from jdelta.rl.grpo.batch import Shapes
from jdelta.rl.grpo.checkpoints import Checkpoints
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.learner import Learner, Update
from jdelta.rl.grpo.saved import Model, Progress, Saved
from jdelta.store import model_files
from jdelta.sync.publisher import Publisher
from jdelta.sync.report import PublishReport


class Core:
    """Its methods make collectives, so call them through a `Team`: `load` and `open` first."""

    _learner: Learner
    _checkpoints: Checkpoints
    _publisher: Publisher

    def __init__(
        self, checkpoint: Checkpoint, args: GRPOConfig, mesh: Mesh, adapter: Lora | None
    ) -> None:
        self._checkpoint = checkpoint
        self._args = args
        self._mesh = mesh
        self._adapter = adapter
        self._adapter_config = peft.adapter_config(adapter, *checkpoint.origin) if adapter else None
        self._opened = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._opened.__exit__(*error)

    def load(self, longest_prompt: int, resumed: Saved | None) -> None:
        context = self._checkpoint.config.context
        shapes = Shapes.of(self._args, self._mesh, longest_prompt, context)
        self._learner = Learner(self._checkpoint, self._args, shapes, self._adapter)
        self._opened.callback(delattr, self, "_learner")  # Its memory may be wanted for sampling.
        if resumed:
            self._learner.state = resumed.restore(self._learner.state)

    def open(self, stream_url: str, checkpoints: pathlib.Path) -> None:
        args = self._args
        config = self._checkpoint.config
        files = self._opened.enter_context(self._checkpoint.files())
        model = Model(model_files.read(files), self._adapter_config)
        self._checkpoints = Checkpoints(checkpoints, args.save_total_limit, model)
        self._opened.callback(self._checkpoints.close)
        convert = functools.partial(layout.to_hf, config)
        if self._adapter:
            convert = functools.partial(lora.to_peft, config, self._adapter)
        publisher = Publisher(
            stream_url,
            dtype=args.dtype,
            convert=convert,
            files=files,
            store_timeout=args.store_timeout,
        )
        self._publisher = self._opened.enter_context(publisher)

    def close(self) -> None:
        self._opened.close()

    def begin(self, episodes: Sequence[Episode]) -> None:
        self._learner.begin(episodes)

    def differentiate(self, step: int) -> Update:
        return self._learner.differentiate(step)

    def apply(self, rate: float) -> None:
        self._learner.apply(rate)

    def publish(self, step: int) -> Future[PublishReport]:
        metadata = {hf.ADAPTER_KEY: self._adapter_config} if self._adapter else None
        return self._publisher.publish(self._learner.state.params, step, metadata)

    def save(self, progress: Progress) -> None:
        unfinished = self._learner.episodes() if progress.iterations_left else []
        self._checkpoints.save(self._learner.state, progress, unfinished)

    def finish_saving(self) -> None:
        self._checkpoints.wait()
