"""Metadata for a trillion weights, simulated from shapes, and the cost of 30,000 real tensors.

    python -m benchmarks.scale

No trillion weights exist here. The catalog, one host's index and tally, and the manifest are made
by the code that a publisher runs, from real payloads of a step that moves 1% of the weights by one
unit in the last place. The other hosts' are taken to be as large as that one's.
"""

import json
import math
import statistics
import tempfile
import time

import jax
import ml_dtypes
import msgspec
import numpy as np

import jdelta
from jdelta.format import codecs, envelope, grid, index, manifest, parts
from jdelta.format.catalog import MAX_CHUNKS, Catalog, Grid
from jdelta.format.changes import Sparse
from jdelta.format.packing import PART_BYTES, HostPacker, Tally
from jdelta.format.tensor import Tensor
from jdelta.store import keys
from jdelta.sync.upload import FANOUT

CHANGED = 0.01


def mixture(layers=61, experts=384):
    """Shapes like Kimi K2's: 1.04 trillion weights in about 70,000 tensors."""
    width, inner, vocab = 7168, 2048, 163840
    expert = {"gate_proj": (inner, width), "up_proj": (inner, width), "down_proj": (width, inner)}
    rest = {"q_proj": (12288, width), "o_proj": (width, 8192), "norm": (width,)}
    shapes = {"model.embed_tokens": (vocab, width), "lm_head": (vocab, width)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in rest.items()}
        for number in range(experts):
            prefix = f"model.layers.{layer}.mlp.experts.{number}"
            shapes |= {f"{prefix}.{name}": shape for name, shape in expert.items()}
    return [Tensor(f"{name}.weight", "bfloat16", shape) for name, shape in shapes.items()]


def sharded(tensors, shards, hosts):
    """Every tensor has its rows cut among all the shards, which makes the most chunks."""
    grids = {}
    for tensor in {tensor.shape: tensor for tensor in tensors}.values():
        rows, rest = tensor.shape[0] // shards, grid.whole(tensor.shape[1:])
        cuts = grid.cut(tensor, [(range(i * rows, (i + 1) * rows), *rest) for i in range(shards)])
        owners = (box[0].start // rows * hosts // shards for box in grid.boxes(tensor.shape, cuts))
        grids[tensor.shape] = Grid(cuts, tuple(owners))
    return Catalog.of({tensor: grids[tensor.shape] for tensor in tensors})


def stepped(chunks, rng):
    """Chunks of one size draw from 256 payloads."""
    pools = {}

    def encoded(size):
        positions = np.flatnonzero(rng.random(size) < CHANGED).astype(np.uint32)
        old = rng.integers(0, 2**15, positions.size, np.uint16)
        codec, data = codecs.encode(Sparse(positions, old ^ old + 1))
        return parts.Encoded(codec, positions.size, data) if positions.size else None

    sums = rng.integers(0, 2**32, (len(chunks), 2), np.uint32)
    picks = rng.integers(256, size=len(chunks)).tolist()
    for chunk, total, pick in zip(chunks, sums, picks, strict=True):
        if (chunk.size, pick) not in pools:
            pools[chunk.size, pick] = encoded(chunk.size)
        yield parts.OutgoingChunk(chunk, total, pools[chunk.size, pick])


def trillion(tensors, shards, hosts):
    """Bytes, for one step. `limits` has the share of each limit that is used."""
    catalog, rng = sharded(tensors, shards, hosts), np.random.default_rng(0)
    packing = HostPacker(catalog, 0, is_inline=False)
    ours = catalog.written_by(0).chunks
    largest_part = max(len(data) for _, data in packing.parts(stepped(ours, rng)))
    one = packing.tally
    total = Tally(
        one.sums, *(np.multiply(x, hosts).tolist() for x in (one.changed, one.sizes)), 0, {}
    )
    attempt = keys.new_id()
    label = manifest.Label(
        kind="version",
        id=attempt,
        version=1,
        parent=attempt,
        snapshot=0,
        step=1,
        metadata_json="{}",
    )
    stored = total.manifest(label, catalog, attempt)
    delta = sum(total.sizes)
    metadata = {
        "manifest": len(envelope.dump(stored)),
        "indexes": catalog.chunk_count * index.RECORD_BYTES,
        "notes": (hosts - 1) * len(envelope.dump(one)),
        "headers": (math.ceil(delta / PART_BYTES) + 2 * hosts) * parts.DATA_START,
    }
    return {
        "weights": catalog.elements,
        "tensors": len(catalog.items),
        "chunks": catalog.chunk_count,
        "delta": delta,
        "metadata": metadata,
        "metadata share": sum(metadata.values()) / delta,
        "catalog, once": len(envelope.dump(catalog)),
        "a host writes": len(ours) * index.RECORD_BYTES + len(envelope.dump(one)),
        "the first host reads": min(FANOUT, hosts - 1) * len(envelope.dump(one)),
        "limits": {
            "manifest": manifest.most_bytes(catalog) / envelope.MAX_BYTES,
            "catalog": len(msgspec.json.encode(catalog)) / envelope.MAX_BYTES,
            "note": len(msgspec.json.encode(total)) / envelope.MAX_BYTES,
            "part": largest_part / parts.MAX_BYTES,
            "chunks": catalog.chunk_count / MAX_CHUNKS,
        },
    }


def small_tensors(count=30_000, rounds=9):
    """CPU-seconds of all threads, through a folder, for JAX arrays of 32 by 64 in bf16."""
    rng = np.random.default_rng(0)
    words = rng.integers(0, 2**14, (count, 32, 64), np.uint16)
    names = [f"model.layers.{i // 500}.experts.{i % 500}.weight" for i in range(count)]
    seconds = {"publish": [], "sync": []}
    with tempfile.TemporaryDirectory() as url, jdelta.Publisher(url) as publisher:
        subscriber = jdelta.Subscriber(url)
        for _ in range(2 + rounds):
            words = words + (rng.random(words.shape, np.float32) < CHANGED)
            arrays = dict(zip(names, words.view(ml_dtypes.bfloat16), strict=True))
            params = jax.block_until_ready(jax.device_put(arrays))
            started = time.process_time()
            sent = publisher.publish(params).result()
            between = time.process_time()
            assert subscriber.sync().digest == sent.digest
            seconds["publish"].append(between - started)
            seconds["sync"].append(time.process_time() - between)
    return {
        side: {"first": x[0], "mean": statistics.mean(x[2:]), "most": max(x[2:])}
        for side, x in seconds.items()
    }


if __name__ == "__main__":
    found = {"30,000 tensors": small_tensors()}
    found |= {f"1T on {hosts} hosts": trillion(mixture(), 256, hosts) for hosts in (32, 256)}
    print(json.dumps(found, indent=1))
