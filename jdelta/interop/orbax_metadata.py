"""The JSON files in which an Orbax checkpoint describes its tree."""

import base64
import itertools
import json
import pathlib
import typing
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from jdelta import threads
from jdelta.errors import UsageError
from jdelta.format.outline import Branch, Empty, Outline
from jdelta.format.tensor import KEY_DTYPES, Tensor
from jdelta.interop.locations import Location
from jdelta.layout import shards

T = TypeVar("T")

TREE_FILE = "_METADATA"
_SEQUENCE_KEY: typing.Final = 1
_DICT_KEY: typing.Final = 2
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_EMPTY_TYPES: dict[str, Empty] = {
    **{kind: kind for kind in typing.get_args(Empty)},
    "NamedTuple": "None",  # As Orbax restores an empty one.
}


class Metadata(NamedTuple):
    """A checkpoint's tree and storage options. An array's name is its path, joined with dots."""

    outline: Outline
    others: list[str]  # The leaves that are not arrays, which are empty in the outline.
    key_dtypes: dict[str, str]  # Of the arrays that hold the data of PRNG keys.
    is_ocdbt: bool  # Whether the arrays share one database, or have a folder each.
    is_zarr3: bool
    has_every_chunk: bool  # Older releases left out those that were all zero.


class _Key(Struct):
    """One key in the path to a node."""

    key: str
    key_type: Literal[1, 2]


class _Value(Struct):
    """The type of a node's value."""

    value_type: str
    skip_deserialize: bool = False


class _Node(Struct):
    """A leaf or an empty node in `_METADATA`."""

    key_metadata: list[_Key]
    value_metadata: _Value


class _TreeFile(Struct):
    """The `_METADATA` file."""

    tree_metadata: dict[str, _Node]
    use_ocdbt: bool | None = None
    use_zarr3: bool | None = False
    store_array_data_equal_to_fill_value: bool = False


class _Array(Struct):
    """The description of one array in an `array_metadatas` file."""

    param_name: str
    write_shape: Sequence[int] | None = None
    chunk_shape: Sequence[int] | None = None
    ext_metadata: dict[str, Any] | None = None


class _ArrayEntry(Struct):
    """The wrapper that Orbax puts around each `_Array`."""

    array_metadata: _Array


class _ArraysFile(Struct):
    """One host's file in `array_metadatas`."""

    array_metadatas: list[_ArrayEntry]


def array_name(branch: Branch) -> str:
    return ".".join(map(str, branch.path))


def read(folder: Location) -> Metadata:
    tree = _decode(folder / TREE_FILE, _TreeFile)
    try:
        values = {_path(node): node.value_metadata for node in tree.tree_metadata.values()}
        paths = sorted(values)
    except (TypeError, ValueError):
        raise UsageError(f"the keys in {folder / TREE_FILE} do not make a tree") from None
    # A partial save can leave an empty node listed, although a later one has filled it.
    filled = {path for path, after in itertools.pairwise(paths) if after[: len(path)] == path}

    branches = []
    others = []
    for path in (path for path in paths if path not in filled):
        value = values[path]
        name = array_name(Branch(path))
        if value.value_type in _ARRAY_TYPES and not value.skip_deserialize:
            branches.append(Branch(path, name))
        elif value.value_type in _EMPTY_TYPES:
            branches.append(Branch(path, empty=_EMPTY_TYPES[value.value_type]))
        else:
            branches.append(Branch(path))
            others.append(name)

    names = {branch.tensor for branch in branches}
    has_manifest = (folder / "manifest.ocdbt").is_file()
    return Metadata(
        outline=tuple(branches),
        others=others,
        key_dtypes={name: dtype for name, dtype in _key_dtypes(folder).items() if name in names},
        is_ocdbt=has_manifest if tree.use_ocdbt is None else tree.use_ocdbt,
        is_zarr3=bool(tree.use_zarr3),
        has_every_chunk=tree.store_array_data_equal_to_fill_value,
    )


def write(folder: pathlib.Path, outline: Outline, keys: Sequence[Tensor]) -> None:
    """Describes what an `orbax_arrays.Database` holds: NumPy arrays, except for the PRNG `keys`."""
    key_names = {tensor.name for tensor in keys}
    # A node with both places and other keys, as an `nnx.List` has, can only be a dict.
    keyed = {b.path[:i] for b in outline for i, key in enumerate(b.path) if isinstance(key, str)}
    nodes = {}
    for branch in outline:
        if branch.tensor is None:
            value = _Value(branch.empty, skip_deserialize=True)
        else:
            value = _Value("jax.Array" if branch.tensor in key_names else "np.ndarray")
        path = [
            _Key(str(key), _DICT_KEY if branch.path[:depth] in keyed else _SEQUENCE_KEY)
            for depth, key in enumerate(branch.path)
        ]
        nodes[str(tuple(map(str, branch.path)))] = _Node(path, value)
    tree = _TreeFile(
        nodes, use_ocdbt=True, use_zarr3=True, store_array_data_equal_to_fill_value=True
    )
    (folder / TREE_FILE).write_bytes(msgspec.json.encode(tree))
    if keys:
        names = {branch.tensor: array_name(branch) for branch in outline}
        _write_keys(folder, [tensor._replace(name=names[tensor.name]) for tensor in keys])


def _path(node: _Node) -> tuple[int | str, ...]:
    return tuple(int(k.key) if k.key_type == _SEQUENCE_KEY else k.key for k in node.key_metadata)


def _key_dtypes(folder: Location) -> dict[str, str]:
    """Returns the dtype of each array that holds PRNG keys, by name.

    A key is stored as `uint32`. Only these files, one from each host, say what it was.
    """
    dtypes = {impl: dtype for dtype, (impl, _) in KEY_DTYPES.items()}
    paths: list[Location] = list(folder.glob("array_metadatas/process_*"))
    by_name = {}
    for file in threads.transfer(lambda path: _decode(path, _ArraysFile), paths):
        for entry in file.array_metadatas:
            array = entry.array_metadata
            if (impl := (array.ext_metadata or {}).get("random_key_impl")) in dtypes:
                by_name[array.param_name] = dtypes[impl]
    return by_name


def _write_keys(folder: pathlib.Path, keys: Sequence[Tensor]) -> None:
    """Writes the files that make Orbax restore some arrays as PRNG keys.

    Orbax makes a key only of a JAX array, and to restore that unaided it needs a sharding.
    """
    entries = [
        _ArrayEntry(
            _Array(
                param_name=key.name,
                write_shape=key.word_shape,
                chunk_shape=key.word_shape,
                ext_metadata={"random_key_impl": KEY_DTYPES[key.dtype][0]},
            )
        )
        for key in keys
    ]
    (folder / "array_metadatas").mkdir()
    (folder / "array_metadatas/process_0").write_bytes(msgspec.json.encode(_ArraysFile(entries)))
    (device,) = shards.default_sharding().device_set
    sharding = json.dumps({"sharding_type": "SingleDeviceSharding", "device_str": str(device)})
    shardings = {base64.urlsafe_b64encode(key.name.encode()).decode(): sharding for key in keys}
    (folder / "_sharding").write_text(json.dumps(shardings))


def _decode(path: Location, kind: type[T]) -> T:
    try:
        # Python's parser, like Orbax's, takes a NaN in the metadata that a user has added.
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise UsageError(f"cannot read {path} as part of an Orbax checkpoint: {error}") from None
