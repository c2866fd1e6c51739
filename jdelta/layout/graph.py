"""A publisher's `convert` as a graph, from which the computation of any few outputs can be cut.

A `convert` that unstacks layers or experts does the same for each, at another index. So a slice
takes its start at run time, and computations that differ only in such starts are equal. They are
then compiled once, however many tensors there are.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jdelta.backends import words
from jdelta.format import grid
from jdelta.format.tensor import Shape, dtype_name
from jdelta.layout import program, subarrays
from jdelta.layout.program import Program
from jdelta.layout.shards import PlacedTensor
from jdelta.layout.subarrays import Selection, Subarray

_CAST = "convert_element_type"


class _Operation(Protocol):
    """A step of a computation. It is hashable, and equal operations compute the same."""

    @property
    def is_simple(self) -> bool:
        """Whether it only moves or casts plain words, and refers to no mesh."""

    def __call__(self, operands: list[Any], starts: Iterator[Any]) -> Sequence[Any]: ...


@dataclasses.dataclass(frozen=True)
class _Primitive:
    """An equation of the jaxpr, evaluated as it was traced."""

    key: object
    eqn: core.JaxprEqn = dataclasses.field(compare=False)

    @property
    def is_simple(self) -> bool:
        name = self.eqn.primitive.name
        if (name not in program.MOVES and name != _CAST) or self.eqn.params.get("sharding"):
            return False
        return all(words.is_plain(program.dtype_of(var)) for var in self.eqn.outvars)

    def __call__(self, operands: list[Any], starts: Iterator[Any]) -> Sequence[Any]:
        return program.bind_exactly(self.eqn, operands, in_context=not self.is_simple)


@dataclasses.dataclass(frozen=True)
class _Slice:
    """A slice whose starts are taken at run time, and then a squeeze."""

    sizes: Shape
    axes: tuple[int, ...]  # Those that it cuts, each of which takes a start.
    squeezed: tuple[int, ...]
    column: int = 0  # Its start in the last axis, unless that is one of `axes`.
    is_simple = True

    def __call__(self, operands: list[Any], starts: Iterator[Any]) -> Sequence[Any]:
        (x,) = operands
        fixed = np.array([0] * (x.ndim - 1) + [self.column], np.int32)
        corner = [next(starts) if axis in self.axes else fixed[axis] for axis in range(x.ndim)]
        part = lax.dynamic_slice(
            words.to_words(x), corner, self.sizes, allow_negative_indices=False
        )
        return [words.from_words(lax.squeeze(part, self.squeezed), dtype_name(x.dtype))]


@dataclasses.dataclass(frozen=True)
class _Transpose:
    """A transpose that moves words, so that NaNs keep their bits."""

    order: tuple[int, ...]
    is_simple = True

    def __call__(self, operands: list[Any], starts: Iterator[Any]) -> Sequence[Any]:
        (x,) = operands
        return [words.from_words(lax.transpose(words.to_words(x), self.order), dtype_name(x.dtype))]


@dataclasses.dataclass(frozen=True)
class _Cast:
    """A conversion to `dtype`."""

    dtype: np.dtype

    @property
    def is_simple(self) -> bool:
        return words.is_plain(self.dtype.name)

    def __call__(self, operands: list[Any], starts: Iterator[Any]) -> Sequence[Any]:
        return [operands[0].astype(self.dtype)]


@dataclasses.dataclass(frozen=True)
class _Constant:
    """A literal, or an array that `convert` closes over."""

    key: object
    value: Any = dataclasses.field(compare=False)
    is_simple: bool

    def __call__(self, operands: list[Any], starts: Iterator[Any]) -> Sequence[Any]:
        return [self.value]


@dataclasses.dataclass(frozen=True, eq=False)
class _Node:
    """An operation applied to its operands, or an input of the graph."""

    operation: _Operation | str  # Or the name of an input.
    operands: Sequence["_Value"] = ()
    starts: Sequence[int] = ()
    after: "_Node | None" = None  # The effect that must come before this one.


class _Value(NamedTuple):
    """One result of a node, with what is known of its sharding."""

    node: _Node
    output: int
    sharded: frozenset[int]  # The axes that may be spread over devices.
    selection: Selection | None = None  # If it is no more than that, of a sharded param.


class Narrowed(NamedTuple):
    """An output that is computed on the few devices that hold its source."""

    source: Subarray
    sharding: jax.NamedSharding


class _Reference(NamedTuple):
    """A result within a computation. The inputs are numbered before the steps."""

    step: int
    output: int


@dataclasses.dataclass(frozen=True)
class Computation:
    """Some outputs as a function of some inputs and starts. It holds no names."""

    steps: tuple[tuple[_Operation, tuple[_Reference, ...]], ...]
    outputs: tuple[_Reference, ...]

    def __call__(self, inputs: Sequence[Any], starts: Any) -> list[Any]:
        results: list[Sequence[Any]] = [[x] for x in inputs]
        remaining = (starts[index] for index in itertools.count())
        for operation, operands in self.steps:
            results.append(operation([results[step][i] for step, i in operands], remaining))
        return [results[step][index] for step, index in self.outputs]

    @functools.cached_property
    def is_simple(self) -> bool:
        """Whether it only moves and casts, so that it gives the same bits however it is fused."""
        return all(operation.is_simple for operation, _ in self.steps)

    @property
    def only_casts(self) -> bool:
        """Whether it means the same on each shard of its inputs as on the whole."""
        return all(isinstance(operation, _Cast) for operation, _ in self.steps)


class Call(NamedTuple):
    """A computation, with the names of its inputs and the starts of its slices."""

    computation: Computation
    inputs: tuple[str, ...]
    starts: np.ndarray


class Graph:
    """The outputs of a traced `convert`, or without one the params themselves."""

    def __init__(self, traced: Program | None, params: Mapping[str, PlacedTensor]) -> None:
        self._spread = any(len(leaf.boxes) > 1 for leaf in params.values())
        self._last_effect: _Node | None = None
        self._subarrays: dict[str, _Value] = {}
        self.narrowed: dict[str, Narrowed] = {}  # By output. Their inputs are subarrays.
        inputs = {name: _input(leaf) for name, leaf in params.items()}
        self._outputs = inputs
        if traced:
            values = program.interpret(traced.jaxpr, list(inputs.values()), _constant, self._apply)
            self._outputs = dict(zip(traced.tensors, values, strict=True))
            for name, value in zip(traced.tensors, values, strict=True):
                if value.selection:
                    self._narrow(name, value.selection, params[value.selection.param])

    def input_of(self, output: str) -> str | None:
        """Returns the param that an output is, if `convert` only renames it, and else None."""
        operation = self._outputs[output].node.operation
        return operation if isinstance(operation, str) else None

    def cut(self, outputs: Mapping[str, np.dtype | None]) -> Call:
        """Returns the call that computes some outputs, each cast to its dtype if it has one."""
        values = []
        for name, dtype in outputs.items():
            value = self._outputs[name]
            if dtype is not None:
                value = value._replace(node=_Node(_Cast(dtype), [value]), output=0)
            values.append(value)
        nodes = _ancestors([value.node for value in values])
        inputs = {node: node.operation for node in nodes if isinstance(node.operation, str)}
        steps = {node: node.operation for node in nodes if not isinstance(node.operation, str)}
        numbers = {node: number for number, node in enumerate([*inputs, *steps])}

        def refer(referred: Sequence[_Value]) -> tuple[_Reference, ...]:
            return tuple(_Reference(numbers[value.node], value.output) for value in referred)

        body = tuple((operation, refer(node.operands)) for node, operation in steps.items())
        starts = np.array([start for node in steps for start in node.starts], np.int32)
        return Call(Computation(body, refer(values)), tuple(inputs.values()), starts)

    def _narrow(self, output: str, selection: Selection, param: PlacedTensor) -> None:
        """Rewrites an output to read only the shards that hold it, unless that is all of them."""
        source = subarrays.holding(selection, param)
        if source is None:
            return
        self.narrowed[output] = Narrowed(source, source.sharding_of(selection))
        name, _, shape = source.placed.tensor
        if name not in self._subarrays:
            self._subarrays[name] = _Value(_Node(name), 0, frozenset())
        box = grid.relative(selection.box, source.box)
        sizes = grid.extents(box)
        axes = tuple(axis for axis, size in enumerate(sizes) if size < shape[axis])
        column = 0
        if _cuts_rows(sizes, shape):
            axes, column = axes[:-1], box[-1].start
        kept = sorted(selection.axes)
        squeezed = tuple(axis for axis in range(len(shape)) if axis not in kept)
        starts = [box[axis].start for axis in axes]
        node = _Node(_Slice(sizes, axes, squeezed, column), [self._subarrays[name]], starts)
        order = tuple(map(kept.index, selection.axes))
        operations: list[_Operation] = [_Transpose(order), *map(_Cast, selection.casts)]
        for operation in operations:
            node = _Node(operation, [_Value(node, 0, frozenset())])
        self._outputs[output] = _Value(node, 0, frozenset())

    def _apply(self, eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        """Adds an equation to the graph, and notes which of its results are selections."""
        values = self._add(eqn, operands)
        selection = operands[0].selection if operands else None
        selections = _selections(eqn, selection) if selection else []
        if not selections:
            return values
        return [x._replace(selection=s) for x, s in zip(values, selections, strict=True)]

    def _add(self, eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        """Adds an equation's nodes to the graph, and returns its results."""
        if sliced := _as_slices(eqn, operands):
            return sliced
        dtypes = tuple(map(program.dtype_of, eqn.invars))
        key = eqn.primitive, tuple(sorted(eqn.params.items())), dtypes
        node = _Node(
            _Primitive(key, eqn), operands, after=self._last_effect if eqn.effects else None
        )
        if eqn.effects:
            self._last_effect = node
        if eqn.primitive.name == _CAST:
            return [_Value(node, 0, operands[0].sharded)]
        if eqn.primitive.name == "squeeze":
            return [_Value(node, 0, _squeezed(operands[0].sharded, eqn.params["dimensions"]))]
        ranks = [len(getattr(var.aval, "shape", ())) * self._spread for var in eqn.outvars]
        return [_Value(node, index, frozenset(range(rank))) for index, rank in enumerate(ranks)]


