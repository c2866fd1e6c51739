"""What a run says of its devices, the programs for a TPU, and a run on the Pallas kernels."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.backends import choice
from jdelta.engine import runner
from jdelta.engine.platform import ACCELERATOR, describe_devices, platform_of
from jdelta.engine.policy import Policy
from jdelta.engine.speculation import Speculator
from jdelta.engine.strategies import PLAIN, TREE
from jdelta.models import sharding, spec
from jdelta.models.attention import packed_kernel_obstacle, paged_kernel_obstacle
from jdelta.models.huggingface import HFCheckpoint
from jdelta.models.registry import read_config
from jdelta.rl import Sampler
from tests.drafter.drafters import random_drafter
from tests.engine.samplers import MODEL, Forced, as_on_an_accelerator, with_tokenizer
from tests.rl.runs import column

needs_pallas = pytest.mark.skipif(not choice.HAS_PALLAS, reason="the kernels need jax 0.11.2")
FAILED = "xla (the Pallas kernels failed their check)"


class Gpu:
    platform = "gpu"

    def __init__(self, capability):
        self.device_kind = "NVIDIA"
        self.compute_capability = capability
        self.client = types.SimpleNamespace(platform_version="CUDA", local_devices=lambda: [self])


def described(capability="9.0", dtype="bfloat16"):
    """The kernels for sync, for the trainer's attention and for a worker's, on two new GPUs."""
    gpu, dtype = Gpu(capability), np.dtype(dtype)
    mesh = types.SimpleNamespace(local_devices=[gpu], devices=np.array([gpu, gpu]))
    config = dataclasses.replace(HFCheckpoint(MODEL).config, head_dim=64)
    obstacles = (
        packed_kernel_obstacle(gpu, config, dtype),
        paged_kernel_obstacle(gpu, config, dtype),
    )
    trainer, worker = (describe_devices(mesh, obstacle) for obstacle in obstacles)
    pattern = "2 x NVIDIA; sync: (.*); attention: (.*)"
    return *re.fullmatch(pattern, trainer).groups(), re.fullmatch(pattern, worker)[2]


@needs_pallas
def test_the_kernels_are_named_after_their_checks(monkeypatch):
    def fail(*_):
        raise RuntimeError("it differs from XLA")

    checks = ["jdelta.backends.device.pallas.check", "jdelta.models.attention.check_packed_kernel"]
    for check in [*checks, "jdelta.models.attention.check_paged_kernel"]:
        monkeypatch.setattr(check, lambda *_, **__: None)
    monkeypatch.setattr(jax, "default_device", contextlib.nullcontext)
    assert described() == ("pallas",) * 3
    assert described("8.0") == ("pallas", *["xla (the Pallas kernels are for H100 and H200)"] * 2)
    too_wide = "xla (the Pallas kernels do not take float32 heads of width 64)"
    assert described(dtype="float32") == ("pallas", too_wide, too_wide)
    for check in checks:
        monkeypatch.setattr(check, fail)
    with pytest.warns(UserWarning, match="check on NVIDIA .it differs"):
        assert described() == (FAILED, FAILED, "pallas")
    monkeypatch.setenv("JDELTA_BACKEND", "xla")
    assert described() == ("xla (JDELTA_BACKEND=xla)",) * 3


def test_an_old_jax_is_given_as_the_reason(monkeypatch):
    monkeypatch.setattr(choice, "HAS_PALLAS", False)
    (reason,) = set(described())
    assert reason.startswith("xla (the Pallas kernels need jax 0.11.2 and so Python 3.12")


def test_a_tpu_is_described_without_asking_what_only_a_gpu_knows():
    tpu = type("Tpu", (), {"platform": "tpu", "device_kind": "TPU v6"})()
    tpu.client = types.SimpleNamespace(platform_version="libtpu", local_devices=lambda: [tpu])
    mesh = types.SimpleNamespace(local_devices=[tpu], devices=np.array([tpu]))
    obstacle = paged_kernel_obstacle(tpu, HFCheckpoint(MODEL).config, np.dtype("bfloat16"))
    assert platform_of(mesh) == ACCELERATOR
    assert re.fullmatch(
        r"1 x TPU v6; sync: xla .*; attention: xla .*", describe_devices(mesh, obstacle)
    )


class Lowered(Exception):
    pass


@pytest.mark.parametrize("strategy", [PLAIN, TREE], ids=["plain", "tree"])
def test_the_samplers_programs_lower_for_a_tpu(monkeypatch, strategy):
    """Each is lowered with the arguments of a real call, and stands in for itself with zeros."""
    as_on_an_accelerator(monkeypatch)
    policy = Policy(HFCheckpoint(MODEL), mesh=(1, 2))
    speculator = Speculator(policy, random_drafter({}) if strategy.drafter else None)
    speculator.strategy_policy = Forced(strategy)
    sampler, texts = Sampler(policy, speculator, cache_gb=0.001), {}
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")

    def lower(name, program, *args):
        traced = program.trace(*args)
        texts[name] = traced.lower(lowering_platforms=("tpu",)).as_text()
        if name == "decode":
            raise Lowered
        return jax.tree.map(
            lambda x: jax.device_put(np.zeros(x.shape, x.dtype), everywhere), traced.out_info
        )

    everywhere, names = (
        sharding.replicated_on(policy.mesh),
        ["prefill", "score", "copy_entries", "_set_seen", "decode"],
    )
    for name in names:
        monkeypatch.setattr(runner, name, functools.partial(lower, name, getattr(runner, name)))
    sampler.score([5, 6, 7], [8, 9])
    with pytest.raises(Lowered):
        sampler.generate([5, 6, 7], n=2, top_k=5, top_p=0.9, min_p=0.1, repetition_penalty=2)
    assert set(texts) == set(names)
    assert "ui16" not in texts["decode"]  # A CPU's pages are uint16.
    calls = {call for text in texts.values() for call in re.findall(r"custom_call @([\w.]+)", text)}
    assert calls <= {"Sharding", "mhlo.topk"}


@pytest.fixture
def clone(tmp_path):
    """A folder with a copy of jdelta that is not installed."""
    shutil.copytree(pathlib.Path(jdelta.__file__).parent, tmp_path / "a 'clone'" / "jdelta")
    return tmp_path / "a 'clone'"


def test_a_child_has_its_parents_jdelta_and_nothing_else_that_is_beside_it(clone):
    (clone / "xxhash.py").write_text("raise SystemExit('this is not the library')")
    child = "import jdelta.errors, xxhash, sys; print(jdelta.errors.__file__, sys.argv[1])"
    parent = (
        "import subprocess; from jdelta import subprocesses; "
        f"subprocess.run(subprocesses.python_command({child!r}, 'argument'), check=True)"
    )
    output = subprocess.check_output([sys.executable, "-c", parent], cwd=clone, text=True)
    assert output == f"{clone / 'jdelta' / 'errors.py'} argument\n"


# Added to the clone. A Pallas function leaves small arrays to XLA, so calling one proves nothing.
NOTE_LAUNCHES = """
import sys
def launch(kernel, *args, launch=launch):
    def note():
        with open("launches", "a") as file:
            print("worker" if sys.argv[0] == "-c" else "trainer", kernel.__module__, file=file)
    jax.debug.callback(note)
    return launch(kernel, *args)
