"""Feeds mutated deltas and streams to the readers, with Numba's bounds checks on.

Checksums are recomputed, so the decoders really see the damage. Each input must raise a
`JdeltaError` and leave the old weights, or give exactly the new ones.

    python -m benchmarks.fuzz --count 100000
"""

import argparse
import base64
import collections
import faulthandler
import json
import logging
import os
import pathlib
import random
import tempfile
import time

os.environ["NUMBA_BOUNDSCHECK"] = "1"
# Numba's cache does not tell code with bounds checks from code without.
os.environ["NUMBA_CACHE_DIR"] = str(
    pathlib.Path(tempfile.gettempdir(), f"jdelta-fuzz-{os.getuid()}")
)

import ml_dtypes
import msgspec
import numpy as np
import tensorstore as ts
import xxhash
import zstandard

import jdelta
from jdelta.format import envelope, grid, index, parts
from jdelta.format.codecs import Codec
from jdelta.format.listing import ListedPayload
from jdelta.format.manifest import FORMAT_VERSION

VALUES = [0, 1, 2, 3, 4, -1, 255, 2**22 + 1, 2**31, 2**32, 2**62, 2**64, 0.5, None, True]
VALUES += ["", "../x", "float64", "int4", "object", "key<fry>", [], [0], {}, "0" * 16]


def weights(rng):
    """Two versions whose delta uses every codec and word size."""
    old = {
        "a": rng.integers(0, 2**16, (16, 24), np.uint16).view(ml_dtypes.bfloat16),
        "b": rng.integers(0, 2**32, 90, np.uint32).view(np.float32),
        "c": rng.integers(0, 2**8, (3, 40), np.uint8),
        "d": rng.integers(0, 2**62, 30),
        "e": rng.integers(0, 2**8, 60, np.uint8),
    }
    new = {name: x.copy() for name, x in old.items()}
    for name in "abc":
        data = new[name].reshape(-1).view(np.uint8)
        data[rng.integers(data.size, size=12)] += rng.integers(1, 9, 12, np.uint8)
    return old, new | {"d": old["d"] ^ 1 ^ 1 << 40, "e": old["e"] * 0}


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = rng.randrange(len(data) or 1), rng.choice([1, 1, 4, 32])
        flipped = bytes(x ^ 1 << rng.randrange(8) for x in data[at : at + 1])
        replacement = rng.choice(
            [flipped, flipped, b"", bytes(size), b"\xff" * size, rng.randbytes(size)]
        )
        data[at : at + rng.choice([1, len(replacement), size])] = replacement
    return bytes(data)


def mutate_json(rng, node):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node, dict) and rng.random() < 0.7:
        key = "entries" if "entries" in node else key
    value = node[key]
    if value and isinstance(value, dict | list) and rng.random() < 0.9:
        mutate_json(rng, value)
    elif isinstance(value, int) and rng.random() < 0.6:
        node[key] = value + rng.choice([-8, -2, -1, 1, 2, 8])
    elif rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)


def opened(sealed):
    return json.loads(zstandard.decompress(envelope.unseal(sealed, "", FORMAT_VERSION)))


def mutate_payload(rng, data, payloads):
    """One of `payloads` gets other bytes, which are added to the part's `data`."""
    place = rng.choice([i for i, payload in enumerate(payloads) if payload])
    source = rng.choice(list(filter(None, payloads))) if rng.random() < 0.1 else payloads[place]
    new = mutate_bytes(rng, data[source.offset :][: source.size])
    codec = rng.choice(list(Codec)) if rng.random() < 0.1 else source.codec
    payload = parts.Payload(codec, 0, 0, len(data), len(new), xxhash.xxh3_64_intdigest(new))
    return data + new, place, payload


def mutate_record(rng, record, version):
    kind = rng.random()
    if kind < 0.8:
        mutate_json(rng, record)
    text = json.dumps(record).encode()
    body = zstandard.compress(mutate_bytes(rng, text) if 0.8 <= kind < 0.9 else text)
    return envelope.seal(mutate_bytes(rng, body) if kind >= 0.9 else body, version)


