"""What `jdelta train` is told, by flags or a TOML file: a model, a task, and GRPO's settings."""

import dataclasses
import difflib
import importlib.util
import pathlib
import sys
import tomllib
from collections.abc import Mapping
from typing import Any

import msgspec

from jdelta.errors import UsageError
from jdelta.rl import datasets, tasks
from jdelta.rl.grpo.config import GRPOConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# With no dataset, these replace GRPOConfig's defaults.
_BUILT_IN = {
    "max_steps": 25,
    "learning_rate": 1e-5,
    "per_device_train_batch_size": 16,
    "max_completion_length": 32,
    "gradient_checkpointing": False,
}


@dataclasses.dataclass(frozen=True)
class Task:
    model: str = dataclasses.field(
        default=DEFAULT_MODEL, metadata={"help": "A name on the Hugging Face Hub, or a folder."}
    )
    revision: str | None = dataclasses.field(
        default=None, metadata={"help": "The model's branch, tag or commit on the Hub."}
    )
    dataset: str | None = dataclasses.field(
        default=None, metadata={"help": "A JSONL, JSON or CSV file. By default, built-in sums."}
    )
    reward: tuple[str, ...] = dataclasses.field(
        default=(), metadata={"help": "FILE.py:FUNCTION. Repeat it for several."}
    )
    chat: bool = dataclasses.field(
        default=False, metadata={"help": "Send each text prompt as a user's message."}
    )

    def rows(self) -> list[dict[str, Any]]:
        return datasets.read(self.dataset, self.chat) if self.dataset else tasks.arithmetic()

    def rewards(self) -> list[Any]:
        if self.dataset and not self.reward:
            raise UsageError("a dataset needs a reward: add --reward FILE.py:FUNCTION")
        return list(map(_function, self.reward)) or [tasks.arithmetic_reward]


FIELDS = {field.name: field for kind in (Task, GRPOConfig) for field in dataclasses.fields(kind)}


def load(path: pathlib.Path | None, flags: Mapping[str, Any]) -> tuple[Task, GRPOConfig]:
    """Flags override the file."""
    settings = _read(path) if path else {}
    settings |= {name: _typed(name, value, "") for name, value in flags.items()}
    task = Task(
        **{f.name: settings.pop(f.name) for f in dataclasses.fields(Task) if f.name in settings}
    )
    return task, GRPOConfig(**(settings if task.dataset else _BUILT_IN | settings))


def _read(path: pathlib.Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(datasets.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not TOML: {error}") from None
    settings = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if isinstance(value, dict):
            raise UsageError(f"{path}: remove the heading [{key}]; all settings are at the top")
        if name not in FIELDS:
            close = difflib.get_close_matches(
                "learning_rate" if name == "lr" else name, FIELDS, n=1
            )
            hint = f"did you mean {close[0]!r}?" if close else "see jdelta train --help"
            raise UsageError(f"{path}: there is no setting {key!r}; {hint}")
        if name in settings:
            raise UsageError(f"{path}: {name} is set twice")
        settings[name] = _typed(name, value, f"{path}: ")
    return settings


def _typed(name: str, value: Any, where: str) -> Any:
    if isinstance(value, str) and name.endswith("mesh"):
        value = value.lower().split("x")
    elif isinstance(value, str) and name == "reward":
        value = [value]
    try:
        return msgspec.convert(value, FIELDS[name].type, strict=False)
    except msgspec.ValidationError as error:
        hint = "write it FSDPxTP, such as 4x2" if name.endswith("mesh") else error
        raise UsageError(f"{where}{name} cannot be {value!r}: {hint}") from None


def _function(reference: str) -> Any:
    file, _, name = reference.rpartition(":")
    path = pathlib.Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"jdelta_reward_{path}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"a reward is FILE.py:FUNCTION, and {reference!r} names no Python file")
    if spec.name not in sys.modules:
        sys.path.append(str(path.parent))  # For the modules beside it.
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    functions = {k: v for k, v in vars(sys.modules[spec.name]).items() if callable(v)}
    if name not in functions:
        close = difflib.get_close_matches(name, functions, n=1)
        raise UsageError(
            f"{file} has no function {name!r}" + "".join(f"; did you mean {c!r}?" for c in close)
        )
    return functions[name]
