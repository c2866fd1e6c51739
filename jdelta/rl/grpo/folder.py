"""A run's output folder: whether it is this run's to write in, and the record that proves it."""

import contextlib
import datetime
import pathlib
from collections.abc import Iterator

import msgspec

from jdelta import notices
from jdelta.errors import FormatError, UsageError
from jdelta.format import envelope
from jdelta.interop import checkout, owned_files
from jdelta.notices import logger
from jdelta.rl.grpo import checkpoints, origins
from jdelta.rl.grpo.origins import Origins

LEDGER = ".jdelta-files"
_RECORD = "jdelta-run.json"
_RESULTS = ("metrics.jsonl", "checkpoints", "model", "drafter", "run.png")


class Start(msgspec.Struct, frozen=True):
    step: int
    origins: Origins


class Record(msgspec.Struct, frozen=True):
    began: datetime.datetime  # The date for chat templates, for as long as the run lasts.
    starts: list[Start]  # The first, and each later one that differed from the one before.
    format: int = envelope.FORMAT_VERSION


class RunFolder:
    """Making one only looks, and raises unless a run may start or `resume` there."""

    def __init__(self, path: str, resume: bool) -> None:
        self.path = pathlib.Path(path).expanduser()
        self.metrics = self.path / "metrics.jsonl"
        self.evaluations = self.path / "evaluations.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self._record_path = self.path / _RECORD
        found = read_record(self.path)
        taken = [name for name in _RESULTS if _holds_anything(self.path / name)]
        if taken and not (found or self._has_unrecorded_run()):
            raise UsageError(
                f"{self.path} has {notices.listing(taken)}, which no run of jdelta made and this "
                "one would replace; choose another folder"
            )
        if taken and not resume:
            raise UsageError(f"{self.path} already holds a run; resume it, or choose another")
        self._record = found if found and taken else Record(datetime.datetime.now(), [])
        owned_files.OwnedFiles(self.path / LEDGER)  # It raises if that file is somebody else's.

    @property
    def began(self) -> datetime.datetime:
        return self._record.began

    def has_changed(self, setting: str, now: Origins) -> bool:
        """Whether a setting was another when the run last started."""
        starts = self._record.starts
        return bool(starts) and starts[-1].origins.settings.get(setting) != now.settings[setting]

    def check_evaluations(self) -> None:
        """Raises if the name is taken. Only a run that evaluates needs it."""
        path = self.evaluations
        if _holds_anything(path) and not _starts_with_ours(path, b'_reward_std"'):
            raise UsageError(f"{path} is not jdelta's; move it, or choose another folder")

    def open(self) -> None:
        """Only once no other trainer is using it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            owned_files.clear_scratch(self.path)
            self._write_record()
        except OSError as error:
            raise UsageError(f"cannot write in {self.path}: {error.strerror}") from None

    def note_start(self, step: int, now: Origins) -> None:
        """Records what the run goes on with, and warns of how that differs from before."""
        starts = self._record.starts
        if starts and (changes := list(origins.differences(starts[-1].origins, now))):
            logger.warning("since this run last started, %s", "; ".join(changes))
        if not starts or starts[-1].origins != now:
            starts.append(Start(step, now))
            self._write_record()

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[pathlib.Path]:
        """Yields a path to make. It then takes the place of what the run had under `name`."""
        try:
            with owned_files.scratch(self.path) as scratch:
                yield scratch / "new"
                (self.path / name).parent.mkdir(exist_ok=True)
                owned_files.OwnedFiles(self.path / LEDGER).install(
                    scratch / "new", self.path / name
                )
        except OSError as error:
            raise UsageError(
                f"cannot write {self.path / name}: {checkout.reason(error)}; resume to try again"
            ) from None

    def _write_record(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self._record))
        owned_files.write_whole(self._record_path, text)

    def _has_unrecorded_run(self) -> bool:
        """Release 0.1 wrote no record, so its runs are known by their checkpoints or metrics."""
        if any(map(checkpoints.is_ours, self.checkpoints.glob("*"))):
            return True
        return _starts_with_ours(self.metrics, b'"sync/trainer_digest"')


def read_record(folder: pathlib.Path) -> Record | None:
    """The record of the run in a folder, if there is one."""
    path = folder / _RECORD
    if not path.exists():
        return None
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        envelope.check_version(fields["format"], str(path))
        return msgspec.convert(fields, Record)
    except (msgspec.MsgspecError, KeyError) as error:
        raise FormatError(f"{path} is damaged or is not jdelta's ({error}); move it away") from None


def _starts_with_ours(log: pathlib.Path, key: bytes) -> bool:
    with contextlib.suppress(OSError), log.open("rb") as file:
        return key in file.readline()
    return False


def _holds_anything(path: pathlib.Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0
