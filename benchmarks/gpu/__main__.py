"""The kernels, a whole sync and decoding, on a GPU. It downloads nothing.

    python -m benchmarks.gpu results.json
    python -m benchmarks.gpu results.json --toy     # On a CPU, only to show that it still runs.

The weights are random and have the shapes of a 7B Llama. That needs about 60 GB of GPU memory and
12 GB of temporary disk.
"""

import argparse
import functools
import itertools
import json
import pathlib
import statistics
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jdelta
from benchmarks import probes
from benchmarks.forcing import Always
from jdelta.backends import choice as backends
from jdelta.backends.device import programs as xla
from jdelta.backends.device import slabs
from jdelta.drafter import eagle
from jdelta.format import grid
from jdelta.format.tensor import Tensor
from jdelta.models import layout
from jdelta.models.checkpoint import Checkpoint
from jdelta.rl import Sampler
from jdelta.rl.rollout.policy import Policy
from jdelta.rl.rollout.speculation import LARGE_TREE, TREE, Speculation
from jdelta.rl.rollout.steps import PLAIN

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
MODELS = {False: (4096, 14336, 32, 32, 8, 32768), True: (64, 128, 1, 2, 1, 256)}
BACKENDS = ["xla", "pallas"] if jax.__version_info__ >= (0, 11, 2) else ["xla"]


def median(fn, rounds=9):
    jax.block_until_ready(fn())
    return statistics.median(
        probes.timed(lambda: jax.block_until_ready(fn()))[1] for _ in range(rounds)
    )


@functools.partial(jax.jit, donate_argnums=0)
def nudge(x, key):
    """Moves 1% of the weights by one step."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint16)
    return jax.lax.bitcast_convert_type(
        bits + jax.random.bernoulli(key, 0.01, x.shape).astype(jnp.uint16), x.dtype
    )


def conformance(toy):
    """Each device backend against the host's, on random bits. A mismatch is reported as false."""
    rng, found = np.random.default_rng(0), {}
    cases = itertools.product(
        ["bfloat16", "float32", "float8_e4m3fn"], [(2048, 4096), (333, 77)], [0.01, 0.6]
    )
    for dtype, shape, share in [("bfloat16", (16, 64), 0.01)] if toy else cases:
        words = [
            rng.integers(0, 2**32, shape).astype(f"u{jnp.dtype(dtype).itemsize}") for _ in range(2)
        ]
        old = words[0].view(dtype)
        new = np.where(rng.random(shape) < share, *words[::-1]).view(dtype)
        expected = jdelta.diff(old, new)
        for name in BACKENDS:
            try:
                same = jdelta.diff(*jax.device_put([old, new]), backend=name) == expected
                patched = jdelta.apply(jax.device_put(old), expected, backend=name)
                same &= np.asarray(patched).tobytes() == new.tobytes()
            except jdelta.DigestError:
                same = False
            found[f"{name} {dtype}{list(shape)} {share:.0%}"] = same
    if "pallas" in BACKENDS:
        found["pallas passed its own check"] = (
            backends.select(jax.devices()[0], "pallas").kernels.scan is not xla.scan
        )
    return found


def bandwidth(toy):
    """Gigabytes a second of memory traffic. The digest's time includes its dispatch."""
    tensor, device = Tensor("w", "uint16", (16, 64) if toy else (8192, 8192)), jax.devices()[0]
    chunks = grid.chunks(tensor, grid.cut(tensor, [grid.whole(tensor.shape)]))
    ((slab,),) = slabs.plan(dict.fromkeys(chunks, device))
    old = jax.random.bits(jax.random.key(0), slab.tensor.shape, jnp.uint16)
    new, table = nudge(old.copy(), jax.random.key(1)), jnp.asarray(slab.table)
    large = jnp.zeros((16, 64) if toy else (32768, 32768), jnp.bfloat16)
    rounds, copy = 1 if toy else 9, jax.jit(lambda x: ~x)
    found = {"copy": 2e-9 * old.nbytes / median(lambda: copy(old), rounds)}
    for name in BACKENDS:
        scan = functools.partial(backends.select(device, name).kernels.scan, old, new, table)
        found[f"{name} scan"] = 2e-9 * old.nbytes / median(scan, rounds)
        digest = functools.partial(jdelta.digest, large, backend=name)
        found[f"{name} digest"] = 1e-9 * large.nbytes / median(digest, rounds)
    return found


def sync(policy, url):
    """The last of three steps, into the sampler's fused layout, with the default backend."""
    shapes, keys = layout.hf_shapes(policy.config), map(jax.random.key, itertools.count())
    params = {
        name: 0.02 * jax.random.normal(next(keys), shape, jnp.bfloat16)
        for name, shape in shapes.items()
    }
    with jdelta.Publisher(url) as publisher:
        found = {"first publish": probes.timed(lambda: publisher.publish(params).result())[1]}
        found["first sync"] = probes.timed(policy.sync)[1]
        for _ in range(3):
            params = jax.block_until_ready(
                {name: nudge(x, next(keys)) for name, x in params.items()}
            )
            sent = publisher.publish(params).result()
            _, fetching = probes.timed(lambda: policy.subscriber.prefetch().result())
            got = policy.sync()
    times = {
        "trainer paused": sent.timings.paused,
        "upload": sent.timings.upload,
        "prefetch": fetching,
    }
    sizes = {"bytes": sent.bytes, "full bytes": sent.full_bytes}
    return (
        found
        | times
        | sizes
        | {"sampler paused": got.paused, "exact": got.digest == jdelta.digest(params)}
    )


def decoding(policy, toy):
    """Milliseconds for each pass.

    Random weights say nothing of acceptance. Speculation wins when a pass yields more tokens than
    the ratio of its time to a plain one's.
    """
    drafter = eagle.initial(policy.config, np.arange(eagle.default_vocab(policy.config)))
    speculation, found = Speculation(policy, drafter), {}
    strategies = {"plain": PLAIN, "tree": TREE} | ({} if toy else {"large tree": LARGE_TREE})
    for batch, name in itertools.product([1] if toy else [1, 16], strategies):
        speculation.tuner = forced = Always(strategies[name])
        Sampler(policy, speculation).generate([[1, 2]], n=batch, max_new_tokens=32, seed=0)
        found[f"{name}, batch {batch}"] = 1000 * forced.seconds / forced.steps
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=pathlib.Path)
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    if jax.default_backend() != "gpu" and not args.toy:
        parser.error("JAX sees no GPU; add --toy to run on a CPU")
    results = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "toy": args.toy}
    with tempfile.TemporaryDirectory() as folder:
        config = dict(
            zip(_KEYS, MODELS[args.toy], strict=True),
            model_type="llama",
            max_position_embeddings=4096,
        )
        pathlib.Path(folder, "config.json").write_text(json.dumps(config))
        policy = Policy(Checkpoint(folder), stream=(url := f"{folder}/stream"))
        parts = [
            (conformance, args.toy),
            (bandwidth, args.toy),
            (sync, policy, url),
            (decoding, policy, args.toy),
        ]
        for part, *arguments in parts:
            found, seconds = probes.timed(part, *arguments)
            results[part.__name__] = {"seconds": seconds, "results": found}
            args.output.write_text(json.dumps(results, indent=1))  # A late failure loses little.


if __name__ == "__main__":
    main()
