"""What a first publish and a first sync cost while Numba's cache is empty, in CPU-seconds.

    python -m benchmarks.compilation

The weights have words of one, two and four bytes, as an fp8 model's do. Each side has a new process
and a cache of its own, and handles a snapshot and a delta of a few small tensors.
"""

import json
import os
import tempfile
import time

import ml_dtypes
import numpy as np

import jdelta
from benchmarks.first_sync import in_new_process

DTYPES = (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float32)
SIZES = (1 << 12, 1 << 18)  # Small chunks are scanned by another loop than large ones.


def weights(version):
    """NumPy arrays, of which each version moves one word in a hundred."""
    arrays = {}
    for dtype in map(np.dtype, DTYPES):
        for size in SIZES:
            words = np.ones(size, f"u{dtype.itemsize}")
            words[::100] += version
            arrays[f"{dtype}.{size}"] = words.view(dtype)
    return arrays


def publish(url, codec):
    with jdelta.Publisher(url, codec=codec) as publisher:
        started = time.process_time()
        for version in range(2):
            publisher.publish(weights(version)).result()
        return time.process_time() - started


def sync(url):
    subscriber = jdelta.Subscriber(url, like=weights(0))
    started = time.process_time()
    for version in range(2):
        subscriber.sync(version)
    return time.process_time() - started


def cold(fn, *args):
    """Calls `fn` in a process that finds no compiled loops on disk."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        return in_new_process(fn, *args)


if __name__ == "__main__":
    seconds = {}
    for codec in ("fast", "compact"):
        with tempfile.TemporaryDirectory() as url:
            seconds[codec] = {"publish": cold(publish, url, codec), "sync": cold(sync, url)}
    print(json.dumps(seconds, indent=1))
