"""Plain Orbax checkpoints of one pytree, a few tensors at a time."""

import collections
import contextlib
import functools
import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import msgspec
import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.outline import Branch, Outline
from jdelta.format.tensor import KEY_DTYPES, Tensor
from jdelta.interop import groups
from jdelta.interop.groups import Source
from jdelta.layout import equivalents, trees
from jdelta.notices import logger
from jdelta.store import pins

_METADATA = "_METADATA"
_SEQUENCE_KEY, _DICT_KEY = 1, 2  # In that file.


def find(folder: pathlib.Path) -> pathlib.Path | None:
    """An item's own folder, from that, its step's, or a manager's, whose latest step counts.

    The item is a pytree, or a reference that `DeltaSave` wrote.
    """
    if _is_item(folder):
        return folder
    steps = [p for p in folder.iterdir() if p.name.rpartition("_")[2].isdecimal() and p.is_dir()]
    if steps:
        return find(max(steps, key=lambda path: int(path.name.rpartition("_")[2])))
    items = sorted(filter(_is_item, folder.iterdir()))
    if len(items) > 1:
        names = ", ".join(item.name for item in items)
        raise UsageError(f"{folder} has several items ({names}); give the folder of one")
    return items[0] if items else None


def read(folder: pathlib.Path) -> Source:
    import orbax.checkpoint as ocp

    checkpointer, folder = ocp.PyTreeCheckpointer(), folder.resolve()
    try:
        metadata = checkpointer.metadata(folder).item_metadata.tree
        tree = trees.flatten(metadata)
    except Exception as error:  # Orbax has no common base for its errors.
        raise UsageError(f"cannot read {folder} as an Orbax checkpoint: {error}") from error
    arrays = {name: x for name, x in tree.leaves.items() if getattr(x, "dtype", None) is not None}
    if others := [name for name in tree.leaves if name not in arrays]:
        logger.warning("in %s, only arrays are read, and not %s", folder, notices.listing(others))
    key_dtypes = _key_dtypes(folder)
    tensors = [trees.describe(name, leaf) for name, leaf in arrays.items()]
    tensors = [
        Tensor(t.name, key_dtypes[t.name], t.shape[:-1]) if t.name in key_dtypes else t
        for t in tensors
    ]

    def restore(names: Sequence[str]) -> dict[str, Any]:
        item = tree.rebuild(dict.fromkeys(tree.leaves, ocp.PLACEHOLDER) | dict.fromkeys(names, 0))
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
        try:
            return trees.flatten(checkpointer.restore(folder, item, restore_args=how)).leaves
        except Exception as error:
            raise UsageError(f"cannot read {names[0]!r} from {folder}: {error}") from error

    by_name = {tensor.name: tensor for tensor in tensors}

    def load(names: Sequence[str]) -> list[Any]:
        found = restore(names)
        return [equivalents.recast(np.asarray(found[name]), by_name[name]) for name in names]

    outline = tuple(b if b.tensor in arrays else _emptied(b) for b in trees.outline(metadata, tree))
    boxed = _boxed(outline)
    unboxed = {n: by_name[n]._replace(name=n.removesuffix(equivalents.BOXED)) for n in boxed}
    return Source(tensors, load, outline).in_forms(unboxed)


def write(
    folder: pathlib.Path,
    tensors: Sequence[Tensor],
    arrays: Iterator[np.ndarray],
    outline: Outline | None,
) -> None:
    """The tree of `outline`; or with none, nested dicts, split at the dots of the names.

    `arrays` has the data of PRNG keys, which is made into keys again only for an outline.
    """
    from orbax.checkpoint import v1 as ocp

    paths = {b.tensor: b.path for b in outline or _implied_outline(tensors) if b.tensor is not None}
    staged = folder.resolve() / "staged"
    for group in groups.of(tensors):
        tree: dict[str, Any] = {}
        for tensor, array in zip(group, arrays, strict=False):
            if not tensor.size:
                raise UsageError(f"Orbax cannot hold the empty tensor {tensor.name!r}")
            *keys, last = map(str, paths.get(tensor.name) or [tensor.name])
            node = functools.reduce(lambda node, key: node.setdefault(key, {}), keys, tree)
            node[last] = equivalents.recast(array, tensor) if outline else array
        with _as_os_error():
            ocp.partial.save(staged, tree)
    with _as_os_error():
        ocp.partial.finalize(staged)
    # The pytree's own folder is what both of Orbax's interfaces restore.
    (item,) = staged.glob(f"*/{_METADATA}")
    if outline:
        _reshape(item, outline)
    for path in list(item.parent.iterdir()):
        path.replace(folder / path.name)
    shutil.rmtree(staged)


def _is_item(folder: pathlib.Path) -> bool:
    return (folder / _METADATA).is_file() or (folder / pins.REFERENCE).is_file()


def _key_dtypes(folder: pathlib.Path) -> dict[str, str]:
    """Orbax's metadata calls a PRNG key `uint32`. Only these files say what it was."""
    dtypes = {impl: dtype for dtype, (impl, _) in KEY_DTYPES.items()}
    found = {}
    for path in folder.glob("array_metadatas/process_*"):
        for entry in json.loads(path.read_bytes())["array_metadatas"]:
            array = entry["array_metadata"]
            if (impl := (array.get("ext_metadata") or {}).get("random_key_impl")) in dtypes:
                found[array["param_name"]] = dtypes[impl]
    return found


def _emptied(branch: Branch) -> Branch:
    return msgspec.structs.replace(branch, tensor=None)


def _boxed(outline: Outline) -> list[str]:
    """The tensors that NNX variables held, each alone under the key "value".

    Nothing else tells them from a plain dict, so they count only if they are most of the tree.
    """
    children = collections.Counter(b.path[:end] for b in outline for end in range(len(b.path)))
    paths = {branch.tensor: branch.path for branch in outline if branch.tensor}
    boxed = [
        name
        for name, path in paths.items()
        if len(path) > 1 and path[-1] == "value" and children[path[:-1]] == 1
    ]
    return boxed if len(boxed) > max(len(paths) / 2, 1) else []


def _implied_outline(tensors: Sequence[Tensor]) -> Outline:
    names = {tensor.name for tensor in tensors}
    parents = {name[:i] for name in names for i, char in enumerate(name) if char == "."}
    is_nested = not parents & names
    return tuple(Branch(tuple(name.split(".")) if is_nested else (name,), name) for name in names)


def _reshape(metadata: pathlib.Path, outline: Outline) -> None:
    """Marks the sequences, and adds the empty nodes, in a checkpoint of nested dicts.

    Orbax's partial saves cannot add to a list. Its arrays are stored alike either way.
    """
    whole = json.loads(metadata.read_bytes())
    saved, nodes = whole["tree_metadata"], {}
    # A node with both places and other keys, as an `nnx.List` has, can only be a dict.
    keyed = {b.path[:i] for b in outline for i, key in enumerate(b.path) if isinstance(key, str)}
    for branch in outline:
        name = str(tuple(map(str, branch.path)))
        keys = [
            {"key": str(key), "key_type": _DICT_KEY if branch.path[:i] in keyed else _SEQUENCE_KEY}
            for i, key in enumerate(branch.path)
        ]
        empty = {"value_metadata": {"value_type": branch.empty, "skip_deserialize": True}}
        nodes[name] = saved.pop(name, empty) | {"key_metadata": keys}
    metadata.write_text(json.dumps(whole | {"tree_metadata": nodes | saved}))


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """A full disk comes out of Orbax as tensorstore's `ValueError`, or wrapped in another."""
    try:
        yield
    except Exception as error:
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