def _input(param: PlacedTensor) -> _Value:
    name, dtype, shape = param.tensor
    selection = None
    if param.sharded_axes and words.is_plain(dtype) and max(shape) < 2**31:
        selection = Selection(name, grid.whole(shape), tuple(range(len(shape))))
    return _Value(_Node(name), 0, param.sharded_axes, selection)


def _selections(eqn: core.JaxprEqn, x: Selection) -> list[Selection]:
    """Returns the results of an equation on a selection if they are selections too, or else []."""
    name = eqn.primitive.name
    if name == "squeeze":
        return [x.squeezed(eqn.params["dimensions"])]
    if name == "transpose":
        return [x.transposed(eqn.params["permutation"])]
    if name == _CAST and words.is_plain(program.dtype_of(eqn.outvars[0])):
        return [x._replace(casts=(*x.casts, eqn.params["new_dtype"]))]
    boxes = _sliced_boxes(eqn)
    if not all(all(sizes) for _, sizes in boxes):
        return []
    return [x.sliced(corner, sizes).squeezed(_unstacked(eqn)) for corner, sizes in boxes]


def _sliced_boxes(eqn: core.JaxprEqn) -> list[tuple[Sequence[int], Sequence[int]]]:
    """Returns each result's corner and sizes if an equation slices plain words, or else []."""
    name = eqn.primitive.name
    if name not in ("slice", "split", "unstack") or not words.is_plain(
        program.dtype_of(eqn.invars[0])
    ):
        return []
    shape: Shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
    boxes: list[tuple[Sequence[int], Sequence[int]]] = []
    if name == "slice":
        if any(step != 1 for step in eqn.params["strides"] or ()):
            return []
        corner = eqn.params["start_indices"]
        boxes.append((corner, np.subtract(eqn.params["limit_indices"], corner).tolist()))
    else:
        axis = eqn.params["axis"]
        lengths = [int(length) for length in eqn.params.get("sizes", [1] * shape[axis])]
        for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
            corner = [start if other == axis else 0 for other in range(len(shape))]
            boxes.append((corner, (*shape[:axis], length, *shape[axis + 1 :])))
    return boxes