"""


def one_tile_wide(folder, rng):
    """The least model whose matrices the kernels take."""
    with_tokenizer(folder)
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"hidden_size": 64, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (folder / "config.json").write_text(json.dumps(settings))
    shapes = spec.hf_shapes(read_config(settings))
    tensors = {name: np.float32(rng.normal(0, 0.2, shape)) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.mark.slow
@needs_pallas
def test_the_command_trains_on_the_interpreted_kernels_as_on_the_host(clone, rng):
    with open(clone / "jdelta" / "pallas" / "tiles.py", "a") as file:
        file.write(NOTE_LAUNCHES)
    one_tile_wide(clone / "model", rng)
    (clone / "prompts.jsonl").write_text('{"prompt": "hi"}')
    (clone / "score.py").write_text(
        "def first(completion_ids): return [x[0] for x in completion_ids]"
    )
    flags = """--model model --dataset prompts.jsonl --reward score.py:first --max-steps 3
        --max-completion-length 2 --learning-rate 1e-2 --save-steps 0 --drafter none"""

    def train(backend):
        """Returns the digests that the worker sampled with and the last, and standard error."""
        command = [sys.executable, "-m", "jdelta", "train", "--output-dir", backend, *flags.split()]
        env = os.environ | {"JDELTA_BACKEND": backend}
        result = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        history = list(
            map(json.loads, (clone / backend / "metrics.jsonl").read_text().splitlines())
        )
        digests = column(history, "sync/sampler_digest")
        assert digests == column(history, "sync/trainer_digest")
        digests.append(jdelta.Subscriber(clone / backend / "stream").sync().digest)
        return digests, " ".join(result.stderr.split())

    expected, _ = train("host")
    assert len(set(expected)) == 4
    assert not (clone / "launches").exists()
    digests, said = train("pallas")
    assert digests == expected
    for role in ("trainer", "worker"):
        assert f"jdelta: {role} on 1 x cpu; sync: pallas, interpreted (JDELTA_BACKEND=" in said
    launches = collections.Counter((clone / "launches").read_text().splitlines())
    assert launches["trainer jdelta.pallas.scan"] >= 3
    assert launches["worker jdelta.pallas.digest"] >= 3
