import jax
import pytest

from jdelta.drafter.eagle import EagleConfig
from jdelta.models.huggingface import HFCheckpoint
from tests.drafter.drafters import taught
from tests.engine.samplers import MODEL
from tests.rl.conftest import one_batch_size, standard_promotion  # noqa: F401


@pytest.fixture(scope="session")
def eagle1():
    """An EAGLE drafter that has been trained on the tiny model."""
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        return taught(EagleConfig.eagle1(HFCheckpoint(MODEL).config))
