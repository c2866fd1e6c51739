"""Plain Orbax checkpoints of one pytree, a few tensors at a time."""

import functools
import pathlib
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor
from jdelta.interop import groups
from jdelta.interop.groups import Source
from jdelta.layout import trees

_METADATA = "_METADATA"


def find(folder: pathlib.Path) -> pathlib.Path | None:
    """The pytree's own folder, from that, its step's, or a manager's, whose latest step counts."""
    if (folder / _METADATA).is_file():
        return folder
    steps = [p for p in folder.iterdir() if p.name.rpartition("_")[2].isdecimal() and p.is_dir()]
    if steps:
        return find(max(steps, key=lambda path: int(path.name.rpartition("_")[2])))
    items = sorted(path.parent for path in folder.glob(f"*/{_METADATA}"))
    if len(items) > 1:
        names = ", ".join(item.name for item in items)
        raise UsageError(f"{folder} has several items ({names}); give the folder of one")
    return items[0] if items else None


def read(folder: pathlib.Path) -> Source:
    import orbax.checkpoint as ocp

    checkpointer, folder = ocp.PyTreeCheckpointer(), folder.resolve()
    try:
        tree = trees.flatten(checkpointer.metadata(folder).item_metadata.tree)
    except Exception as error:  # Orbax has no common base for its errors.
        raise UsageError(f"cannot read {folder} as an Orbax checkpoint: {error}") from error
    arrays = {name: x for name, x in tree.leaves.items() if getattr(x, "dtype", None) is not None}
    tensors = [trees.describe(name, leaf) for name, leaf in arrays.items()]
    mates = {t.name: tuple(m.name for m in group) for group in groups.of(tensors) for t in group}

    @functools.lru_cache(1)
    def restore(names: tuple[str, ...]) -> dict[str, Any]:
        item = tree.rebuild(dict.fromkeys(tree.leaves, ocp.PLACEHOLDER) | dict.fromkeys(names, 0))
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
        try:
            return trees.flatten(checkpointer.restore(folder, item, restore_args=how)).leaves
        except Exception as error:
            raise UsageError(f"cannot read {names[0]!r} from {folder}: {error}") from error

    return Source(tensors, lambda name: np.asarray(restore(mates[name])[name]))


def write(folder: pathlib.Path, tensors: Sequence[Tensor], arrays: Iterator[np.ndarray]) -> None:
    """Nested dicts, split at the dots of the names, if those allow it."""
    from orbax.checkpoint import v1 as ocp

    names = {tensor.name for tensor in tensors}
    parents = {name[:i] for name in names for i, char in enumerate(name) if char == "."}
    staged = folder.resolve() / "staged"
    for group in groups.of(tensors):
        tree: dict[str, Any] = {}
        for tensor, array in zip(group, arrays, strict=False):
            if not tensor.size:
                raise UsageError(f"Orbax cannot hold the empty tensor {tensor.name!r}")
            *keys, last = [tensor.name] if parents & names else tensor.name.split(".")
            functools.reduce(lambda node, key: node.setdefault(key, {}), keys, tree)[last] = array
        ocp.partial.save(staged, tree)
    ocp.partial.finalize(staged)
    # The pytree's own folder is what both of Orbax's interfaces restore.
    (item,) = staged.glob(f"*/{_METADATA}")
    for path in list(item.parent.iterdir()):
        path.replace(folder / path.name)
    shutil.rmtree(staged)
