"""`jdelta train` and `jdelta worker`."""

import dataclasses
import inspect
import pathlib
import socket
import typing
from typing import Annotated, Any

import typer

from jdelta.cli.options import CacheGb, parse_mesh
from jdelta.rl import recipe


def train(config: pathlib.Path | None, resume: bool, **flags: Any) -> None:
    """Train with GRPO, on your own prompts and rewards or on built-in sums.

    Rollouts come from separate workers, whose weights come only through the stream.
    """
    task, args = recipe.load(config, {k: v for k, v in flags.items() if v not in (None, [], ())})
    rows, rewards = task.rows(), task.rewards()

    from jdelta.rl import GRPOTrainer
    from jdelta.rl.grpo.watch.view import View
    from jdelta.rl.workers import gpus

    gpus.confine(args.mesh[0] * args.mesh[1], last=False)
    view = View(args.max_steps)
    trainer = GRPOTrainer(
        task.model, rewards, args, rows, on_step=view.show, revision=task.revision
    )
    with view:
        trainer.train(resume)
    print(f"the model, the metrics and a figure are in {args.output_dir}")


def _flag(name: str, kind: Any, default: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _setting_flag(field: dataclasses.Field) -> inspect.Parameter:
    """None stands for a flag that was not given. The recipe converts and checks the text."""
    kinds, meaning = typing.get_args(field.type) or [field.type], field.metadata["help"]
    kind, metavar, default = str, getattr(kinds[0], "__name__", "").upper(), field.default
    if field.type is bool:
        kind, metavar = bool, ""  # type: ignore[assignment]
    elif field.name.endswith("mesh"):
        metavar, default = "FSDPxTP", "1x1"
    elif field.name.startswith("reward"):
        kind, metavar = list[str], "TEXT" if field.name == "reward" else "FLOAT"  # type: ignore[assignment]
    elif typing.get_origin(field.type) is typing.Literal:
        metavar = "|".join(map(str, kinds))
    shown = "" if default in (None, ()) else f"  [default: {default}]"
    option = typer.Option(help=meaning + shown, metavar=metavar or None, show_default=False)
    return _flag(field.name, kind | None, None, option)


train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        _flag("config", pathlib.Path | None, None, typer.Option(help="Settings, in TOML.")),
        _flag("resume", bool, False, typer.Option("--resume", help="Go on from the checkpoint.")),
        *map(_setting_flag, recipe.FIELDS.values()),
    ]
)
train.__annotations__ = {}


def worker(
    url: Annotated[str, typer.Argument(metavar="URL", help="The run's --url, or else its folder.")],
    mesh: Annotated[str | None, typer.Option(help="FSDPxTP. By default, the run's.")] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="Sequences to decode at once.")] = 64,
    cache_gb: CacheGb = None,
) -> None:
    """Sample rollouts for a run, from anywhere that reaches its store, until it ends."""
    from jdelta.rl.workers import worker

    name = worker.new_name(socket.gethostname())
    worker.serve(url, name, parse_mesh(mesh) if mesh else None, max_batch, cache_gb)
