"""The device's sums against the format's definition, and its kernels compiled for real GPUs."""

import os
import subprocess
import sys

import numpy as np
import pytest

from jdelta.format.affine import Axis, Piece
from jdelta.format.digest import Segment
from jdelta.torch import eager, kernels, live

PIECES = [
    Piece(5, 0, ()),
    Piece(2**32 - 3000, 8, (Axis(3000, 1, 1),)),
    Piece(2**31 - 7, 16, (Axis(19, 2**20 + 1, 304), Axis(288, 1, 1))),
    Piece(3, 1, (Axis(3, 2**30, 1000), Axis(9, 1, 70), Axis(33, 9, 1))),
    Piece(
        7,
        0,
        (
            Axis(2, 32, 2048),
            Axis(2, 2048, 1024),
            Axis(4, 64, 256),
            Axis(8, 256, 32),
            Axis(32, 1, 1),
        ),
    ),
    Piece(0, 3, (Axis(50, 1, 2),)),
    Piece(0, 0, (Axis(700, 0, 1),)),
]


def defined_sum(words, key, piece):
    """As docs/format.md has it, in Python's integers."""
    lanes = [0, 0]
    for index in np.ndindex(piece.extents):
        p = piece.src + sum(i * axis.src for i, axis in zip(index, piece.axes, strict=True))
        at = piece.dst + sum(i * axis.dst for i, axis in zip(index, piece.axes, strict=True))
        a = (int(words[at]) ^ (p * 0x9E3779B1 + key[0])) * 0x7FEB352D % 2**32
        a ^= a >> 16
        b = (a ^ (p + key[1])) * 0x846CA68B % 2**32
        b ^= b >> 15
        lanes = [(lanes[0] + b) % 2**32, (lanes[1] + a * b) % 2**32]
    return lanes


@pytest.mark.parametrize("programs", [eager, kernels])
@pytest.mark.parametrize("word", [np.uint8, np.uint16, np.uint32])
def test_sums_are_the_formats(programs, word, monkeypatch):
    monkeypatch.setattr(programs, "TILE_WORDS", 4096)
    words = np.random.default_rng(0).integers(0, np.iinfo(word).max, 6000, word)
    key = 0xFEDCBA98, 0x89ABCDEF
    flat = live.from_numpy(words).clone()
    found = programs.plan_sums([(flat, Segment(key, piece)) for piece in PIECES])()
    assert live.to_numpy(found).tolist() == [defined_sum(words, key, x) for x in PIECES]


def test_the_kernels_compile_for_gpus_and_load_whole_vectors(tmp_path):
    """In a process of its own, since Triton either interprets or compiles."""
    script = """
import types, torch, triton
from triton.backends.compiler import GPUTarget
from jdelta.torch import kernels

def compiled(kernel, arch, *args):
    # As a launch would compile it, on a driver that says only which GPU it has.
    triton.runtime.driver.set_active(types.SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    ))
    return kernel.warmup(*args, grid=(1,)).asm

table, ints = torch.zeros(16, dtype=torch.int64), torch.zeros(16, dtype=torch.int32)
for arch, dtype in [(90, torch.int16), (80, torch.int32), (100, torch.uint8)]:
    word = kernels.WORDS[dtype.itemsize]
    assert compiled(kernels.xor_points, arch, table, ints, ints.to(dtype), word)["cubin"]
    for row_axes, width in [(1, 256), (4, 128)]:  # A matrix, and shuffled rows.
        sums = compiled(kernels.sum_tiles, arch, table, ints, word, True, row_axes, width)
        assert sums["cubin"] and "ld.global.v4.b32" in sums["ptx"], arch
sums = compiled(kernels.sum_tiles, 90, table, ints, kernels.WORDS[2], False, 1, 16)
assert sums["cubin"] and "ld.global.v" not in sums["ptx"]
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
