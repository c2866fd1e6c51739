"""Writing a stream's versions as folders that need no jdelta."""

import errno
import itertools
import os
import pathlib
import shutil
from typing import Literal, NamedTuple

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.head import Head
from jdelta.format.manifest import ADAPTER_KEY, Commit
from jdelta.interop import groups, hf, locations, orbax_files, owned_files, sources, trl
from jdelta.interop.groups import Source
from jdelta.layout import equivalents
from jdelta.notices import logger
from jdelta.store import attachments, model_files, pins
from jdelta.store.kv import Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream

Kind = Literal["hf", "orbax", "trl"]


class LocalVersion(NamedTuple):
    """A version that is on disk already, so that only deltas need to be read."""

    commit: Commit
    source: Source


def to_folder(
    url: Url, dest: str | os.PathLike[str], kind: Kind = "hf", version: int | None = None
) -> Commit:
    """Writes one version, whole or not at all; or for TRL, every kept version up to that one.

    `url` may also be the folder of an item that `jdelta.orbax` saved.
    """
    folder = pathlib.Path(dest).expanduser().absolute()
    if not (is_free(folder) or (kind == "trl" and trl.is_patches(folder))):
        raise UsageError(f"{dest} already exists; choose a new folder")
    may_be_item = isinstance(url, str) and ("://" not in url or url.startswith(locations.SCHEMES))
    if may_be_item and (reference := pins.read_reference(str(url))):
        if version is not None:
            raise UsageError(f"{url} is one version already; give its stream to choose another")
        stream, head, commit = pins.follow(str(url), reference)
    else:
        stream = Stream(Store(url))
        head = stream.existing()
        version = max(head.newest, 0) if version is None else version
        if not 0 <= version <= head.newest:
            raise UsageError(
                f"there is no version {version} in {stream.store}: it has {head.newest + 1}"
            )
        commit = stream.version(stream.reach(head, version).id, version)
    try:
        with owned_files.scratch(folder.parent) as scratch:
            if kind == "trl":
                add_patches(stream, head, commit, folder, scratch, None)
            else:
                write(stream, head, commit, scratch / "new", kind)
                (scratch / "new").replace(folder)  # This fails unless it is still empty.
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {reason(error)}") from None
    return commit


def write(
    stream: Stream,
    head: Head,
    commit: Commit,
    folder: pathlib.Path,
    kind: Kind,
    base: LocalVersion | None = None,
) -> None:
    """Makes `folder`, with one version's weights and the model's files."""
    disk = shutil.disk_usage(folder.parent)  # Its total is 0 if the file system cannot tell.
    if disk.total and disk.free < sum(tensor.nbytes for tensor in commit.tensors):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))  # Before downloading it all.
    tensors = [equivalents.as_data(tensor) for tensor in commit.tensors]
    if base:  # Reading a folder back may not give the stream's own names and dtypes.
        base = base._replace(source=sources.conform(base.source, tensors))
    tensor_words = groups.read(stream, stream.reach(head, commit.version), commit, base)
    arrays = itertools.starmap(groups.as_array, tensor_words)
    folder.mkdir()
    files = model_files.load(stream, head.id, commit)
    if kind == "orbax":
        outline = attachments.load_outline(stream, head.id, commit)
        orbax_files.write(folder, commit.tensors, arrays, outline)
    elif kind == "hf" and ADAPTER_KEY in commit.metadata:
        hf.write_adapter(folder, tensors, arrays, commit.metadata[ADAPTER_KEY])
        files.pop("config.json", None)  # Loaders would take the folder for a whole model's.
    else:
        hf.write(folder, tensors, arrays)
    hf.add_files(folder, files, tensors)


def add_patches(
    stream: Stream,
    head: Head,
    last: Commit,
    folder: pathlib.Path,
    scratch: pathlib.Path,
    base: LocalVersion | None,
) -> LocalVersion | None:
    """Adds to `folder` TRL's file for each kept version up to `last`, and returns the new base.

    TRL's step is the version plus one. A whole copy of the last one is kept in `scratch`.
    """
    written = max(trl.listed(folder), default=0)
    if written > last.version + 1:
        raise UsageError(
            f"{folder} has TRL's step {written}, which is past {last}; choose a new folder"
        )
    if base is None and (files := model_files.load(stream, head.id, last)):
        logger.warning("TRL's patches hold only weights, and not %s", notices.listing(files))
    for version in range(max(written, min(head.oldest, last.version)), last.version + 1):
        commit = stream.version(head.id, version)
        for path in list(scratch.iterdir()):
            if base is None or path.name != base.commit.id:
                shutil.rmtree(path)
        write(stream, head, commit, scratch / commit.id, "trl", base)
        old = base.source if base and commit.follows(base.commit) else None
        base = LocalVersion(commit, sources.read(scratch / commit.id))
        trl.write(folder, version + 1, base.source, old)
    return base


def is_free(path: pathlib.Path) -> bool:
    """Returns whether there is nothing at `path`, or an empty folder."""
    return not path.is_symlink() and (
        not path.exists() or (path.is_dir() and not any(path.iterdir()))
    )


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
