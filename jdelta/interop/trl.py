"""The files of TRL's Delta Weight Sync, in the dialect of its blog post.

`anchors/step_N.safetensors` has whole bf16 tensors. `deltas/step_N.safetensors` has `NAME.indices`,
ascending flat int32 positions, and `NAME.values`, the new values there. Steps count from 1.
"""

import collections
import functools
import json
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor, check_same
from jdelta.interop import groups, owned_files, tensor_files
from jdelta.interop.groups import Source
from jdelta.interop.locations import Location
from jdelta.interop.tensor_files import Header
from jdelta.notices import logger

_ANCHOR_EVERY = 10

# For each tensor, the steps that make its values: an anchor, and then the deltas that change it.
_Histories = dict[str, list[int]]


def is_patches(folder: Location) -> bool:
    return any((folder / name).is_dir() for name in ("anchors", "deltas"))


def listed(folder: Location) -> dict[int, Location]:
    """Returns each step's file, in order. A step in which nothing changed may have none."""
    paths = [path for kind in ("deltas", "anchors") for path in folder.glob(f"{kind}/*")]
    matches = ((re.fullmatch(r"step_(\d+)\.safetensors", path.name), path) for path in paths)
    return dict(sorted({int(match[1]): path for match, path in matches if match}.items()))


def is_sparse(path: Location, metadata: Mapping[str, str], names: Iterable[str]) -> bool:
    """Returns whether a file is a delta. Refuses the dialect that it cannot read."""
    sparse = metadata.get("sparse") == "True"
    if sparse and ("encoding" in metadata or any(name.endswith(".idx") for name in names)):
        raise UsageError(
            f"{path} is in TRL's other dialect, with .idx and .val tensors and the encoding "
            f"{metadata.get('encoding')!r}; jdelta reads the one with .indices and .values"
        )
    return sparse


def read(folder: Location) -> dict[int, Source]:
    """Returns the weights at each step, from the first anchor on."""
    tensors: dict[str, Tensor] = {}
    histories: _Histories = {}
    by_step, skipped = {}, []
    paths = listed(folder)
    files = dict(zip(paths, tensor_files.read_headers(paths.values()), strict=True))
    for step, (path, metadata, places) in files.items():
        if not is_sparse(path, metadata, places):  # A later anchor may have only what has changed.
            theirs = {name: place.tensor for name, place in places.items()}
            tensors = tensors or theirs
            ours = (tensors[name] for name in theirs if name in tensors)
            check_same(theirs.values(), ours, (str(path), "the first anchor"))
            histories = histories | {name: [step] for name in theirs}
        elif tensors:
            names = {key.rpartition(".")[0] for key in places}
            for name in sorted(names - tensors.keys()):
                raise UsageError(f"{path} changes the tensor {name!r}, which no anchor has")
            histories = histories | {name: [*histories[name], step] for name in names}
        else:
            skipped.append(path.name)
            continue
        by_step[step] = Source(list(tensors.values()), functools.partial(_replay, files, histories))
    if not by_step:
        raise UsageError(f"{folder} has no anchors/step_N.safetensors to start from")
    if skipped:
        logger.warning("in %s, no anchor comes before %s", folder, notices.listing(skipped))
    return by_step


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
    with owned_files.scratch(folder) as scratch:
        tensor_files.write(scratch / path.name, layout, arrays, texts)
        (scratch / path.name).replace(path)


def _values(tensors: Sequence[Tensor], source: Source) -> Iterator[np.ndarray]:
    for group in groups.by_size(tensors, groups.GROUP_BYTES):
        yield from source.load_group(group).values()


def _changes(
    tensors: Sequence[Tensor], old: Source, new: Source
) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Yields each tensor, with the positions at which it differs and its new bits there."""
    for tensor, *sides in zip(tensors, _values(tensors, old), _values(tensors, new), strict=True):
        before, after = (side.reshape(-1).view(np.uint16) for side in sides)
        indices = np.flatnonzero(before != after)
        yield tensor, indices.astype(np.int32), after[indices]


def _replay(
    files: Mapping[int, Header], histories: _Histories, names: Sequence[str]
) -> list[np.ndarray]:
    """Returns the values of some tensors, with one delta's share of them in memory at a time."""
    anchored = tensor_files.load([files[histories[name][0]].places[name] for name in names])
    changed = collections.defaultdict[int, dict[str, np.ndarray]](dict)
    for name, array in zip(names, anchored, strict=True):
        for step in histories[name][1:]:
            changed[step][name] = array
    for step in sorted(changed):
        _patch(changed[step], files[step])
    return anchored


def _patch(arrays: Mapping[str, np.ndarray], delta: Header) -> None:
    """Writes one delta's values into `arrays`, or raises if they do not fit."""
    keys = [f"{name}.{column}" for name in arrays for column in ("indices", "values")]
    places = {key: delta.places[key] for key in keys if key in delta.places}
    columns = dict(zip(places, tensor_files.load(list(places.values())), strict=True))
    for name, array in arrays.items():
        indices = columns.get(f"{name}.indices")
        values = columns.get(f"{name}.values")
        if (
            indices is None
            or values is None
            or (indices.dtype, values.dtype, indices.shape) != (np.int32, array.dtype, values.shape)
            or not ((indices >= 0) & (indices < array.size)).all()
        ):
            raise UsageError(
                f"the indices and values of {name!r} in {delta.path} do not fit the tensor"
            )
        array.reshape(-1)[indices] = values
