"""The size of a whole `fast` delta, beside NeMo-DCR's encoding of the same changes.

NeMo-DCR's is re-implemented from its description: gaps less one as uint16 (uint32 if one does not
fit) and XOR masks, each under zstd level 1. It is counted without any header.

    python -m benchmarks.sizes runs/grpo/stream     # A stream, such as `jdelta train` writes.
    python -m benchmarks.sizes trace.npz            # Masks "STEP/NAME" that follow on from SmolLM2.
"""

import itertools
import json
import sys

import numpy as np
import zstandard

import jdelta
from jdelta.models.checkpoint import Checkpoint


def from_stream(url):
    subscriber = jdelta.Subscriber(url)
    newest = subscriber.sync(timeout=0).version
    for version in range(max(newest - 5, 0), newest + 1):
        subscriber.sync(version)
        yield {name: np.array(x) for name, x in subscriber.params.items()}


def from_masks(path):
    masks, tensors = np.load(path), Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").tensors()
    tree = {key[2:]: tensors[key[2:]] for key in masks if key.startswith("0/")}
    for step in range(len(masks) // len(tree)):
        tree = {
            n: (x.view(np.uint16) ^ masks[f"{step}/{n}"]).view(x.dtype) for n, x in tree.items()
        }
        yield tree


def nemo_dcr_bytes(old, new):
    gaps, masks = [], []
    for name, x in old.items():
        xor = (x.view(np.uint16) ^ new[name].view(np.uint16)).reshape(-1)
        positions = np.flatnonzero(xor)
        gap = np.diff(positions, prepend=-1) - 1
        gaps.append(gap.astype(np.uint16 if gap.max(initial=0) < 2**16 else np.uint32).tobytes())
        masks.append(xor[positions].tobytes())
    return sum(len(zstandard.compress(b"".join(column), 1)) for column in (gaps, masks))


if __name__ == "__main__":
    for source in sys.argv[1:]:
        trees = from_masks(source) if source.endswith(".npz") else from_stream(source)
        rows = []
        for old, new in itertools.pairwise(trees):
            delta = jdelta.diff(old, new)
            rows.append(
                (
                    delta.changed,
                    sum(x.size for x in new.values()),
                    len(delta.to_bytes()),
                    nemo_dcr_bytes(old, new),
                )
            )
        changed, size, ours, theirs = np.sum(rows, axis=0)
        bits = {"fast_bits": 8 * ours / changed, "nemo_dcr_bits": 8 * theirs / changed}
        print(
            json.dumps(
                {"source": source, "changed": changed / size, **bits, "ratio": ours / theirs}
            )
        )
