"""What the cost model expects, under the names of the figures that are measured."""

from benchmarks.cost import model  # isort: skip (It keeps JAX off the GPU, so it comes first.)
from benchmarks import job


def figures(toy):
    found = model.pauses(job.TOY if toy else job.QWEN_7B)
    for side, kernel, who in [("publish", "scan", "trainer"), ("sync", "digest", "sampler")]:
        yield f"pallas {kernel}, GB/s", found[side]["modelled_kernel_gb_per_s"]
        yield f"{who} paused, ms", found[side]["modelled_pause_ms"]
        yield f"{who}'s device busy, ms", found[side]["modelled_device_ms"]
