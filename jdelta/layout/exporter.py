"""A trainer's params as the stream's tensors: `convert`, then `dtype`, in bounded batches."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jdelta.backends import words
from jdelta.backends.base import Array, Device
from jdelta.format.tensor import Tensor
from jdelta.layout import program, shards
from jdelta.layout.program import Convert, Program
from jdelta.layout.shards import Placed
from jdelta.layout.trees import Tree

BATCH_BYTES = 128 << 20  # For each device. A larger tensor is a batch by itself.


class Batch(NamedTuple):
    inputs: tuple[str, ...]
    run: Callable[..., list[Array]]
    outputs: list[Placed]


class Exporter:
    """Compiled for params of one structure, and one set of shapes and shardings."""

    def __init__(self, params: Tree, convert: Convert | None, dtype: np.dtype | None) -> None:
        self.signature = signature(params)
        self._dtype = dtype
        self._params = {leaf.tensor.name: leaf for leaf in self.signature}
        self._program = Program(convert, params) if convert else None
        self._renames = self._program.renames if self._program else {n: n for n in self._params}
        outputs = dict(self._program.tensors) if self._program else {}
        for name, source in self._renames.items():  # Tracing narrows 64-bit dtypes; undo that.
            outputs[name] = self._params[source].tensor._replace(name=name)
        self.batches = [self._compile(group, params.leaves) for group in self._group(outputs)]
        self.tensors = [leaf for batch in self.batches for leaf in batch.outputs]

    def __call__(self, params: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
        for inputs, run, outputs in self.batches:
            names = (leaf.tensor.name for leaf in outputs)
            yield dict(zip(names, run(*(params[name] for name in inputs)), strict=True))

    def _group(self, outputs: Mapping[str, Tensor]) -> list[list[Tensor]]:
        """Batches that one call can make: all computed or all renamed, on the same devices."""
        total = sum(leaf.tensor.nbytes for leaf in self.signature)
        held = sum(leaf.tensor.nbytes / len(leaf.boxes) for leaf in self.signature)
        limit = BATCH_BYTES * total / held if held else math.inf
        groups: list[list[Tensor]] = []
        filling: dict[object, tuple[list[Tensor], int]] = {}
        devices = {n: x.sharding and _device_order(x.sharding) for n, x in self._params.items()}
        scattered = len(set(devices.values())) > 1
        for tensor in outputs.values():
            kind: object = "computed"
            if tensor.name in self._renames:
                kind = self._casts(tensor), devices[self._renames[tensor.name]]
            elif self._program and scattered:
                kind = frozenset(map(devices.get, self._program.subset({tensor.name}).inputs))
            nbytes = tensor.cast(self._dtype).nbytes
            group, size = filling.get(kind, ([], 0))
            if not group or size + nbytes > limit:
                groups.append(group := [])
                size = 0
            group.append(tensor)
            filling[kind] = group, size + nbytes
        return groups

    def _compile(self, group: list[Tensor], params: Mapping[str, Any]) -> Batch:
        subset = None
        if self._program and group[0].name not in self._renames:
            subset = self._program.subset({tensor.name for tensor in group})
        inputs = subset.inputs if subset else tuple(self._renames[t.name] for t in group)

        shardings = [self._params[name].sharding for name in inputs]
        # On a CPU, one loop that picks narrow floats and stores them may rewrite their NaNs. So
        # they leave `convert` as words, and get their dtype back from a program of their own.
        devices: set[Any] = {device for s in shardings if s for device in s.device_set}
        on_cpu = all(device.platform == "cpu" for device in devices)
        dtypes = [t.dtype if subset and on_cpu and self._is_fragile(t) else None for t in group]

        def run(*args: Any) -> list[Any]:
            results = program.run_exactly(subset.jaxpr, args) if subset else args
            return [
                words.to_words(x) if dtype else x.astype(self._dtype) if self._casts(tensor) else x
                for x, tensor, dtype in zip(results, group, dtypes, strict=True)
            ]

        def as_floats(results: list[Any]) -> list[Any]:
            pairs = zip(results, dtypes, strict=True)
            return [words.from_words(x, dtype) if dtype else x for x, dtype in pairs]

        tensors = (tensor.cast(self._dtype) for tensor in group)
        if not subset and not (self._casts(group[0]) and shardings[0]):  # No work for a device.
            return Batch(inputs, run, list(map(Placed, tensors, shardings)))
        compiled = jax.jit(run).lower(*(params[name] for name in inputs)).compile()
        outputs = list(map(Placed, tensors, compiled.output_shardings))
        if not any(dtypes):
            return Batch(inputs, compiled, outputs)
        finish = jax.jit(as_floats, out_shardings=compiled.output_shardings)
        return Batch(inputs, lambda *args: finish(compiled(*args)), outputs)

    def _is_fragile(self, tensor: Tensor) -> bool:
        narrow = "float" in tensor.dtype and tensor.word.itemsize < 4
        return narrow and words.is_plain(tensor.dtype) and not self._casts(tensor)

    def _casts(self, tensor: Tensor) -> bool:
        return tensor.cast(self._dtype) != tensor


def signature(params: Tree) -> list[Placed]:
    return [shards.placed(name, leaf) for name, leaf in params.leaves.items()]


def _device_order(sharding: jax.sharding.Sharding) -> tuple[Device, ...]:
    """`jit` wants the same devices, in the same order, for all its arguments."""
    if isinstance(sharding, jax.NamedSharding):
        return tuple(sharding.mesh.devices.flat)
    return tuple(sharding.device_set)
