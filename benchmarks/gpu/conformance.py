"""The device backends against the host's bits, and the model's kernels against XLA."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jdelta
from benchmarks.gpu import checks
from jdelta.backends import choice
from jdelta.backends.device.kernels import XLA
from jdelta.engine.recurrent import check_step_kernel
from jdelta.models import kernels
from jdelta.models.attention import check_packed_kernel, check_paged_kernel
from jdelta.models.matmul import check_grouped_kernels

CASES = [
    ("bfloat16", (1000, 2080)),
    ("bfloat16", (333, 77)),
    ("float32", (512, 1024)),
    ("float8_e4m3fn", (512, 1024)),
]
ATTENTION = [(128, False), (64, False), (128, True), (256, False), (256, True)]  # With a window?


def xla(toy):
    return checks.each(cases(functools.partial(_check_sync, "xla"), toy))


def pallas(toy):
    if not choice.HAS_PALLAS:
        raise checks.Skipped(f"jax {jax.__version__} is too old for the Pallas kernels")
    device = jax.devices()[0]
    try:
        choice.select(device, "pallas")
    except jdelta.UsageError:  # The backend's own check stops at the first wrong kernel.
        yield from checks.each(_kernels_alone(device))
        raise
    yield from checks.each(cases(functools.partial(_check_sync, "pallas"), toy))


def paged_attention(toy):
    _require_model_kernels()
    check = functools.partial(check_paged_kernel, dtype="bfloat16")
    return checks.each(
        {
            f"{group} heads of {width}, {span} new{', windowed' * has_window}": functools.partial(
                check, group, width, spans=[span], has_window=has_window
            )
            for group, (width, has_window) in zip([7, 3, 4, 4, 2], ATTENTION, strict=True)
            for span in (1, 32)
        }
    )


def packed_attention(toy):
    _require_model_kernels()
    return checks.each(
        {
            f"heads of {width}{', windowed' * has_window}": functools.partial(
                check_packed_kernel, width, "bfloat16", has_window
            )
            for width, has_window in ATTENTION
        }
    )


def grouped_products(toy):
    _require_model_kernels()
    return checks.each(
        {"both passes, and fp8": functools.partial(check_grouped_kernels, "bfloat16")}
    )


def delta_step(toy):
    _require_model_kernels()
    return checks.each({"heads of 128": functools.partial(check_step_kernel, 128, 128)})


def cases(check, toy):
    """For each dtype and shape, a function that calls `check` on versions of a random matrix."""
    return {
        f"{dtype}{list(shape)}": functools.partial(check, _versions(dtype, shape))
        for dtype, shape in ([("bfloat16", (64, 96))] if toy else CASES)
    }


def _versions(dtype, shape):
    """Four arrays of random bits. The changes fit one batch, then need several, then are dense."""
    rng = np.random.default_rng(0)
    word = f"u{jnp.dtype(dtype).itemsize}"
    versions = [rng.integers(0, 2**32, shape).astype(word)]
    for share in (0.01, 0.1, 0.6):
        noise = rng.integers(0, 2**32, shape).astype(word)
        versions.append(np.where(rng.random(shape) < share, noise, versions[-1]))
    return [words.view(dtype) for words in versions]


def _check_sync(backend, versions):
    def both_ways(tree):
        return tree | {"transposed": tree["w"].T}

    with (
        tempfile.TemporaryDirectory() as url,
        jdelta.Publisher(url, backend=backend) as publisher,
        jdelta.Subscriber(url, convert=both_ways, backend=backend) as subscriber,
    ):
        for version, matrix in enumerate(versions):
            tree = {"w": matrix}
            digest = jdelta.digest(tree, backend="host")
            sent = publisher.publish(jax.device_put(tree)).result()
            assert sent.digest == digest, f"the publisher's digest of version {version} is wrong"
            checks.synced(sent, subscriber.sync())
            for leaf, expected in both_ways(tree).items():
                held = np.asarray(subscriber.params[leaf]).tobytes()
                assert held == expected.tobytes(), f"{leaf!r} is wrong in version {version}"


def _kernels_alone(device):
    """For each Pallas kernel, the backend's own check with XLA in place of the other two."""
    from jdelta.backends.device.pallas import COMPILED, check

    return {
        f"{name} kernel": functools.partial(
            check, XLA._replace(**{name: getattr(COMPILED, name)}), device
        )
        for name in ("scan", "digest", "xor")
    }


def _require_model_kernels():
    device = jax.devices()[0]
    if kernels.obstacle(device):
        raise checks.Skipped(f"the model's kernels are not used on {device.device_kind}")