def _unstacked(eqn: core.JaxprEqn) -> tuple[int, ...]:
    """Returns the axes that a slicing equation's results lack."""
    return (eqn.params["axis"],) if eqn.primitive.name == "unstack" else ()


def _cuts_rows(sizes: Sequence[int], shape: Shape) -> bool:
    """Returns whether a slice takes a run of the last axis, whose start must then be constant.

    XLA could not otherwise tell whether the run is aligned for wide loads.
    """
    return 1 < sizes[-1] < shape[-1]


def _as_slices(eqn: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
    """Returns a slicing equation's results with run-time starts, or [] if it cannot have them."""
    squeezed = _unstacked(eqn)
    results = []
    for corner, sizes in _sliced_boxes(eqn):
        (x,) = operands
        shape: Shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
        axes = tuple(axis for axis, size in enumerate(sizes) if size < shape[axis])
        # XLA would gather a sharded axis to slice it at run time.
        if x.sharded.intersection(axes) or _cuts_rows(sizes, shape) or max(shape) >= 2**31:
            return []
        node = _Node(_Slice(tuple(sizes), axes, squeezed), [x], [corner[axis] for axis in axes])
        results.append(_Value(node, 0, _squeezed(x.sharded, squeezed)))
    return results


def _squeezed(axes: frozenset[int], gone: Sequence[int]) -> frozenset[int]:
    """Renumbers `axes` for an array that has lost the axes in `gone`."""
    return frozenset(
        axis - sum(other < axis for other in gone) for axis in axes if axis not in gone
    )


def _constant(value: Any, aval: Any) -> _Value:
    is_scalar = not isinstance(value, jax.Array) and not aval.shape
    key = (str(aval), np.asarray(value).tobytes()) if is_scalar else id(value)
    operation = _Constant(key, value, is_simple=is_scalar and words.is_plain(str(aval.dtype)))
    return _Value(_Node(operation), 0, frozenset(range(len(aval.shape))))


def _ancestors(nodes: Sequence[_Node]) -> list[_Node]:
    """Returns the nodes and all that they need, each after its operands.

    Structure alone orders them.
    """
    ordered: dict[_Node, None] = {}
    stack = list(reversed(nodes))
    while stack:
        node = stack[-1]
        needed = [node.after, *(value.node for value in node.operands)]
        waiting = [other for other in needed if other and other not in ordered]
        if waiting:
            stack += reversed(waiting)
        else:
            ordered[stack.pop()] = None
    return list(ordered)
