"""A model, not a measurement: the seconds to sync much larger models, from the measured rates.

- Encoding and applying scale with the number of weights, and perfectly over `CORES` at each end.
- The link is the one that NeMo-DCR's paper implies: the model's bytes over its full copy's time.
- The three stages do not overlap, and nothing else takes time.
- The changes are those of the sweep, which need not be like the paper's synthetic ones.
"""

from jdelta import threads

CORES = 64
# From arXiv 2610.08430, at 3 to 5% changed: bytes, and seconds for a full copy and for NeMo-DCR.
PUBLISHED = {"120B": (247e9, 750, "22.6 to 49.7"), "1T": (2e12, 87.5 * 60, "150")}


def project(rates, model_bytes):
    found = {}
    for name, (size, full, theirs) in PUBLISHED.items():
        found[name] = {"full copy, published": full, "NeMo-DCR, published": theirs}
        for codec in ("fast", "compact"):
            rows = [rates[share][codec] for share in ("0.03", "0.05")]
            found[name][codec] = [
                size
                / model_bytes
                * (
                    (row["encode"] + row["apply"]) * threads.CORES / CORES
                    + row["bytes"] * full / size
                )
                for row in rows
            ]
    return found
