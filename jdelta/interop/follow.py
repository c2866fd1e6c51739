"""Keeping a folder at a stream's newest version."""

import contextlib
import os
import pathlib
import re
import secrets
import time
from collections.abc import Iterator

import filelock

from jdelta import notices
from jdelta.errors import DigestError, FormatError, StoreError, UsageError, WaitError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.interop import checkout, owned_files, sources, trl
from jdelta.interop.checkout import Kind, LocalVersion
from jdelta.interop.owned_files import OwnedFiles
from jdelta.store.kv import Store
from jdelta.store.specs import Url
from jdelta.store.stream import Stream

_LOOK_SECONDS = 2.0  # While waiting for a version, between looks for a new stream.
_MAX_DELAY_SECONDS = 60.0  # After a failure. Each attempt may download a whole model.


def follow(url: Url, dest: str | os.PathLike[str], kind: Kind = "hf") -> Iterator[Commit]:
    """Keeps `dest` at the newest version, and yields after each switch.

    `dest` is a link into a hidden folder beside it, which also keeps the version before for
    whoever is still reading that. TRL's files are simply added to `dest`.
    """
    stream = Stream(Store(url))
    shown: tuple[str, int] | None = None
    warnings, delay = notices.Once(), _LOOK_SECONDS
    with contextlib.closing(_Destination(dest, kind)) as destination:
        while True:
            try:
                destination.claim()
                head = _await_new_version(stream, shown)
                commit = stream.version(head.id, head.newest)
                destination.show(stream, head, commit)
            except (StoreError, FormatError, DigestError, OSError) as error:
                is_disk = isinstance(error, OSError)
                if shown is None and not is_disk:
                    raise
                problem = f"cannot write {dest}: {checkout.reason(error)}" if is_disk else error
                outcome = f"it stays at version {shown[1]} for now" if shown else "trying again"
                warnings.warn(f"{problem}; {outcome}", topic=type(error))
                time.sleep(delay)
                delay = min(2 * delay, _MAX_DELAY_SECONDS)
                continue
            warnings.reset()
            shown, delay = (head.id, commit.version), _LOOK_SECONDS
            yield commit


def _await_new_version(stream: Stream, shown: tuple[str, int] | None) -> Head:
    """Waits for a newest version other than the one `shown`, and returns the head."""
    wait = None if shown else notices.Wait()  # Only the wait for the first version is news.
    while True:
        head = stream.latest()
        if head and head.newest >= 0 and (head.id, head.newest) != shown:
            return head
        with contextlib.suppress(WaitError):
            stream.wait(head.newest + 1 if head else 0, _LOOK_SECONDS, within=wait)


class _Destination:
    """The link that users read, and the hidden files beside it, which one follower holds."""

    def __init__(self, dest: str | os.PathLike[str], kind: Kind) -> None:
        self._kind = kind
        self._link = pathlib.Path(dest).expanduser().absolute()
        self._versions = self._beside("versions")
        self._lock = filelock.FileLock(self._beside("jdelta-lock"), timeout=0, thread_local=False)
        self._base: tuple[str, LocalVersion] | None = None  # What is on disk, with its stream's id.
        self._warnings = notices.Once()
        self._cleanup = contextlib.ExitStack()
        self._copies: pathlib.Path | None = None  # Whole versions, from which TRL's deltas come.

    def claim(self) -> None:
        """Takes the lock, and raises unless the destination is this follower's to replace."""
        self._check_ours()
        if not self._lock.is_locked:
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise UsageError(f"another checkout --follow is keeping {self._link}") from None
            owned_files.clear_scratch(self._versions)

    def show(self, stream: Stream, head: Head, commit: Commit) -> None:
        """Brings the destination to `commit`, from the version on disk if there is one."""
        base = self._base[1] if self._base and self._base[0] == head.id else None
        if self._kind == "trl":
            self._copies = self._copies or self._cleanup.enter_context(
                owned_files.scratch(self._versions)
            )
            self._base = None  # A failure may leave another copy in its place.
            base = checkout.add_patches(stream, head, commit, self._link, self._copies, base)
        else:
            base = self._switch(stream, head, commit, base or self._on_disk(stream, head))
        self._base = (head.id, base) if base else None

    def close(self) -> None:
        self._cleanup.close()
        self._lock.release()

    def _switch(
        self, stream: Stream, head: Head, commit: Commit, base: LocalVersion | None
    ) -> LocalVersion:
        """Writes a version to a new hidden folder, and points the link at that in one step."""
        link, files = self._link, OwnedFiles(self._beside("jdelta-files"))
        for old in list(self._versions.glob("*")):
            if old.name != link.resolve().name and not files.remove(old):
                self._warnings.warn(f"{old} has files that may be somebody's work, and keeps those")
        new = self._versions / f"{head.id}-{commit.version}-{secrets.token_hex(4)}"
        with owned_files.scratch(self._versions) as scratch:
            checkout.write(stream, head, commit, scratch / "new", self._kind, base)
            files.install(scratch / "new", new)
            (scratch / "link").symlink_to(new.relative_to(link.parent))
            self._check_ours()
            if link.is_dir() and not link.is_symlink():
                link.rmdir()
            (scratch / "link").replace(link)
        return LocalVersion(commit, sources.read(new))

    def _on_disk(self, stream: Stream, head: Head) -> LocalVersion | None:
        """Returns the version that an earlier follower left, to save a restart its download."""
        folder = self._link.resolve()
        if match := re.fullmatch(rf"{head.id}-(\d+)-\w+", folder.name):
            with contextlib.suppress(FormatError, UsageError):
                return LocalVersion(stream.version(head.id, int(match[1])), sources.read(folder))
        return None

    def _check_ours(self) -> None:
        link = self._link
        is_linked = link.is_symlink() and link.resolve().parent == self._versions.resolve()
        is_ours = trl.is_patches(link) if self._kind == "trl" else is_linked
        if not (is_ours or checkout.is_free(link)):
            raise UsageError(
                f"{link} already exists, and was not made by --follow; choose a new folder"
            )

    def _beside(self, suffix: str) -> pathlib.Path:
        return self._link.with_name(f".{self._link.name}.{suffix}")
