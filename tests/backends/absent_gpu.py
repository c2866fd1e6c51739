"""Compiles jdelta's device programs for GPUs that are not there, and prints what came out as JSON.

`python -m tests.backends.absent_gpu 90 kernels`. A process can target only one architecture.
"""

import json
import os
import pathlib
import re
import sys
import tempfile

os.environ.pop("XLA_FLAGS", None)  # The suite's own would turn the optimiser off,
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # and a cached program dumps no machine code.
os.environ["JAX_PLATFORMS"] = "cpu"  # The CUDA plugin is loaded, and never opens a driver.

import functools

import jax
import numpy as np
from jax.experimental import topologies

from jdelta.backends import words
from jdelta.backends.device import kernels as pallas
from jdelta.backends.device import programs as xla
from jdelta.backends.device import slabs
from jdelta.backends.device.windows import Window, index_dtype, windows
from jdelta.layout import plan, shards, trees
from jdelta.layout.chunking import Chunking
from jdelta.layout.exporter import Exporter
from jdelta.layout.hosts import Hosts
from jdelta.layout.placement import Layout
from jdelta.models import layout
from jdelta.models.config import Config
from jdelta.weights import tree_sums

COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def gpus(sm, count):
    name, cores, shared_kib = {
        80: ("A100-SXM4-80GB", 108, 163),
        90: ("H100 80GB HBM3", 132, 227),
        100: ("B200", 148, 227),
    }[sm]
    extension = "feature_extension: ACCELERATED_FEATURES" * (sm > 80)
    limits = {
        "cuda_compute_capability": f"{{ major: {sm // 10} {extension} }}",
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared_kib << 10,
        "shared_memory_per_core": shared_kib + 1 << 10,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 << 20,
        **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("core", "block")},
        **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime")},
        **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
        **{
            f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)
        },
    }
    info = " ".join(f"{key}: {value}" for key, value in limits.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {info} }}"
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def build(device, program, *args, **static):
    """Compiles a jitted program for one device, and reports on it."""
    sharding = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        report = measure(program.lower(*args, **static).compile())
        dumps = {
            path.suffix: path.read_text(errors="ignore") for path in pathlib.Path(folder).iterdir()
        }
    if ".ptxas" in dumps:
        sass = next(text for suffix, text in dumps.items() if suffix.startswith(".sass"))
        report |= {
            "target": re.search(r"\.target sm_(\d+)", dumps[".ptx"])[1],
            "registers": int(re.search(r"Used (\d+) registers", dumps[".ptxas"])[1]),
            "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", dumps[".ptxas"]))),
            "loads": re.findall(r"\bLDG?\.E[\w.]*", sass),
        }
    return report


def measure(compiled):
    memory = compiled.memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    collectives = len(COLLECTIVE.findall(compiled.as_text()))
    return {"scratch": memory.temp_size_in_bytes, "output": fresh, "collectives": collectives}


