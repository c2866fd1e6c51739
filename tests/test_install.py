"""What jdelta needs of the machine that it is installed on."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import jdelta
from tests.arrays import versions
from tests.engine.samplers import MODEL, with_tokenizer
from tests.sync.streams import publish

ROOT = pathlib.Path(__file__).parent.parent


@pytest.mark.slow
def test_the_command_trains_from_a_wheel(tmp_path):
    """Only jdelta is installed anew. Its dependencies are this environment's."""
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, ROOT], check=True)
    sources = {path.relative_to(ROOT) for path in (ROOT / "jdelta").rglob("*.py")}
    assert [path for path in [*sources, "jdelta/py.typed"] if not (site / path).is_file()] == []

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            command, cwd=tmp_path, env=env, text=True, stderr=subprocess.STDOUT
        )

    assert run(sys.executable, "-c", "import jdelta; print(jdelta.__file__)").startswith(str(site))
    model = with_tokenizer(tmp_path / "model")
    flags = ["--model", model, "--max-steps=1", "--max-completion-length=2", "--save-steps=0"]
    output = run(site / "bin" / "jdelta", "train", "--eval-on-start", *flags)
    assert output.startswith(f"jdelta: opening {model}\n")
    assert "published version" not in output
    assert "accuracy on 100 held-out sums: 0% before training, 0% after step 1\n" in output


@pytest.mark.slow
def test_a_read_only_install_with_no_home(tmp_path):
    """Root may write anywhere, so a file stands wherever a folder for a cache would be made."""
    package = pathlib.Path(jdelta.__file__).parent
    shutil.copytree(package, tmp_path / "jdelta", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {path.parent for path in tmp_path.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    script = """
import sys, numpy as np, jdelta, jdelta.rl
assert jdelta.__file__.startswith(sys.argv[1])
print(jdelta.diff(np.zeros(9), np.arange(9.0)).changed)
sampler = jdelta.rl.Sampler.from_pretrained(sys.argv[2])
print(len(sampler.generate([[5]], max_new_tokens=1)[0].token_ids))
"""
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    env["HOME"] = str(tmp_path / "home")
    command = [sys.executable, "-c", script, tmp_path, MODEL]
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == "8\n1\n"


def test_a_stream_is_read_and_verified_without_jax(tmp_path, rng):
    publish(tmp_path, versions(rng, 3), codec="compact")
    script = """
import sys
sys.modules["jax"] = None
from jdelta.cli import main
main()
"""
    command = [sys.executable, "-c", script, "verify", tmp_path]
    output = subprocess.check_output(command, text=True)
    assert output == "3 of 3 versions are readable\n"
