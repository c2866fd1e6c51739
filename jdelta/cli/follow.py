"""`jdelta follow`."""

import contextlib
import signal
import sys
from typing import Annotated

import typer

from jdelta.notices import logger


def follow(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="The stream, or its relays to try in turn."),
    ],
    servers: Annotated[
        list[str],
        typer.Option("--vllm", metavar="URL", help="A server, like http://host:8000. Repeat it."),
    ],
    at_once: Annotated[
        int | None,
        typer.Option(min=1, help="Servers that may pause together. By default a quarter, or one."),
    ] = None,
    keep_cache: Annotated[
        bool, typer.Option("--keep-cache", help="Go on using the KV cache of the old weights.")
    ] = False,
    strict: Annotated[
        bool, typer.Option(help="Refuse if the stream and the model both have tensors left over.")
    ] = True,
    scratch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Tensors that the model makes as it runs, from no weights."
        ),
    ] = None,
    adapter_dir: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="For a LoRA run: a folder that the servers can read."),
    ] = None,
    adapter_name: Annotated[
        str, typer.Option(help="For a LoRA run: the model that requests ask for.")
    ] = "policy",
    timeout: Annotated[
        float, typer.Option(help="Seconds for a server to download a version, and to update.")
    ] = 600.0,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /metrics for Prometheus here.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(help="The address for that.")] = "127.0.0.1",
) -> None:
    """Keep vLLM servers on a stream's newest version.

    Start each with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config '{"backend": "jdelta"}', or
    for a LoRA run with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora. If they need a key,
    set VLLM_API_KEY. Stopping this command, in any way, leaves them serving.
    """
    from jdelta.fleet import display, metrics
    from jdelta.fleet.fleet import Fleet
    from jdelta.fleet.report import ServerReport

    def print_line(report: ServerReport) -> None:
        print(f"{display.line(report)}\n", end="", flush=True)  # One write, as threads share it.

    fleet = Fleet(
        urls if len(urls) > 1 else urls[0],
        servers,
        at_once=at_once,
        keep_cache=keep_cache,
        strict=strict,
        scratch=scratch or (),
        adapter_dir=adapter_dir,
        adapter_name=adapter_name,
        timeout=timeout,
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # So that the terminal is restored.
    with fleet, contextlib.ExitStack() as stack:
        if metrics_port:
            stack.enter_context(metrics.serve(fleet, metrics_host, metrics_port))
        if sys.stdout.isatty():
            stack.enter_context(display.live(fleet))
            fleet.follow()
        else:
            logger.info("a line follows each update; a server's first takes some seconds")
            fleet.follow(print_line)
