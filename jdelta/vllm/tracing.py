"""Finds where a model's `load_weights` puts each tensor, by running it on tensors with no data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from jdelta.errors import JdeltaError, MismatchError, UsageError
from jdelta.format.tensor import Tensor
from jdelta.torch import live
from jdelta.torch.copies import Copy

aten = torch.ops.aten


def trace(model: torch.nn.Module, tensors: Sequence[Tensor]) -> list[Copy]:
    """What loading `tensors` would write on this rank, in order. It changes no weight."""
    named = live.tensors(model)
    for name, value in named.items():
        live.check_patchable(name, value)
    sources = {tensor.name: _without_data(tensor) for tensor in tensors}
    copies = _load(model, sources, _Recorder(sources, named))
    # The loader skips the second name of a tied weight, so that is offered again under the first.
    # The weight then follows it, or, if the stream has both, is checked against it.
    locations = live.locations(named)
    skipped = sources.keys() - {copy.source for copy in copies}
    for name in sorted(skipped & named.keys()):
        first = next(other for other in named if locations[other] == locations[name])
        if first != name:
            copies += _load(model, {first: sources[name]}, _Recorder(sources, named))
    return copies


def _load(
    model: torch.nn.Module, checkpoint: Mapping[str, torch.Tensor], recorder: "_Recorder"
) -> list[Copy]:
    given = []

    def items() -> Iterator[tuple[str, torch.Tensor]]:
        for name, source in checkpoint.items():
            given.append(name)
            yield name, source

    try:
        with torch.no_grad(), recorder:
            model.load_weights(items())
    except Exception as error:
        if recorder.refusal is None:
            where = f" at the stream's {given[-1]!r}" if given else ""
            reason = f"{type(error).__name__}: {error}"
            raise MismatchError(f"vLLM's loader failed{where}. {reason:.400}") from error
    if recorder.refusal:  # Even if the loader caught it.
        raise recorder.refusal
    return recorder.copies


class _Recorder(TorchDispatchMode):
    """Records each write to the model in place of doing it, and refuses what XOR cannot follow.

    A view shares its tensor's storage, which is how both sides of a copy are recognised.
    """

    def __init__(
        self, sources: Mapping[str, torch.Tensor], named: Mapping[str, torch.Tensor]
    ) -> None:
        super().__init__()
        self.copies: list[Copy] = []
        self.refusal: JdeltaError | None = None
        self._sources = sources
        self._named = named
        self._source_names = {live.storage_id(source): name for name, source in sources.items()}
        self._target_names: dict[int, list[str]] = {}
        for name, value in named.items():
            self._target_names.setdefault(live.storage_id(value), []).append(name)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._run(op, args, kwargs or {})
        except JdeltaError as error:
            self.refusal = self.refusal or error
            raise

    def _run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op.is_view:
            return op(*args, **kwargs)
        operands = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        names = [name for x in operands if (name := self._source(x) or self._target(x))]
        if not names:
            return op(*args, **kwargs)
        first = operands[0]
        target = self._target(first)
        source = self._source(operands[-1])
        if op is aten.copy_.default and target and source:
            self._copy(source, args[1], target, first)
        elif op in (aten.fill_.Scalar, aten.zero_.default) and target:
            self._fill(args[1] if op is aten.fill_.Scalar else 0, target, first)
        elif op in (aten.clone.default, aten._to_copy.default) and source:
            # A copy of a source has the source's bits, so the source can stand in for it.
            self._check_dtype(source, kwargs.get("dtype") or first.dtype, "a cast in the loader")
            return first.detach()
        else:
            raise UsageError(
                f"jdelta cannot patch this model in place: its loader applies {op} to "
                f"{' and '.join(map(repr, names))}, and only copies of bits can be followed"
            )
        return first

    def _copy(self, source: str, part: torch.Tensor, target: str, into: torch.Tensor) -> None:
        self._check_dtype(source, part.dtype, "the loader's view of it")
        self._check_dtype(source, into.dtype, f"the model's {target!r}")
        if into.numel():
            self.copies.append(Copy.of(source, part, target, into))

    def _fill(self, value: float, target: str, into: torch.Tensor) -> None:
        """Loaders clear their padding, such as the rows past the end of a vocabulary."""
        element = torch.full((1,), value, dtype=into.dtype, device="cpu")
        if into.numel():
            bits = bytes(element.view(torch.uint8).tolist())
            self.copies.append(Copy.of(bits, element[0], target, into))

    def _check_dtype(self, source: str, found: torch.dtype, where: str) -> None:
        stated = self._sources[source].dtype
        if found != stated:
            raise MismatchError(
                f"tensor {source!r} is {stated} in the stream but {found} in {where}; bits cannot "
                "be cast, so change vLLM's --dtype or the dtype that is published"
            )

    def _source(self, view: torch.Tensor) -> str | None:
        return self._source_names.get(live.storage_id(view))

    def _target(self, view: torch.Tensor) -> str | None:
        """The model's tensor that `view` is part of. Several may be cut from one storage."""
        starts = {
            n: self._named[n].data_ptr() for n in self._target_names.get(live.storage_id(view), ())
        }
        before = (name for name in starts if starts[name] <= view.data_ptr())
        return max(before, key=starts.__getitem__, default=next(iter(starts), None))


def _without_data(tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise MismatchError(f"tensor {tensor.name!r} is {tensor.dtype}, which PyTorch lacks")
    return torch.empty(tensor.shape, dtype=dtype, device="meta")
