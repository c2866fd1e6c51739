"""Follows every element through a traced `convert`, for as long as it is only moved."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jdelta.backends import words
from jdelta.format import affine, grid
from jdelta.format.affine import Axis, Piece
from jdelta.format.tensor import Shape, Tensor
from jdelta.layout import program
from jdelta.layout.placement import Source

Pieces = list[tuple[Source, Piece]]

_MAX_CONSTANT = 1 << 20  # Elements in a constant that is worth computing while tracing.
_MAX_PIECES = 4096  # Unless they are large, more pieces cost more than recomputing does.
_COPIES = frozenset(
    "copy device_put mesh_cast name reshard sharding_constraint stop_gradient".split()
)


class TracedValue(NamedTuple):
    """An array in the program: pieces of sources, or the reason why it is not."""

    shape: Shape
    pieces: Pieces | str
    known: Any = None  # The array itself, if it is small and depends on no tensor.


class NotAffineError(Exception):
    """The reason why a value is not made of pieces of its sources."""


def follow(
    jaxpr: core.ClosedJaxpr, inputs: Sequence[Tensor]
) -> tuple[list[TracedValue], list[np.ndarray]]:
    """Returns each output, and the flat words of the constants that their pieces refer to."""
    constants: list[np.ndarray] = []

    def constant(value: Any, aval: Any) -> TracedValue:
        array = value if hasattr(value, "sharding") else np.asarray(value, aval.dtype)
        if not getattr(array, "is_fully_addressable", True):
            return TracedValue(aval.shape, "a constant that is sharded across hosts")
        constants.append(words.on_host(array).reshape(-1))
        return _whole(len(constants) - 1, aval.shape)._replace(known=array)

    def apply(eqn: core.JaxprEqn, operands: list[TracedValue]) -> list[TracedValue]:
        avals: list[Any] = [var.aval for var in eqn.outvars]
        shapes = [getattr(aval, "shape", ()) for aval in avals]
        small = sum(map(math.prod, shapes)) <= _MAX_CONSTANT and not eqn.effects
        known = [operand.known for operand in operands]
        if small and eqn.primitive.name not in _COPIES and all(x is not None for x in known):
            return list(map(constant, program.bind(eqn, known), avals))
        try:
            results = _move(eqn, operands, shapes)
            return [TracedValue(s, _bounded(r, s)) for s, r in zip(shapes, results, strict=True)]
        except NotAffineError as reason:
            return [TracedValue(shape, str(reason)) for shape in shapes]

    args = [_whole(tensor.name, tensor.shape) for tensor in inputs]
    return program.interpret(jaxpr, args, constant, apply), constants


def _whole(source: Source, shape: Shape) -> TracedValue:
    """Returns the value that is all of a source, in order."""
    return TracedValue(shape, [] if 0 in shape else [(source, affine.identity(math.prod(shape)))])


def _bounded(pieces: Iterable[tuple[Source, Piece]], shape: Shape) -> Pieces:
    """Lists the pieces of an array of `shape`, and raises `NotAffineError` if they are too many."""
    limit = max(_MAX_PIECES, math.prod(shape) // _MAX_PIECES)
    listed = [] if 0 in shape else list(itertools.islice(pieces, limit + 1))
    if len(listed) > limit:
        raise NotAffineError(f"a layout that takes more than {limit} pieces")
    return listed


def _move(
    eqn: core.JaxprEqn, operands: list[TracedValue], shapes: list[Shape]
) -> Sequence[Iterable[tuple[Source, Piece]]]:
    """Returns the pieces of each of an equation's results, or raises `NotAffineError`."""
    name, params = eqn.primitive.name, eqn.params
    for operand in operands:
        if isinstance(operand.pieces, str):
            raise NotAffineError(operand.pieces)
    if name == "convert_element_type":
        before, after = map(program.dtype_of, (*eqn.invars, *eqn.outvars))
        if before != after:
            raise NotAffineError(f"a cast from {before} to {after}")
    if name in _COPIES or name == "convert_element_type":
        return [_pieces(operand) for operand in operands]
    if name not in program.MOVES:
        raise NotAffineError(f"the operation {name}")
    x, shape = operands[0], shapes[0]
    steps = affine.strides(shape)
    match name:
        case "squeeze":
            return [_pieces(x)]
        case "reshape":
            order = params["dimensions"]
            return [_pieces(x) if order is None else _transpose(x, order)]
        case "transpose":
            return [_transpose(x, params["permutation"])]
        case "slice":
            return [_slice(x, params["start_indices"], shape, params["strides"])]
        case "dynamic_slice":
            if any(start.known is None for start in operands[1:]):
                raise NotAffineError("a slice whose start depends on the weights")
            limits = zip(operands[1:], x.shape, shape, strict=True)
            return [_slice(x, [min(max(int(i.known), 0), n - m) for i, n, m in limits], shape)]
        case "split" | "unstack":
            axis = params["axis"]
            sizes = params.get("sizes", [1] * len(shapes))
            starts = itertools.accumulate(sizes, initial=0)
            return [
                _slice(
                    x, _with_axis((0,) * len(x.shape), axis, start), _with_axis(x.shape, axis, size)
                )
                for start, size in zip(starts, sizes, strict=False)
            ]
        case "concatenate":
            return [_concatenate(operands, params["dimension"], steps)]
        case "stack":
            axis = params["axis"]
            rows = [y._replace(shape=(*y.shape[:axis], 1, *y.shape[axis:])) for y in operands]
            return [_concatenate(rows, axis, steps)]
        case "broadcast_in_dim":
            return [_broadcast(x, shape, params["broadcast_dimensions"])]
        case "tile":
            repeated = tuple(itertools.chain(*zip(map(int, params["reps"]), x.shape, strict=True)))
            return [_broadcast(x, repeated, range(1, len(repeated), 2))]
        case _:
            return [_pad(x, operands[1], params["padding_config"])]


