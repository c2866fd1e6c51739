"""Replacing local workers, and sharing out GPUs on a machine whose `nvidia-smi` is a script."""

import contextlib
import os
import types

import jax
import psutil
import pytest

import jdelta
from jdelta.engine import platform as devices
from jdelta.engine.platform import confine_gpus, warn_if_gpu_is_unused
from jdelta.rl import GRPOConfig
from jdelta.rl.rollout.workers import launch
from jdelta.rl.rollout.workers.launch import start_trainer, worker_environments
from tests import nvidia_smi
from tests.engine.samplers import tiny
from tests.rl.runs import ended, trainer
from tests.servers import wait_for

T4_MIB = 15360
FRACTION = "XLA_CLIENT_MEM_FRACTION"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes one with some GPUs. Returns the settings that JAX gets, and gets when it starts."""
    settings = {}
    values = {"jax_platforms": None, "jax_platform_name": ""}
    config = types.SimpleNamespace(values=values, update=settings.__setitem__)
    start = lambda: settings.update(started_with=os.environ.get(FRACTION))
    monkeypatch.setattr(launch, "jax", types.SimpleNamespace(devices=start))
    backend = {"default_backend": lambda: "cpu"}
    monkeypatch.setattr(devices, "jax", types.SimpleNamespace(config=config, **backend))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)

    def make(count, **options):
        nvidia_smi.install(tmp_path, ["9.0"] * count, **options)
        return settings

    warn_if_gpu_is_unused.cache_clear()
    return make


def shares(trainer, mib=nvidia_smi.H100_MIB, seen=2, **settings):
    found = worker_environments(GRPOConfig(**settings), int(trainer * (mib << 20)), seen)
    return [(env["CUDA_VISIBLE_DEVICES"], float(env[FRACTION])) for env in found]


def test_on_one_gpu_the_trainer_leaves_room(machine):
    settings = machine(1)
    start_trainer(GRPOConfig(workers=2))
    assert (settings, os.environ.get(FRACTION)) == ({"started_with": "0.650"}, None)
    assert shares(0.65, workers=2) == [("0", 0.15), ("0", 0.15)]


def test_workers_take_what_a_trainer_that_has_started_leaves(machine, monkeypatch):
    settings = machine(1)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    start_trainer(GRPOConfig())
    assert not settings
    assert shares(0.75) == [("0", 0.2)]
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in worker_environments(GRPOConfig(), 0, 1)[0]
    with pytest.raises(jdelta.UsageError, match="trainer has 95% of GPU 0"):
        shares(0.95)


def test_with_enough_gpus_nothing_is_shared(machine):
    settings = machine(8)
    options = {"mesh": (4, 1), "sampler_mesh": (1, 2), "workers": 2}
    start_trainer(GRPOConfig(**options))
    assert not settings
    assert shares(0.75, **options) == [("6,7", 0.95), ("4,5", 0.95)]


def test_only_the_gpus_that_the_job_was_given(machine, monkeypatch):
    settings = machine(8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-5f,2")
    assert shares(0.75, workers=2) == [("2", 0.95), ("GPU-5f", 0.2)]
    confine_gpus(1, last=True)
    assert settings == {"jax_cuda_visible_devices": "1"}
    assert "jax_cuda_visible_devices" in jax.config.values


def test_without_nvidia_smi_a_worker_still_sees_only_its_own(machine, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    assert shares(0.75) == [("1", 0.95)]
    assert "nvidia-smi lists no GPUs" in caplog.text


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("mib", [T4_MIB, 23034])
def test_on_a_small_gpu_each_process_has_a_gib_outside_its_pool(machine, mib, workers):
    settings = machine(1, mib=mib)
    start_trainer(GRPOConfig(workers=workers))
    trainer = float(settings["started_with"])
    pools = [trainer, *(share for _, share in shares(trainer, mib, workers=workers))]
    assert (1 - sum(pools)) * mib / len(pools) == pytest.approx(1024, rel=0.03)
    assert sum(pools[1:]) == pytest.approx(0.3, abs=0.005)


def test_a_trainer_that_sees_a_workers_gpu_has_a_context_there(machine):
    machine(2, mib=T4_MIB)
    assert shares(0.75, T4_MIB, seen=1) == [("1", round(14 / 15, 3))]
    assert shares(0.75, T4_MIB, seen=2) == [("1", round(13 / 15, 3))]


def test_what_a_small_gpu_cannot_hold_is_refused(machine):
    machine(1, mib=T4_MIB)
    with pytest.raises(jdelta.UsageError, match=r"can use 87% .* leaves the trainer nothing"):
        start_trainer(GRPOConfig(vllm_gpu_memory_utilization=0.9))
    with pytest.raises(jdelta.UsageError, match="leaves its workers nothing"):
        shares(0.75, T4_MIB, workers=3)
    with pytest.raises(jdelta.UsageError, match="too small for 14 workers"):
        shares(0.1, T4_MIB, workers=14)


@pytest.mark.parametrize(
    ("start", "driver", "plugin", "advice"),
    [
        (tiny, "550.54.15", None, "the CPU. To use the GPU, run: pip install 'jax[cuda12]'"),
        (lambda: trainer("unused"), "580.65.06", None, "run: pip install 'jax[cuda13]'"),
        (tiny, "580.65.06", "cuda13", "plugin did not start"),
        (tiny, "550.54.15", "cuda13", "uninstall jax-cuda13-plugin jax-cuda13-pjrt && pip install"),
        (tiny, "470.256.02", None, "driver of version 525 or later, and this machine has 470"),
    ],
)
def test_a_gpu_that_jax_cannot_see_gets_advice_once(
    machine, monkeypatch, caplog, start, driver, plugin, advice
):
    machine(2, driver=driver)
    monkeypatch.setattr(devices, "_is_installed", lambda name: name == f"jax-{plugin}-plugin")
    start()
    start()
    assert caplog.text.count("JAX cannot see this machine's GPU") == 1
    assert advice in caplog.text


@pytest.mark.parametrize(
    ("count", "visible", "setting"),
    [
        (0, "0", {}),
        (1, "", {}),
        (1, "-1", {}),
        (1, "0", {"jax_platforms": "cpu"}),
        (1, "0", {"jax_platform_name": "cpu"}),
    ],
)
def test_there_is_no_advice_if_the_cpu_is_meant(
    machine, monkeypatch, caplog, count, visible, setting
):
    machine(count)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices.jax.config.values.update(setting)
    warn_if_gpu_is_unused()
    assert not caplog.records


def test_a_killed_workers_own_processes_end_with_it(tmp_path, monkeypatch):
    """The drafter's trainer is one. Left alone, it could publish after the run has ended."""
    monkeypatch.setattr(launch, "_START", "import subprocess; subprocess.run(['sleep', '60'])")
    placement = launch.Placement(1, (1, 1), (1, 1), vllm_gpu_memory_utilization=0.3)
    with contextlib.closing(launch.LocalWorkers(str(tmp_path), placement)) as local:
        ((name, process),) = local._processes
        (child,) = wait_for(psutil.Process(process.pid).children, "the worker's child")
        process.kill()
        assert wait_for(local.exited, "the worker's end") == {name}
        wait_for(lambda: ended(child), "the child's end", seconds=20)
