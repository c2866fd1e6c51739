"""`jdelta relay`."""

from typing import Annotated

import typer

from jdelta.errors import UsageError
from jdelta.notices import logger


def relay(
    upstreams: Annotated[
        list[str],
        typer.Argument(
            metavar="UPSTREAM...", help="A store or a relay; then others to fail over to."
        ),
    ],
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8470,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    cache_mib: Annotated[int, typer.Option(min=1, help="The most memory for the cache.")] = 1024,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each upstream.")] = 20.0,
) -> None:
    """Serve a stream over HTTP, fetching each byte once.

    If JDELTA_RELAY_TOKEN is set, clients must have the same value in theirs. GET /stats reports
    the bytes in and out, and GET /metrics has more for Prometheus.
    """
    from aiohttp import web

    from jdelta.store.relay import Relay
    from jdelta.store.specs import TOKEN_VARIABLE, relay_token

    token = relay_token()
    if not token:
        logger.warning(
            "%s is not set, so anyone who can reach %s:%d can read the weights",
            TOKEN_VARIABLE,
            host,
            port,
        )
    server = Relay(upstreams, cache_bytes=cache_mib << 20, token=token, timeout=timeout)
    try:
        web.run_app(
            server.application(),
            host=host,
            port=port,
            shutdown_timeout=1,
            print=lambda _: print(f"relaying on http://{host}:{port}", flush=True),
        )
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
