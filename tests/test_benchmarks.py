"""Short, seeded forms of the fuzzer, the soak and the GPU benchmark."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as gpu
from tests.test_cost import needs_compiler


def run(module, *arguments):
    output = subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", *arguments])
    return json.loads(output.splitlines()[-1])


@pytest.mark.slow
def test_mutated_deltas_and_manifests():
    outcomes = run("fuzz", "--count", "2000")
    for target in ("delta", "stream"):  # The damage got past the checksums, to both later guards.
        assert outcomes[f"{target}: FormatError"] > 100
        assert outcomes[f"{target}: DigestError"] > 10


@pytest.mark.slow
def test_processes_killed_at_random(minio):
    found = run("soak", "--kills", "10")
    assert sum(found["kills"].values()) == 10
    assert found["syncs_checked"] >= 5


@needs_compiler
@pytest.mark.slow
def test_the_gpu_benchmark_at_toy_size(tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", tmp_path / "out", "--toy"], check=True)
    parts = json.loads((tmp_path / "out").read_text())["parts"]
    assert list(parts) == [*gpu.SHARES, gpu.MODEL]
    assert all(parts[part]["figures"][name] > 0 for part, name in gpu.BESIDE)
    assert list(parts["conformance"]["figures"].values()) == ["exact", "exact"]
    assert parts["grpo"]["figures"]["versions that the worker matched"] == 3


def test_a_part_that_fails_or_hangs_loses_no_other(monkeypatch):
    monkeypatch.setattr(gpu, "MODEL", "missing")
    monkeypatch.setattr(gpu, "SHARES", {"grpo": 0, "broken": 1, "plain": 1})
    results = dict(gpu.run(list(gpu.SHARES), toy=True))
    errors = [results[name]["error"] for name in gpu.SHARES]
    assert errors == ["ran out of time", "ended with status 1", None]
    assert results["plain"]["figures"]["whole step, ms"] > 0