def array(*shape, dtype="uint32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def patch(device, shard):
    count, index = slabs.batch_capacity(shard.size), index_dtype(shard.size)
    with jax.enable_x64(index == np.int64):
        masks = array(count, dtype=f"u{shard.dtype.itemsize}")
        return build(device, xla.patch, shard, array(count, dtype=index), masks)


def kernels(sm):
    (device,), found = gpus(sm, 1), {}
    window = Window(np.zeros(2, np.int32), (8192, 8192), (2048, 2048))
    for dtype in ("float8_e4m3fn", "bfloat16", "float32"):
        shard, word = array(8192, 8192, dtype=dtype), f"u{jax.numpy.dtype(dtype).itemsize}"
        slab, table = array(shard.size, dtype=word), array(shard.size // slabs.BLOCK, 8)
        found[dtype] = {
            "bytes": shard.size * shard.dtype.itemsize,
            "scan": build(device, pallas.scan, slab, slab, table),
            "digest": build(device, pallas.tiled_digest, shard, window, array(5)),
            "xor": build(device, pallas.tiled_xor, shard, window, array(*window.shape, dtype=word)),
            "patch": patch(device, shard),
        }
    return found


def llama_70b(sm):
    """The main job on 8 devices: a 4 x 2 trainer and an 8-way sampler. Bytes are for one device."""
    devices, config = np.array(gpus(sm, 8)), Config.from_hf(LLAMA_70B)
    trainer, sampler = (
        jax.sharding.Mesh(devices.reshape(n), ("fsdp", "tp")) for n in ((4, 2), (1, 8))
    )
    params = trees.flatten(layout.abstract(config, "float32", trainer, stacked=True))
    exporter = Exporter(
        params, functools.partial(layout.to_hf, config), jax.numpy.dtype("bfloat16")
    )
    batches = [measure(batch.run) for batch in exporter.batches]

    device, chunking = devices[0], Chunking(exporter.tensors, Hosts(), "xla")
    homes = {chunk: home for chunk, home in chunking.homes.items() if home.device == device}
    (lane,) = slabs.plan(dict.fromkeys(homes, device))
    slab, table = array(*lane[0].tensor.shape, dtype="u2"), lane[0].table
    leaves = {leaf.tensor: leaf.shard(next(iter(leaf.boxes))) for leaf in exporter.tensors}
    packs = []
    for chunks in (list(one.spans) for one in lane[:4]):
        tensors = list(dict.fromkeys(chunk.tensor for chunk in chunks))
        boxes = tuple((tensors.index(chunk.tensor), homes[chunk].box) for chunk in chunks)
        sources = [array(*leaves[tensor].shape, dtype="bfloat16") for tensor in tensors]
        packs.append(build(device, xla.pack, slab, array(dtype="i4"), sources, boxes=boxes))
    scan = build(device, pallas.scan, slab, slab, table)
    wanted, capacity = array(len(table), dtype=bool), slabs.batch_capacity(slab.size)
    bitmap, skip = array(slab.size // 32), array(dtype="i4")
    compact = build(device, xla.compact, slab, slab, bitmap, wanted, skip, capacity=capacity)

    like = trees.flatten(layout.abstract(config, "bfloat16", sampler, stacked=False)).leaves
    convert = functools.partial(layout.from_hf, config, stacked=False)
    made = plan.make(list(leaves), convert, {n: shards.placed(n, x) for n, x in like.items()})
    held = {s.tensor.shape: s for s in Layout(made.affine, made.sources, Hosts()).shards}
    receiving = []
    for shape, shard in held.items():
        live = array(*shape, dtype="bfloat16")
        receiving.append(patch(device, live))
        segments = (s for _, piece in shard.pieces for s in tree_sums.segments("", piece))
        for window in {
            (w.view, w.shape): w for s in segments for *_, w in windows(s.piece, live.size)
        }.values():
            tiled = pallas.as_tiles(window, live.dtype)
            program, window = (pallas.tiled_digest, tiled) if tiled else (xla.digest, window)
            receiving.append(build(device, program, live, window, array(3 + len(window.shape))))

    def most(reports):
        return max(report["scratch"] + report["output"] for report in reports)

    # A batch of tensors, the slab that is being filled, and the scan's results are alive at once.
    sending = most(batches) + 2 * slab.size + most(packs) + most([scan]) + most([compact])
    everything = [*batches, *packs, scan, compact, *receiving]
    return {
        "affine_share": made.affine_share,
        "collectives": sum(report["collectives"] for report in everything),
        "baseline": len(lane) * (2 * slab.size + table.nbytes),
        "weights": sum(tensor.nbytes for tensor in leaves) // 8,
        "publisher_scratch": sending,
        "subscriber_scratch": most(receiving),
    }


if __name__ == "__main__":
    with words.local():
        print(json.dumps(globals()[sys.argv[2]](int(sys.argv[1]))))
