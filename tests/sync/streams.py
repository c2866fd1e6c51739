"""Looking into a stream's folder, and making its store fail."""

import contextlib
import dataclasses

import jdelta
from jdelta.format import envelope, manifest
from jdelta.store import keys
from jdelta.store.endpoint import Endpoint


def publish(url, trees, **options):
    with jdelta.Publisher(url, **options) as publisher:
        return [publisher.publish(tree, step=step).result() for step, tree in enumerate(trees)]


def parts_read(seen):
    """Which commits' parts were read, as in "v3" and "s2"."""
    found = [keys.OBJECT.fullmatch(key) for verb, key in seen if key.endswith(".safetensors")]
    return {f"{match['kind'][0]}{int(match['version'])}" for match in found}


def at(url, version, **options):
    subscriber = jdelta.Subscriber(url, **options)
    subscriber.sync(version)
    return subscriber


def folder(root, version, kind="version"):
    (found,) = root.glob(f"*/{kind}s/{version:012d}")
    return found


def parts(root, version, kind="version"):
    return sorted(folder(root, version, kind).glob("*/*.safetensors"))


def read_manifest(path):
    return envelope.load(path.read_bytes(), manifest.StoredCommit, "", manifest.FORMAT_VERSION)


def write_manifest(path, stored, **changes):
    changed = dataclasses.replace(stored, **changes)
    path.write_bytes(envelope.dump(changed, version=manifest.FORMAT_VERSION))


def corrupt(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


@contextlib.contextmanager
def intercepted(before=None, after=None):
    """Calls `before(verb, key)` and `after(verb, key)` around every store operation.

    Yields the list of operations so far.
    """
    request, seen = Endpoint.request, []

    def spy(self, verb, key, send):
        seen.append((verb, key))
        if before:
            before(verb, key)
        result = request(self, verb, key, send)
        if after:
            after(verb, key)
        return result

    Endpoint.request = spy
    try:
        yield seen
    finally:
        Endpoint.request = request


def fail(verb, fragment=""):
    def hook(actual, key):
        if actual == verb and fragment in key:
            raise jdelta.StoreError(f"injected failure to {verb} {key}")

    return hook
