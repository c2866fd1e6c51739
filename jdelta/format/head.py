"""The head: a stream's only mutable object."""

import struct
from typing import NamedTuple, Self

from jdelta.errors import FormatError
from jdelta.format import envelope

_BODY = struct.Struct("<16sqq")
HEAD_BYTES = envelope.HEADER_BYTES + _BODY.size  # Fixed, so that one bounded read gets it.


class Head(NamedTuple):
    """A stream's id, and the range of versions that it holds."""

    id: str  # Of the stream.
    newest: int  # A hint: later versions may exist. -1 before the first.
    oldest: int  # Anything before it may have been deleted.

    def to_bytes(self) -> bytes:
        return envelope.seal(_BODY.pack(bytes.fromhex(self.id), self.newest, self.oldest))

    @classmethod
    def from_bytes(cls, data: bytes, what: str) -> Self:
        body = envelope.unseal(data, what)
        if len(body) == _BODY.size:
            stream, newest, oldest = _BODY.unpack(body)
            if -1 <= newest < 1 << 62 and 0 <= oldest <= max(newest, 0):
                return cls(stream.hex(), newest, oldest)
        raise FormatError(f"{what} is damaged")
