"""The examples in `examples/rl/`, and the manual's, on a tiny model.

`tests/models/test_registry.py` runs the one that adds a family.
"""

import runpy
import shutil

import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.interop import hf
from jdelta.models import registry
from tests.engine.samplers import with_tokenizer
from tests.models.tiny import SMOL
from tests.rl.runs import column
from tests.test_docs import ROOT, code_on

pytestmark = pytest.mark.usefixtures("one_batch_size", "no_figure")
EXAMPLES = ROOT / "examples" / "rl"


@pytest.fixture
def model(tmp_path):
    return str(with_tokenizer(tmp_path / "model", eos="</s>", more_words=89, pad="<end>"))


def main_of(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def test_each_is_under_60_lines():
    lengths = [len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")]
    assert len(lengths) == 4
    assert max(lengths) < 60


@pytest.mark.slow
def test_rloo(tmp_path, model):
    history = main_of("rloo.py")(model, str(tmp_path / "run"), steps=2)
    assert min(column(history, "grad_norm")) > 0
    assert len(set(column(history, "sync/trainer_digest"))) == 2


@pytest.mark.slow
def test_distillation_measures_the_distance_to_its_teacher(tmp_path, model):
    other = tmp_path / "other"
    shutil.copytree(model, other)
    tensors = {name: np.float32(x) for name, x in hf.read(other).items()}
    tensors["model.norm.weight"] *= -1
    safetensors.numpy.save_file(tensors, other / "model.safetensors")
    distil = main_of("distill.py")
    (same,) = distil(model, model, str(tmp_path / "same"), steps=1)
    (far,) = distil(model, other, str(tmp_path / "far"), steps=1)
    assert abs(same["loss/kl"]) < 0.02
    assert far["loss/kl"] > 0.5
    assert far["grad_norm"] > 10 * same["grad_norm"]


@pytest.mark.slow
def test_a_loop_written_by_hand(tmp_path, model):
    history = main_of("own_loop.py")(model, str(tmp_path / "stream"), steps=2)
    assert column(history, "version") == [0, 1]
    with jdelta.Subscriber(tmp_path / "stream") as subscriber:
        assert len({subscriber.sync(version).digest for version in range(3)}) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("page", "made"), [("objectives", "own/model"), ("models", "stream")])
def test_the_code_on_a_page_runs(page, made, model, tmp_path, monkeypatch):
    assert registry.is_installed("llama")  # So the built-in families are there to copy.
    monkeypatch.setattr(registry, "_families", dict(registry._families))
    monkeypatch.chdir(tmp_path)
    exec(code_on(f"docs/{page}.md").replace(SMOL, model), {})
    assert any((tmp_path / "runs" / made).iterdir())
