"""Options that several commands share."""

from typing import Annotated

import typer

from jdelta.errors import UsageError

Model = Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")]
Revision = Annotated[str | None, typer.Option(help="The model's branch, tag or commit on the Hub.")]
Url = Annotated[str, typer.Argument(metavar="URL", help="The stream: a folder or a URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CacheGb = Annotated[
    float | None,
    typer.Option(help="GB for keys and values on each device. By default, from what is free."),
]


def parse_mesh(text: str) -> tuple[int, int]:
    fsdp, _, tp = text.lower().partition("x")
    if not (fsdp.isdecimal() and tp.isdecimal()):
        raise UsageError(f"a mesh is written FSDPxTP, such as 4x2, not {text!r}")
    return int(fsdp), int(tp)
