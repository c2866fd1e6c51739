"""Proof of which files jdelta made, so that it deletes and replaces no others.

A record has the size and time of each file as it was written. One that has been added or changed
since is somebody's work. Copying a folder may change the times, which errs on the safe side.
"""

import contextlib
import filecmp
import itertools
import os
import pathlib
import re
import secrets
import shutil
from collections.abc import Iterator

import msgspec

from jdelta.errors import UsageError
from jdelta.notices import logger

_Stamp = tuple[int, int]  # Bytes, and nanoseconds at the last change.
_SCRATCH = re.compile(r"\.jdelta-scratch-[0-9a-f]{16}")


class OwnedFiles:
    """The record, kept in the file `path`, of what jdelta wrote under that file's folder."""

    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._stamps: dict[str, _Stamp] = {}
        if path.exists():
            try:
                self._stamps = msgspec.json.decode(path.read_bytes(), type=dict[str, _Stamp])
            except msgspec.MsgspecError:
                raise UsageError(f"{path} is not jdelta's list of its files; move it") from None

    def install(self, new: pathlib.Path, target: pathlib.Path) -> None:
        """Moves a finished file or folder to `target`, in place of what jdelta put there before.

        Other files in a folder stay, and one whose name is needed gets another name.
        """
        self.remove(target)
        self._stamps = {name: x for name, x in self._stamps.items() if self._at(name).exists()}
        for file in _files(new):
            self._stamps[self._name(target / file.relative_to(new))] = _stamp(file)
        write_whole(self._path, msgspec.json.encode(self._stamps))
        _move(new, target)

    def remove(self, path: pathlib.Path) -> bool:
        """Deletes what is jdelta's of a file or a folder. Returns whether that was all of it."""
        if path.is_dir() and not path.is_symlink():
            kept = [child for child in list(path.iterdir()) if not self.remove(child)]
            if not kept:
                path.rmdir()
        elif self.has(path):
            path.unlink()
        return not os.path.lexists(path)

    def has(self, file: pathlib.Path) -> bool:
        """Returns whether jdelta wrote the file, and it is unchanged."""
        return os.path.lexists(file) and self._stamps.get(self._name(file)) == _stamp(file)

    def _name(self, path: pathlib.Path) -> str:
        return path.relative_to(self._path.parent).as_posix()

    def _at(self, name: str) -> pathlib.Path:
        return self._path.parent / name


@contextlib.contextmanager
def scratch(parent: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a temporary folder, whose name is the proof if a killed process leaves it behind."""
    folder = parent / f".jdelta-scratch-{secrets.token_hex(8)}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_scratch(parent: pathlib.Path) -> None:
    """Deletes leftover scratch folders. The caller must have `parent` to itself."""
    for path in parent.glob(".*"):
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path)


def write_whole(path: pathlib.Path, data: bytes) -> None:
    """Replaces one of jdelta's files in one step."""
    with scratch(path.parent) as folder:
        (folder / path.name).write_bytes(data)
        (folder / path.name).replace(path)


def _move(new: pathlib.Path, target: pathlib.Path) -> None:
    """Moves `new` to `target`, merging folders and renaming any different file in the way."""
    if new.is_dir() and target.is_dir() and not target.is_symlink():
        for child in list(new.iterdir()):
            _move(child, target / child.name)
        return
    if os.path.lexists(target) and not _is_copy(target, new):
        names = (target.with_name(f"{target.name}.kept-{n}") for n in itertools.count(1))
        aside = target.rename(next(name for name in names if not os.path.lexists(name)))
        logger.warning("%s may hold somebody's work, so it is kept as %s", target, aside.name)
    new.replace(target)


def _is_copy(path: pathlib.Path, original: pathlib.Path) -> bool:
    are_files = path.is_file() and original.is_file() and not path.is_symlink()
    return are_files and filecmp.cmp(path, original, shallow=False)


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def _stamp(path: pathlib.Path) -> _Stamp:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns
