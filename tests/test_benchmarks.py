"""Short, seeded forms of the fuzzer, the soak and the GPU benchmark."""

import ast
import importlib.util
import json
import math
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import types

import pytest

from benchmarks import job
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import conformance, loop, part
from benchmarks.gpu.loop import Span
from jdelta.backends import choice
from tests.conftest import HAS_PALLAS

ROOT = pathlib.Path(__file__).parent.parent
SETTING = {"device": "none"}

# Parts that stand in for a GPU's ways to fail.
FAKE_PARTS = """
import os, pathlib, sys, tempfile, threading
from benchmarks.gpu import checks

def works(toy):
    yield "first", 1
    yield "first", 2

def raises(toy):
    return checks.each({"wrong": lambda: 1 / 0, "right": lambda: None})

def crashes(toy):
    yield "before", 1
    with open(sys.argv[2], "a") as figures:
        figures.write('["half a li')
    os._exit(3)

def hangs(toy):
    pathlib.Path(tempfile.gettempdir(), "stream").touch()
    yield "before", 1
    threading.Event().wait()
"""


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


# Figures that each part must give at toy size: a value, or `float` for any positive number. The
# test of the command runs the other parts, and tests/engines those that need PyTorch.
TOY_FIGURES = {
    "conformance.pallas": {"bfloat16[64, 96]": "ok"},
    **{
        f"conformance.{name}": {"skipped": "the model's kernels are not used on cpu"}
        for name in ("paged_attention", "packed_attention", "grouped_products", "delta_step")
    },
    "kernels": {"copy, GB/s": float, "pallas xor, GB/s": float},
    "sync": {"steps": 1},
    "loop.snapshots": {
        "steps": 120,
        "snapshot of version 50, s": float,
        "snapshot of version 100, s": float,
    },
    "loop.compact": {"compact delta of version 5, s": float, "median pause, ms": float},
    "plain": {"whole step, ms": float},
    "training.attention": {"xla both ways, TFLOP/s": float},
    "training.windowed_attention": {"xla both ways, TFLOP/s": float},
    "layers.experts": {"xla, 1 rows in fp8, ms": float, "xla, both passes, ms": float},
    "layers.delta_step": {"xla, 1 rows, ms": float},
    "layers.fp8": {"xla, 1 rows in fp8, ms": float},
    "layers.paged_attention": {"xla, in a window, ms": float},
    "training.gradient": {"tokens a second": float},
    "decoding": {"plain, batch 1, ms": float, "tree, batch 1, ms": float},
    "tail": {"step of 1 rows, ms": float, "tokens": 100},
}


@pytest.mark.slow
@pytest.mark.skipif(not HAS_PALLAS, reason="the GPU interpreter needs jax 0.11.2")
@pytest.mark.parametrize("name", TOY_FIGURES)
def test_a_part_of_the_gpu_benchmark_at_toy_size(name):
    """In this process, so that the parts share their imports and compiled programs."""
    figures = dict(part.figures(name, toy=True))
    headlines = {label: float for owner, label in gpu.HEADLINES if owner == name}
    for label, expected in (TOY_FIGURES[name] | headlines).items():
        assert figures[label] > 0 if expected is float else figures[label] == expected, label


@pytest.mark.slow
def test_the_gpu_command_adds_to_its_results_and_checks_first(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks.gpu", output, "--toy", "--only"]
    for only in (["grpo", "xla"], ["triton"]):
        subprocess.run([*command, *only], check=True)
    figures = {name: result["figures"] for name, result in saved_parts(output).items()}
    triton = ["triton.conformance", "triton.bandwidth", "triton.pause"]
    assert list(figures) == ["conformance.xla", "grpo", *triton]
    assert figures["conformance.xla"] == {"bfloat16[64, 96]": "ok"}
    assert figures["grpo"]["versions that the worker matched"] == 3
    if not importlib.util.find_spec("torch"):
        assert [list(figures[name]) for name in triton] == [["skipped"]] * 3


@pytest.fixture
def fake_parts(tmp_path, monkeypatch):
    """Goes to a copy of the benchmark that also has `FAKE_PARTS`, and returns their TMPDIR."""
    copy = tmp_path / "benchmarks" / "gpu"
    shutil.copytree(ROOT / "benchmarks" / "gpu", copy)
    (copy.parent / "__init__.py").touch()
    (copy / "fake.py").write_text(FAKE_PARTS)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "tmp"


def saved_parts(path):
    return json.loads(path.read_text())["parts"] if path.exists() else {}


def has_hung(path):
    return "before" in saved_parts(path).get("fake.hangs", {"figures": {}})["figures"]


@pytest.mark.parametrize("has_time_left", [True, False])
def test_a_part_that_fails_or_hangs_loses_nothing(fake_parts, tmp_path, monkeypatch, has_time_left):
    names = ["fake.raises", "fake.crashes", "fake.hangs", "fake.works"]
    output = tmp_path / "results.json"
    late = 3 if has_time_left else 5  # The clock stands at 0 until the part hangs.
    clock = types.SimpleNamespace(monotonic=lambda: late * has_hung(output), sleep=time.sleep)
    monkeypatch.setattr(gpu, "time", clock)
    monkeypatch.setattr(gpu, "PARTS", dict.fromkeys(names, 1))
    failures = gpu.run(names, 4, gpu.Results(output, SETTING), toy=True)
    assert failures == [
        "fake.raises ended with status 1",
        "fake.crashes ended with status 3",
        "fake.hangs ran out of time",
        *([] if has_time_left else ["no time was left for --only fake.works"]),
    ]
    assert {name: result["figures"] for name, result in saved_parts(output).items()} == {
        "fake.raises": {"wrong": "failed: ZeroDivisionError: division by zero", "right": "ok"},
        "fake.crashes": {"before": 1},
        "fake.hangs": {"before": 1},
    } | ({"fake.works": {"first": 2}} if has_time_left else {})


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_command_leaves_its_figures_and_no_process(fake_parts, tmp_path, how):
    output = tmp_path / "results.json"
    script = (
        "import pathlib, signal; from benchmarks.gpu import __main__ as gpu; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "gpu.run_part('fake.hangs', 600, gpu.Results(pathlib.Path('results.json'), {}), True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as command:
        while command.poll() is None and not has_hung(output):
            time.sleep(0.01)
        command.send_signal(how)
        command.communicate()  # The part has the same stdout, so this waits for it too.
    result = saved_parts(output)["fake.hangs"]
    assert (result["figures"], result["error"]) == ({"before": 1}, gpu.UNFINISHED)
    assert list(fake_parts.rglob("stream")) == []


@pytest.mark.parametrize("text", ["notes", "[]", '{"device": "another", "parts": {}}'])
def test_results_replace_no_other_file(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=r"not a results file|its figures are for"):
        gpu.Results(tmp_path / "file", SETTING)
    assert (tmp_path / "file").read_text() == text


@pytest.mark.skipif(not HAS_PALLAS, reason="the Pallas kernels need jax 0.11.2")
def test_a_wrong_pallas_kernel_is_told_from_the_right_ones(monkeypatch):
    from jdelta.backends.device import pallas

    def check(candidate, device):
        if candidate.digest is pallas.COMPILED.digest:
            raise RuntimeError("it differs")

    monkeypatch.setattr(choice, "is_nvidia", lambda device: True)
    monkeypatch.setattr(choice, "_pallas", choice._pallas.__wrapped__)
    monkeypatch.setattr(pallas, "check", check)
    figures = []
    with pytest.raises(RuntimeError, match="digest kernel"):
        figures.extend(conformance.pallas(toy=True))
    assert [value for _, value in figures] == ["ok", "failed: RuntimeError: it differs", "ok"]


def test_the_loop_sorts_steps_and_pauses_by_what_ran_beside_them():
    steps = [Span(0, 1), Span(10, 13), Span(20, 22), Span(30, 35)]
    publishes = [Span(1, 2), Span(13, 17), Span(22, 29), Span(35, 37)]
    background = {50: Span(2, 14), 100: Span(29.5, math.inf)}
    assert dict(loop.summary(steps, publishes, background, "snapshot")) == {
        "median pause, ms": 3000,
        "worst pause, ms": 7000,
        "worst pause beside a snapshot, ms": 4000,
        "median step with no snapshot, ms": 1500,
        "median step beside a snapshot, ms": 4000,
        "snapshot of version 50, s": 12,
        "snapshot of version 100, s": "unfinished",
    }


def test_the_loop_has_as_many_layers_as_fit_the_disk(monkeypatch):
    def with_free(gigabytes):
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: types.SimpleNamespace(free=gigabytes * 1e9)
        )
        return loop.job_that_fits(job.QWEN_7B)

    assert with_free(45).config.num_layers == 28
    assert 6e9 < with_free(20).weights * 2 < 20e9 / 2.5  # Room for two copies and the deltas.
    with pytest.raises(OSError, match="TMPDIR has only"):
        with_free(1)


def imported_by(path):
    """The dotted names in a file's import statements."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_the_gpu_benchmark_needs_only_the_packages_dependencies():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    allowed |= {"benchmarks", "jdelta", *sys.stdlib_module_names}
    files = sorted((ROOT / "benchmarks" / "gpu").glob("*.py"))
    others = set()
    for path in files:  # It grows by the modules of `benchmarks` that these import.
        for words in (name.split(".") for name in imported_by(path)):
            if words[0] not in allowed:
                others.add((path.name, words[0]))
            elif words[0] == "benchmarks" and words[1] != "gpu":
                module = ROOT / "benchmarks" / f"{words[1]}.py"
                assert module.is_file(), f"{path.name} imports the package {words[1]}"
                files += [module] * (module not in files)
    assert ROOT / "benchmarks" / "job.py" in files
    assert others == {("triton.py", "torch")}
