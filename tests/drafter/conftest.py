from tests.rl.conftest import standard_promotion  # noqa: F401
