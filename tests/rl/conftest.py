import functools

import jax
import pytest

from jdelta.rl.rollout import batches, engine
from tests.rl import agents


@pytest.fixture(autouse=True, scope="module")
def standard_promotion():
    """Optax does not run under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="session")
def styled(tmp_path_factory):
    """Gives the folder of a model that calls tools in some style."""
    return functools.cache(lambda style: agents.make_model(tmp_path_factory.mktemp(style), style))


@pytest.fixture
def one_batch_size(monkeypatch):
    """Keeps an engine's batch from shrinking below 8 rows, as each size takes seconds to compile.

    It is for tests that are not about the batch.
    """
    monkeypatch.setattr(engine, "bucket", lambda size, least=8: batches.bucket(size, least))
