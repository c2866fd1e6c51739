"""`jdelta drafter train` and `jdelta drafter export`."""

import enum
import pathlib
from typing import Annotated

import typer

from jdelta.cli.options import Model, Revision
from jdelta.cli.recipe import DEFAULT_MODEL

app = typer.Typer(help="Train and export EAGLE drafters.", no_args_is_help=True)

NewFolder = Annotated[pathlib.Path, typer.Argument(metavar="FOLDER", help="A new folder.")]


class Design(enum.StrEnum):
    eagle = "eagle"
    eagle3 = "eagle3"


class Engine(enum.StrEnum):
    sglang = "sglang"
    vllm = "vllm"


@app.command()
def train(
    folder: NewFolder,
    model: Model = DEFAULT_MODEL,
    stream: Annotated[
        str | None, typer.Option(help="Take the policy from this stream's newest version.")
    ] = None,
    prompts: Annotated[
        pathlib.Path | None,
        typer.Option(
            help="A JSONL, JSON or CSV file with a 'prompt' column. By default, word problems."
        ),
    ] = None,
    chat: Annotated[bool, typer.Option(help="Send each text prompt as a user's message.")] = False,
    minutes: Annotated[float, typer.Option(min=0, help="For sampling and training.")] = 10.0,
    max_new_tokens: int = 200,
    temperature: float = 0.9,
    vocab: Annotated[
        int | None,
        typer.Option(
            min=1, help="Tokens that it can draft. By default those seen, up to a twelfth."
        ),
    ] = None,
    seed: int = 0,
    revision: Revision = None,
    design: Annotated[
        Design, typer.Option(help="EAGLE-3 needs far more data and updates to catch up.")
    ] = Design.eagle,
) -> None:
    """Train a drafter on the policy's own samples."""
    from rich.console import Console

    from jdelta.cli import datasets
    from jdelta.drafter import files
    from jdelta.engine.drafter_warm_up import WarmUpProgress, warm_up
    from jdelta.engine.policy import Policy
    from jdelta.models.huggingface import HFCheckpoint
    from jdelta.rl import tasks

    files.check_free(folder)
    rows = datasets.read_dataset(prompts, chat) if prompts else None
    policy = Policy(HFCheckpoint(model, revision, lazy=bool(stream)), stream=stream)
    if stream:
        policy.sync(timeout=0)
    latest = WarmUpProgress(0, 0)
    with Console(stderr=True).status("sampling") as status:

        def report(progress: WarmUpProgress) -> None:
            nonlocal latest
            latest = progress
            status.update(str(progress))

        drafter = warm_up(
            policy,
            [row["prompt"] for row in rows] if rows else tasks.word_problems(seed),
            seconds=60 * minutes,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            vocab=vocab,
            third=design == Design.eagle3,
            seed=seed,
            report=report,
        )
    files.save(drafter, policy.checkpoint.hf_config, folder)
    print(f"wrote {folder}: {latest}")


@app.command()
def export(
    drafter: Annotated[str, typer.Argument(metavar="DRAFTER", help="A drafter's folder.")],
    folder: NewFolder,
    engine: Annotated[
        Engine, typer.Option(help="The two differ in names and settings.")
    ] = Engine.sglang,
) -> None:
    """Write a drafter in bf16, as SGLang or vLLM loads it."""
    from jdelta.drafter import files

    files.save(*files.load(drafter), folder, engine.value)
    print(f"wrote {folder}")
