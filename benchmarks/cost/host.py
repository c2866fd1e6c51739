"""The host's share of each pause, measured through the public API on the `xla` backend."""

import collections
import itertools
import statistics
import tempfile
import time
from unittest import mock

import jax

import jdelta
from benchmarks import job as jobs
from benchmarks import meter
from jdelta.backends.device import slabs

NARROWER = 8


def measure(job, rounds, quantize=None):
    """For each side, the counts of one warm step and the median host time of `rounds` more.

    The job's sampler takes only bf16, so with `quantize` there is only the publisher's side.
    """
    costs = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as url,
        job.publisher(url, backend="xla", quantize=quantize) as publisher,
        job.subscriber(url, backend="xla") as subscriber,
    ):
        params = job.random()
        publisher.publish(params).result()
        if not quantize:
            subscriber.sync()
        for number, watch in enumerate([meter.timed, meter.counted, *[meter.timed] * rounds]):
            params = jobs.step(params, number)
            with watch() as cost:
                future = publisher.publish(params)
            costs["publish"].append(cost)
            sent = future.result()
            if quantize:
                continue
            subscriber.prefetch(sent.version).result()
            with watch() as cost:
                got = subscriber.sync(sent.version)
            costs["sync"].append(cost)
            assert got.digest == sent.digest
    found = {"weights": job.weights, "changes": sent.changed}
    for side, (_, counted, *timed) in costs.items():
        found[side] = vars(counted) | {
            name: statistics.median(getattr(cost, name) for cost in timed)
            for name in ("seconds", "exposed_seconds")
        }
    return found


def narrow_twin(model, rounds, quantize=None):
    """A model that is too large for a CPU, with all its tensors and launches but fewer weights.

    Each width is an eighth, and a slab's limit falls with them.
    """
    with mock.patch.object(slabs, "SLAB_BYTES", slabs.SLAB_BYTES // NARROWER**2):
        return measure(jobs.Job(jobs.narrowed(model, NARROWER)), rounds, quantize)


def few_layers(model, rounds):
    """Four layers at their true widths and an eighth of the vocabulary, with nothing adjusted."""
    few = model | {"num_hidden_layers": 4, "vocab_size": model["vocab_size"] // 8}
    return measure(jobs.Job(few), rounds)


def experts(layers=8, count=64):
    """CPU-seconds for a first publish that unstacks three weights of each expert."""

    def unstack(params):
        places = itertools.product(params, range(layers), range(count))
        return {
            f"{layer}.{expert}.{name}": params[name][layer, expert].T
            for name, layer, expert in places
        }

    keys = dict(zip(("gate", "up", "down"), jax.random.split(jax.random.key(0), 3), strict=True))
    params = {name: jax.random.normal(key, (layers, count, 32, 64)) for name, key in keys.items()}
    found = {"tensors": len(params) * layers * count}
    for backend in ("host", "xla"):
        with (
            tempfile.TemporaryDirectory() as url,
            jdelta.Publisher(url, dtype="bfloat16", convert=unstack, backend=backend) as publisher,
        ):
            started = time.process_time()
            publisher.publish(params).result()
            found[backend] = time.process_time() - started
    return found
