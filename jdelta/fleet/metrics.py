"""Serves a fleet's reports as metrics for Prometheus."""

import contextlib
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from jdelta.errors import UsageError
from jdelta.fleet.fleet import Fleet


class FleetCollector(Collector):
    """Turns a fleet's reports into metrics at each scrape. It asks the servers nothing."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        newest = self._fleet.version
        if newest is not None:
            yield GaugeMetricFamily("jdelta_stream_version", "The stream's newest version.", newest)
        labels = ["server"]
        up = GaugeMetricFamily("jdelta_server_up", "1 if it answers, else 0.", labels=labels)
        version = GaugeMetricFamily("jdelta_server_version", "The version held.", labels=labels)
        lag = GaugeMetricFamily("jdelta_server_lag_versions", "Behind the newest.", labels=labels)
        read = CounterMetricFamily("jdelta_server_read_bytes", "For updates.", labels=labels)
        pause = SummaryMetricFamily("jdelta_server_pause_seconds", "For updates.", labels=labels)
        failures = CounterMetricFamily("jdelta_server_failures", "Failed attempts.", labels=labels)
        for report in self._fleet.reports:
            server = [report.url]
            up.add_metric(server, report.state not in ("unknown", "down"))
            for gauge, value in ((version, report.version), (lag, report.lag(newest))):
                if value is not None:
                    gauge.add_metric(server, value)
            read.add_metric(server, report.total_bytes_read)
            pause.add_metric(server, report.updates, report.total_paused)
            failures.add_metric(server, report.failures)
        yield from (up, version, lag, read, pause, failures)


@contextlib.contextmanager
def serve(fleet: Fleet, host: str, port: int) -> Iterator[None]:
    """Answers `/metrics` on a thread, until the block ends."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(FleetCollector(fleet))
    try:
        server, _ = prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
