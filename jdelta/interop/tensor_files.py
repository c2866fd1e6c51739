"""Safetensors files, a tensor at a time.

The library checks each header. Its NumPy side knows no fp8, and writes only from a dict that is
all in memory, so the bytes are moved here.
"""

import itertools
import json
import pathlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors

from jdelta.errors import UsageError
from jdelta.format.tensor import Tensor, item_bytes, numpy_dtype
from jdelta.interop.groups import Source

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


class _Place(NamedTuple):
    tensor: Tensor
    path: pathlib.Path
    offset: int


class Tensors(Mapping[str, np.ndarray]):
    """The tensors of some files, read on demand."""

    def __init__(self, *paths: pathlib.Path) -> None:
        self.metadata: dict[str, str] = {}
        self._places: dict[str, _Place] = {}
        for path in paths:
            try:
                with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
                    header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
                    start = file.tell()
            except (OSError, safetensors.SafetensorError) as error:
                is_tiny = path.is_file() and path.stat().st_size < 1024
                is_pointer = is_tiny and b"git-lfs" in path.read_bytes()
                reason = "it is only a pointer; run git lfs pull" if is_pointer else error
                raise UsageError(f"cannot read {path} as safetensors: {reason}") from None
            self.metadata |= header.pop("__metadata__", None) or {}
            for name, fields in header.items():
                if fields["dtype"] not in _DTYPES:
                    raise UsageError(
                        f"tensor {name!r} in {path} is {fields['dtype']}, which is not supported"
                    )
                if name in self._places:
                    raise UsageError(
                        f"tensor {name!r} is in both {self._places[name].path} and {path}"
                    )
                tensor = Tensor(name, _DTYPES[fields["dtype"]], tuple(fields["shape"]))
                self._places[name] = _Place(tensor, path, start + fields["data_offsets"][0])

    @property
    def headers(self) -> dict[str, Tensor]:
        return {name: place.tensor for name, place in self._places.items()}

    @property
    def source(self) -> Source:
        return Source(list(self.headers.values()), lambda names: [self[name] for name in names])

    def __getitem__(self, name: str) -> np.ndarray:
        tensor, path, offset = self._places[name]
        data = np.fromfile(path, np.uint8, tensor.nbytes, offset=offset)
        if data.size != tensor.nbytes:
            raise UsageError(f"{path} was cut short while tensor {name!r} was being read")
        return data.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def write(
    path: pathlib.Path,
    tensors: Sequence[Tensor],
    arrays: Iterable[np.ndarray],
    metadata: Mapping[str, str],
) -> None:
    """Draws the bytes of each of `tensors` from `arrays` in turn, and no more."""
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
