"""Copies: what loading a checkpoint would write into a model, and where."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch

from jdelta.errors import MismatchError
from jdelta.format.affine import Axis, Piece
from jdelta.format.tensor import Tensor
from jdelta.torch import live


class Copy(NamedTuple):
    """A strided part of one of the stream's tensors, or a constant, and the memory it fills."""

    source: str | bytes  # The tensor's name, or the bits of the constant.
    target: str  # The name of the model's tensor.
    words: torch.Tensor  # Flat, from the first word that is written to the last.
    piece: Piece  # From the source's flat words to those.

    @classmethod
    def of(cls, source: str | bytes, part: torch.Tensor, target: str, into: torch.Tensor) -> Self:
        """Returns the copy for `into.copy_(part)`, where `part` views a row-major source."""
        axes = zip(into.shape, part.expand(into.shape).stride(), into.stride(), strict=True)
        words = live.flat_words(into)
        per_element = into.element_size() // words.element_size()
        return cls(source, target, words, _piece(part.storage_offset(), tuple(axes), per_element))

    @property
    def nbytes(self) -> int:
        return self.piece.size * self.words.element_size()


class TargetView(NamedTuple):
    """All or part of one of the model's tensors."""

    target: str  # The tensor's name in the model.
    view: torch.Tensor


def by_name(tensors: Sequence[Tensor], places: Mapping[str, TargetView]) -> list[Copy]:
    """Returns a copy of each of the stream's tensors to the place of that name, if there is one.

    It raises if the two differ in dtype or shape.
    """
    copies = []
    blank = functools.cache(lambda shape: torch.empty(shape, device="meta"))
    for tensor in tensors:
        name = tensor.name
        if name not in places:
            continue
        target, into = places[name]
        live.check_patchable(target, into)
        held = live.describe(name, into)
        if held != tensor:
            advice = ""
            if held.shape == tensor.shape:
                advice = "; bits cannot be cast, so cast the model or give the Publisher a dtype"
            raise MismatchError(
                f"tensor {name!r} is {tensor} in the stream but {held} in the model{advice}"
            )
        if tensor.size:
            copies.append(Copy.of(name, blank(tensor.shape), target, into))
    return copies


@functools.lru_cache(1 << 12)
def _piece(start: int, axes: tuple[tuple[int, int, int], ...], per_element: int) -> Piece:
    """Makes the piece of a copy, in words. Copies of one shape share it."""
    return Piece(start, 0, tuple(Axis(*axis) for axis in axes)).widen(per_element)
