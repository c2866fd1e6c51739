import pytest

from tests.fleet import fakes


@pytest.fixture
def servers(monkeypatch):
    """Three fakes, which a fleet in this process looks at often."""
    monkeypatch.setattr("jdelta.fleet.fleet.CHECK_SECONDS", 0.02)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with fakes.running(3) as started:
        yield started
