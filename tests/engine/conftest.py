from tests.rl.conftest import one_batch_size, standard_promotion  # noqa: F401
