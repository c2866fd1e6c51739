"""Finds what a model's `load_weights` puts in each tensor, by running it with no data."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from jdelta.errors import MismatchError
from jdelta.format import affine
from jdelta.format.affine import Axis, Piece
from jdelta.format.tensor import Tensor
from jdelta.torch import live
from jdelta.vllm import state, twin

aten = torch.ops.aten


class LoadedPart(NamedTuple):
    """Some elements of one of the stream's tensors, or a constant, and where they are put."""

    source: str | bytes  # The tensor's name, or the bits of the constant.
    piece: Piece


@dataclasses.dataclass
class Contents:
    """The parts that the loader has put in a tensor or a storage, or what it computed it from."""

    parts: list[LoadedPart] = dataclasses.field(default_factory=list)
    computed_from: set[str] = dataclasses.field(default_factory=set)  # If not only copied.
    written: int = 0  # How many elements, one way or the other.

    @property
    def sources(self) -> set[str]:
        """The names of the stream's tensors that went into it."""
        return self.computed_from | {x.source for x in self.parts if isinstance(x.source, str)}


def without_data(tensor: Tensor) -> torch.Tensor:
    """Returns a meta tensor that stands for one of the stream's."""
    dtype = getattr(torch, tensor.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise MismatchError(f"tensor {tensor.name!r} is {tensor.dtype}, which PyTorch lacks")
    return torch.empty(tensor.shape, dtype=dtype, device="meta")


def trace(model: nn.Module, sources: Mapping[str, torch.Tensor]) -> "Trace":
    """Loads `sources`, which have no data, into a twin, and returns the trace of that."""
    traced = Trace(sources)
    traced.load(model, sources)
    # The loader skips the second name of a tied weight, so that is offered again under the first.
    # The weight then follows it, or, if the stream has both, is checked against it.
    first_names: dict[int, str] = {}
    for name, value in live.tensors(model).items():
        first = first_names.setdefault(id(value), name)
        if first != name and name in sources and name not in traced.sources([value]):
            traced.load(model, {first: sources[name]})
    return traced


class Trace(TorchDispatchMode):
    """Follows the stream's elements through views, copies and joins, into any storage.

    A storage that anything else writes is *computed*, and only its sources are known.
    """

    def __init__(self, sources: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {live.storage_id(source): name for name, source in sources.items()}
        self._sizes = {key: sources[name].itemsize for key, name in self._names.items()}
        self._contents: dict[int, Contents] = {}
        self._alive: list[torch.Tensor] = []  # A storage's id may be reused once it is freed.

    def load(self, model: nn.Module, checkpoint: Mapping[str, torch.Tensor]) -> None:
        """Runs the model's `load_weights` under this trace.

        A failure names the tensor it was at.
        """
        given = []

        def items() -> Iterator[tuple[str, torch.Tensor]]:
            for name, source in checkpoint.items():
                given.append(name)
                yield name, source

        try:
            with twin.without_kernels(), self:
                model.load_weights(items())
        except Exception as error:
            last = live.describe(given[-1], checkpoint[given[-1]]) if given else None
            where = f" at the stream's {last.name!r}, of {last}" if last else ""
            reason = f"{type(error).__name__}: {error}"
            raise MismatchError(
                f"vLLM's loader failed{where}. Is the stream of the model that is served? "
                f"{reason:.400}"
            ) from error

    def contents(self, tensor: torch.Tensor) -> Contents | None:
        """Returns what the loader put in a tensor, with its row-major positions as destinations."""
        key = live.storage_id(tensor)
        sources = self.sources([tensor]) if tensor.numel() else set()
        if not sources:
            return None
        parts = self._parts(tensor, 0, affine.strides(tuple(tensor.shape)))
        if parts is None:
            written = self._contents[key].written if key in self._contents else 0
            return Contents(computed_from=sources, written=written or tensor.numel())
        return Contents(parts, written=sum(x.piece.size for x in parts)) if parts else None

    def has_written(self, tensor: torch.Tensor) -> bool:
        """Returns whether anything of the stream's, or any padding, is in a tensor's storage."""
        return live.storage_id(tensor) in self._sizes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        if op is aten.copy_.default and (args[0].is_meta or args[1].is_meta):
            self._copy(args[0], args[1].expand(args[0].shape))
            return args[0]
        is_fill = op in (aten.fill_.Scalar, aten.zero_.default)
        if is_fill and (args[0].is_meta or self.has_written(args[0])):
            self._fill(args[0], args[1] if op is aten.fill_.Scalar else 0)
            return args[0]
        if not any(map(self.has_written, state.leaves((args, kwargs)))):
            if op is aten._to_copy.default and _is_index(args[0]) and _on_meta(kwargs):
                kwargs = kwargs | {"device": torch.device("cpu")}  # Where a checkpoint would be.
            return op(*args, **kwargs)
        if op in (aten.clone.default, aten._to_copy.default):
            result = op(args[0].to("meta"), **kwargs | _on_meta(kwargs))
            self._copy(result, args[0])
        elif op is aten.cat.default and all(x.ndim == args[0][0].ndim for x in args[0]):
            result = op([x.to("meta") for x in args[0]], *args[1:], **kwargs)
            axis = args[1] if args[1:] else kwargs.get("dim", 0)
            places = result.split([x.shape[axis] for x in args[0]], axis)
            for into, part in zip(places, args[0], strict=True):
                self._copy(into, part)
        elif op is aten.index.Tensor and self._picks_rows(args[1]):
            rows = args[1][0].tolist()  # Such as a rank's experts.
            result = args[0].new_empty((len(rows), *args[0].shape[1:]), device="meta")
            for into, row in zip(result, rows, strict=True):
                self._copy(into, args[0][row])
        else:
            result = self._compute(op, args, kwargs)
        return result

    def _copy(self, into: torch.Tensor, part: torch.Tensor) -> None:
        """Records `into.copy_(part)`: as parts if it only moves elements, and else as computed."""
        if not into.numel():
            return
        if not self.sources([part]):
            self._overwrite(into)
            return
        parts = None
        if into.dtype == part.dtype:
            parts = self._parts(part, into.storage_offset(), into.stride())
        contents = self._open(into)
        contents.written += into.numel()
        if parts is None or self._sizes[live.storage_id(into)] != into.itemsize:
            contents.computed_from |= self.sources([part])
        else:
            contents.parts += parts

    def _fill(self, into: torch.Tensor, value: float) -> None:
        """Records padding that is cleared, such as the rows past the end of a vocabulary."""
        if into.numel() and into.nbytes < into.untyped_storage().nbytes():
            element = torch.full((1,), value, dtype=into.dtype, device="cpu")
            axes = map(Axis, into.shape, itertools.repeat(0), into.stride())
            piece = Piece(0, into.storage_offset(), tuple(axes)).tidy()
            contents = self._open(into)
            contents.parts.append(LoadedPart(bytes(element.view(torch.uint8).tolist()), piece))
            contents.written += into.numel()
        elif into.numel():
            self._overwrite(into)

    def _overwrite(self, into: torch.Tensor) -> None:
        """Records a write of unknown values, after which earlier copies may not hold."""
        if sources := self.sources([into]):
            self._open(into).computed_from |= sources

    def _compute(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs any other operation on meta tensors, and records what it writes as computed."""
        sources = self.sources(state.leaves((args, kwargs)))
        on_meta = _pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        result = op(*on_meta[0], **on_meta[1] | _on_meta(kwargs))
        written = [
            kwargs.get(spec.name, args[place] if place < len(args) else None)
            for place, spec in enumerate(op._schema.arguments)
            if spec.alias_info and spec.alias_info.is_write
        ]
        for tensor in state.leaves(written or result):
            self._open(tensor).computed_from |= sources
        return args[0] if written and written[0] is args[0] else result

    def _picks_rows(self, indices: Sequence[torch.Tensor]) -> bool:
        """Returns whether an index is one list of known integers that are not the stream's."""
        return len(indices) == 1 and _is_index(indices[0]) and not self.has_written(indices[0])

    def _open(self, tensor: torch.Tensor) -> Contents:
        """Returns the record of a tensor's storage, to add to. A source may be written to, too."""
        key = live.storage_id(tensor)
        if key not in self._contents:
            self._contents[key] = Contents()
            self._sizes.setdefault(key, tensor.itemsize)
            self._alive.append(tensor.detach())
            if key in self._names:
                self._contents[key].computed_from.add(self._names[key])
        return self._contents[key]

    def sources(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        """Returns the names of the stream's tensors that have gone into some others."""
        names: set[str] = set()
        for key in map(live.storage_id, tensors):
            if key in self._contents:
                names |= self._contents[key].sources
            elif key in self._names:
                names.add(self._names[key])
        return names

    def _parts(
        self, view: torch.Tensor, offset: int, steps: Sequence[int]
    ) -> list[LoadedPart] | None:
        """Returns a view's parts, with its element `i` sent to `offset + i .

        steps`. It returns None if the view is not made of copies.
        """
        key = live.storage_id(view)
        if self._sizes.get(key) != view.itemsize:
            return None
        axes = tuple(map(Axis, view.shape, view.stride(), steps))
        taken = Piece(view.storage_offset(), offset, axes).tidy()
        if key not in self._contents:
            return [LoadedPart(self._names[key], taken)]
        contents = self._contents[key]
        if contents.computed_from:
            return None
        parts = []
        for source, piece in contents.parts:
            composed = affine.compose(piece, taken)
            if composed is None:
                return None
            parts += [LoadedPart(source, x) for x in composed]
        return parts


def _is_index(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is a list of integers whose values are known."""
    return not tensor.is_meta and tensor.ndim == 1 and tensor.dtype in (torch.int32, torch.int64)


def _on_meta(kwargs: Mapping[str, Any]) -> dict[str, torch.device]:
    """Returns the keyword that redirects an operation to the meta device, if it names a device."""
    return {"device": torch.device("meta")} if kwargs.get("device") else {}
