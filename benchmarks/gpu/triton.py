"""The Triton kernels and `jdelta.torch.Subscriber`, where PyTorch is installed.

PyTorch has the GPU to itself, and the publisher works on the host. At toy size with no GPU, the
kernels run in Triton's interpreter.
"""

import contextlib
import functools
import importlib.util
import os
import tempfile
from unittest import mock

from benchmarks.gpu import checks

if not all(map(importlib.util.find_spec, ("torch", "triton"))):
    raise checks.Skipped("it needs PyTorch and Triton")

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.

# ruff: noqa: E402
import numpy as np

import jdelta
from benchmarks import job as jobs
from benchmarks import probes
from benchmarks.gpu import conformance as jax_conformance
from benchmarks.gpu import sync
from jdelta.backends.base import Points
from jdelta.backends.host import sums as host_sums
from jdelta.format.affine import Axis, Piece
from jdelta.format.digest import Segment
from jdelta.torch import batches, buffers, kernels, live

KEY = (0xFEDCBA98, 0x89ABCDEF)


def conformance(toy):
    """Each kernel against the host for every word size, and then whole syncs."""
    cases = {
        f"{name} kernel, {np.dtype(word)}": functools.partial(check, word, 12 if toy else 2000)
        for name, check in {"sum": _check_sums, "patch": _check_patch}.items()
        for word in (np.uint8, np.uint16, np.uint32)
    }
    with _using_kernels(toy):
        yield from checks.each(cases | jax_conformance.cases(_check_sync, toy))


def bandwidth(toy):
    """Both kernels beside a copy, on 4 GiB in tensors of the size of a 7B's."""
    count, size, rounds = (2, 4096, 1) if toy else (64, 1 << 25, 20)

    def seconds(launch):
        def run():
            for _ in range(rounds):
                launch()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()

        return probes.median_seconds(run) / rounds

    with _using_kernels(toy):
        words = torch.randint(-(2**15), 2**15, (count, size), dtype=torch.int16, device=DEVICE)
        copy = 2 * words.nbytes / seconds(functools.partial(torch.empty_like(words).copy_, words))
        yield "copy, GB/s", copy / 1e9

        whole = Segment(KEY, Piece(0, 0, (Axis(size, 1, 1),)))
        summed = words.nbytes / seconds(kernels.plan_sums([(row, whole) for row in words]))
        yield "sum, GB/s", summed / 1e9
        yield "sum, % of copy", 100 * summed / copy

        points = _random_points(np.uint16, size)
        staged = _stage(points, list(words))
        patching = seconds(lambda: [kernels.patch(batch) for batch in staged])
        yield "patch of 1%, billion changes a second", count * points.places.size / patching / 1e9
        yield "patch of 1%, % of a copy's time", 100 * patching / (2 * words.nbytes / copy)


def pause(toy):
    """The steps of the `sync` part, into a PyTorch model that starts with the first version."""
    with _using_kernels(toy), tempfile.TemporaryDirectory() as url:
        params = jobs.Job(jobs.narrowed(jobs.TOY, 8) if toy else jobs.QWEN_7B).random_tensors()
        model = {name: _to_torch(x) for name, x in params.items()}
        with jdelta.Publisher(url) as publisher, jdelta.torch.Subscriber(url, model) as subscriber:
            for label, value in sync.measure(publisher, subscriber, params, toy):
                if label.startswith(("first sync", "steps", "prefetch", "sampler", "changed")):
                    yield label, value  # The others are those of a publisher on the CPU.


def _using_kernels(toy):
    """A context in which subscribers use the kernels, as they do by themselves on a GPU."""
    if DEVICE.type == "cuda":
        assert buffers.programs_for(DEVICE) is kernels, "jdelta does not choose Triton here"
        return contextlib.nullcontext()
    if not toy:
        raise checks.Skipped(f"PyTorch {torch.__version__} sees no GPU")
    return mock.patch.object(buffers, "programs_for", return_value=kernels)


def _check_sums(word, rows):
    words = _random_words(word, rows * 1024)
    pieces = {
        "a contiguous run": Piece(2**31 - 7, 0, (Axis(words.size, 1, 1),)),
        "a transposed matrix": Piece(5, 0, (Axis(rows, 1, 1024), Axis(512, rows, 1))),
        "shuffled rows": Piece(
            0,
            0,
            (
                Axis(8, 128, rows * 128),
                Axis(4, 1024, rows * 32),
                Axis(rows // 4, 4096, 128),
                Axis(128, 1, 1),
            ),
        ),
        "unaligned rows": Piece(0, 3, (Axis(rows, 333, 1001), Axis(333, 1, 1))),
    }
    flat = _to_device(words)
    totals = kernels.plan_sums([(flat, Segment(KEY, piece)) for piece in pieces.values()])()
    for (name, piece), total in zip(pieces.items(), live.to_numpy(totals.cpu()), strict=True):
        expected = host_sums.of_segment(words, Segment(KEY, piece))
        assert np.array_equal(total, expected), f"the sum of {name} is wrong"


def _check_patch(word, rows):
    words = _random_words(word, rows * 1024)
    points = _random_points(word, words.size)
    flat = _to_device(words)
    for batch in _stage(points, [flat]):
        kernels.patch(batch)
    words[points.places] ^= points.masks
    assert np.array_equal(live.to_numpy(flat.cpu()), words), "the patched words are wrong"


def _check_sync(versions):
    """Follows the versions in a matrix, and in another whose memory is transposed."""
    blank = _to_torch(np.zeros_like(versions[0]))
    model = {"w": blank, "transposed": blank.new_empty(blank.shape[::-1]).T}
    with (
        tempfile.TemporaryDirectory() as url,
        jdelta.Publisher(url) as publisher,
        jdelta.torch.Subscriber(url, model) as subscriber,
    ):
        for version, matrix in enumerate(versions):
            sent = publisher.publish(dict.fromkeys(model, matrix)).result()
            checks.synced(sent, subscriber.sync())
            expected = matrix.view(f"u{matrix.itemsize}")
            for name, tensor in model.items():
                held = live.to_numpy(tensor.view(live.from_numpy(expected).dtype).cpu())
                assert np.array_equal(held, expected), f"{name!r} is wrong in version {version}"


def _random_words(word, size):
    return np.random.default_rng(0).integers(0, 2**32, size).astype(word)


def _random_points(word, size):
    places = np.flatnonzero(np.random.default_rng(1).random(size) < jobs.CHANGED)
    return Points(places, _random_words(word, places.size))


def _stage(points, tensors):
    """Batches on the device that make the same changes in each of some flat tensors."""
    slots = dict(enumerate(tensors))
    return [batch.to(DEVICE) for batch in batches.pack(dict.fromkeys(slots, (points,)), slots)]


def _to_device(words):
    return live.from_numpy(words).to(DEVICE, copy=True)


def _to_torch(array):
    """A copy on the device, with the same dtype and bits."""
    words = np.array(array).view(f"u{array.dtype.itemsize}")
    return _to_device(words).view(getattr(torch, array.dtype.name))
