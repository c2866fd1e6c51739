"""The part of a run that every host has: the learner, its publisher and its checkpoints."""

import contextlib
import functools
import pathlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from jax.sharding import Mesh

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.manifest import ADAPTER_KEY
from jdelta.models import lora, spec
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.loading import SavedModel
from jdelta.models.lora import Lora
from jdelta.rl.grpo import checkpoints, config, origins, saved
from jdelta.rl.grpo.batch import Shapes
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.learner import Learner, Update
from jdelta.rl.grpo.saved import Progress, Saved
from jdelta.store import model_files
from jdelta.sync.publisher import Publisher
from jdelta.sync.report import PublishReport

_SPARE_VERSIONS = 4  # In a trimmed stream, beyond those that workers may still need.


class Core:
    """One host's part of the trainer.

    Its methods make collectives, so call them through a `Team`, and up to `open` in their order.
    """

    _learner: Learner
    _hashes: dict[str, str]
    _model: SavedModel
    _writer: checkpoints.Writer
    _publisher: Publisher

    def __init__(
        self, checkpoint: HFCheckpoint, args: GRPOConfig, mesh: Mesh, adapter: Lora | None
    ) -> None:
        self._checkpoint = checkpoint
        self._args = args
        self._mesh = mesh
        self._adapter = adapter
        self._adapter_config = lora.adapter_config(adapter, *checkpoint.origin) if adapter else None
        self._opened = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._opened.__exit__(*error)

    def hash_model(self) -> dict[str, str]:
        """Hashes of the model's files, by name, as this host has them."""
        self._hashes = origins.model_hashes(self._checkpoint)
        return self._hashes

    def check_same_model(self, hashes: Mapping[str, str], adapter: Lora | None) -> None:
        """Raises unless this host would train the model that the first host has."""
        names = {
            "config.json",
            *origins.weights_among(hashes),
            *origins.weights_among(self._hashes),
        }
        differing = sorted(name for name in names if hashes.get(name) != self._hashes.get(name))
        if differing or adapter != self._adapter:
            raise UsageError(
                f"its model {self._checkpoint.name} differs from host 0's in "
                f"{notices.listing(differing or ['peft_config'])}; all hosts need the same"
            )

    def load(self, kept: Mapping[str, Any], longest_prompt: int) -> None:
        """Makes the learner. `kept` are the settings that a resumed run has of its own."""
        self._args = config.changed(self._args, kept)
        context = self._checkpoint.config.max_position_embeddings
        shapes = Shapes.of(self._args, self._mesh, longest_prompt, context)
        self._learner = Learner(self._checkpoint, self._args, shapes, self._adapter)
        self._opened.callback(delattr, self, "_learner")  # Its memory may be wanted for sampling.

    def restore(self, resumed: Saved) -> None:
        self._learner.state = resumed.restore(self._learner.state)

    def check_state(self, resumed: Saved | None) -> None:
        """Raises unless the state is as it was saved, and its weights are finite."""
        if resumed:
            resumed.check_state(self._learner.state)
        self._learner.check_finite(f"the checkpoint {resumed.path}" if resumed else "the model")

    def open(self, stream_url: str, folder: pathlib.Path) -> None:
        """Makes the publisher, and the writer of checkpoints in `folder`."""
        args = self._args
        files = self._opened.enter_context(self._checkpoint.files())
        self._model = SavedModel(
            files=model_files.read(files),
            adapter_config=self._adapter_config,
            base=origins.weights_among(self._hashes),
            settings=origins.as_json(config.runs_own(args)),
        )
        self._writer = checkpoints.Writer(folder, args.save_total_limit)
        self._opened.callback(self._writer.close)
        convert = functools.partial(spec.to_hf, self._checkpoint.config)
        if self._adapter:
            convert = functools.partial(lora.to_peft, self._checkpoint.config, self._adapter)
        publisher = Publisher(
            stream_url,
            dtype=args.dtype,
            convert=convert,
            files=files,
            keep=args.max_staleness + _SPARE_VERSIONS if args.save_total_limit else None,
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
        metadata = {ADAPTER_KEY: self._adapter_config} if self._adapter else None
        return self._publisher.publish(self._learner.state.params, step, metadata)

    def save(self, progress: Progress, is_provisional: bool) -> Future[str | None]:
        unfinished = self._learner.episodes() if progress.iterations_left else []
        items = saved.items(self._learner.state, progress, self._model, unfinished)
        mark: dict[str, Any] = {checkpoints.PROVISIONAL: {}} if is_provisional else {}
        return self._writer.save(progress.step, items | mark)

    def finish_saving(self) -> None:
        self._writer.wait()
