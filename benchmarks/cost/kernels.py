"""The three Pallas kernels, and the sparse patch, as machine code for one architecture."""

import jax
import numpy as np

from benchmarks.cost import absent
from benchmarks.cost.absent import array
from jdelta.backends.base import Shard
from jdelta.backends.device import pallas, patch
from jdelta.backends.device.patch import WindowTables
from jdelta.format.tensor import Tensor
from jdelta.pallas.hashing import BLOCK, ROW
from jdelta.pallas.window import Window

SHAPE = (8192, 8192)
TILED = Window(view=SHAPE, shape=(2048, 2048), aligned=True)
# Four runs in each row, as of a fused and transposed weight, with no extent of whole tiles.
RAGGED = Window(view=(8192, 4, 2048), shape=(8190, 4, 1376), aligned=True)


def compile_all(device, dtype):
    """For each kernel its machine code, and the memory that it needs as a share of its shard's."""
    shard = Shard(Tensor("", dtype, SHAPE), device)
    live, word = array(*SHAPE, dtype=dtype), shard.tensor.word
    slab, table = array(live.size, dtype=word), array(live.size // BLOCK, 8)
    capacity = patch.capacity(live.size)

    def digest(window):
        rank = len(window.shape)
        tables = WindowTables(array(1, rank, dtype="int32"), array(1, 3 + rank))
        return patch.digest_program(pallas.COMPILED, None, (window,)), [live], [[tables]]

    xor = patch.update_program(pallas.COMPILED.xor, shard, TILED)
    programs = {
        "scan": (jax.jit(lambda *x: pallas.COMPILED.scan(*x, run=ROW)), slab, slab, table),
        "digest": digest(TILED),
        "ragged digest": digest(RAGGED),
        "xor": (xor, live, array(2, dtype="int32"), array(*TILED.shape, dtype=word)),
    }
    found = {}
    for name, program in programs.items():
        code = absent.machine_code(device, *program)
        wide_loads = sum(".128" in instruction for instruction in code.loop if "LD" in instruction)
        words = wide_loads * 16 / word.itemsize / (1 if "digest" in name else 2)
        found[name] = code._asdict() | {"loop": len(code.loop)}
        if words:  # Otherwise the compiler has unrolled the loop away.
            # Multiply-adds have a pipe of their own, and all the rest is taken to share one.
            products = sum(instruction.startswith("IMAD") for instruction in code.loop)
            found[name]["instructions_per_word"] = len(code.loop) / words
            found[name]["busiest_pipe_per_word"] = max(products, len(code.loop) - products) / words
    points = array(1, capacity, dtype="int32"), array(1, capacity, dtype=word)
    programs["patch"] = (patch.patch_program(shard), [live], *points)
    for name, program in programs.items():
        needed = absent.memory(absent.build(device, *program))
        found.setdefault(name, {})["memory_share"] = needed / (live.size * np.dtype(word).itemsize)
    return found
