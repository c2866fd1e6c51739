"""The size of a whole delta in each codec, beside NeMo-DCR's encoding of the same changes.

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


if __name__ == "__main__":
    for source in sys.argv[1:]:
        trees = (
            traces.from_masks(source) if source.endswith(".npz") else traces.from_stream(source, 6)
        )
        print(json.dumps({"source": source} | compare(trees)))
