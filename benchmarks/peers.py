"""Other systems' encodings, re-implemented from their descriptions on the libraries that they use.

These are not the systems themselves. Each has `encode(old, new)`, which gives bytes, and
`apply(weights, data)`, which patches in place. Trees are dicts of bf16 NumPy arrays, which PyTorch
views without a copy. All get a pool of as many threads as jdelta has, a tensor to a task, which is
faster here than PyTorch's own threads.
"""

import concurrent.futures
import itertools
import struct

import numpy as np
import safetensors.torch
import torch
import xxhash
import zstandard

from jdelta.threads import CORES

torch.set_num_threads(1)
POOL = concurrent.futures.ThreadPoolExecutor(CORES)


def each(fn, tree):
    return list(POOL.map(fn, tree))


def words(x):
    return torch.from_numpy(x.view(np.int16))


def floats(x):
    return words(x).view(torch.bfloat16)


def join(blobs):
    blobs = list(blobs)
    return b"".join([struct.pack(f"<{len(blobs) + 1}Q", len(blobs), *map(len, blobs)), *blobs])


def split(data):
    (count,) = struct.unpack_from("<Q", data)
    ends = np.cumsum([8 * (count + 1), *struct.unpack_from(f"<{count}Q", data, 8)]).tolist()
    return [memoryview(data)[a:b] for a, b in itertools.pairwise(ends)]


def narrowest(x):
    """Unsigned, in 16 bits if that is enough, after a byte that says which."""
    x = x.numpy()
    kind = np.dtype("<u2" if x.max(initial=0) < 2**16 else "<u4")
    return bytes([kind.itemsize]) + x.astype(kind).tobytes()


def widened(data):
    return torch.from_numpy(np.frombuffer(data, f"<u{data[0]}", offset=1).astype(np.int64))


def gaps_of(positions):
    return torch.diff(positions, prepend=torch.tensor([-1])) - 1


def compress(data):
    return zstandard.compress(data, 1)


class NemoDcr:
    """Gaps less one and XOR masks, each under zstd 1. Its check is off by default."""

    verifies = False

    def encode(self, old, new):
        def one(name):
            before, after = words(old[name]).view(-1), words(new[name]).view(-1)
            positions = (before != after).nonzero().view(-1)
            masks = before[positions] ^ after[positions]
            return join(map(compress, [narrowest(gaps_of(positions)), masks.numpy().tobytes()]))

        return join(each(one, new))

    def apply(self, weights, data):
        def one(item):
            gaps, masks = map(zstandard.decompress, split(item[1]))
            positions, flat = (widened(gaps) + 1).cumsum(0) - 1, words(item[0]).view(-1)
            flat[positions] ^= torch.from_numpy(np.frombuffer(masks, np.int16).copy())

        each(one, zip(weights.values(), split(data), strict=True))


class Trl:
    """A comparison of floats; int32 positions and new values in safetensors."""

    verifies = False

    def encode(self, old, new):
        def one(name):
            after = floats(new[name]).view(-1)
            positions = (floats(old[name]).view(-1) != after).nonzero().view(-1)
            return {f"{name}.indices": positions.int(), f"{name}.values": after[positions]}

        return safetensors.torch.save({k: x for found in each(one, new) for k, x in found.items()})

    def apply(self, weights, data):
        tensors = safetensors.torch.load(data)

        def one(name):
            floats(weights[name]).view(-1)[tensors[f"{name}.indices"]] = tensors[f"{name}.values"]

        each(one, weights)


class Slime:
    """A dense XOR under zstd 1, and an xxh3, for each tensor. Here it patches memory, not disk."""

    verifies = True

    def encode(self, old, new):
        def one(name):
            before, after = (side[name].reshape(-1).view(np.uint8) for side in (old, new))
            return xxhash.xxh3_64_digest(after) + compress(before ^ after)

        return join(each(one, new))

    def apply(self, weights, data):
        def one(item):
            flat, blob = item[0].reshape(-1).view(np.uint8), item[1]
            flat ^= np.frombuffer(zstandard.decompress(blob[8:]), np.uint8)
            if xxhash.xxh3_64_digest(flat) != blob[:8]:
                raise ValueError("wrong checksum")

        each(one, zip(weights.values(), split(data), strict=True))


class Pulse:
    """A comparison of floats; row and column gaps and new values under zstd 1; one xxh3 of all."""

    verifies = True

    def encode(self, old, new):
        def one(name):
            before, after = (self.matrix(side[name]) for side in (old, new))
            rows, columns = (before != after).nonzero(as_tuple=True)
            row_gaps = torch.diff(rows, prepend=torch.tensor([0]))
            steps = torch.diff(columns, prepend=torch.tensor([0]))
            fields = narrowest(row_gaps), narrowest(torch.where(row_gaps > 0, columns, steps))
            return join(
                map(compress, [*fields, after[rows, columns].view(torch.int16).numpy().tobytes()])
            )

        checksum = POOL.submit(self.checksum, new)
        return join([*each(one, new), checksum.result()])

    def apply(self, weights, data):
        def one(item):
            row_gaps, steps, values = map(zstandard.decompress, split(item[1]))
            row_gaps, steps = widened(row_gaps), widened(steps)
            totals = steps.cumsum(0)
            columns = totals - torch.where(row_gaps > 0, totals - steps, 0).cummax(0).values
            new = torch.from_numpy(np.frombuffer(values, np.int16).copy()).view(torch.bfloat16)
            self.matrix(item[0])[row_gaps.cumsum(0), columns] = new

        *blobs, checksum = split(data)
        each(one, zip(weights.values(), blobs, strict=True))
        if self.checksum(weights) != checksum:
            raise ValueError("wrong checksum")

    @staticmethod
    def matrix(x):
        return floats(x).view(-1, x.shape[-1])

    @staticmethod
    def checksum(tree):
        state = xxhash.xxh3_64()
        for x in tree.values():
            state.update(x.reshape(-1).view(np.uint8))
        return state.digest()


class FullCopy:
    """Everything, in safetensors."""

    verifies = False

    def encode(self, old, new):
        return safetensors.torch.save({name: floats(x) for name, x in new.items()})

    def apply(self, weights, data):
        tensors = safetensors.torch.load(data)
        each(lambda name: floats(weights[name]).copy_(tensors[name]), weights)


PEERS = {
    "NeMo-DCR": NemoDcr(),
    "TRL": Trl(),
    "slime": Slime(),
    "PULSE": Pulse(),
    "safetensors": FullCopy(),
}
