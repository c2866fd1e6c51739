import io
import os
import pty
import subprocess
import sys

import numpy as np
import rich.console
from prometheus_client.parser import text_string_to_metric_families

import jdelta
from jdelta.fleet import display
from jdelta.vllm.protocol import STATUS
from tests.servers import free_port, get, wait_for
from tests.sync.streams import publish

TREES = [{"w": np.full(64, value, np.float32)} for value in range(2)]


def command(url, servers, *flags):
    urls = [part for server in servers for part in ("--vllm", server.url)]
    return [sys.executable, "-m", "jdelta", "follow", str(url), *urls, *map(str, flags)]


def test_it_prints_lines_and_serves_metrics_until_it_is_terminated(tmp_path, servers):
    publish(tmp_path, TREES)
    healthy, dead, port = *servers[:2], free_port()
    dead.stop()
    line = f"{healthy.url} has version 1 (step 1), with digest {jdelta.digest(TREES[1])}: "
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(tmp_path, servers[:2], "--metrics-port", port), **pipes) as child:
        try:
            assert child.stdout.readline() == f"{line}read 1.0 kB, paused 0.250 s\n"
            assert "a line follows each update" in child.stderr.readline()
            assert child.stderr.readline().startswith(f"jdelta: {dead.url}: it cannot be reached")
            text = get(f"http://127.0.0.1:{port}/metrics").decode()
        finally:
            child.terminate()
    assert child.returncode == 0
    samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
    values = {(x.name.removeprefix("jdelta_"), *x.labels.values()): x.value for x in samples}
    expected = {
        ("stream_version",): 1,
        ("server_up", healthy.url): 1,
        ("server_up", dead.url): 0,
        ("server_version", healthy.url): 1,
        ("server_lag_versions", healthy.url): 0,
        ("server_lag_versions", dead.url): 2,
        ("server_read_bytes_total", healthy.url): 1000,
        ("server_pause_seconds_sum", healthy.url): 0.25,
        ("server_pause_seconds_count", healthy.url): 1,
        ("server_failures_total", healthy.url): 0,
    }
    assert values.items() >= expected.items()
    assert values["server_failures_total", dead.url] > 0


def test_in_a_terminal_it_draws_a_table_and_restores_the_cursor(tmp_path, servers):
    publish(tmp_path, TREES)
    screen, terminal = pty.openpty()
    shown = bytearray()

    def shows(text):
        shown.extend(os.read(screen, 1 << 16))
        return text in shown

    variables = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command(tmp_path, servers), stdout=terminal, env=variables) as child:
        os.close(terminal)
        try:
            wait_for(lambda: shows(b"Version 1 is on 3 of 3 servers"), "the table")
            child.terminate()
            wait_for(lambda: shows(b"\x1b[?25h"), "the cursor")
        finally:
            child.kill()
    os.close(screen)


def test_a_servers_text_stays_text_in_the_table(tmp_path, servers):
    publish(tmp_path, TREES)
    servers[1].fail_at(STATUS, "[/bold] [link=x]\x1b[2J")
    fleet = jdelta.Fleet(tmp_path, [server.url for server in servers[:2]])
    fleet.sync()
    console = rich.console.Console(file=io.StringIO(), width=80)
    console.print(display.table(fleet))
    title, _, _, good, bad, error = console.file.getvalue().splitlines()
    assert title == "Version 1 is on 1 of 2 servers"
    digest = jdelta.digest(TREES[1])[:8]
    assert good.split()[1:] == ["serving", "1", "0", digest, "1.0", "kB", "0.25", "s", "0"]
    assert bad.split()[1:] == ["failed", "-", "2", "-", "-", "-", "1"]
    assert error == f"{servers[1].url}: [/bold] [link=x]\\x1b[2J"


def test_a_fleet_loads_no_jax():
    script = "import sys, jdelta; jdelta.Fleet; print({'jax', 'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
