"""A folder with a `config.json` and safetensors, on this machine or by its name on the Hub."""

import functools
import os
import pathlib

import huggingface_hub

from jdelta.errors import UsageError
from jdelta.interop import hf
from jdelta.interop.tensor_files import Tensors
from jdelta.store import model_files


class ModelFolder:
    """Of a model or a drafter. Weights are downloaded only when they are asked for."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = pathlib.Path(self.name).expanduser()
        self._commit: str | None = None  # On the Hub, so that all files are of one.
        if not self.folder.is_dir():
            self.folder = self._download(revision, ["*.json", "*.jinja", "*.txt", "*.model"])
            self._commit = self.folder.name
        elif revision is not None:
            raise UsageError(f"{self.name} is a folder, so it has no revision {revision!r}")
        if not (self.folder / "config.json").exists() and not hf.is_model(self.folder):
            raise UsageError(f"{self.name} {hf.lack_of_weights(self.folder)}")
        for name in model_files.QUANTIZATION:
            if (self.folder / name).exists():
                raise UsageError(f"{self.name} is quantised, which is not supported: it has {name}")
        self.hf_config = hf.read_json(self.folder / "config.json")

    @property
    def origin(self) -> tuple[str, str | None]:
        """A name and a revision that find this model again, from any working folder."""
        return (self.name, self._commit) if self._commit else (str(self.folder.absolute()), None)

    def tensors(self) -> Tensors:
        return self._tensors

    @functools.cached_property
    def _tensors(self) -> Tensors:
        if self._commit:
            self._download(self._commit, ["model.safetensors", *hf.weight_files(self.folder)])
        if self._commit and not hf.is_model(self.folder):
            raise UsageError(
                f"{self.name} has no safetensors on the Hub. If it has a pytorch_model.bin, "
                f"download it to a folder, and {hf.HOW_TO_CONVERT}"
            )
        return hf.read(self.folder)

    def _download(self, revision: str | None, patterns: list[str]) -> pathlib.Path:
        try:
            found = huggingface_hub.snapshot_download(
                self.name, revision=self._commit or self._served(revision), allow_patterns=patterns
            )
        except Exception as error:  # The Hub's client has no common base for its errors.
            advice = " ".join(str(error).split())
            raise UsageError(
                f"{self.name} is not a folder, and downloading it failed: {advice}"
            ) from error
        return pathlib.Path(str(found))

    def _served(self, revision: str | None) -> str | None:
        """The commit whose config is served. A mirror's index may name one that it lacks."""
        try:
            config = huggingface_hub.hf_hub_download(self.name, "config.json", revision=revision)
        except huggingface_hub.errors.EntryNotFoundError:
            return revision
        return pathlib.Path(config).parent.name
