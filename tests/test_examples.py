"""The examples check their own results. Here they and the notebooks run, at small size."""

import pathlib
import subprocess
import sys

import nbclient
import nbformat
import pytest

from tests.engine.samplers import with_tokenizer

EXAMPLES = pathlib.Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_example(path, tmp_path):
    assert subprocess.check_output([sys.executable, path], cwd=tmp_path)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.name)
@pytest.mark.slow
def test_notebook(path, tmp_path, monkeypatch):
    small = {"WIDTH": 128, "TOKENS": 8, "BATCH": 1, "MODEL": with_tokenizer(tmp_path / "model")}
    for name, value in (small | {"TMPDIR": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path)
    assert any(
        "image/png" in out.get("data", {})
        for cell in notebook.cells
        for out in cell.get("outputs", [])
    )
