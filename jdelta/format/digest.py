"""The parts of the digest that do not touch weights: keys, and the digest of a whole tree.

A *sum* is two uint32 lanes, which add with wrap-around. The backends compute them.
"""

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jdelta.format import affine
from jdelta.format.affine import Piece
from jdelta.format.tensor import Tensor

# Odd multipliers with well-mixed bits. The first is 2**32 over the golden ratio.
STEP, FIRST, SECOND = 0x9E3779B1, 0x7FEB352D, 0x846CA68B
_ZERO = np.frombuffer(bytes(8), np.uint32)


class Segment(NamedTuple):
    """A piece whose source positions share their high 32 bits, which are folded into the key."""

    key: tuple[int, int]
    piece: Piece  # From the low 32 bits of a tensor's positions.


def segments(name: str, piece: Piece) -> list[Segment]:
    """Splits a piece of tensor `name`, so that kernels need only 32-bit arithmetic."""
    keyed = []
    for high, part in _by_high_bits(piece):
        value = xxhash.xxh3_64_intdigest(name.encode(), seed=high)
        keyed.append(Segment((value & 0xFFFFFFFF, value >> 32), part))
    return keyed


@functools.lru_cache(1 << 14)
def _by_high_bits(piece: Piece) -> tuple[tuple[int, Piece], ...]:
    """Lists the high 32 bits of a piece's source positions, each with a part that has the low."""
    return tuple(
        (high, part._replace(src=part.src & 0xFFFFFFFF))
        for high in range(piece.src >> 32, (piece.src_end - 1 >> 32) + 1)
        for part in affine.clip_source(piece, range(high << 32, high + 1 << 32))
    )


def total(sums: Iterable[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.add, sums, _ZERO)


def to_hex(sums: Iterable[np.ndarray]) -> str:
    return to_bytes(np.array(list(sums))).hex()


def to_bytes(sums: np.ndarray) -> bytes:
    return sums.astype("<u4").tobytes()


def from_hex(text: str) -> np.ndarray:
    return from_bytes(bytes.fromhex(text))


def from_bytes(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<u4").reshape(-1, 2)


def by_row(sums: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Adds each of `sums` to the total that `rows` names. Returns uint32[count, 2]."""
    totals = np.zeros((count, 2), np.uint32)
    np.add.at(totals, rows, sums)
    return totals


class TreeDigest:
    """A function from a row of sums for each of some tensors to their digest, a hex string."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._order = sorted(range(len(tensors)), key=lambda row: tensors[row].name)
        fields = [_header(tensors[row]) + bytes(8) for row in self._order]
        self._blank = np.frombuffer(b"".join(fields), np.uint8)
        ends = np.cumsum(list(map(len, fields)), dtype=int)
        self._places = (ends[:, None] + np.arange(-8, 0)).reshape(-1)  # Of the sums' bytes.

    def __call__(self, sums: np.ndarray) -> str:
        data = self._blank.copy()
        data[self._places] = np.frombuffer(to_bytes(sums[self._order]), np.uint8)
        return xxhash.xxh3_128_hexdigest(data.data)


@functools.lru_cache(1 << 16)
def _header(tensor: Tensor) -> bytes:
    """Returns a tensor's name, dtype and shape as the digest hashes them."""
    shape = struct.pack(f"<{len(tensor.shape)}Q", *tensor.shape)
    fields = tensor.name.encode(), tensor.dtype.encode(), shape
    return b"".join(struct.pack("<Q", len(field)) + field for field in fields)
