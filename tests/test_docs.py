import doctest
import pathlib
import re

import pytest

from docs import make_api
from jdelta.store import relay_tree
from jdelta.weights import delta

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [
    "README.md",
    "docs/sync.md",
    "docs/layouts.md",
    "docs/operations.md",
    "docs/checkpoints.md",
]


def code_on(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, capsys):
    text = (ROOT / page).read_text()
    monkeypatch.chdir(tmp_path)
    exec(code_on(page), {})
    printed = capsys.readouterr().out
    assert all(
        shown in printed for shown in re.findall(r"```\n\n```text\n(.*?)```", text, re.DOTALL)
    )


@pytest.mark.parametrize("module", [delta, relay_tree])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert failed == 0 < attempted


@pytest.mark.parametrize("heading", ["One prompt", "One changed weight"])
def test_a_path_through_the_code_is_short_and_names_real_files(heading):
    text = (ROOT / "docs/architecture.md").read_text().split(f"## {heading}")[1].split("\n## ")[0]
    files = re.findall(r"^\d+\. `(.*?)`", text, re.MULTILINE)
    assert 0 < len(files) <= 25
    assert [name for name in files if not (ROOT / "jdelta" / name).is_file()] == []


def test_the_api_reference_is_up_to_date():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "run `make docs`"
