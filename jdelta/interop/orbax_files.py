"""Plain Orbax checkpoints of one pytree, a few tensors at a time.

Orbax's own partial saves and restores go through the whole tree for each part, and it cannot read
`s3://`. So jdelta reads and writes the checkpoint's files itself, with tensorstore, as Orbax does.
"""

import collections
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.outline import Branch, Outline
from jdelta.format.tensor import KEY_DTYPES, Tensor
from jdelta.interop import groups, orbax_arrays, orbax_metadata
from jdelta.interop.groups import Source
from jdelta.interop.locations import Location
from jdelta.layout import equivalents
from jdelta.notices import logger
from jdelta.store import pins

_COMMIT_FILE = "commit_success.txt"
_STEP_FILE = "_CHECKPOINT_METADATA"
_TMP = ".orbax-checkpoint-tmp"  # In the name of a step that is still being saved on a disk.


def find(folder: Location) -> Location | None:
    """Returns an item's folder, given that, its step's, or a manager's, whose latest step counts.

    The item is a pytree, or a reference that `DeltaSave` wrote.
    """
    if _is_item(folder):
        return folder
    steps = _steps(folder)
    return _only_item(_latest(folder, steps) if steps else folder)


def read(folder: Location) -> Source:
    """Opens the arrays of an item. Its other leaves are named in a warning."""
    metadata = orbax_metadata.read(folder)
    if metadata.others:
        others = notices.listing(metadata.others)
        logger.warning("in %s, only arrays are read, and not %s", folder, others)
    arrays = orbax_arrays.Arrays(folder, metadata)
    tensors = {tensor.name: tensor for tensor in arrays.tensors}
    for name, dtype in metadata.key_dtypes.items():
        tensors[name] = Tensor(name, dtype, tensors[name].shape[:-1])

    def load(names: Sequence[str]) -> list[Any]:
        loaded = zip(names, arrays.load(names), strict=True)
        return [equivalents.recast(array, tensors[name]) for name, array in loaded]

    boxed = _boxed(metadata.outline)
    unboxed = {n: tensors[n]._replace(name=n.removesuffix(equivalents.BOXED)) for n in boxed}
    return Source(list(tensors.values()), load, metadata.outline).in_forms(unboxed)


def write(
    folder: pathlib.Path,
    tensors: Sequence[Tensor],
    arrays: Iterator[np.ndarray],
    outline: Outline | None,
) -> None:
    """Writes a checkpoint with the tree of `outline`, or else dicts nested at the names' dots.

    `arrays` has the data of PRNG keys, which is marked as keys again only for an outline.
    """
    for tensor in tensors:
        orbax_arrays.check(equivalents.as_data(tensor))
    keys = [tensor for tensor in tensors if tensor.dtype in KEY_DTYPES] if outline else []
    outline = _completed(outline or _implied_outline(tensors), tensors)
    names = {branch.tensor: orbax_metadata.array_name(branch) for branch in outline}
    orbax_arrays.check_apart(names[tensor.name] for tensor in tensors)
    database = orbax_arrays.Database(folder)
    for group in groups.of(tensors):
        database.add({names[tensor.name]: next(arrays) for tensor in group})
    orbax_metadata.write(folder, outline, keys)


def _is_item(folder: Location) -> bool:
    return (folder / orbax_metadata.TREE_FILE).is_file() or (folder / pins.REFERENCE).is_file()


def _only_item(step: Location) -> Location | None:
    """Returns a step's one item, or None if it has none. It raises if there are several."""
    if _is_item(step):
        return step
    items = [] if _steps(step) else [path for path in step.iterdir() if _is_item(path)]
    if len(items) > 1:
        names = notices.listing(sorted(item.name for item in items))
        raise UsageError(f"{step} has several items ({names}); give the folder of one")
    return items[0] if items else None


def _steps(folder: Location) -> list[Location]:
    """Lists a manager's steps in order, or none if `folder` is a step.

    An item's name may end in a number too. Orbax marks a step with a file; where older releases did
    not, an item with no number gives the others away.
    """
    if (folder / _STEP_FILE).is_file():
        return []
    names = {path: path.name.rpartition("_") for path in folder.iterdir() if path.is_dir()}
    steps = [path for path, (_, _, number) in names.items() if number.isdecimal()]
    unnumbered = names.keys() - set(steps)
    if any(map(_is_item, steps)) and any(_is_item(x) for x in unnumbered if _TMP not in x.name):
        return []
    if len(prefixes := sorted({names[step][0] for step in steps})) > 1:
        raise UsageError(
            f"{folder} has several items or series of steps ({notices.listing(prefixes)}); give "
            "the folder of one"
        )
    return sorted(steps, key=lambda step: int(names[step][2]))


def _latest(folder: Location, steps: list[Location]) -> Location:
    """Returns the last step that Orbax has finished saving, and warns of any later ones.

    In a bucket, Orbax saves a step under its final name, and adds a file once it is whole. Older
    releases added none on a disk, so the file counts only where some step has it.
    """
    finished = [step for step in steps if (step / _COMMIT_FILE).is_file()] or steps
    if later := [step.name for step in steps[steps.index(finished[-1]) + 1 :]]:
        logger.warning(
            "in %s, step %s is read, since there is no %s yet in %s",
            folder,
            finished[-1].name,
            _COMMIT_FILE,
            notices.listing(later),
        )
    return finished[-1]


def _boxed(outline: Outline) -> list[str]:
    """Lists the tensors that NNX variables held, each alone under the key "value".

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
    """Returns dicts nested at the names' dots, or a flat one if a name is another's parent."""
    names = {tensor.name for tensor in tensors}
    parents = {name[:i] for name in names for i, char in enumerate(name) if char == "."}
    is_nested = not parents & names
    return tuple(
        Branch(tuple(name.split(".")) if is_nested else (name,), name) for name in sorted(names)
    )


def _completed(outline: Outline, tensors: Sequence[Tensor]) -> Outline:
    """Returns the outline with unplaced tensors added at the top, and absent ones made empty."""
    names = {tensor.name for tensor in tensors}
    kept = [b if b.tensor in names else Branch(b.path, None, b.empty) for b in outline]
    unplaced = sorted(names - {branch.tensor for branch in outline})
    return (*kept, *(Branch((name,), name) for name in unplaced))
