"""What a sampler's `model` may be: a whole model, a LoRA adapter, or one of a run's checkpoints."""

import os
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.interop.tensor_files import Tensors
from jdelta.models import layout, lora, peft
from jdelta.models.checkpoint import Checkpoint, has_tokenizer, load_tokenizer
from jdelta.models.lora import Lora
from jdelta.rl.rollout.policy import AdaptedPolicy, Policy
from jdelta.store import model_files
from jdelta.store.kv import Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream

if TYPE_CHECKING:
    from jdelta.rl.grpo.saved import Saved


class _Adapted(NamedTuple):
    base: Checkpoint
    adapter: Lora
    tensors: Mapping[str, Any]


def policy(
    model: str | os.PathLike[str],
    revision: str | None,
    dtype: DTypeLike,
    mesh: tuple[int, int],
    stream: Url | Sequence[Url] | None = None,
) -> Policy:
    """Takes the arguments of `Sampler.from_pretrained` that have the same names."""
    path = pathlib.Path(model).expanduser()
    is_other = revision is None and not hf.is_model(path)
    found: Checkpoint | _Adapted
    if is_other and (path / hf.ADAPTER_WEIGHTS).exists():
        found = _of_peft(path)
    elif is_other and (path / "progress").is_dir():
        found = _of_run(path)
    elif is_other and ((path / "jdelta-run.json").exists() or _is_beside_checkpoints(path)):
        raise UsageError(
            f"{model} is neither a model nor a checkpoint; give a run's model/ folder, or one that "
            "is in its checkpoints/"
        )
    else:
        found = Checkpoint(model, revision, lazy=stream is not None)
    if isinstance(found, Checkpoint):
        return Policy(found, dtype, mesh, stream)
    return AdaptedPolicy(Policy(found.base, dtype, mesh), found.adapter, found.tensors, stream)


def _is_beside_checkpoints(path: pathlib.Path) -> bool:
    return path.parent.name == "checkpoints" and any(path.parent.glob("*/progress"))


def _of_peft(folder: pathlib.Path) -> _Adapted:
    settings = hf.read_json(folder / hf.ADAPTER_CONFIG)
    base, adapter = _base_and_adapter(settings, folder, str(folder / hf.ADAPTER_CONFIG))
    tensors = dict(Tensors(folder / hf.ADAPTER_WEIGHTS))
    return _Adapted(base, adapter, tensors)


def _of_run(path: pathlib.Path) -> Checkpoint | _Adapted:
    from jdelta.rl.grpo.saved import Saved  # Orbax is slow to import.

    saved = Saved(path)
    model = saved.model()
    whole = _SavedStep(saved, model.files if model else _files_of_run(path))
    if not (model and model.adapter_config):
        return whole
    base, adapter = _base_and_adapter(model.adapter_config, whole.folder, f"the checkpoint {path}")
    return _Adapted(base, adapter, lora.to_peft(base.config, adapter, saved.on_host("params")))


def _base_and_adapter(
    settings: Mapping[str, Any], files: pathlib.Path, where: str
) -> tuple[Checkpoint, Lora]:
    """The base gets any tokenizer that is among the adapter's `files`."""
    name = settings.get("base_model_name_or_path")
    if not (name and isinstance(name, str)):
        raise UsageError(f"{where} has no base_model_name_or_path")
    try:
        base = Checkpoint(name, settings.get("revision"))
    except UsageError as error:
        raise UsageError(f"the base model that {where} names cannot be loaded: {error}") from None
    if has_tokenizer(files):
        base.use_tokenizer(load_tokenizer(files))
    return base, peft.parse(settings, base.config, where)


class _SavedStep(Checkpoint):
    """A checkpoint of a run, with its config and tokenizer files in a temporary folder."""

    def __init__(self, saved: "Saved", files: Mapping[str, bytes]) -> None:
        self._saved = saved
        self._scratch = tempfile.TemporaryDirectory()
        for name in files.keys() & model_files.NAMES:
            pathlib.Path(self._scratch.name, name).write_bytes(files[name])
        super().__init__(self._scratch.name, lazy=True)
        self.name = str(saved.path)

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        return layout.to_hf(self.config, self._saved.on_host("params"))


def _files_of_run(checkpoint: pathlib.Path) -> dict[str, bytes]:
    """For a checkpoint of format version 1, which has none of its own."""
    run = checkpoint.resolve().parent.parent
    if files := model_files.read(run / "model"):
        return files
    if not (run / "stream").is_dir():
        raise UsageError(
            f"{checkpoint} is from a release whose checkpoints have no config; copy the model's "
            f"config and tokenizer files into {run / 'model'}"
        )
    stream = Stream(Store(str(run / "stream")))
    head = stream.existing()
    return model_files.load(stream, head.id, stream.version(head.id, head.newest))
