"""Measuring what jdelta would save, from checkpoints that a user already has."""

import collections
import dataclasses
import itertools
import os
import time
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jdelta.backends import words
from jdelta.errors import UsageError
from jdelta.format import codecs
from jdelta.format.tensor import Tensor, check_same
from jdelta.interop import groups, locations, sources
from jdelta.interop.groups import Source
from jdelta.layout import trees
from jdelta.notices import printable
from jdelta.weights.delta import apply, diff

_MOST_SUBTREES = 12  # To print. More are the layers of one model.


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The size and time of a sync, as means over the steps between checkpoints. Print it."""

    changed: float
    """The share of elements whose bits changed."""
    tensors: dict[str, float]
    """The share of elements that changed in each tensor."""
    bytes: dict[str, int]
    """The bytes of one step with each codec, and those of a "full" copy."""
    seconds: dict[str, float]
    """The seconds for each of those: on the link, plus encoding and applying as measured here.

    Nothing is taken to overlap.
    """
    link_mbps: float
    """The link's speed that was assumed, in megabits a second."""
    subtrees: dict[str, float]
    """The share of changed elements under each first part of the tensors' names."""

    def __str__(self) -> str:
        lines = [f"{self.changed:.2%} of the elements change in a step. The most changed:"]
        full = max(self.bytes["full"], 1)
        most = sorted(self.tensors, key=self.tensors.__getitem__, reverse=True)[:5]
        lines += [f"{self.tensors[name]:9.2%}  {printable(name)}" for name in most]
        if 1 < len(self.subtrees) <= _MOST_SUBTREES and self.subtrees.keys() != self.tensors.keys():
            lines += ["", "By subtree. To measure only what a sampler gets, use --select NAME:"]
            lines += [f"{share:9.2%}  {printable(name)}" for name, share in self.subtrees.items()]
        lines += ["", f"{'':8}{'bytes':>16} {'of full':>8}  at {self.link_mbps:g} Mbit/s"]
        lines += [
            f"{name:8}{size:16,} {size / full:8.2%}  {self.seconds[name]:.2f} s"
            for name, size in self.bytes.items()
        ]
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure, and saves it if given a path."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 3.5), layout="constrained")
        left, right = figure.subplots(1, 2)
        left.plot(100 * np.sort(list(self.tensors.values())), ".")
        left.set(xlabel="tensors, from the least changed", ylabel="% of elements changed")
        bars = right.barh(list(self.seconds), list(self.seconds.values()))
        right.bar_label(bars, [f" {size / 1e6:,.1f} MB" for size in self.bytes.values()])
        right.set(xlabel=f"seconds for one sync at {self.link_mbps:g} Mbit/s", xmargin=0.2)
        try:
            if path is not None:
                figure.savefig(path, dpi=120)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot write {path}: {error}") from None
        return figure


def measure(
    *checkpoints: Any,
    dtype: DTypeLike | None = None,
    select: str | None = None,
    link_mbps: float = 1000.0,
) -> Measurement:
    """Measures the deltas between two or more consecutive checkpoints, in bounded memory.

    Args:
        checkpoints: Pytrees; or safetensors files, Hugging Face folders or Orbax checkpoints, by
            their paths or their `s3://` or `gs://` URLs.
        dtype: Cast floats to this first, as a `Publisher` would: "bfloat16" for fp32 checkpoints.
        select: Only the tensors under this name, such as "params".
        link_mbps: The link's speed, in megabits a second.

    Returns:
        The share of elements that change in a step, and its bytes and seconds with each codec.
    """
    if len(checkpoints) < 2:
        raise UsageError("measuring takes two or more consecutive checkpoints")
    if not link_mbps > 0:
        raise UsageError(f"the link's speed must be positive, not {link_mbps}")
    inputs = [sources.narrow(_source(c), select, words.float_dtype(dtype)) for c in checkpoints]
    inputs[1:] = [sources.conform(source, inputs[0].tensors) for source in inputs[1:]]
    for number, source in enumerate(inputs[1:], 2):
        check_same(inputs[0].tensors, source.tensors, ("checkpoint 1", f"checkpoint {number}"))
    tensors, steps = inputs[0].tensors, len(inputs) - 1
    changed, sizes = collections.Counter[str](), collections.Counter[str]()
    seconds, warm = dict.fromkeys(("full", *typing.get_args(codecs.Name)), 0.0), set[str]()
    for group in groups.of(tensors):
        names = [tensor.name for tensor in group]
        versions = (dict(zip(names, source.load(names), strict=True)) for source in inputs)
        dtypes = {tensor.dtype for tensor in group}
        for old, new in itertools.pairwise(versions):
            for codec in typing.get_args(codecs.Name):
                for _ in range(1 if dtypes <= warm else 2):  # The first run compiles.
                    started = time.perf_counter()
                    delta = diff(old, new, codec=codec)
                    apply(old, delta)
                seconds[codec] += time.perf_counter() - started
                sizes[codec] += len(delta.to_bytes())
            changed.update(delta.changed_by_tensor)
            warm |= dtypes
    means = {"full": sum(t.nbytes for t in tensors)} | {
        c: size // steps for c, size in sizes.items()
    }
    subtrees = collections.defaultdict(list)
    for tensor in sorted(tensors):
        subtrees[tensor.name.partition(".")[0]].append(tensor)

    def share(group: Sequence[Tensor]) -> float:
        return sum(changed[t.name] for t in group) / steps / max(sum(t.size for t in group), 1)

    return Measurement(
        changed=share(tensors),
        tensors={t.name: share([t]) for t in sorted(tensors)},
        bytes=means,
        seconds={c: seconds[c] / steps + 8e-6 * size / link_mbps for c, size in means.items()},
        link_mbps=link_mbps,
        subtrees={name: share(group) for name, group in subtrees.items()},
    )


def _source(checkpoint: Any) -> Source:
    if isinstance(checkpoint, str | os.PathLike):
        return sources.read(locations.parse(checkpoint))
    arrays: dict[str, Any] = trees.arrays(trees.flatten(checkpoint))
    tensors = [trees.describe(*item) for item in arrays.items()]
    return Source(tensors, lambda names: [arrays[name] for name in names])
