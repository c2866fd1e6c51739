import atexit
import gc
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("JDELTA_BACKEND", None)
os.environ.pop("JAX_ENABLE_COMPILATION_CACHE", None)
# Most of the suite's time is compiling tiny programs, and the same ones in many processes.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jdelta-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)

import hypothesis
import jax
import numpy as np
import pytest

from jdelta.backends.device import slabs
from jdelta.format import grid, index, packing
from jdelta.models import layers  # noqa: F401  So that tests can import NNX on any jax.
from tests.gcs import gcs, gcs_address, gs_url  # noqa: F401
from tests.servers import minio, relays, s3_url  # noqa: F401

# Whether Numba's cache is warm must not matter to a test that expects no warnings.
logging.getLogger("jdelta.native").setLevel(logging.ERROR)
gc.set_threshold(100_000)  # Tracing makes millions of objects, and collecting often is slow.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

HAS_PALLAS = jax.__version_info__ >= (0, 11, 2)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With JDELTA_NO_SKIP set, as in CI on the newest jax, a skipped test fails."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("JDELTA_NO_SKIP"):
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(params=["host", "xla", "pallas"])
def backend(request):
    if request.param == "pallas" and not HAS_PALLAS:
        pytest.skip("the GPU interpreter needs jax 0.11.2")
    return request.param


@pytest.fixture
def impatient(monkeypatch):
    """Makes a wait count as long after a fraction of a second."""
    monkeypatch.setattr("jdelta.notices.PATIENCE_SECONDS", 0.05)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes small tensors span many chunks, parts and slabs."""
    monkeypatch.setattr(grid, "TARGET_CHUNK_WORDS", 256)
    monkeypatch.setattr(packing, "PART_BYTES", 1024)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1 << 17)


@pytest.fixture(params=["manifest", "parts"])
def index_place(request, monkeypatch):
    """Puts a small model's index where a large one's is, too."""
    if request.param == "parts":
        monkeypatch.setattr(index, "INLINE_RECORDS", 0)
    return request.param


@pytest.fixture(autouse=True, scope="module")
def few_compiled_programs():
    """Drops JAX's programs once they are many.

    On a CPU each takes hundreds of memory maps, and Linux allows a process 65,530.
    """
    yield
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


def pytest_collection_modifyitems(items):
    """Starts the longest tests first, so that no core is idle at the end."""
    items.sort(key=lambda item: item.path.name != "test_cost.py")


def pytest_collection_finish():
    """Fails if importing a test has made the processes that tests start compile anew, slowly."""
    assert "optimization_level=0" in os.environ.get("XLA_FLAGS", "")
    assert "JAX_ENABLE_COMPILATION_CACHE" not in os.environ
