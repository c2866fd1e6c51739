"""Safetensors files, on this machine or in a bucket, a few tensors at a time.

The library checks a header only in a whole local file. Its NumPy side knows no fp8, and writes only
from a dict that is all in memory. So both the checks and the moving of bytes are done here.
"""

import dataclasses
import itertools
import json
import pathlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from jdelta import threads
from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor, item_bytes, numpy_dtype
from jdelta.interop import locations
from jdelta.interop.groups import Source
from jdelta.interop.locations import Location

REQUEST_BYTES = 4 << 20  # Small enough that a group is many requests, side by side.
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MAX_FILE_BYTES = 1 << 48
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_FILE_BYTES)]

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class TensorLocation(NamedTuple):
    """A tensor, and the file and offset at which its bytes begin."""

    tensor: Tensor
    path: Location
    offset: int


class Header(NamedTuple):
    """One file's metadata, and the locations of its tensors."""

    path: Location
    metadata: dict[str, str]
    places: dict[str, TensorLocation]


class _Entry(msgspec.Struct):
    """A tensor in a header."""

    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


@dataclasses.dataclass
class _Request:
    """Consecutive bytes of a file, and the parts of arrays that they fill."""

    first: TensorLocation  # The tensor in which it starts.
    start: int
    size: int = 0
    buffers: list[memoryview] = dataclasses.field(default_factory=list)


class SafetensorsFiles(Mapping[str, np.ndarray]):
    """The tensors of some files, read on demand."""

    def __init__(self, *paths: Location) -> None:
        self.metadata: dict[str, str] = {}
        self._places: dict[str, TensorLocation] = {}
        for header in read_headers(paths):
            for name in sorted(header.places.keys() & self._places.keys()):
                raise UsageError(
                    f"tensor {name!r} is in both {self._places[name].path} and {header.path}"
                )
            self.metadata |= header.metadata
            self._places |= header.places

    @property
    def headers(self) -> dict[str, Tensor]:
        return {name: place.tensor for name, place in self._places.items()}

    @property
    def source(self) -> Source:
        return Source(list(self.headers.values()), self._load)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._load([name])[0]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def _load(self, names: Sequence[str]) -> list[np.ndarray]:
        return load([self._places[name] for name in names])


def read_headers(paths: Iterable[Location]) -> list[Header]:
    """Reads the files' headers side by side, and checks each against its file's length."""

    def read(path: Location) -> Header:
        try:
            return _read_header(path)
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot read {path} as safetensors: {reason}") from None

    return list(threads.transfer(read, paths))


def load(places: Sequence[TensorLocation]) -> list[np.ndarray]:
    """Reads the tensors' values. Neighbours in a file share a request, and requests overlap."""
    arrays = [np.empty(place.tensor.nbytes, np.uint8) for place in places]
    for _ in threads.transfer(_send, _requests(places, arrays), lambda request: request.size):
        pass
    return [
        array.view(numpy_dtype(place.tensor.dtype)).reshape(place.tensor.shape)
        for place, array in zip(places, arrays, strict=True)
    ]


def write(
    path: pathlib.Path,
    tensors: Sequence[Tensor],
    arrays: Iterable[np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    """Writes a safetensors file, drawing one of `arrays` for each of `tensors`, and no more."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    aligned = sorted(tensors, key=lambda tensor: -item_bytes(tensor.dtype))
    starts = dict(
        zip(aligned, itertools.accumulate((t.nbytes for t in aligned), initial=0), strict=False)
    )
    for (name, dtype, shape), start in starts.items():
        if dtype not in _CODES or name in header:
            raise UsageError(f"a safetensors file cannot hold the {dtype} tensor {name!r}")
        offsets = start, start + Tensor(name, dtype, shape).nbytes
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(struct.pack("<Q", len(text)) + text)
        for tensor, array in zip(tensors, arrays, strict=False):
            file.seek(first + starts[tensor])
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _read_header(path: Location) -> Header:
    """Reads one file's header, or raises a `ValueError` that says what is wrong with the file."""
    prefix = locations.read_span(path, 0, 8)
    if prefix == b"version ":  # As a pointer of Git LFS begins.
        raise ValueError("it is only a pointer; run git lfs pull")
    length = int.from_bytes(prefix or b"", "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise ValueError("it does not begin with the length of a header")
    if (text := locations.read_span(path, 8, length)) is None:
        raise ValueError("it ends within its header")
    fields = msgspec.json.decode(text, type=dict)
    metadata = msgspec.convert(fields.pop("__metadata__", None) or {}, dict[str, str])
    entries = msgspec.convert(fields, dict[str, _Entry])

    places = {}
    data_start = 8 + length
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise ValueError(f"tensor {name!r} is {entry.dtype}, which is not supported")
        tensor = Tensor(name, _DTYPES[entry.dtype], entry.shape)
        expected = (end, end + tensor.nbytes)
        if entry.data_offsets != expected:
            raise ValueError(f"tensor {name!r} is at {entry.data_offsets}, and not {expected}")
        places[name] = TensorLocation(tensor, path, data_start + end)
        end += tensor.nbytes

    size = data_start + end
    if locations.read_span(path, size - 1, 1) is None:
        raise ValueError(f"it is cut short, at less than the {size:,} bytes that its header gives")
    if locations.read_span(path, size, 1) is not None:
        raise ValueError(f"it goes on past the {size:,} bytes that its header gives")
    return Header(path, metadata, places)


def _requests(places: Sequence[TensorLocation], arrays: Sequence[np.ndarray]) -> list[_Request]:
    """Returns requests of at most `REQUEST_BYTES` that fill `arrays`, and read nothing else."""
    requests: list[_Request] = []
    newest: dict[Location, _Request] = {}  # In each file.
    for place, array in sorted(zip(places, arrays, strict=True), key=lambda pair: pair[0].offset):
        for skipped in range(0, array.size, REQUEST_BYTES):
            buffer = array.data[skipped : skipped + REQUEST_BYTES]
            start = place.offset + skipped
            request = newest.get(place.path)
            if (
                request is None
                or request.start + request.size != start
                or request.size + len(buffer) > REQUEST_BYTES
            ):
                request = newest[place.path] = _Request(place, start)
                requests.append(request)
            request.buffers.append(buffer)
            request.size += len(buffer)
    return requests


def _send(request: _Request) -> None:
    tensor, path, _ = request.first
    try:
        is_whole = locations.read_into(path, request.start, request.buffers)
    except OSError as error:
        raise UsageError(f"cannot read {tensor.name!r} from {path}: {error.strerror}") from None
    if not is_whole:
        raise UsageError(f"{path} was cut short while tensor {tensor.name!r} was being read")
