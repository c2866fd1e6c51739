"""Plans: how each leaf of a subscriber's params follows from the stream's tensors."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from rich.filesize import decimal

from jdelta.backends import words
from jdelta.errors import UsageError
from jdelta.format.affine import identity
from jdelta.format.tensor import KEY_DTYPES, Tensor, check_same
from jdelta.layout import equivalents, moves, shards, trees
from jdelta.layout.moves import Pieces
from jdelta.layout.program import Convert, Program
from jdelta.layout.shards import PlacedTensor
from jdelta.notices import printable


class Affine(NamedTuple):
    """A leaf that is made of pieces of sources. The pieces count words."""

    leaf: PlacedTensor
    pieces: Pieces


class Residual(NamedTuple):
    """A leaf that has to be computed."""

    leaf: PlacedTensor
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """The plan of a subscriber: which leaves are patched in place, and which are recomputed.

    Print it to see why each leaf is affine or residual, each kind's share of the bytes, and the
    memory that residuals take besides their own.

    Attributes:
        sources: The stream's tensors, by name.
        affine: The leaves that are patched in place.
        residual: The leaves that are recomputed.
        constants: The flat words of the constants that affine leaves hold pieces of.
        program: The traced `convert`, if there is one.
    """

    sources: Mapping[str, Tensor]
    affine: Sequence[Affine]
    residual: Sequence[Residual] = ()
    constants: Sequence[np.ndarray] = ()
    program: Program | None = None
    mesh: jax.sharding.Mesh | None = None  # What `convert` was traced under.

    @property
    def affine_share(self) -> float:
        """The share of the leaves' bytes that is patched in place."""
        ours, rest = (sum(x.leaf.tensor.nbytes for x in xs) for xs in (self.affine, self.residual))
        return ours / (ours + rest) if rest else 1.0

    def __repr__(self) -> str:
        rows = [(x.leaf.tensor, "affine", _origin(x.pieces)) for x in self.affine]
        rows += [
            (leaf.tensor, "residual", f"because of {reason}; keeps {decimal(self._kept([leaf]))}")
            for leaf, reason in self.residual
        ]
        cells = [(printable(t.name), str(t), kind, printable(why)) for t, kind, why in sorted(rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        share = self.affine_share
        total = f"{share:.2%} of bytes affine, {1 - share:.2%} residual"
        if self.residual:
            total += f", which keep {decimal(self._kept(x.leaf for x in self.residual))} of sources"
        return "\n".join([*lines, total])

    def _kept(self, leaves: Iterable[PlacedTensor]) -> int:
        """Returns the bytes in one copy of the sources of some residual leaves."""
        assert self.program is not None
        inputs = self.program.subset({leaf.tensor.name for leaf in leaves}).inputs
        return sum(self.sources[name].nbytes for name in inputs)


def make(
    stream: Sequence[Tensor], convert: Convert | None, like: Mapping[str, PlacedTensor] | None
) -> Plan:
    """Plans the leaves that `convert` makes, or without it the stream's tensors that `like` has."""
    sources = {tensor.name: tensor for tensor in stream}

    def placed(tensor: Tensor) -> PlacedTensor:
        if like is None:
            return PlacedTensor(tensor, shards.default_sharding())
        ours = [like[tensor.name].tensor] if tensor.name in like else []
        if ours and ours != [tensor] and equivalents.is_interchangeable(tensor, ours[0]):
            # It is held as the stream has it, and recast each time that it is served.
            return PlacedTensor(
                tensor, shards.default_sharding() if tensor.dtype in KEY_DTYPES else None
            )
        check_same([tensor], ours, ("the result of convert" if convert else "the stream", "like"))
        return like[tensor.name]

    if convert is None:
        wanted = (tensor for tensor in stream if like is None or tensor.name in like)
        return Plan(sources, [copy_of(placed(tensor)) for tensor in wanted])

    program, mesh = _trace(convert, stream)
    with jax.set_mesh(mesh):
        values, constants = moves.follow(program.jaxpr, [sources[name] for name in program.inputs])
    affine, residual = [], []
    for tensor, (_, pieces, _) in zip(program.tensors.values(), values, strict=True):
        if not isinstance(pieces, str):
            # With x64 off, tracing narrows 64-bit dtypes. What is only moved need not be narrowed.
            dtypes = {sources[s].dtype if isinstance(s, str) else tensor.dtype for s, _ in pieces}
            asked = like[tensor.name].tensor.dtype if like and tensor.name in like else None
            if len(dtypes) <= 1 and (dtypes <= {tensor.dtype} or asked != tensor.dtype):
                tensor = tensor._replace(dtype=min(dtypes, default=tensor.dtype))
                wide = [(source, piece.widen(tensor.words_per_element)) for source, piece in pieces]
                affine.append(Affine(placed(tensor), wide))
                continue
            pieces = "a cast of 64-bit values"
        residual.append(Residual(placed(tensor), pieces))
    return Plan(sources, affine, residual, constants, program, mesh)


def copy_of(leaf: PlacedTensor) -> Affine:
    """Returns the leaf that is the stream's tensor of the same name."""
    tensor = leaf.tensor
    return Affine(leaf, [(tensor.name, identity(tensor.words))] if tensor.size else [])


def _trace(convert: Convert, stream: Sequence[Tensor]) -> tuple[Program, jax.sharding.Mesh | None]:
    """Returns the traced `convert`, and the mesh that it needs, if any.

    It tries with no mesh first, which leaves the placing of residual sources open.
    """
    mesh = jax.sharding.get_mesh()
    with jax.set_mesh(None):
        inputs = {t.name: jax.ShapeDtypeStruct(t.shape, _traced_dtype(t)) for t in stream}
        try:
            program = Program(convert, trees.flatten(inputs))
            return program, program.explicit_mesh
        except UsageError:
            if mesh.empty:
                raise
    return Program(convert, trees.flatten(inputs)), mesh


def _traced_dtype(tensor: Tensor) -> Any:
    return jax.dtypes.canonicalize_dtype(words.jax_dtype(tensor.dtype), allow_extended_dtype=True)


def _origin(pieces: Pieces) -> str:
    """Describes the sources of some pieces, for the printed plan."""
    names = list(dict.fromkeys(source for source, _ in pieces if isinstance(source, str)))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"from {', '.join(names[:3])}{more}" if names else "constant"