def _pieces(x: TracedValue) -> Pieces:
    assert not isinstance(x.pieces, str)
    return x.pieces


def _map_pieces(
    x: TracedValue, fn: Callable[[Piece], Iterable[Piece]]
) -> Iterator[tuple[Source, Piece]]:
    """Yields the pieces that `fn` makes of each of a value's, with their sources."""
    return ((source, part) for source, piece in _pieces(x) for part in fn(piece))


def _with_axis(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], int(value), *shape[axis + 1 :])


def _place(x: TracedValue, offset: int, steps: Sequence[int]) -> Iterator[tuple[Source, Piece]]:
    """Yields a value's pieces with element `i` sent to `offset + i . steps`."""
    return _map_pieces(x, lambda piece: affine.move(piece, x.shape, offset, steps))


def _transpose(x: TracedValue, order: Sequence[int]) -> Iterator[tuple[Source, Piece]]:
    return _place(x, 0, affine.transposed_strides(x.shape, order))


def _slice(
    x: TracedValue, starts: Sequence[int], shape: Shape, every: Sequence[int] | None = None
) -> Iterator[tuple[Source, Piece]]:
    every = [int(step) for step in every or [1] * len(shape)]
    limits = zip(map(int, starts), shape, every, strict=True)
    box = tuple(range(start, start + (n - 1) * step + 1) for start, n, step in limits)
    pieces = _map_pieces(x, lambda piece: affine.crop(piece, x.shape, box))
    if all(step == 1 for step in every) or 0 in shape:
        return pieces
    # Give each axis's step an axis of its own, and keep the first index along those.
    padded = tuple(n * step for n, step in zip(shape, every, strict=True))
    cropped = TracedValue(grid.extents(box), _bounded(pieces, x.shape))
    pairs = tuple(itertools.chain(*zip(shape, every, strict=True)))
    spread = TracedValue(pairs, _bounded(_place(cropped, 0, affine.strides(padded)), padded))
    return _slice(spread, [0] * len(pairs), tuple(itertools.chain(*((n, 1) for n in shape))))


def _concatenate(
    xs: Sequence[TracedValue], axis: int, steps: Shape
) -> Iterator[tuple[Source, Piece]]:
    starts = itertools.accumulate((x.shape[axis] for x in xs), initial=0)
    for x, start in zip(xs, starts, strict=False):
        yield from _place(x, start * steps[axis], steps)


def _broadcast(x: TracedValue, shape: Shape, kept: Sequence[int]) -> Iterator[tuple[Source, Piece]]:
    steps = affine.strides(shape)
    sizes: Mapping[int, int] = dict(zip(kept, x.shape, strict=True))
    repeats = [Axis(n, 0, steps[axis]) for axis, n in enumerate(shape) if sizes.get(axis) != n]
    for source, piece in _place(x, 0, [steps[axis] for axis in kept]):
        yield source, piece._replace(axes=(*piece.axes, *repeats)).tidy()


def _pad(x: TracedValue, fill: TracedValue, config: Sequence[Sequence[int]]) -> Pieces:
    if any(min(low, high) < 0 or interior for low, high, interior in config):
        raise NotAffineError("negative or interior padding")
    for axis, (low, high, _) in enumerate(config):
        edges = [_with_axis(x.shape, axis, size) for size in (low, high)]
        before, after = (
            TracedValue(edge, _bounded(_broadcast(fill, edge, ()), edge)) for edge in edges
        )
        shape = _with_axis(x.shape, axis, low + x.shape[axis] + high)
        joined = _concatenate([before, x, after], axis, affine.strides(shape))
        x = TracedValue(shape, _bounded(joined, shape))
    return _pieces(x)
