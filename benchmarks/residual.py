"""How much of DeepSeek-V3 in fp8 the plug-in patches in place, keeps, and spends on tables.

Run it in the environment that `make test-engines` makes: `python -m benchmarks.residual`.

The model has DeepSeek-V3's real shapes, but one dense layer, and one mixture with 8 experts. It
follows a real stream, and the bytes of its plan are then scaled to the real numbers of layers and
experts. vLLM chooses kernels as on `--gpu`. It needs 16 GB of memory.
"""

from tests.engines import gpu_vllm

# isort: split
import argparse
import collections
import json
import pathlib
import tempfile

import ml_dtypes
import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import jdelta
from jdelta.format import digest
from jdelta.interop import checkout
from jdelta.torch import kernels, live
from tests.engines import cold_start, loading

REAL = transformers.DeepseekV3Config()
EXPERTS = 8
CUT = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": EXPERTS}
CUT |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def times_in_the_real_model(name):
    mixtures = REAL.num_hidden_layers - REAL.first_k_dense_replace
    if ".layers.0." in name:
        return REAL.first_k_dense_replace
    if any(part in name for part in ("routed_experts.", ".gate.")):
        return mixtures * REAL.n_routed_experts // EXPERTS
    return mixtures if ".layers.1." in name else 1


def publish(folder):
    """Makes a stream of zeros in fp8, and checks it out."""
    config = transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], **CUT)
    config.save_pretrained(folder / "files")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    saved = revert_weight_conversion(model, model.state_dict())
    tree = {name: np.zeros(x.shape, ml_dtypes.bfloat16) for name, x in saved.items()}
    with jdelta.Publisher(folder / "stream", quantize="fp8", files=folder / "files") as publisher:
        publisher.publish(tree).result()
    checkout.to_folder(str(folder / "stream"), folder / "model")


def measure(folder):
    publish(folder)
    config = loading.configure(folder / "model", dtype="bfloat16", max_model_len=4096)
    loading.join(config, 0, folder)
    model = loading.load(config)
    engine = loading.engine_for(config, model)
    info = {"url": str(folder / "stream"), "prefetch": False}
    engine.init_transfer_engine(engine.parse_init_info(info))
    loading.update(engine, {})
    plan = engine.subscriber.weights.plan
    nbytes = collections.Counter()
    for kind, copies in {"in place": plan.in_place, "kept": plan.kept}.items():
        for copy in copies:
            nbytes[kind] += copy.nbytes * times_in_the_real_model(copy.target)
    for copy in plan.in_place:
        segments = [(copy.words, segment) for segment in digest.segments("", copy.piece)]
        tables = kernels.tables(segments).values()
        nbytes["tables"] += sum(x.nbytes for x in tables) * times_in_the_real_model(copy.target)
    found = cold_start.reachable(model)
    seen = {live.storage_id(copy.words) for copy in plan.in_place}
    for path in (path for path in plan.rehearsed.dependent if path in found):
        if live.storage_id(found[path]) not in seen:
            seen.add(live.storage_id(found[path]))
            storage = found[path].untyped_storage()  # Several tensors may be views of it.
            nbytes["computed"] += storage.nbytes() * times_in_the_real_model(path)
    total = nbytes["in place"] + nbytes["computed"]
    shares = {f"{kind}, %": round(100 * count / total, 3) for kind, count in nbytes.items()}
    return {"live weights, GB": round(total / 1e9, 1), **shares}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", choices=gpu_vllm.CAPABILITIES, default="H100")
    gpu_vllm.become(parser.parse_args().gpu)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(pathlib.Path(folder)), indent=2))


if __name__ == "__main__":
    main()
