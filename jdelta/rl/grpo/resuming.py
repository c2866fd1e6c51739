"""Finds the checkpoint that a run goes on from, and checks that it goes on as the same run."""

import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jdelta import notices
from jdelta.errors import FormatError, JdeltaError, UsageError
from jdelta.models import lora
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.loading import SavedModel
from jdelta.models.lora import Lora
from jdelta.models.spec import ModelConfig
from jdelta.rl.grpo import checkpoints, folder, origins
from jdelta.rl.grpo.config import GRPOConfig
from jdelta.rl.grpo.episodes import Episode
from jdelta.rl.grpo.folder import RunFolder
from jdelta.rl.grpo.saved import Saved

Resume = bool | str | os.PathLike[str] | None

# Of the releases that wrote formats 1 to 3.
_FORMER_DEFAULTS = {
    "max_steps": 100,
    "lr_scheduler_type": "constant_with_warmup",
    "max_completion_length": 256,
}


class Resumed(NamedTuple):
    """A checkpoint, with all but its state read."""

    saved: Saved
    model: SavedModel
    episodes: list[Episode]


def find(output_dir: str, resume: Resume) -> tuple[RunFolder, Resumed | None]:
    """A run's folder, and the checkpoint that `resume_from_checkpoint` means."""
    if resume is None or isinstance(resume, bool):
        run = RunFolder(output_dir, bool(resume))
        steps = checkpoints.steps(run.checkpoints)
        return run, _read(run.checkpoints / str(steps[-1])) if steps else None
    if not isinstance(resume, str | os.PathLike):
        raise UsageError(f"resume_from_checkpoint is True, False, None or a path, not {resume!r}")
    path = pathlib.Path(resume).expanduser().resolve()
    for parent in (path / "checkpoints", path):
        if steps := checkpoints.steps(parent):
            path = (parent / str(steps[-1])).resolve()
    if not (path / "progress").is_dir():
        raise UsageError(f"{resume} is not a checkpoint of jdelta's{checkpoints.hint(path)}")
    own = pathlib.Path(output_dir, "checkpoints").expanduser().resolve()
    # A run that began from another's checkpoint may have been killed before it had one.
    may_hold_run = path.parent == own or not checkpoints.steps(own)
    return RunFolder(output_dir, resume=may_hold_run), _read(path)


def check_same_run(
    resumed: Resumed,
    checkpoint: HFCheckpoint,
    hashes: Mapping[str, str],
    adapter: Lora | None,
    args: GRPOConfig,
) -> None:
    """Raises unless the checkpoint's weights would mean in this run what they meant in their own.

    Args:
        checkpoint: This run's model.
        hashes: Of its files.
    """
    where = f"the checkpoint {resumed.saved.path}"
    model = resumed.model
    if (seed := resumed.saved.progress.seed) != args.seed:
        raise UsageError(f"this run has the seed {seed}, not {args.seed}")
    differing = _differences(model.files, checkpoint)
    uses_base = adapter or (args.beta and model.settings.get("beta"))
    own_base = sorted(origins.weights_among(hashes).values())
    if uses_base and model.base and sorted(model.base.values()) != own_base:
        differing.append("weights")
    if differing:
        raise UsageError(
            f"{where} began from another model than {checkpoint.name}, which differs in its "
            f"{notices.listing(differing)}; give the model, and any revision, that it began with"
        )
    settings = model.adapter_config
    theirs = lora.parse_peft(settings, checkpoint.config, where) if settings else None
    if _describe(theirs) != _describe(adapter):
        raise UsageError(
            f"{where} has {_describe(theirs)}, and this run has {_describe(adapter)}; give the "
            "peft_config, or the --lora-r and --lora-alpha, that it began with"
        )


@contextlib.contextmanager
def naming_last_good(path: pathlib.Path) -> Iterator[None]:
    """Names the latest earlier checkpoint that is whole, in any error from reading this one."""
    try:
        yield
    except UsageError:
        raise
    except JdeltaError as error:
        steps = checkpoints.steps(path.parent) if path.name.isdecimal() else []
        earlier = [path.parent / str(step) for step in reversed(steps) if step < int(path.name)]
        advice = ""
        if good := next(filter(_is_whole, earlier), None):
            advice = (
                f". The last good step is {good.name}: give {good} as resume_from_checkpoint, or "
                "as --resume-from in place of --resume"
            )
        raise type(error)(f"{error}{advice}") from error


def _is_whole(path: pathlib.Path) -> bool:
    try:
        Saved(path).check_all()
    except JdeltaError:
        return False
    return True


def _read(path: pathlib.Path) -> Resumed:
    with naming_last_good(path):
        saved = Saved(path)
        model = saved.model() or SavedModel({}, None)
        return Resumed(
            saved, model if model.settings else _completed(model, saved), saved.episodes()
        )


def _completed(model: SavedModel, saved: Saved) -> SavedModel:
    """Gives a checkpoint of formats 1 to 3 its base and settings, from any record of its run."""
    record = None
    with contextlib.suppress(FormatError, OSError):
        record = folder.read_record(saved.path.resolve().parent.parent)
    starts = [x.origins for x in record.starts if x.step < saved.progress.step] if record else []
    base = origins.weights_among(starts[-1].model_files) if starts else {}
    settings = _FORMER_DEFAULTS | (starts[-1].settings if starts else {})
    return SavedModel(model.files, model.adapter_config, base, settings)


def _differences(files: Mapping[str, bytes], checkpoint: HFCheckpoint) -> list[str]:
    """Names the parts of a model's config and tokenizer that are not as in a checkpoint's files."""
    if "config.json" not in files:
        return []
    theirs = dataclasses.asdict(ModelConfig.from_hf(json.loads(files["config.json"])))
    ours = dataclasses.asdict(checkpoint.config)
    differing = [
        name for name in ours if name != "max_position_embeddings" and ours[name] != theirs[name]
    ]
    tokens = json.loads(files.get("tokenizer.json", b"{}")).get("model", {}).get("vocab")
    if isinstance(tokens, dict) and checkpoint.has_tokenizer:
        is_same = tokens.items() <= checkpoint.tokenizer.get_vocab().items()
        differing += [] if is_same else ["tokenizer"]
    return differing


def _describe(adapter: Lora | None) -> str:
    if adapter is None:
        return "the whole model"
    modules = ", ".join(adapter.modules)
    return f"LoRA with r={adapter.rank} and a scale of {adapter.scale:g} on {modules}"
