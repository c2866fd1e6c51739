import json
import subprocess
import sys

import pytest

import jdelta
from tests.sync.streams import corrupt, parts, publish
from tests.weights import versions


def run(*arguments):
    command = [sys.executable, "-m", "jdelta", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_log_verify_and_gc(tmp_path, rng):
    trees = versions(rng, 5)
    reports = publish(tmp_path, trees, snapshot_every=3)
    rows = json.loads(run("log", tmp_path, "--json").stdout)
    assert [(row["bytes"], row["snapshot"]) for row in rows] == [
        (r.bytes, r.version % 3 == 0) for r in reports
    ]
    assert jdelta.digest(trees[4]) in run("log", tmp_path, "--last", 1).stdout.splitlines()[1]

    corrupt(parts(tmp_path, 2)[0])
    result = run("verify", tmp_path, "--json")
    assert result.returncode == 1
    assert [row["version"] for row in json.loads(result.stdout) if row["damage"]] == [2]

    assert "deleted 3 versions" in run("gc", tmp_path, "--keep", 2).stdout
    result = run("verify", tmp_path)
    assert (result.returncode, result.stdout) == (0, "2 of 2 versions are readable\n")


@pytest.mark.parametrize("command", ["log", "verify", "gc"])
def test_a_folder_with_no_stream_is_a_one_line_error(tmp_path, command):
    result = run(command, tmp_path)
    assert (result.returncode, result.stderr) == (1, f"jdelta: there is no stream in {tmp_path}/\n")


def test_help_loads_no_jax():
    script = "import sys, jdelta.cli; print({'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
