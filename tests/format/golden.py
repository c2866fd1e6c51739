"""The weights in the golden files. `python -m tests.format.golden` writes a new format's files."""

import pathlib

import jax.numpy as jnp
import numpy as np

import jdelta
from jdelta.format import grid, index, manifest

FOLDER = pathlib.Path(__file__).parent / "golden"
DELTAS = sorted(path.parent for path in FOLDER.glob("*/delta.safetensors"))


def weights(version):
    """Arithmetic, not a random generator, so that no library's release can change them."""
    noise = np.arange(600, dtype=np.uint32) ** 3 * 2654435761 >> 7
    moved = np.where(noise % 11 == 0, version * (noise % 3 + 1), 0).astype(np.uint32)
    return {
        "sparse": (noise + moved).astype(np.uint16).view(jnp.bfloat16).reshape(20, 30),
        "xor": (noise[:200] ^ version).view(np.float32),
        "values": noise[:100].astype(np.uint8) * (version != 1),
        "wide": np.array([2**40 + version, 7, 7, 7, 7, 7, 7, 7]),
        "same": np.array(True),
        "empty": np.zeros((0, 2), np.float16),
    }


if __name__ == "__main__":
    grid.TARGET_CHUNK_WORDS = 256
    folder = FOLDER / f"v{manifest.FORMAT_VERSION}"
    folder.mkdir(parents=True)  # A released format's files are never written again.
    for name, most_inline in {"stream": index.INLINE_RECORDS, "stream-large": 0}.items():
        index.INLINE_RECORDS = most_inline
        with jdelta.Publisher(folder / name, snapshot_every=2) as publisher:
            for version in range(4):
                publisher.publish(weights(version), step=10 * version, metadata={"run": "golden"})
