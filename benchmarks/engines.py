"""A verified sync into vLLM's model of SmolLM2, beside that model's own `load_weights`.

Run it in the environment that `make test-engines` makes: `python -m benchmarks.engines`.

Each step changes `--share` of the weights. Every method then takes a model to that version, in an
order that rotates. The files are in the page cache. A sync uses every core. Each baseline runs on
every core and on one, and counts at its faster, because PyTorch's threads spin for each other if
anything else is running. Even so, only an idle machine gives a fair ratio.

- `load_weights, from memory`: the tensors are already in this process. It is one copy, unchecked.
- `load_weights, from the file`: vLLM's default loader reads the safetensors file into the model.
- `sync`: vLLM's three update calls, which read, decode, patch, and check every live weight.
- `sync, after prefetch`: the same calls, once the plug-in has staged the version in the background.
"""

from tests.engines import cpu_vllm

# isort: split
import argparse
import json
import os
import pathlib
import shutil
import statistics
import tempfile
import time

import huggingface_hub
import safetensors.numpy
import safetensors.torch
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

import jdelta
from benchmarks import traces
from jdelta import threads
from jdelta.models.checkpoint import Checkpoint
from tests.models.tiny import SMOL, SMOL_COMMIT

WARM_STEPS = 2
SETTLE_SECONDS = 0.2  # PyTorch's threads spin for a while after their work.


class Follower:
    """A model with the plug-in, at version 0 of a stream."""

    def __init__(self, folder, url, prefetch):
        config = cpu_vllm.configure(folder)
        self.model = cpu_vllm.load(config)
        self.engine = cpu_vllm.engine_for(config, self.model)
        info = self.engine.parse_init_info({"url": url, "prefetch": prefetch})
        self.engine.init_transfer_engine(info)
        self.update(0)

    def update(self, version):
        cpu_vllm.update(self.engine, {"version": version})


def seconds(function, *args):
    time.sleep(SETTLE_SECONDS)
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def check_same(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(ours.data.view(torch.int16), theirs.data.view(torch.int16))


def measure(folder, steps, share):
    source = huggingface_hub.snapshot_download(
        SMOL, revision=SMOL_COMMIT, allow_patterns=["config.json", "model.safetensors"]
    )
    model_folder = shutil.copytree(source, folder / "model")
    file = model_folder / "model.safetensors"
    url = str(folder / "stream")
    tree = dict(Checkpoint(source).tensors())
    publisher = jdelta.Publisher(url)
    publisher.publish(tree).result()
    config = cpu_vllm.configure(model_folder)
    cpu_vllm.join(config, 0, folder)
    reloaded = cpu_vllm.load(config)
    loader = get_model_loader(config.load_config)
    plain = Follower(model_folder, url, prefetch=False)
    ahead = Follower(model_folder, url, prefetch=True)
    times = {}
    for version in range(1, WARM_STEPS + steps + 1):
        tree = traces.stepped(tree, share, seed=version)
        report = publisher.publish(tree).result()
        file.unlink()
        safetensors.numpy.save_file(tree, file)
        tensors = [(name, x.clone()) for name, x in safetensors.torch.load_file(file).items()]
        assert ahead.engine.subscriber.prefetch(version).result() == version
        baselines = [
            ("load_weights, from memory", reloaded.load_weights, tensors),
            ("load_weights, from the file", loader.load_weights, reloaded, config.model_config),
        ]
        methods = [
            *((cores, *baseline) for baseline in baselines for cores in {1, threads.CORES}),
            (threads.CORES, "sync", plain.update, version),
            (threads.CORES, "sync, after prefetch", ahead.update, version),
        ]
        turn = version % len(methods)
        for cores, name, *call in methods[turn:] + methods[:turn]:
            torch.set_num_threads(cores)
            with set_current_vllm_config(config):
                times.setdefault((name, cores), []).append(seconds(*call))
            ahead.engine.subscriber.prefetch(version)  # Ends its polling, which would slow others.
        check_same(plain.model, reloaded)
        check_same(ahead.model, reloaded)
    for follower in (plain, ahead):
        follower.engine.shutdown()
    publisher.close()
    medians = {key: statistics.median(times[key][WARM_STEPS:]) for key in sorted(times)}
    best = {name: min(medians[key] for key in medians if key[0] == name) for name, _ in medians}
    return {
        "load_average": round(os.getloadavg()[0], 1),
        "changed": round(report.changed / report.elements, 4),
        "median_ms": {f"{name}, on {n}": round(1e3 * x, 1) for (name, n), x in medians.items()},
        "times_as_fast": {
            f"{ours} / {theirs}": round(best[theirs] / best[ours], 2)
            for ours in best
            for theirs in best
            if ours.startswith("sync") and theirs.startswith("load")
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--share", type=float, default=0.01)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(pathlib.Path(folder), args.steps, args.share), indent=2))


if __name__ == "__main__":
    main()
