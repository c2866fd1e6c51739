import pathlib
import runpy

import pytest

from jdelta.models import registry

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "rl" / "own_family.py"


@pytest.fixture
def own_registry(monkeypatch):
    """Forgets the families that a test registers."""
    assert registry.is_installed("llama")  # So the built-in ones are there to copy.
    monkeypatch.setattr(registry, "_families", dict(registry._families))


@pytest.fixture
def granite(own_registry):
    """Registers the example's family, whose layer class no other process can import."""
    return runpy.run_path(str(EXAMPLE))
