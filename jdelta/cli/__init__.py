"""The `jdelta` command. Each command imports what it needs when it runs, so that help is fast."""

import logging
import os
import sys

import typer

from jdelta.cli import drafter, folders, follow, generate, relay, streams, train
from jdelta.errors import JdeltaError
from jdelta.notices import logger, printable_lines, versions_logger

app = typer.Typer(
    help="Bit-exact delta weight sync and fast rollouts for RL on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    train.worker,
    generate.generate,
    folders.publish,
    folders.checkout,
    folders.measure,
    streams.log,
    streams.verify,
    streams.gc,
    relay.relay,
    follow.follow,
):
    app.command()(command)
app.add_typer(drafter.app, name="drafter")


class _AsText(logging.Formatter):
    """Keeps a terminal from acting on the names of files and tensors in a message."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_AsText("jdelta: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    versions_logger.setLevel(logging.WARNING)  # Each command has its own line for a version.
    logger.propagate = False  # Orbax's logging gives the root logger a handler too.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="jdelta")
    except JdeltaError as error:
        sys.exit(f"jdelta: {error}")
