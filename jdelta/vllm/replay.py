"""Records the few operations by which a quantisation method computes its small outputs.

Running the whole method again for a layer's scales would also repack all of its experts.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from jdelta.torch import live
from jdelta.vllm import state
from jdelta.vllm.state import Tensors


@dataclasses.dataclass(frozen=True)
class _StorageView:
    """A tensor, as a part of a storage that each replay makes anew."""

    storage: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # Its offset, shape and strides.

    @classmethod
    def of(cls, x: torch.Tensor) -> Self:
        return cls(live.storage_id(x), x.dtype, (x.storage_offset(), x.shape, x.stride()))

    def within(self, storages: Mapping[int, torch.UntypedStorage]) -> torch.Tensor:
        """Returns the tensor that this describes, over a replay's storages."""
        storage = storages[self.storage]
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.layout)


class _RecordedOp(NamedTuple):
    """One recorded call of an operator."""

    op: Callable[..., Any]
    arguments: Any  # The positional and the named, with a `_StorageView` for each tensor.
    reads: frozenset[int]
    results: list[_StorageView]  # What it returns, which includes what it writes in place.


class Replay(NamedTuple):
    """Computes some outputs from some inputs, by the operations that were recorded."""

    inputs: dict[str, int]  # The storage of each.
    steps: list[_RecordedOp]
    outputs: dict[str, _StorageView]

    def run(self, values: Tensors) -> Tensors:
        """Returns the outputs. It consumes `values`, each of which must fill its storage."""
        storages = {storage: values[key].untyped_storage() for key, storage in self.inputs.items()}
        for op, arguments, _, results in self.steps:
            args, kwargs = _pytree.tree_map_only(
                _StorageView, lambda x: x.within(storages), arguments
            )
            for view, result in zip(results, state.leaves(op(*args, **kwargs)), strict=True):
                storages[view.storage] = result.untyped_storage()
        return {path: view.within(storages) for path, view in self.outputs.items()}


def record(
    process: Callable[[Tensors], Tensors],
    values: Tensors,
    kept: Collection[str],
    wanted: Collection[str],
) -> Replay | None:
    """Runs `process`, and keeps the operations that lead from the `kept` values to `wanted`.

    It returns None if those need any other tensor, or if the host reads one of them, on which it
    could branch. It cannot see a kernel that bypasses PyTorch, so the caller must test the result.
    """
    inputs = {key: live.storage_id(values[key]) for key in kept}
    with _Recorder(values) as recorder:
        results = process(values)
    outputs = {path: _StorageView.of(results[path]) for path in wanted}
    needed = {view.storage for view in outputs.values()}
    made = set(inputs.values())
    steps = []
    for step in reversed(recorder.steps):
        written = {view.storage for view in step.results}
        if needed & written:
            steps.append(step)
            needed |= step.reads
            made |= written - step.reads
    is_read_back = any(needed & step.reads for step in recorder.steps if not step.results)
    return Replay(inputs, steps[::-1], outputs) if needed <= made and not is_read_back else None


class _Recorder(TorchDispatchMode):
    """Lists every operation that is not a view. It holds on to no memory."""

    def __init__(self, values: Tensors) -> None:
        super().__init__()
        self.steps: list[_RecordedOp] = []
        # While one of these exists, its storage's id is given to no other.
        self._seen = [StorageWeakRef(x.untyped_storage()) for x in values.values()]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        result = op(*args, **kwargs or {})
        if not (op.is_view or torch.Tag.inplace_view in op.tags):
            operands, results = state.leaves(arguments), state.leaves(result)
            self._seen += [StorageWeakRef(x.untyped_storage()) for x in operands + results]
            step = _RecordedOp(
                op=op,
                arguments=_pytree.tree_map_only(torch.Tensor, _StorageView.of, arguments),
                reads=frozenset(map(live.storage_id, operands)),
                results=list(map(_StorageView.of, results)),
            )
            self.steps.append(step)
        return result
