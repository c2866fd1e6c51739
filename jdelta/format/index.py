"""Indexes: a record for each chunk of a version, with its sum and the place of its payload.

Records have one size, so a reader can work out where those of its own chunks are, and read no
others. Each has a check of its own for that reason.
"""

import binascii
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from jdelta.errors import FormatError
from jdelta.format import digest
from jdelta.format.codecs import Codec
from jdelta.format.parts import Payload

RECORD_BYTES = 24
PART_RECORDS = 1 << 18  # In each of the parts that hold a host's index, but for the last.
INLINE_RECORDS = 1 << 15  # Writers put an index of no more in the manifest, to save a request.

_SUM_BYTES = 8
_CHECKED_BYTES = 22
_CODECS = {int(codec): codec for codec in Codec}
_LOW_26 = (1 << 26) - 1
_LOW_25 = (1 << 25) - 1


class Records(NamedTuple):
    """The sums and payloads that a version has for some chunks."""

    sums: np.ndarray  # uint32[chunks, 2], after the change.
    payloads: Sequence[Payload | None]  # None if the chunk did not change.

    def take(self, places: np.ndarray) -> "Records":
        return Records(self.sums[places], [self.payloads[place] for place in places.tolist()])


# Gives the records of some chunks, by their ascending numbers. It may read from a store.
Index = Callable[[np.ndarray], Records]


def pack(records: Records) -> bytes:
    """Returns the records as they are stored, `RECORD_BYTES` for each."""
    sums = digest.to_bytes(records.sums)
    packed = []
    for at, payload in zip(range(0, len(sums), _SUM_BYTES), records.payloads, strict=True):
        fields = 0
        if payload:
            codec, _, part, offset, size, checksum = astuple(payload)
            fields = codec | size << 3 | offset << 29 | part << 55 | (checksum & 0xFFFFFFFF) << 80
        body = sums[at : at + _SUM_BYTES] + fields.to_bytes(_CHECKED_BYTES - _SUM_BYTES, "little")
        packed.append(body + _check_of(body))
    return b"".join(packed)


def as_rows(data: bytes) -> np.ndarray:
    """Views packed records as uint8[records, RECORD_BYTES]."""
    return np.frombuffer(data, np.uint8).reshape(-1, RECORD_BYTES)


def unpack(rows: np.ndarray, hosts: np.ndarray, what: str) -> Records:
    """Decodes and checks packed records, given the host that wrote each."""
    data = rows.tobytes()
    payloads: list[Payload | None] = []
    for at, host in zip(range(0, len(data), RECORD_BYTES), hosts.tolist(), strict=True):
        body = data[at : at + _CHECKED_BYTES]
        fields = int.from_bytes(body[_SUM_BYTES:], "little")
        codec = _CODECS.get(fields & 7)
        if data[at + _CHECKED_BYTES : at + RECORD_BYTES] != _check_of(body) or (
            fields and not codec
        ):
            raise FormatError(f"{what} is damaged: a chunk's record fails its check")
        size = fields >> 3 & _LOW_26
        offset = fields >> 29 & _LOW_26
        part = fields >> 55 & _LOW_25
        payloads.append(Payload(codec, host, part, offset, size, fields >> 80) if codec else None)
    return Records(rows[:, :_SUM_BYTES].copy().view("<u4"), payloads)


def _check_of(body: bytes) -> bytes:
    return binascii.crc_hqx(body, 0xFFFF).to_bytes(2, "little")
