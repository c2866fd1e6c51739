"""From counts and the host's measured time to a modelled pause.

A pause is the host's time before its first launch and after its last read, and in between the
longer of the host's and the device's. The store's latency is left out.
"""

import itertools
import types

import jax
import numpy as np

from benchmarks import job as jobs
from benchmarks.cost import absent, device, host, kernels
from jdelta.format.tensor import item_bytes

# The model of an H100 SXM.
BYTES_PER_SECOND = 3.0e12  # Of a copy, counting reads and writes.
LANE_CYCLES_PER_SECOND = 132 * 64 * 1.755e9  # Cores, the lanes of one pipe in each, and the clock.
KERNEL_SECONDS = 3e-6  # From one kernel's end to the next one's start.
READ_SECONDS = 30e-6  # For a blocking read of a few bytes.

DTYPES = ("float8_e4m3fn", "bfloat16", "float32")  # One for each size of word.


def compiled(model, trainer, sampler, quantize=None):
    """The counts of a job whose meshes have these shapes. Its sampler takes only bf16."""
    devices = np.array(absent.gpus(90, int(np.prod(trainer))))
    meshes = (jax.sharding.Mesh(devices.reshape(x), ("fsdp", "tp")) for x in (trainer, sampler))
    job = jobs.Job(model, *meshes)
    sides = {"publish": vars(device.publish(job, devices[0], quantize))}
    if not quantize:
        sides["sync"] = vars(device.sync(job, devices[0]))
    for counts in sides.values():
        moved = counts["xla_bytes"] + counts["pallas_bytes"]
        counts["bytes_per_weight"] = moved * len(devices) / job.weights
    return {"weights": job.weights} | sides


def sharded_experts(layers, experts=128, hidden=2048, width=768):
    """The counts of a publish in fp8 of Qwen3-30B-A3B's experts, each on two of eight devices."""
    devices = np.array(absent.gpus(90, 8))
    mesh = jax.sharding.Mesh(devices.reshape(4, 2), ("experts", "fsdp"))

    def stack(shape, spec):
        sharding = jax.NamedSharding(mesh, jax.P(None, "experts", *spec))
        return jax.ShapeDtypeStruct((layers, experts, *shape), "float32", sharding=sharding)

    def unstack(params):
        places = itertools.product(params, range(layers), range(experts))
        return {
            f"model.layers.{i}.mlp.experts.{j}.{name}.weight": params[name][i, j].T
            for name, i, j in places
        }

    master = {
        "gate_proj": stack((hidden, width), ("fsdp", None)),
        "up_proj": stack((hidden, width), ("fsdp", None)),
        "down_proj": stack((width, hidden), (None, "fsdp")),
    }
    job = types.SimpleNamespace(master=master, to_stream=unstack)
    counts = device.publish(job, devices[0], "fp8")
    return {"weights": sum(x.size for x in master.values()), "publish": vars(counts)}


def machine_code(sm, dtypes=DTYPES):
    (gpu,) = absent.gpus(sm, 1)
    return {dtype: kernels.compile_all(gpu, dtype) for dtype in dtypes}


def _pause(counts, code, name, measured):
    """One side's model, from its device's counts, its Pallas kernel, and its host's costs."""
    by_size = {item_bytes(dtype): kernels[name] for dtype, kernels in code.items()}
    kernel_seconds = sum(
        max(
            nbytes / BYTES_PER_SECOND,
            words * by_size[size]["busiest_pipe_per_word"] / LANE_CYCLES_PER_SECOND,
        )
        for size, (nbytes, words) in counts["by_word_size"].items()
    )
    device_seconds = (
        kernel_seconds
        + (counts["xla_bytes"] + counts["scattered_bytes"]) / BYTES_PER_SECOND
        + counts["kernels"] * KERNEL_SECONDS
        + measured["reads"] * READ_SECONDS
    )
    exposed = measured["exposed_seconds"]
    overlapped = max(device_seconds, measured["seconds"] - exposed)
    return counts | {
        "instructions_per_word": {
            dtype: kernels[name]["instructions_per_word"] for dtype, kernels in code.items()
        },
        "reads": measured["reads"],
        "measured_host_ms": 1e3 * measured["seconds"],
        "measured_exposed_host_ms": 1e3 * exposed,
        "modelled_kernel_gb_per_s": counts["pallas_bytes"] / kernel_seconds / 1e9,
        "modelled_device_ms": 1e3 * device_seconds,
        "modelled_pause_ms": 1e3 * (exposed + overlapped),
    }


def pauses(model):
    code = machine_code(90, ["bfloat16"])
    counts = compiled(model, trainer=(1, 1), sampler=(1, 1))
    measured = host.narrow_twin(model, rounds=9)
    return {
        "publish": _pause(counts["publish"], code, "scan", measured["publish"]),
        "sync": _pause(counts["sync"], code, "digest", measured["sync"]),
    }


def fp8_pause(model):
    """The pause of a publish that quantises."""
    code = machine_code(90)
    counts = compiled(model, trainer=(1, 1), sampler=(1, 1), quantize="fp8")
    measured = host.narrow_twin(model, rounds=9, quantize="fp8")
    return _pause(counts["publish"], code, "scan", measured["publish"])
