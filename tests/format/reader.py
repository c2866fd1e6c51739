"""A reader in plain NumPy, written from docs/format.md alone. It imports nothing from jdelta."""

import base64
import binascii
import collections
import itertools
import json
import struct

import ml_dtypes
import numpy as np
import safetensors.numpy
import xxhash
import zstandard


def open_envelope(data):
    magic, version, length, checksum = struct.unpack_from("<4sIQQ", data)
    body = data[24:]
    assert (magic, length) == (b"JDLT", len(body))
    assert version in (1, 2)
    assert checksum == xxhash.xxh3_64_intdigest(body)
    return body


def read_manifest(data):
    return json.loads(zstandard.decompress(open_envelope(data)))


def to_words(x):
    x = np.array(x, order="C")
    extra = (x.itemsize // 4,) if x.itemsize > 4 else ()
    return x.reshape(-1).view(f"<u{min(x.itemsize, 4)}").reshape(x.shape + extra)


def terms(name, words, positions=None):
    """Each word's two lanes."""
    positions = np.arange(words.size) if positions is None else positions
    highs, inverse = np.unique(positions >> 32, return_inverse=True)
    keys = [xxhash.xxh3_64_intdigest(name.encode(), seed=int(high)) for high in highs]
    key = np.array(keys, np.uint64)[inverse]
    p, k0, k1 = positions.astype(np.uint32), key.astype(np.uint32), (key >> 32).astype(np.uint32)
    a = (words.reshape(-1).astype(np.uint32) ^ (p * 0x9E3779B1 + k0)) * 0x7FEB352D
    a ^= a >> 16
    b = (a ^ (p + k1)) * 0x846CA68B
    b ^= b >> 15
    return np.stack([b, a * b], axis=1)


def tensor_sum(name, words, positions=None):
    return terms(name, words, positions).sum(0, dtype="<u4").tobytes()


def digest(tree):
    data = b""
    for name, x in sorted(tree.items()):
        for field in (name.encode(), x.dtype.name.encode(), np.array(x.shape, "<u8").tobytes()):
            data += struct.pack("<Q", len(field)) + field
        data += tensor_sum(name, to_words(x))
    return xxhash.xxh3_128_hexdigest(data)


class Bits:
    def __init__(self, data):
        self.stream = iter(np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").tolist())

    def number(self, width):
        return sum(next(self.stream) << i for i in range(width))

    def unary(self):
        return sum(1 for _ in itertools.takewhile(lambda bit: not bit, self.stream))

    def rice(self, count):
        k = self.number(5)
        return [self.unary() << k | low for low in [self.number(k) for _ in range(count)]]

    def count(self):
        width = self.unary()
        return 2**width + self.number(width) - 1

    def subset(self, size):
        others, count, flags = self.number(1), self.count(), np.zeros(size, bool)
        if count:
            flags[np.cumsum(np.add(self.rice(count), 1)) - 1] = True
        return ~flags if others else flags


def decode_compact(data, old, dtype):
    """Returns the new words."""
    bits, words, sign = Bits(data), old.astype(np.int64), 1 << 8 * old.itemsize - 1
    low, total = bits.number(8), bits.count()
    classes = np.clip((words % sign >> ml_dtypes.finfo(dtype).nmant) - low, 0, 15)
    members = [np.flatnonzero(classes == c) for c in range(16)]
    changes = [places[bits.subset(places.size)] for places in members]
    assert sum(map(len, changes)) == total
    for places in filter(len, changes):
        down = np.array([bits.number(1) for _ in places], bool)
        flipped, far = bits.subset(places.size), bits.subset(places.size)
        steps = np.where(flipped, 0, 1)
        if far.any():
            steps[far] += np.add(bits.rice(far.sum()), 1)
        words[places] = words[places] + np.where(down, -steps, steps) ^ np.where(flipped, sign, 0)
    return words.astype(old.dtype)


def decode_fast(data):
    bits = Bits(data)
    n, t = bits.number(23), bits.number(23)
    gaps, runs, skips, lengths = map(bits.rice, (n, n, t, t))
    masks = [2 ** (run + 1) - 1 for run in runs]
    for index, length in zip(np.cumsum(np.add(skips, 1), dtype=int) - 1, lengths, strict=True):
        masks[index] = masks[index] << (length + 1) | bits.number(length)
    return np.cumsum(np.add(gaps, 1), dtype=int) - 1, masks


def decode_planes(data, word):
    planes = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(word.itemsize, -1)
    return planes.T.copy().view(word).reshape(-1)


def apply_manifest(tree, manifest, part_data):
    """`part_data(host, part)` gives the bytes of a part's `chunks` tensor."""
    new = {}
    for entry in manifest["entries"]:
        name, words = entry["name"], to_words(tree[entry["name"]])
        edges = [[0, *cuts, size] for cuts, size in zip(entry["cuts"], words.shape, strict=True)]
        axes = [[slice(a, b) for a, b in itertools.pairwise(edge) if a < b] for edge in edges]
        positions = np.arange(words.size).reshape(words.shape)
        sums = b""
        for box, payload in zip(itertools.product(*axes), entry["payloads"], strict=True):
            chunk = words[box].flatten()
            if payload:
                codec, _, host, part, offset, size, checksum = payload
                data = part_data(host, part)[offset : offset + size]
                assert xxhash.xxh3_64_hexdigest(data).endswith(checksum)
                if codec == 1:
                    where, masks = decode_fast(data)
                    chunk[where] ^= np.array(masks, words.dtype)
                elif codec == 4:
                    chunk = decode_compact(data, chunk, entry["dtype"])
                else:
                    chunk = decode_planes(data, words.dtype) ^ (chunk if codec == 2 else 0)
                words[box] = chunk.reshape(words[box].shape)
            sums += tensor_sum(name, chunk, positions[box].reshape(-1))
        assert sums.hex() == entry["sums"]
        new[name] = words.reshape(-1).view(entry["dtype"]).reshape(entry["shape"])
    return new


def as_listing(manifest, catalog, part_data):
    """A manifest of format 2, with the `entries` that format 1 would have."""
    entries, numbers, places = [], itertools.count(), collections.defaultdict(itertools.count)
    for row, (name, dtype, shape, grid) in enumerate(catalog["items"]):
        cuts, hosts = catalog["grids"][grid]
        sums, payloads = b"", []
        for host in hosts:
            if manifest["index"] is None:
                page, place = divmod(next(places[host]), 2**18)
                record = part_data(host, page)[24 * place :][:24]
            else:
                record = base64.b64decode(manifest["index"])[24 * next(numbers) :][:24]
            assert binascii.crc_hqx(record[:22], 0xFFFF) == int.from_bytes(record[22:], "little")
            codec, size, offset, part, checksum = map(Bits(record[8:]).number, (3, 26, 26, 25, 32))
            sums += record[:8]
            payloads.append(codec and [codec, None, host, part, offset, size, f"{checksum:08x}"])
        total = np.frombuffer(sums, "<u4").reshape(-1, 2).sum(0, dtype="<u4")
        assert total.tobytes() == base64.b64decode(manifest["sums"])[8 * row :][:8]
        assert manifest["sizes"][row] == sum(payload[5] for payload in payloads if payload)
        fields = {"name": name, "dtype": dtype, "shape": shape, "cuts": cuts}
        entries.append(fields | {"sums": sums.hex(), "payloads": payloads})
    return manifest | {"entries": entries}


def apply_delta(tree, data):
    file = safetensors.numpy.load(data)
    manifest = read_manifest(file["manifest"].tobytes())
    for entry in manifest["entries"]:
        assert tensor_sum(entry["name"], to_words(tree[entry["name"]])).hex() == entry["base"]
    return apply_manifest(tree, manifest, lambda host, part: file["chunks"].tobytes())


def read_stream(folder, kind, first):
    """Yields every version from the one of this kind and number, which must have no parent."""
    stream, _, _ = struct.unpack("<16sqq", open_envelope((folder / "head").read_bytes()))
    tree = None
    for version in itertools.count(first):
        place = folder / stream.hex() / f"{kind}s" / f"{version:012d}"
        if not (place / "manifest").exists():
            return
        manifest = read_manifest((place / "manifest").read_bytes())

        def part_data(host, part, place=place / manifest["id"]):
            return safetensors.numpy.load_file(place / f"{host}-{part}.safetensors")[
                "chunks"
            ].tobytes()

        if "catalog" in manifest:
            catalog = (folder / stream.hex() / "files" / manifest["catalog"]).read_bytes()
            manifest = as_listing(manifest, read_manifest(catalog), part_data)
        tree = tree or {e["name"]: np.zeros(e["shape"], e["dtype"]) for e in manifest["entries"]}
        tree, kind = apply_manifest(tree, manifest, part_data), "version"
        yield tree
