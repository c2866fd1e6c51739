"""Each device backend against the host's, on random bits. Any mismatch fails the part."""

import itertools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jdelta
from jdelta.backends import choice
from jdelta.models import packed, paged

BACKENDS = ["pallas"] * choice.HAS_PALLAS + ["xla"]
CASES = [
    ("bfloat16", (1000, 2080)),
    ("bfloat16", (333, 77)),
    ("float32", (512, 1024)),
    ("float8_e4m3fn", (512, 1024)),
]


def figures(toy):
    rng = np.random.default_rng(0)
    wrong = []
    for name, (dtype, shape) in itertools.product(
        BACKENDS, [("bfloat16", (64, 96))] if toy else CASES
    ):
        label = f"{name} {dtype}{list(shape)}"
        try:
            _check(_versions(rng, dtype, shape), name)
        except Exception as error:  # The other cases help to find the cause.
            wrong.append(label)
            yield label, repr(error)
        else:
            yield label, "exact"
    if getattr(jax.devices()[0], "compute_capability", None) == "9.0":
        for group, width in [(7, 128), (3, 64)]:
            paged.check_kernel(group, width, "bfloat16")
        yield "paged attention", "as XLA's"
        for width in (128, 64):
            packed.check_kernel(width, "bfloat16")
        yield "packed attention", "as XLA's"
    if wrong:
        raise AssertionError(f"these differ from the host: {', '.join(wrong)}")


def _versions(rng, dtype, shape):
    """The changes fit one batch, then need several, and then are dense."""
    word = f"u{jnp.dtype(dtype).itemsize}"
    found = [rng.integers(0, 2**32, shape).astype(word)]
    for share in (0.01, 0.1, 0.6):
        noise = rng.integers(0, 2**32, shape).astype(word)
        found.append(np.where(rng.random(shape) < share, noise, found[-1]))
    return [{"w": words.view(dtype)} for words in found]


def _check(trees, name):
    def both_ways(tree):
        return tree | {"transposed": tree["w"].T}

    with (
        tempfile.TemporaryDirectory() as url,
        jdelta.Publisher(url, backend=name) as publisher,
        jdelta.Subscriber(url, convert=both_ways, backend=name) as subscriber,
    ):
        for tree in trees:
            sent = publisher.publish(jax.device_put(tree)).result()
            assert sent.digest == jdelta.digest(tree, backend="host") == subscriber.sync().digest
            for leaf, expected in both_ways(tree).items():
                assert np.asarray(subscriber.params[leaf]).tobytes() == expected.tobytes()
