"""A run's weights as a folder that needs no jdelta."""

import dataclasses
import pathlib

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor
from jdelta.interop import checkout, groups, hf, owned_files
from jdelta.models import lora, spec
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.lora import Lora
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.folder import LEDGER
from jdelta.store import model_files
from jdelta.store.kv import Store
from jdelta.store.stream import Stream


@dataclasses.dataclass(frozen=True)
class Result:
    """A version of the run's stream, and so the very weights that its workers sample from."""

    stream_url: str
    version: int
    checkpoint: HFCheckpoint
    adapter: Lora | None
    args: GRPOConfig

    def write(self, path: pathlib.Path, merge: bool = False) -> None:
        """Makes a Hugging Face folder, or for adapters that are not to be merged, one of PEFT's."""
        stream = Stream(Store(self.stream_url, self.args.store_timeout))
        head = stream.existing()
        commit = stream.version(head.id, self.version)
        adapter = self.adapter
        if not (merge and adapter):
            checkout.write(stream, head, commit, path, "hf")
            return
        found = groups.read(stream, stream.reach(head, self.version), commit)
        adapters = {tensor.name: groups.as_array(tensor, words) for tensor, words in found}
        dtype = self.args.dtype
        shapes = spec.hf_shapes(self.checkpoint.config)
        tensors = [Tensor(name, dtype, shape) for name, shape in shapes.items()]
        base = self.checkpoint.weights
        arrays = (lora.merged(adapter, name, base[name].astype(dtype), adapters) for name in shapes)
        path.mkdir()
        hf.write(path, tensors, arrays)
        hf.add_files(path, model_files.load(stream, head.id, commit), tensors)

    def install(self, folder: pathlib.Path, merge: bool) -> None:
        """Puts the files in a folder that may have others, and replaces only jdelta's own."""
        is_adapter = bool(self.adapter) and not merge
        if hf.is_model(folder) if is_adapter else (folder / hf.ADAPTER_WEIGHTS).exists():
            raise UsageError(
                f"{folder} holds {'a whole model' if is_adapter else 'an adapter'}, and loaders "
                "would mix the two up; choose another folder"
            )
        made = owned_files.OwnedFiles(folder / LEDGER)
        old = [*folder.glob("model*.safetensors"), *folder.glob("model.safetensors.index.json")]
        if others := [path.name for path in old if not made.has(path)]:
            raise UsageError(
                f"{folder} has {notices.listing(others)}, which jdelta did not write or which has "
                "changed since; choose another folder"
            )
        if self.adapter and folder.resolve() == self.checkpoint.folder.resolve():
            raise UsageError(f"{folder} is the adapters' base; choose another folder")
        try:
            with owned_files.scratch(folder) as scratch:
                self.write(scratch / "new", merge)
                for path in old:  # A loader would take them for part of this model.
                    made.remove(path)
                for file in list((scratch / "new").iterdir()):
                    made.install(file, folder / file.name)
        except OSError as error:
            raise UsageError(f"cannot write in {folder}: {checkout.reason(error)}") from None
