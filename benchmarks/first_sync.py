"""The first sync of a mixture of experts with many tensors, through each kind of subscriber.

    python -m benchmarks.first_sync --tensors 30000

The stream has a snapshot and two deltas. Each subscriber, in a new process, is made and moves to
version 1, which is its first sync, and then to version 2. Figures are CPU-seconds of all threads.
The cases for PyTorch run if it is installed.
"""

import argparse
import importlib.util
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np

import jdelta

CHANGED = 0.01
EXPERTS = 128
BLOCK = 32  # The side of the square of weights that share a scale.
CASES = (
    "no like",
    "like shapes",
    "like NumPy at version 0",
    "like NumPy with other weights",
    "like JAX at version 0",
    "like JAX with other weights",
    "torch at version 0",
    "torch with other weights",
)


def mixture(count):
    """The dtype and shape of `count` tensors: fp8 experts with fp32 scales, among bf16 layers."""
    hidden, inner = 128, 64
    expert = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer = {
        "input_layernorm.weight": (ml_dtypes.bfloat16, (hidden,)),
        "self_attn.qkv_proj.weight": (ml_dtypes.bfloat16, (6 * hidden, hidden)),
        "self_attn.o_proj.weight": (ml_dtypes.bfloat16, (hidden, 4 * hidden)),
        "mlp.gate.weight": (ml_dtypes.bfloat16, (EXPERTS, hidden)),
    }
    for number in range(EXPERTS):
        for name, (rows, columns) in expert.items():
            prefix = f"mlp.experts.{number}.{name}_proj"
            layer[f"{prefix}.weight"] = (ml_dtypes.float8_e4m3fn, (rows, columns))
            layer[f"{prefix}.weight_scale_inv"] = (np.float32, (rows // BLOCK, columns // BLOCK))
    tensors = [("model.embed_tokens.weight", (ml_dtypes.bfloat16, (65536, hidden)))]
    for number in range(count // len(layer) + 1):
        tensors += [(f"model.layers.{number}.{name}", kind) for name, kind in layer.items()]
    return dict(tensors[:count])


def weights(count, seed=0):
    """Random NumPy arrays for `mixture`."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for name, (dtype, shape) in mixture(count).items():
        size = np.dtype(dtype).itemsize
        arrays[name] = rng.integers(0, 1 << 8 * size - 2, shape, f"u{size}").view(dtype)
    return arrays


def publish(url, count):
    """Writes three versions. A step moves 1% of the words by one unit in the last place."""
    arrays, rng = weights(count), np.random.default_rng(2)
    with jdelta.Publisher(url) as publisher:
        digests = [publisher.publish(arrays).result().digest]
        for _ in range(2):
            for array in arrays.values():
                words = array.view(f"u{array.itemsize}")
                words += rng.random(words.shape, np.float32) < CHANGED
            digests.append(publisher.publish(arrays).result().digest)
    return digests


def subscriber_for(case, count):
    """Makes what the case's caller already has, and gives a function that subscribes to a URL."""
    arrays = weights(count, seed="other" in case)
    if case.startswith("torch"):
        import torch

        from jdelta.torch import Subscriber

        model = {
            name: torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))
            for name, x in arrays.items()
        }
        return lambda url: Subscriber(url, model)

    import jax

    from jdelta import Subscriber

    like = None if case == "no like" else arrays
    if "shapes" in case:
        like = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    if "JAX" in case:
        like = jax.block_until_ready(jax.device_put(arrays))
    return lambda url: Subscriber(url, like=like)


def follow(url, digests, case, count):
    """The CPU-seconds of a case's first sync, and of its second."""
    subscribe = subscriber_for(case, count)
    started = time.process_time()
    subscriber = subscribe(url)
    assert subscriber.sync(1).digest == digests[1]
    between = time.process_time()
    assert subscriber.sync(2).digest == digests[2]
    return {"first": between - started, "second": time.process_time() - between}


def in_new_process(fn, *args):
    """Calls `fn` where no earlier call has filled a cache in memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=30_000)
    parser.add_argument("--only", default="", help="run the cases that have this in their name")
    options = parser.parse_args()
    has_torch = importlib.util.find_spec("torch") is not None
    cases = [x for x in CASES if options.only in x and (has_torch or "torch" not in x)]
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as url:
        follow(small, publish(small, 500), "no like", 500)  # This fills Numba's cache on disk.
        digests = publish(url, options.tensors)
        seconds = {x: in_new_process(follow, url, digests, x, options.tensors) for x in cases}
    print(json.dumps(seconds, indent=1))


if __name__ == "__main__":
    main()
