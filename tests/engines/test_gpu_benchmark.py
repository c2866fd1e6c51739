"""The parts of the GPU benchmark that need PyTorch, at toy size in Triton's interpreter."""

import pytest

from benchmarks.gpu import part
from jdelta.torch import kernels


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter runs a grid's programs one after another."""
    monkeypatch.setattr(kernels, "PATCH_PROGRAMS", 1)


def test_the_kernels_conform():
    figures = dict(part.figures("triton.conformance", toy=True))
    assert list(figures.values()) == ["ok"] * 7


def test_a_wrong_kernel_is_found_and_hides_no_other(monkeypatch):
    monkeypatch.setattr(kernels, "patch", lambda batch: None)
    figures = []
    with pytest.raises(RuntimeError, match="these failed"):
        figures.extend(part.figures("triton.conformance", toy=True))
    right = [label for label, value in figures if value == "ok"]
    assert right == ["sum kernel, uint8", "sum kernel, uint16", "sum kernel, uint32"]


def test_bandwidth():
    figures = dict(part.figures("triton.bandwidth", toy=True))
    assert figures["sum, % of copy"] > 0
    assert figures["patch of 1%, billion changes a second"] > 0


def test_a_syncs_pause():
    figures = dict(part.figures("triton.pause", toy=True))
    assert figures["sampler paused, ms"] > 0
    assert figures["changed, %"] == pytest.approx(1, abs=0.5)
