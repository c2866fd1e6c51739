"""`jdelta publish`, `jdelta checkout` and `jdelta measure`."""

import dataclasses
import enum
import json
import os
import pathlib
import subprocess
import sys
from typing import Annotated

import typer

from jdelta.cli.options import Json, Url
from jdelta.errors import UsageError

Dtype = Annotated[str | None, typer.Option(help="Cast floats to this, such as bfloat16.")]
Select = Annotated[str | None, typer.Option(help="Only the tensors under this name.")]


class Kind(enum.StrEnum):
    hf = "hf"
    orbax = "orbax"
    trl = "trl"


def publish(
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    url: Url,
    dtype: Dtype = None,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="fp8", help="Quantise linear layers in blocks, as vLLM loads them."),
    ] = None,
    select: Select = None,
    codec: Annotated[str, typer.Option(metavar="fast|compact")] = "fast",
    step: Annotated[int | None, typer.Option(help="A label for subscribers.")] = None,
    files: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Take config and tokenizer files from this folder."),
    ] = None,
    snapshot_every: Annotated[int, typer.Option(min=1)] = 50,
) -> None:
    """Add a checkpoint to a stream.

    SOURCE is a safetensors file, a Hugging Face folder, an Orbax checkpoint, or a folder of TRL's
    anchors and deltas. It may be in a bucket, as s3://... or gs://..., and so may --files.
    """
    from rich.filesize import decimal

    from jdelta.interop import publish

    report = None
    for report in publish.from_path(
        source,
        url,
        select=select,
        dtype=dtype,
        quantize=quantize,
        codec=codec,
        snapshot_every=snapshot_every,
        step=step,
        files=files,
    ):
        share, sizes = report.changed / max(report.elements, 1), (report.bytes, report.full_bytes)
        print(
            f"version {report.version}: {share:.2%} changed,",
            " of ".join(map(decimal, sizes)),
            flush=True,
        )
    if report is None:
        print("the stream has all of these steps already")


def checkout(
    url: Url,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A new folder.")],
    kind: Annotated[Kind, typer.Option("--format")] = Kind.hf,
    version: Annotated[int | None, typer.Option(min=0, help="By default, the newest.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep DEST current.")] = False,
    command: Annotated[
        str | None,
        typer.Option(
            "--exec",
            help="Run after each version, by a shell that has JDELTA_VERSION and JDELTA_FOLDER.",
        ),
    ] = None,
) -> None:
    """Write a version as a Hugging Face folder, an Orbax checkpoint, or TRL's patches.

    URL may also be the folder of an item that jdelta.orbax saved.
    """
    if follow and version is not None:
        raise UsageError("--follow takes the newest version, so it cannot have --version")
    if "://" in dest:
        raise UsageError(
            f"DEST is a folder on this machine; check out to one, and copy it to {dest}"
        )

    from jdelta.interop import checkout
    from jdelta.interop import follow as following

    commits = (
        following.follow(url, dest, kind.value)
        if follow
        else [checkout.to_folder(url, dest, kind.value, version)]
    )
    for commit in commits:
        print(f"{dest} has version {commit.version}, with digest {commit.digest}", flush=True)
        env = os.environ | {
            "JDELTA_VERSION": str(commit.version),
            "JDELTA_FOLDER": str(pathlib.Path(dest).absolute()),
        }
        if command and (status := subprocess.call(command, shell=True, env=env)):
            print(f"jdelta: the command ended with status {status}", file=sys.stderr)
            if not follow:
                raise typer.Exit(1)


def measure(
    checkpoints: Annotated[list[str], typer.Argument(metavar="OLD NEW ...")],
    dtype: Dtype = None,
    select: Select = None,
    link_mbps: Annotated[float, typer.Option(help="The link's speed, in Mbit/s.")] = 1000.0,
    as_json: Json = False,
    plot: Annotated[pathlib.Path | None, typer.Option(help="Save a figure to this file.")] = None,
) -> None:
    """Show what deltas would save between consecutive checkpoints of your own.

    Each is a path, or an s3:// or gs:// URL.
    """
    from jdelta.interop import measure

    measurement = measure.measure(*checkpoints, dtype=dtype, select=select, link_mbps=link_mbps)
    print(json.dumps(dataclasses.asdict(measurement), indent=1) if as_json else measurement)
    if plot:
        measurement.plot(plot)
