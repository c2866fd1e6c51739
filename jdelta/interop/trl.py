"""The files of TRL's Delta Weight Sync, in the dialect of its blog post.

`anchors/step_N.safetensors` has whole bf16 tensors. `deltas/step_N.safetensors` has `NAME.indices`,
ascending flat int32 positions, and `NAME.values`, the new values there. Steps count from 1.
"""

import functools
import json
import pathlib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor, check_same
from jdelta.interop import groups, ledger, tensor_files
from jdelta.interop.groups import Source
from jdelta.interop.tensor_files import Tensors
from jdelta.notices import logger

_ANCHOR_EVERY = 10


def is_patches(folder: pathlib.Path) -> bool:
    return any((folder / name).is_dir() for name in ("anchors", "deltas"))


def listed(folder: pathlib.Path) -> dict[int, pathlib.Path]:
    """Each step's file, in order. A step in which nothing changed may have none."""
    paths = [path for kind in ("deltas", "anchors") for path in folder.glob(f"{kind}/*")]
    matches = ((re.fullmatch(r"step_(\d+)\.safetensors", path.name), path) for path in paths)
    return dict(sorted({int(match[1]): path for match, path in matches if match}.items()))


def is_sparse(file: Tensors, path: pathlib.Path) -> bool:
    """Refuses the dialect that it cannot read."""
    sparse = file.metadata.get("sparse") == "True"
    if sparse and ("encoding" in file.metadata or any(name.endswith(".idx") for name in file)):
        raise UsageError(
            f"{path} is in TRL's other dialect, with .idx and .val tensors and the encoding "
            f"{file.metadata.get('encoding')!r}; jdelta reads the one with .indices and .values"
        )
    return sparse


def read(folder: pathlib.Path) -> dict[int, Source]:
    """The weights at each step, from the first anchor on."""
    tensors: dict[str, Tensor] = {}
    histories: dict[str, list[tuple[pathlib.Path, Tensors]]] = {}  # An anchor, and then deltas.
    found, skipped = {}, []
    for step, path in listed(folder).items():
        file = Tensors(path)
        if not is_sparse(file, path):  # A later anchor may leave out what has not changed.
            theirs = {tensor.name: tensor for tensor in file.source.tensors}
            tensors = tensors or theirs
            ours = (tensors[name] for name in theirs if name in tensors)
            check_same(theirs.values(), ours, (str(path), "the first anchor"))
            histories = histories | {name: [(path, file)] for name in theirs}
        elif tensors:
            names = {key.rpartition(".")[0] for key in file}
            for name in sorted(names - tensors.keys()):
                raise UsageError(f"{path} changes the tensor {name!r}, which no anchor has")
            histories = histories | {name: [*histories[name], (path, file)] for name in names}
        else:
            skipped.append(path.name)
            continue
        found[step] = Source(list(tensors.values()), functools.partial(_load, histories))
    if not found:
        raise UsageError(f"{folder} has no anchors/step_N.safetensors to start from")
    if skipped:
        logger.warning("in %s, no anchor comes before %s", folder, notices.listing(skipped))
    return found


def write(folder: pathlib.Path, step: int, new: Source, old: Source | None) -> None:
    """Adds a step, whole or not at all. With no `old` it is an anchor, as every tenth is."""
    for tensor in new.tensors:
        if tensor.dtype != "bfloat16" or tensor.size >= 2**31:
            raise UsageError(
                f"TRL's files hold bf16 tensors of under 2**31 elements, and "
                f"{tensor.name!r} is {tensor}"
            )
    if old is None or step % _ANCHOR_EVERY == 0:
        kind, counts = "anchors", {tensor: tensor.size for tensor in new.tensors}
        layout = list(counts)
        arrays = _values(layout, new)
    else:
        kind = "deltas"
        changes = _changes(new.tensors, old, new)
        counts = {tensor: indices.size for tensor, indices, _ in changes if indices.size}
        layout = [
            Tensor(f"{tensor.name}.{column}", dtype, (count,))
            for tensor, count in counts.items()
            for column, dtype in (("indices", "int32"), ("values", "bfloat16"))
        ]
        arrays = (column for _, *columns in _changes(list(counts), old, new) for column in columns)
    changed, total = sum(counts.values()), sum(tensor.size for tensor in counts)
    metadata = {
        "format": "sparse_weight_patch",
        "version": 1,
        "sparse": kind == "deltas",
        "model_version": step,
        "num_changed_params": len(counts),
        "total_changed_elements": changed,
        "total_elements": total,
        "sparsity": 1 - changed / max(total, 1),
        "changed_params": json.dumps([tensor.name for tensor in counts]),
    }
    path = folder / kind / f"step_{step:06d}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = {key: str(value) for key, value in metadata.items()}
    with ledger.scratch(folder) as scratch:
        tensor_files.write(scratch / path.name, layout, arrays, texts)
        (scratch / path.name).replace(path)


def _values(tensors: Sequence[Tensor], source: Source) -> Iterator[np.ndarray]:
    for group in groups.by_size(tensors, groups.GROUP_BYTES):
        yield from source.load_group(group).values()


def _changes(
    tensors: Sequence[Tensor], old: Source, new: Source
) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Each tensor, with the positions at which it differs and its new bits there."""
    for tensor, *sides in zip(tensors, _values(tensors, old), _values(tensors, new), strict=True):
        before, after = (side.reshape(-1).view(np.uint16) for side in sides)
        indices = np.flatnonzero(before != after)
        yield tensor, indices.astype(np.int32), after[indices]


def _load(
    histories: dict[str, list[tuple[pathlib.Path, Tensors]]], names: Sequence[str]
) -> list[np.ndarray]:
    return [_replay(histories, name) for name in names]


def _replay(histories: dict[str, list[tuple[pathlib.Path, Tensors]]], name: str) -> np.ndarray:
    (_, anchor), *deltas = histories[name]
    array = anchor[name]
    for path, file in deltas:
        indices, values = (file.get(f"{name}.{column}") for column in ("indices", "values"))
        if (
            indices is None
            or values is None
            or (indices.dtype, values.dtype, indices.shape) != (np.int32, array.dtype, values.shape)
            or not ((indices >= 0) & (indices < array.size)).all()
        ):
            raise UsageError(f"the indices and values of {name!r} in {path} do not fit the tensor")
        array.reshape(-1)[indices] = values
    return array