def mutate_delta(rng, delta):
    """A damaged file, in which every checksum is right."""
    data, sealed = map(bytes, parts.split(delta, ""))
    listing = opened(sealed)
    if rng.random() >= 0.6:
        return parts.join([data], mutate_record(rng, listing, 1))
    items = [item for entry in listing["entries"] for item in entry["payloads"] if item]
    payloads = [msgspec.convert(item, ListedPayload).payload for item in items]
    data, place, payload = mutate_payload(rng, data, payloads)
    items[place][:] = msgspec.to_builtins(ListedPayload.of(payload, items[place][1]))
    return parts.join([data], envelope.dump(listing))


def mutate_version(rng, part, sealed, catalog):
    """The same for a version's part, manifest and catalog."""
    data, manifest, kind = bytes(parts.split(part, "")[0]), opened(sealed), rng.random()
    if kind >= 0.85:
        catalog = mutate_record(rng, opened(catalog), 1)
        manifest["catalog"] = xxhash.xxh3_128_hexdigest(catalog)
    elif kind >= 0.7:
        return part, mutate_record(rng, manifest, FORMAT_VERSION), catalog
    else:
        rows = index.as_rows(base64.b64decode(manifest["index"]))
        sums, payloads = index.unpack(rows, np.zeros(len(rows), int), "")
        data, place, payload = mutate_payload(rng, data, payloads)
        if kind >= 0.55:
            field = {rng.choice(["part", "offset", "size"]): rng.choice([0, 1, 255, 2**25 - 1])}
            payload = rng.choice([None, msgspec.structs.replace(payloads[place], **field)])
        payloads[place] = payload
        manifest["index"] = index.pack(index.Records(sums, payloads))
    return parts.join([data]), envelope.dump(manifest, version=FORMAT_VERSION), catalog


def check(got, want):
    if {n: x.tobytes() for n, x in got.items()} != {n: x.tobytes() for n, x in want.items()}:
        raise AssertionError("wrong weights")


def delta_target(old, new, codec):
    data = jdelta.diff(old, new, codec=codec).to_bytes()

    def attempt(rng):
        mutated = mutate_delta(rng, data)
        arrays = {name: x.copy() for name, x in old.items()}
        try:
            check(jdelta.apply(arrays, jdelta.Delta.from_bytes(mutated), donate=True), new)
        except jdelta.JdeltaError:
            check(arrays, old)
            raise

    return attempt


def stream_target(old, new, codec):
    store = ts.KvStore.open("memory://").result()
    with jdelta.Publisher(store, codec=codec) as publisher:
        for tree in (old, new):
            publisher.publish(tree)
    keys = [key for key in store.list().result() if b"000000000001/" in key]
    keys.sort(key=lambda key: key.endswith(b"manifest"))
    (catalog_key,) = [key for key in store.list().result() if b"/files/" in key]
    files = catalog_key[:-32]
    originals = [store[key] for key in (*keys, catalog_key)]
    subscriber = jdelta.Subscriber(store, like=old)

    def attempt(rng):
        if subscriber.version != 0:
            subscriber.sync(0)
        store[keys[0]], store[keys[1]], catalog = mutate_version(rng, *originals)
        store[files + xxhash.xxh3_128_hexdigest(catalog).encode()] = catalog
        try:
            subscriber.sync(1)
        finally:
            check(subscriber.params, [old, new][subscriber.version])

    return attempt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.getLogger("jdelta").setLevel(logging.ERROR)
    grid.TARGET_CHUNK_WORDS = 256
    pair = weights(np.random.default_rng(args.seed))
    makers = {"delta": delta_target, "stream": stream_target}
    targets = {name: [make(*pair, "fast"), make(*pair, "compact")] for name, make in makers.items()}
    outcomes, started = collections.Counter(), time.monotonic()
    for case in range(args.count):
        faulthandler.dump_traceback_later(120, exit=True)  # A hang is a failure too.
        name = "stream" if case % 4 == 0 else "delta"
        try:
            targets[name][case // 4 % 2](random.Random(f"{args.seed} {case}"))
            outcomes[f"{name}: right weights"] += 1
        except jdelta.JdeltaError as error:
            outcomes[f"{name}: {type(error).__name__}"] += 1
        except Exception as error:
            error.add_note(f"in case {case} of seed {args.seed}")
            raise
    print(
        json.dumps({"seconds": round(time.monotonic() - started), **dict(sorted(outcomes.items()))})
    )


if __name__ == "__main__":
    main()
