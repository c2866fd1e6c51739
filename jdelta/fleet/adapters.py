"""Checkouts of an adapter's versions, for servers to load."""

import os
import pathlib
import re
import secrets
import time
from collections.abc import Collection

import filelock

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.interop import checkout, hf, owned_files, sources
from jdelta.interop.checkout import LocalVersion
from jdelta.interop.owned_files import OwnedFiles
from jdelta.store.stream import Stream

# If vLLM has evicted an adapter, it reads the folder again that a running request began with.
KEEP_SECONDS = 30 * 60.0
_CHECKOUT = re.compile(r"version-\d+-[0-9a-f]{8}")


class Checkouts:
    """Writes and prunes a folder for each version of an adapter. One fleet has it at a time."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = pathlib.Path(folder).expanduser().resolve()
        self._lock = filelock.FileLock(self._folder / ".jdelta-lock", timeout=0, thread_local=False)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"another follower keeps its adapters in {self._folder}") from None
        except OSError as error:
            raise UsageError(f"cannot write {self._folder}: {checkout.reason(error)}") from None
        owned_files.clear_scratch(self._folder)
        self._ledger = OwnedFiles(self._folder / ".jdelta-files")
        # An earlier follower's. Any of them may be what a server still holds.
        self._inherited = {x for x in self._folder.iterdir() if _CHECKOUT.fullmatch(x.name)}
        self._last_used = dict.fromkeys(self._inherited, time.monotonic())
        self._newest: tuple[Head, Commit, pathlib.Path] | None = None

    def check_out(self, stream: Stream, head: Head, commit: Commit) -> str:
        """Writes a version, checked against its digest, unless it was the last. Returns its folder.

        vLLM keys its prefix cache by an adapter's path, so no path is ever used twice.
        """
        base = None
        if self._newest and self._newest[2].exists():
            last_head, last, folder = self._newest
            if last.id == commit.id:
                return str(folder)
            if last_head.id == head.id:
                base = LocalVersion(last, sources.read(folder / hf.ADAPTER_WEIGHTS))
        folder = self._folder / f"version-{commit.version}-{secrets.token_hex(4)}"
        with owned_files.scratch(self._folder) as scratch:
            checkout.write(stream, head, commit, scratch / "new", "hf", base)
            self._ledger.install(scratch / "new", folder)
        self._newest = (head, commit, folder)
        self._last_used[folder] = time.monotonic()
        return str(folder)

    def prune(self, held: Collection[str], *, are_all_known: bool) -> None:
        """Deletes the checkouts that no server has `held` for a while."""
        now = time.monotonic()
        in_use = set(map(pathlib.Path, held)) | (set() if are_all_known else self._inherited)
        for folder, last_used in list(self._last_used.items()):
            if folder in in_use or (self._newest and folder == self._newest[2]):
                self._last_used[folder] = now
            elif now - last_used >= KEEP_SECONDS:
                del self._last_used[folder]
                if not self._ledger.remove(folder):
                    notices.logger.warning(
                        "%s has files that may be somebody's work, and keeps those", folder
                    )

    def close(self) -> None:
        """Unlocks the folder for another fleet. The checkouts stay, since servers may read them."""
        self._lock.release()
