"""Shows a fleet's reports to a person: as a table in a terminal, or as lines in a log."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from rich import box
from rich.console import Group
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from jdelta.fleet.fleet import Fleet
from jdelta.fleet.report import ServerReport
from jdelta.notices import logger, printable

_DIGEST_CHARACTERS = 8
_STYLES = {"serving": "green", "failed": "bold red", "down": "bold red", "unknown": "dim"}


def line(report: ServerReport) -> str:
    """Describes a server that has just reached a version."""
    step = "" if report.step is None else f" (step {report.step})"
    text = f"{report.url} has version {report.version}{step}, with digest {report.digest}"
    if report.updates:
        text += f": read {decimal(report.bytes_read)}, paused {report.paused:.3f} s"
    return printable(text)


def table(fleet: Fleet) -> Group:
    """Draws a row for each server, and below them each one's error. No text is read as markup."""
    newest, reports = fleet.version, fleet.reports
    rows = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    rows.add_column("Server", overflow="fold")
    rows.add_column("State", no_wrap=True)
    for heading in ("Version", "Lag", "Digest", "Read", "Pause", "Failures"):
        rows.add_column(heading, justify="right", no_wrap=True)
    for report in reports:
        cells = (
            report.version,
            report.lag(newest),
            report.digest and report.digest[:_DIGEST_CHARACTERS],
            decimal(report.bytes_read) if report.updates else None,
            f"{report.paused:.2f} s" if report.updates else None,
            report.failures,
        )
        rows.add_row(
            _text(report.url.removeprefix("http://")),
            _text(report.state, _STYLES.get(report.state, "yellow")),
            *(_text("-" if cell is None else str(cell)) for cell in cells),
        )
    current = sum(report.version == newest and not report.error for report in reports)
    title = f"Version {newest} is on {current} of {len(reports)} servers"
    errors = [_text(f"{report.url}: {report.error}", "red") for report in reports if report.error]
    return Group(_text("Waiting for a version" if newest is None else title, "bold"), rows, *errors)


@contextlib.contextmanager
def live(fleet: Fleet) -> Iterator[None]:
    """Keeps the table at the foot of the terminal, with warnings above it."""
    stderr = sys.stderr
    handlers = [x for x in logger.handlers if isinstance(x, logging.StreamHandler)]
    handlers = [handler for handler in handlers if handler.stream is stderr]
    with Live(get_renderable=lambda: table(fleet), redirect_stderr=stderr.isatty()):
        for handler in handlers:  # `Live` replaces `sys.stderr`, and these hold the old one.
            handler.setStream(sys.stderr)
        try:
            yield
        finally:
            for handler in handlers:
                handler.setStream(stderr)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
