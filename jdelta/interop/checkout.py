"""Writing a stream's versions as folders that need no jdelta."""

import contextlib
import os
import pathlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from typing import Literal

from jdelta.errors import DigestError, FormatError, StoreError, UsageError, WaitError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.tensor import KEY_DTYPES, Tensor, numpy_dtype
from jdelta.interop import groups, hf, orbax_files, sources, trl
from jdelta.interop.groups import Source
from jdelta.notices import logger
from jdelta.store import model_files, pins
from jdelta.store.kv import Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream

Kind = Literal["hf", "orbax", "trl"]
_Base = tuple[Commit, Source]
_Path = str | os.PathLike[str]

_LOOK_SECONDS = 2.0  # While waiting for a version, between looks for a new stream.


def to_folder(
    url: Url, dest: _Path, kind: Kind = "hf", version: int | None = None, replace: bool = False
) -> Commit:
    """Writes one version, whole or not at all; or for TRL, every kept version up to that one.

    `url` may also be the folder of an item that `jdelta.orbax` saved.
    """
    folder = pathlib.Path(dest).expanduser().absolute()
    if not (replace or _is_free(folder) or (kind == "trl" and trl.is_patches(folder))):
        raise UsageError(f"{dest} already exists; choose a new folder")
    if isinstance(url, str) and "://" not in url and (reference := pins.read_reference(url)):
        if version is not None:
            raise UsageError(f"{url} is one version already; give its stream to choose another")
        stream, head, commit = pins.follow(url, reference)
    else:
        stream = Stream(Store(url))
        head = stream.existing()
        version = head.newest if version is None else version
        if not 0 <= version <= head.newest:
            raise UsageError(
                f"there is no version {version} in {stream.store}: it has {head.newest + 1}"
            )
        commit = stream.version(stream.reach(head, version).id, version)
    with _scratch(folder) as scratch:
        if kind == "trl":
            _add_patches(stream, head, commit, folder, scratch, None)
        else:
            _write(stream, head, commit, scratch / "new", kind, None)
            if replace and folder.exists():
                folder.replace(scratch / "old")
            (scratch / "new").replace(folder)
    return commit


def follow(url: Url, dest: _Path, kind: Kind = "hf") -> Iterator[Commit]:
    """Keeps `dest` at the newest version, and yields after each switch.

    `dest` is a link into a hidden folder beside it, which also keeps the version before for
    whoever is still reading that. TRL's files are simply added to `dest`.
    """
    link, stream = pathlib.Path(dest).expanduser().absolute(), Stream(Store(url))
    shelf = link.with_name(f".{link.name}.versions")
    ours = (
        trl.is_patches(link)
        if kind == "trl"
        else link.is_symlink() and link.resolve().parent == shelf.resolve()
    )
    if not (ours or _is_free(link)):
        raise UsageError(
            f"{dest} already exists, and was not made by --follow; choose a new folder"
        )
    shelf.mkdir(parents=True, exist_ok=True)
    shown: tuple[str, int] | None = None
    base: _Base | None = None
    while True:
        try:
            head = _news(stream, shown)
            commit = stream.version(head.id, head.newest)
            base = base if shown and shown[0] == head.id else None
            if kind == "trl":
                base = _add_patches(stream, head, commit, link, shelf, base)
            else:
                base = _switch(stream, head, commit, link, shelf, kind, base)
        except (StoreError, FormatError, DigestError) as error:
            if shown is None:
                raise
            logger.warning("%s; %s stays at version %d for now", error, dest, shown[1])
            time.sleep(_LOOK_SECONDS)
            continue
        shown = head.id, commit.version
        yield commit


def _news(stream: Stream, shown: tuple[str, int] | None) -> Head:
    while True:
        head = stream.latest()
        if head and head.newest >= 0 and (head.id, head.newest) != shown:
            return head
        with contextlib.suppress(WaitError):
            stream.wait(head.newest + 1 if head else 0, _LOOK_SECONDS)


def _switch(
    stream: Stream,
    head: Head,
    commit: Commit,
    link: pathlib.Path,
    shelf: pathlib.Path,
    kind: Kind,
    base: _Base | None,
) -> _Base:
    previous = link.resolve().name
    if base is None and (match := re.fullmatch(rf"{head.id}-(\d+)-\w+", previous)):
        with contextlib.suppress(FormatError, UsageError):  # A restart need not download it all.
            base = stream.version(head.id, int(match[1])), sources.read(link.resolve())
    _clear(shelf, keep=previous)
    new = shelf / f"{head.id}-{commit.version}-{os.urandom(4).hex()}"
    _write(stream, head, commit, new, kind, base)
    (shelf / "link").symlink_to(new.relative_to(link.parent))
    if link.is_dir() and not link.is_symlink():
        link.rmdir()
    (shelf / "link").replace(link)
    return commit, sources.read(new)


def _add_patches(
    stream: Stream,
    head: Head,
    last: Commit,
    folder: pathlib.Path,
    scratch: pathlib.Path,
    base: _Base | None,
) -> _Base | None:
    """TRL's step is the version plus one. A whole copy of the last one is kept in `scratch`."""
    written = max(trl.listed(folder), default=0)
    if written > last.version + 1:
        raise UsageError(
            f"{folder} has TRL's step {written}, which is past {last}; choose a new folder"
        )
    for version in range(max(written, min(head.oldest, last.version)), last.version + 1):
        commit, copy = stream.version(head.id, version), scratch / str(version)
        _clear(scratch, keep=str(base[0].version) if base else "")
        _write(stream, head, commit, copy, "hf", base)
        old = base[1] if base and commit.follows(base[0]) else None
        base = commit, sources.read(copy)
        trl.write(folder, version + 1, base[1], old)
    return base


def _write(
    stream: Stream, head: Head, commit: Commit, folder: pathlib.Path, kind: Kind, base: _Base | None
) -> None:
    found = groups.read(stream, stream.reach(head, commit.version), commit, base)
    tensors = list(map(_plain, commit.tensors))
    arrays = (
        words.reshape(-1).view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)
        for tensor, (_, words) in zip(tensors, found, strict=True)
    )
    folder.mkdir()
    if kind == "orbax":
        orbax_files.write(folder, tensors, arrays)
    else:
        hf.write(folder, tensors, arrays)
    hf.add_files(folder, model_files.load(stream, head.id, commit), tensors)


def _plain(tensor: Tensor) -> Tensor:
    """A PRNG key is written as its data."""
    return (
        Tensor(tensor.name, "uint32", tensor.word_shape) if tensor.dtype in KEY_DTYPES else tensor
    )


def _is_free(path: pathlib.Path) -> bool:
    return not path.is_symlink() and (
        not path.exists() or (path.is_dir() and not any(path.iterdir()))
    )


def _clear(folder: pathlib.Path, keep: str) -> None:
    for path in folder.iterdir():
        if path.name != keep:
            path.unlink() if path.is_symlink() else shutil.rmtree(path)


@contextlib.contextmanager
def _scratch(beside: pathlib.Path) -> Iterator[pathlib.Path]:
    try:
        beside.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{beside.name}.", dir=beside.parent) as folder:
            yield pathlib.Path(folder)
    except OSError as error:
        raise UsageError(f"cannot write {beside}: {error.strerror}") from None
