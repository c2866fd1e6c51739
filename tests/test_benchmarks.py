"""Short, seeded forms of the fuzzer, the soak and the GPU benchmark."""

import json
import subprocess
import sys


def run(module, *arguments):
    output = subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", *arguments])
    return json.loads(output.splitlines()[-1])


def test_mutated_deltas_and_manifests():
    outcomes = run("fuzz", "--count", "2000")
    for target in ("delta", "stream"):  # The damage got past the checksums, to both later guards.
        assert outcomes[f"{target}: FormatError"] > 100
        assert outcomes[f"{target}: DigestError"] > 10


def test_processes_killed_at_random(minio):
    found = run("soak", "--kills", "10")
    assert sum(found["kills"].values()) == 10
    assert found["syncs_checked"] >= 5


def test_the_gpu_benchmark_at_toy_size(tmp_path):
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", tmp_path / "out", "--toy"], check=True)
    found = json.loads((tmp_path / "out").read_text())
    assert (
        set(found["conformance"]["results"].values())
        == {found["sync"]["results"]["exact"]}
        == {True}
    )
    assert len(found["decoding"]["results"]) == 2
