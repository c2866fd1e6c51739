"""The size of a whole delta in each codec, beside NeMo-DCR's encoding of the same changes.

NeMo-DCR's is re-implemented from its description: gaps less one as uint16 (uint32 if one does not
fit) and XOR masks, each under zstd level 1. It is counted without any header.

`fp8_over_bf16` compares all the bytes that a Publisher stores for its deltas, with and without fp8.

    python -m benchmarks.sizes runs/grpo/stream     # A stream, such as `jdelta train` writes.
    python -m benchmarks.sizes trace.npz            # Masks "STEP/NAME" that follow on from SmolLM2.
"""

import itertools
import json
import sys
import tempfile

import numpy as np
import zstandard

import jdelta
from benchmarks import traces


def nemo_dcr_bytes(old, new):
    gaps, masks = [], []
    for name, x in old.items():
        xor = (x.view(np.uint16) ^ new[name].view(np.uint16)).reshape(-1)
        positions = np.flatnonzero(xor)
        gap = np.diff(positions, prepend=-1) - 1
        gaps.append(gap.astype(np.uint16 if gap.max(initial=0) < 2**16 else np.uint32).tobytes())
        masks.append(xor[positions].tobytes())
    return sum(len(zstandard.compress(b"".join(column), 1)) for column in (gaps, masks))


def compare(trees):
    """Bits for each changed weight, and the ratios to NeMo-DCR's."""
    rows = []
    for old, new in itertools.pairwise(trees):
        deltas = [jdelta.diff(old, new, codec=codec) for codec in ("fast", "compact")]
        sizes = [nemo_dcr_bytes(old, new), *(len(delta.to_bytes()) for delta in deltas)]
        rows.append([deltas[0].changed, sum(x.size for x in new.values()), *sizes])
    changed, elements, *sizes = np.sum(rows, axis=0)
    bits = dict(zip(("NeMo-DCR", "fast", "compact"), 8 * np.array(sizes) / changed, strict=True))
    ratios = {codec: bits[codec] / bits["NeMo-DCR"] for codec in ("fast", "compact")}
    return {"changed": changed / elements, "bits": bits, "ratios": ratios}


def fp8_over_bf16(trees):
    """The ratio of the two streams' deltas, and the share of each one's elements that changed."""
    nbytes, changed = {}, {}
    for name, quantize in {"bf16": None, "fp8": "fp8"}.items():
        with (
            tempfile.TemporaryDirectory() as url,
            jdelta.Publisher(url, quantize=quantize) as publisher,
        ):
            _, *deltas = [publisher.publish(tree).result() for tree in trees]
        nbytes[name] = sum(delta.bytes for delta in deltas)
        changed[name] = np.mean([delta.changed / delta.elements for delta in deltas])
    return {"ratio": nbytes["fp8"] / nbytes["bf16"], "bytes": nbytes, "changed": changed}


if __name__ == "__main__":
    for source in sys.argv[1:]:
        trees = list(
            traces.from_masks(source) if source.endswith(".npz") else traces.from_stream(source, 6)
        )
        print(
            json.dumps(
                {"source": source} | compare(trees) | {"fp8_over_bf16": fp8_over_bf16(trees)}
            )
        )
