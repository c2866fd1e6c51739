"""A verified sync into one of vLLM's models, beside vLLM's own ways to load it again.

Run it in the environment that `make test-engines` makes: `python -m benchmarks.engines`.

The model is SmolLM2 in bf16, or with `--moe` a mixture of experts in fp8: two layers of
Qwen3-30B-A3B's shapes, with 32 experts and normal weights. vLLM chooses kernels as on `--gpu`, and
the tensors are on the CPU.

Each step changes `--share` of the bf16 weights. Every method then takes a model to that version, in
an order that rotates. The files are in the page cache. A sync uses every core. Each baseline runs
on every core and on one, and counts at its faster, because PyTorch's threads spin for each other if
anything else is running. Even so, only an idle machine gives a fair ratio.

- `reload`: what vLLM's `reload_weights` runs, on tensors that are in this process or on the file.
- `load_weights alone`: one copy from memory, with none of the processing that kernels need after
  it. That is the least that any reload could do.
- `sync`: vLLM's three update calls, which read, decode, patch, and check every live weight.
- `sync, after prefetch`: the same calls, once the plug-in has staged the version in the background.
"""

from tests.engines import gpu_vllm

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
import safetensors.torch
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import jdelta
from benchmarks import traces
from jdelta import threads
from jdelta.interop import checkout
from tests.engines import cold_start, loading, weights
from tests.models.tiny import SMOL, SMOL_COMMIT

MOE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
MOE |= {"num_hidden_layers": 2, "num_experts": 32, "moe_intermediate_size": 768, "vocab_size": 2048}
WARM_STEPS = 2
SETTLE_SECONDS = 0.2  # PyTorch's threads spin for a while after their work.


class Follower:
    """A model with the plug-in, at version 0 of a stream."""

    def __init__(self, folder, url, prefetch):
        config = loading.configure(folder)
        self.model = loading.load(config)
        self.engine = loading.engine_for(config, self.model)
        info = self.engine.parse_init_info({"url": url, "prefetch": prefetch})
        self.engine.init_transfer_engine(info)
        self.first_seconds = seconds(self.update, 0)

    def update(self, version):
        loading.update(self.engine, {"version": version})


def seconds(function, *args):
    time.sleep(SETTLE_SECONDS)
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def first_version(folder, is_moe):
    """Returns a Hugging Face folder of bf16 weights."""
    if not is_moe:
        files = ["config.json", "model.safetensors"]
        return huggingface_hub.snapshot_download(SMOL, revision=SMOL_COMMIT, allow_patterns=files)
    config = transformers.AutoConfig.for_model("qwen3_moe", **MOE)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def measure(folder, steps, share, is_moe):
    source = first_version(folder / "first", is_moe)
    tree = weights.as_numpy(safetensors.torch.load_file(f"{source}/model.safetensors"))
    url = str(folder / "stream")
    publisher = jdelta.Publisher(url, quantize="fp8" if is_moe else None, files=source)
    publisher.publish(tree).result()
    model_folder = folder / "model"
    checkout.to_folder(url, model_folder)
    config = loading.configure(model_folder)
    loading.join(config, 0, folder)
    reloaded = loading.load(config)
    with set_default_torch_dtype(torch.bfloat16):
        unprocessed = initialize_model(loading.configure(model_folder))
    loader = get_model_loader(config.load_config)
    plain = Follower(model_folder, url, prefetch=False)
    ahead = Follower(model_folder, url, prefetch=True)
    times = {}
    for version in range(1, WARM_STEPS + steps + 1):
        tree = traces.stepped(tree, share, seed=version)
        report = publisher.publish(tree).result()
        shutil.rmtree(model_folder)
        checkout.to_folder(url, model_folder)
        saved = safetensors.torch.load_file(model_folder / "model.safetensors")
        tensors = [(name, x.clone()) for name, x in saved.items()]
        assert ahead.engine.subscriber.prefetch(version).result() == version
        baselines = [
            ("reload, from memory", reload_weights_from_iterator, config, reloaded, tensors, True),
            ("reload, from the file", loader.reload_model, config, config.model_config, reloaded),
            ("load_weights alone", unprocessed.load_weights, tensors),
        ]
        methods = [
            *((cores, *baseline) for baseline in baselines for cores in {1, threads.CORES}),
            (threads.CORES, "sync", plain.update, version),
            (threads.CORES, "sync, after prefetch", ahead.update, version),
        ]
        turn = version % len(methods)
        for cores, name, *call in methods[turn:] + methods[:turn]:
            torch.set_num_threads(cores)
            with set_current_vllm_config(config), torch.no_grad():
                times.setdefault((name, cores), []).append(seconds(*call))
            ahead.engine.subscriber.prefetch(version)  # Ends its polling, which would slow others.
    for follower in (plain, ahead):
        assert cold_start.bits(follower.model) == cold_start.bits(reloaded)
        follower.engine.shutdown()
    publisher.close()
    medians = {key: statistics.median(times[key][WARM_STEPS:]) for key in sorted(times)}
    best = {name: min(medians[key] for key in medians if key[0] == name) for name, _ in medians}
    return {
        "load_average": round(os.getloadavg()[0], 1),
        "changed": round(report.changed / report.elements, 4),
        "first_update_ms": round(1e3 * plain.first_seconds),
        "median_ms": {f"{name}, on {n}": round(1e3 * x, 1) for (name, n), x in medians.items()},
        "times_as_fast": {
            f"{ours} / {theirs}": round(best[theirs] / best[ours], 2)
            for ours in best
            for theirs in best
            if ours.startswith("sync") and not theirs.startswith("sync")
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--share", type=float, default=0.01)
    parser.add_argument("--moe", action="store_true")
    parser.add_argument("--gpu", choices=gpu_vllm.CAPABILITIES, default="H100")
    args = parser.parse_args()
    gpu_vllm.become(args.gpu)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(pathlib.Path(folder), args.steps, args.share, args.moe), indent=2))


if __name__ == "__main__":
    main()
