"""Tensors as the format sees them: named arrays of unsigned words."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jdelta.errors import MismatchError, UsageError

Shape = tuple[int, ...]

# PRNG key dtypes: the implementation's name in JAX, and the 32-bit words in one key.
KEY_DTYPES = {
    "key<fry>": ("threefry2x32", 2),
    "key<rbg>": ("rbg", 4),
    "key<urbg>": ("unsafe_rbg", 4),
}
_NUMPY_DTYPES = {
    "bool",
    "complex64",
    "complex128",
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}
WORDS = {size: np.dtype(f"u{size}") for size in (1, 2, 4)}


class Tensor(NamedTuple):
    """A name, a dtype and a shape.

    Bits are only ever handled as words: unsigned integers of one, two or four bytes. A wider
    element is several four-byte words along an extra last axis.
    """

    name: str
    dtype: str
    shape: Shape

    @property
    def word(self) -> np.dtype:
        """The unsigned dtype in which its bits are handled."""
        return _word(self.dtype)

    @property
    def words_per_element(self) -> int:
        return item_bytes(self.dtype) // 4 or 1

    @property
    def word_shape(self) -> Shape:
        """The shape in words, with an extra last axis if an element is several."""
        words = self.words_per_element
        return self.shape if words == 1 else (*self.shape, words)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def words(self) -> int:
        return self.size * self.words_per_element

    @property
    def nbytes(self) -> int:
        return self.size * item_bytes(self.dtype)

    def cast(self, dtype: np.dtype | None) -> "Tensor":
        """Returns the tensor with `dtype`, if there is one and this holds floats."""
        floating = self.dtype.startswith(("float", "bfloat"))
        return self._replace(dtype=dtype.name) if floating and dtype is not None else self

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@functools.cache
def dtype_name(dtype: object) -> str:
    """Returns a dtype's name, cached: NumPy takes microseconds, which add up over a model."""
    return str(dtype)


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    """Returns the NumPy dtype of this name. Only numbers qualify, so none asks for objects."""
    if name in _NUMPY_DTYPES:
        return np.dtype(name)
    if name.startswith(("bfloat", "float", "int", "uint")) and hasattr(ml_dtypes, name):
        return np.dtype(getattr(ml_dtypes, name))
    raise UsageError(f"dtype {name!r} is not supported")


@functools.cache
def item_bytes(dtype: str) -> int:
    return 4 * KEY_DTYPES[dtype][1] if dtype in KEY_DTYPES else numpy_dtype(dtype).itemsize


@functools.cache
def _word(dtype: str) -> np.dtype:
    return WORDS[min(item_bytes(dtype), 4)]


def check_same(left: Iterable[Tensor], right: Iterable[Tensor], sides: tuple[str, str]) -> None:
    """Raises a `MismatchError` that names the first tensor in which two sets differ."""
    ours, theirs = ({tensor.name: tensor for tensor in side} for side in (left, right))
    for name in sorted(ours.keys() | theirs.keys()) if ours != theirs else ():
        if ours.get(name) != theirs.get(name):
            described = [str(side.get(name, "missing")) for side in (ours, theirs)]
            raise MismatchError(
                f"tensor {name!r} is {described[0]} in {sides[0]} but {described[1]} in {sides[1]}"
            )
