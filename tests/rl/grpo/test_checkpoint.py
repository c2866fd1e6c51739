"""A run's checkpoints: every released format opens, for a trainer and for a sampler."""

import json
import pathlib
import shutil

import jax
import pytest

import jdelta
from jdelta.interop import hf
from jdelta.models import sharding, spec
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl.grpo.checkpoint import Checkpoint
from jdelta.rl.grpo.learner import Learner
from tests.arrays import assert_same
from tests.engine.samplers import MODEL, tiny
from tests.rl.runs import ARGS, column, train

pytestmark = pytest.mark.usefixtures("worker_thread", "one_batch_size", "no_figure")

GOLDEN = pathlib.Path(__file__).parents[1] / "golden"
# Those of the checkpoints that were saved between two iterations.
ITERATING = {
    "max_steps": 2,
    "num_iterations": 2,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "vllm_importance_sampling_mode": "sequence_mask",
}


def learner(*mesh):
    made = Learner(HFCheckpoint(MODEL), ARGS, sharding.make_mesh(*mesh))
    made.initialize()
    return made


@pytest.mark.parametrize("release", ["v1", "v2", "v3", "v4", "v5"])
def test_golden_checkpoint(release):
    state = Checkpoint(GOLDEN / release / "1").restore(learner(2, 2).state)
    assert jdelta.digest(jax.tree.leaves(state)) == (GOLDEN / release / "digest.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["v1-iterating", "v2", "v3", "v4", "v5"])
def test_the_second_iteration_is_the_one_that_its_release_took(tmp_path, release):
    (found,) = train(tmp_path, resume=GOLDEN / release / "1", **ITERATING)
    expected = json.loads((GOLDEN / release / "next.json").read_text())
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("release", ["v1", "v2", "v4", "v5"])
def test_a_sampler_loads_a_golden_checkpoint(tmp_path, release):
    path = shutil.copytree(GOLDEN / release / "1", tmp_path / "checkpoints" / "1")
    if release == "v1":
        with pytest.raises(jdelta.UsageError, match="have no config"):
            tiny(path)
        with jdelta.Publisher(tmp_path / "stream", files=MODEL) as publisher:
            publisher.publish(dict(hf.read(MODEL)))
    config = HFCheckpoint(MODEL).config
    expected = spec.to_hf(config, jax.device_get(Checkpoint(path).restore(learner().state).params))
    assert_same(spec.to_hf(config, jax.device_get(tiny(path)._policy.params)), expected)


def test_a_newer_format_and_a_wrong_path_are_named(tmp_path):
    path = shutil.copytree(GOLDEN / "v2" / "1", tmp_path / "1")
    (path / "progress" / "metadata").write_text('{"format": 6}')
    with pytest.raises(jdelta.FormatError, match="upgrade jdelta"):
        train(tmp_path / "run", resume=path)
    with pytest.raises(jdelta.UsageError, match="is not a checkpoint"):
        train(tmp_path / "run", resume=MODEL)


@pytest.mark.slow
def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones(tmp_path):
    expected = train(tmp_path, resume=None, max_steps=4, save_steps=1)
    found = train(tmp_path, resume=f"{tmp_path}/checkpoints/2/", max_steps=3, save_steps=1)
    assert column(found, "grad_norm") == column(expected, "grad_norm")[:3]
    names = sorted(
        path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("checkpoints*/*")
    )
    assert names == [f"checkpoints-abandoned-1/{n}" for n in "34"] + [
        f"checkpoints/{n}" for n in "123"
    ]
    with pytest.raises(jdelta.UsageError, match="already holds a run"):
        train(tmp_path, resume=GOLDEN / "v2" / "1")
