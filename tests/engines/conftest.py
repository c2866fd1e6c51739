"""These tests need PyTorch, Triton and vLLM. `make test-engines` installs those, and runs them."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TRITON_INTERPRET"] = "1"

import pytest

from jdelta.format import grid
from tests.engines.workers import Workers


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes small tensors span several chunks."""
    monkeypatch.setattr(grid, "TARGET_CHUNK_WORDS", 2048)


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    with Workers(1, tmp_path_factory.mktemp("ranks")) as workers:
        yield workers


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with Workers(2, tmp_path_factory.mktemp("ranks")) as workers:
        yield workers


@pytest.fixture(params=["one_rank", "two_ranks"])
def ranks(request):
    return request.getfixturevalue(request.param)
