"""Compiling for GPUs that are not there, down to machine code. It needs the `kernel-check` extra.

A process can target only one architecture, and must have `JAX_PLATFORMS=cpu`: the CUDA plugin is
then loaded, and never opens a driver.
"""

import os
import pathlib
import re
import tempfile
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jdelta.backends import words

_INSTRUCTION = re.compile(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)")
_LOAD = re.compile(r"LDG?\.E")


class MachineCode(NamedTuple):
    """Of a Pallas kernel."""

    target: int
    registers: int
    spilled: int  # Bytes.
    loads: list[str]
    loop: list[str]  # The instructions of its loop, which takes a run of words for each thread.


def gpus(sm, count):
    name, cores, shared_kib = {
        80: ("A100-SXM4-80GB", 108, 163),
        90: ("H100 80GB HBM3", 132, 227),
        100: ("B200", 148, 227),
    }[sm]
    extension = "feature_extension: ACCELERATED_FEATURES" * (sm > 80)
    limits = {
        "cuda_compute_capability": f"{{ major: {sm // 10} {extension} }}",
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared_kib << 10,
        "shared_memory_per_core": shared_kib + 1 << 10,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 << 20,
        **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("core", "block")},
        **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime")},
        **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
        **{
            f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)
        },
    }
    info = " ".join(f"{key}: {value}" for key, value in limits.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {name}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {info} }}"
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def build(device, program, *args, x64=False, **static):
    """Compiles a jitted program for one device. Its arguments need only a shape and a dtype."""
    sharding = jax.sharding.make_single_device_sharding(device)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    with words.local(x64=x64), jax.default_device(device):  # Mosaic asks it for the architecture.
        return program.lower(*args, **static).compile()


def machine_code(device, program, *args, **static):
    """Of a program with one Pallas kernel, which this process must not have compiled before."""
    dumps = {name.suffix: text for name, text in _dumps(device, program, *args, **static).items()}
    sass = next(text for suffix, text in dumps.items() if suffix.startswith(".sass"))
    return MachineCode(
        target=int(re.search(r"\.target sm_(\d+)", dumps[".ptx"])[1]),
        registers=int(re.search(r"Used (\d+) registers", dumps[".ptxas"])[1]),
        spilled=_spilled(dumps[".ptxas"]),
        loads=list(filter(_LOAD.match, _INSTRUCTION.findall(sass))),
        loop=_longest_loop(sass),
    )


def spills(device, program, *args):
    """The bytes of each of a program's Pallas kernels."""
    dumps = _dumps(device, program, *args)
    return [_spilled(text) for name, text in dumps.items() if name.suffix == ".ptxas"]


def memory(compiled):
    """The bytes that a program needs beyond its arguments: its scratch and its fresh results."""
    found = compiled.memory_analysis()
    return found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes


def array(*shape, dtype="uint32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def _dumps(device, program, *args, **static):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        try:
            build(device, program, *args, **static)
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]
        return {x: x.read_text(errors="ignore") for x in sorted(pathlib.Path(folder).iterdir())}


def _spilled(report):
    return sum(map(int, re.findall(r"(\d+) bytes spill", report)))


def _longest_loop(sass):
    """From a label to a branch back to it, if words are loaded in between."""
    loops = [[]]
    for label in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE):
        rest = sass[label.end() :]
        if branch := re.search(rf"BRA.*\({re.escape(label[1])}\)", rest):
            loops.append(_INSTRUCTION.findall(rest[: branch.end()]))
    return max((loop for loop in loops if any(map(_LOAD.match, loop))), key=len, default=[])
