"""A subscriber's memory: the peak that a warm sync adds on SmolLM2, and drift over many syncs.

The publisher runs in another process. Needs Linux.

    python -m benchmarks.memory
"""

import argparse
import concurrent.futures
import functools
import json
import multiprocessing
import tempfile

import numpy as np

import jdelta
from benchmarks import probes
from jdelta.cli.recipe import DEFAULT_MODEL as MODEL
from jdelta.models import sharding, spec
from jdelta.models.huggingface import HFCheckpoint


def publish(url, versions, prefix):
    """Moves 1.1% of the weights by one step for each version. Returns its own memory after each."""
    tensors = HFCheckpoint(MODEL).tensors()
    tree = {name: np.array(tensors[name]) for name in tensors if name.startswith(prefix)}
    rng, held = np.random.default_rng(0), []
    with jdelta.Publisher(url) as publisher:
        for _ in range(versions):
            publisher.publish(tree).result()
            held.append(probes.resident())
            for x in tree.values():
                x.reshape(-1).view(np.uint16)[rng.integers(x.size, size=x.size // 90)] += 1
    return held


def elsewhere(*args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(publish, *args).result()


def warm_sync(url):
    """The main job's sampler: fused weights, from Hugging Face names."""
    elsewhere(url, 7, "")
    config = HFCheckpoint(MODEL, lazy=True).config
    like = sharding.abstract_params(config, "bfloat16", sharding.make_mesh(), stacked=False)
    convert = functools.partial(spec.from_hf, config, stacked=False)
    subscriber, added = jdelta.Subscriber(url, like=like, convert=convert), []
    for version in range(7):
        added.append(probes.peak(subscriber.sync, version)[1])
    size = 2 * sum(np.prod(shape) for shape in spec.hf_shapes(config).values())
    return {"first_load_over_model": added[0] / size, "warm_sync_over_model": max(added[2:]) / size}


def drift(url, syncs):
    """On one layer of the model. Growth is from the second tenth of the run to the last."""
    publisher = elsewhere(url, syncs, "model.layers.0.")
    subscriber, held = jdelta.Subscriber(url), []
    for version in range(syncs):
        subscriber.sync(version)
        held.append(probes.resident())

    def growth(sizes):
        tenths = np.array_split(sizes, 10)
        return {
            "mib": np.median(tenths[-1]) / 2**20,
            "growth_mib": (np.median(tenths[-1]) - np.median(tenths[1])) / 2**20,
        }

    return {"syncs": syncs, "publisher": growth(publisher), "subscriber": growth(held)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--syncs", type=int, default=1000)
    syncs = parser.parse_args().syncs
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(warm_sync(f"{folder}/model") | drift(f"{folder}/layer", syncs), indent=1))
