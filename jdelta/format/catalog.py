"""Catalogs: a stream's tensors, how each is cut into chunks, and which host writes which.

None of that changes from one version to the next, so it is stored once. Tensors that are cut alike
share a grid, and nothing here visits a chunk that it was not asked for: a model may have millions.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from jdelta.format import grid
from jdelta.format.digest import TreeDigest
from jdelta.format.grid import Box, Chunk
from jdelta.format.tensor import Tensor

MAX_RANK = 32
MAX_CHUNKS = 1 << 30

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Counts = tuple[Count, ...]


class Grid(Struct, frozen=True, array_like=True):
    """The places at which a tensor is cut into chunks, and the host that writes each."""

    cuts: tuple[Counts, ...]
    hosts: Counts  # The one that writes each chunk.


class CatalogEntry(Struct, frozen=True, array_like=True):
    """A tensor in a catalog. `grid` is an index into the catalog's grids."""

    name: str
    dtype: str
    shape: Annotated[Counts, Meta(max_length=MAX_RANK)]
    grid: Count


class ChunkSubset(NamedTuple):
    """A subset of a catalog's chunks, in the catalog's order."""

    chunks: list[Chunk]
    numbers: np.ndarray  # Each one's place among all the catalog's chunks.
    rows: np.ndarray  # That of its tensor among the tensors.

    def take(self, span: slice) -> "ChunkSubset":
        return ChunkSubset(self.chunks[span], self.numbers[span], self.rows[span])


class Catalog(Struct, frozen=True, dict=True):
    """A stream's tensors in order of name, and their grids. A tensor's index is its *row*."""

    grids: tuple[Grid, ...]
    items: tuple[CatalogEntry, ...]

    def __post_init__(self) -> None:
        if any(a.name >= b.name for a, b in itertools.pairwise(self.items)):
            raise ValueError("its tensors are not in order of name")
        for item in {(x.dtype, x.shape, x.grid): x for x in self.items}.values():
            if item.grid >= len(self.grids):
                raise ValueError(f"tensor {item.name!r} has no grid")
            _check(Tensor(item.name, item.dtype, item.shape), self.grids[item.grid])
        if self.chunk_count > MAX_CHUNKS:
            raise ValueError(f"it has {self.chunk_count} chunks, and the limit is {MAX_CHUNKS}")

    @classmethod
    def of(cls, grids: Mapping[Tensor, Grid]) -> "Catalog":
        """Builds the catalog of some tensors, storing each distinct grid once."""
        distinct: dict[Grid, int] = {}
        items = [
            CatalogEntry(*t, distinct.setdefault(grids[t], len(distinct))) for t in sorted(grids)
        ]
        return cls(tuple(distinct), tuple(items))

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(item.name, item.dtype, item.shape) for item in self.items)

    @functools.cached_property
    def rows(self) -> dict[str, int]:
        return {item.name: row for row, item in enumerate(self.items)}

    @functools.cached_property
    def digest(self) -> TreeDigest:
        """The function from its tensors' sums to their digest."""
        return TreeDigest(self.tensors)

    @functools.cached_property
    def elements(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def chunk_count(self) -> int:
        return int(self._starts[-1])

    def grid(self, row: int) -> Grid:
        return self.grids[self.items[row].grid]

    def boxes(self, row: int) -> tuple[Box, ...]:
        """Returns the boxes of a tensor's chunks."""
        return grid.boxes(self.tensors[row].word_shape, self.grid(row).cuts)

    def is_cut_like(self, other: "Catalog") -> bool:
        """Returns whether the two have the same chunks, whoever writes them."""
        return self is other or (
            self.tensors == other.tensors
            and all(self.grid(row).cuts == other.grid(row).cuts for row in range(len(self.items)))
        )

    def share(self, picks: Mapping[int, Iterable[int]]) -> ChunkSubset:
        """Returns the chunks in `picks`, which maps rows to ascending places among their chunks."""
        chunks: list[Chunk] = []
        places: list[int] = []
        rows: list[int] = []
        for row in sorted(picks):
            tensor = self.tensors[row]
            boxes = self.boxes(row)
            for place in picks[row]:
                chunks.append(Chunk(tensor, boxes[place]))
                places.append(place)
                rows.append(row)
        return ChunkSubset(chunks, self._starts[rows] + np.array(places, int), np.array(rows, int))

    def everything(self) -> ChunkSubset:
        return self.share({row: range(len(self.grid(row).hosts)) for row in range(len(self.items))})

    def written_by(self, host: int) -> ChunkSubset:
        if host not in self._written:
            ours = [[i for i, h in enumerate(x.hosts) if h == host] for x in self.grids]
            self._written[host] = self.share({i: ours[x.grid] for i, x in enumerate(self.items)})
        return self._written[host]

    def hosts(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the host that writes each of some chunks."""
        return self._cells.hosts[self._locate(numbers)[1]]

    def places(self, host: int, numbers: np.ndarray) -> np.ndarray:
        """Returns where some of a host's chunks come among all of its chunks."""
        cells = self._cells
        if host not in self._before:
            in_grid = np.bincount(cells.grids[cells.hosts == host], minlength=len(self.grids))
            counts = in_grid[self._grid_of]
            self._before[host] = (counts.cumsum() - counts).astype(np.int32)
        rows, at = self._locate(numbers)
        return self._before[host][rows] + cells.ranks[at]

    def _locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of some chunks, and their places in `_cells`."""
        rows = self._starts.searchsorted(numbers, "right") - 1
        return rows, self._cells.starts[self._grid_of[rows]] + numbers - self._starts[rows]

    @functools.cached_property
    def _grid_of(self) -> np.ndarray:
        return np.array([item.grid for item in self.items], int)

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        """The number of each tensor's first chunk, and last the count of all."""
        return np.cumsum([0, *(len(self.grids[item.grid].hosts) for item in self.items)])

    @functools.cached_property
    def _cells(self) -> "_Cells":
        counts = [len(x.hosts) for x in self.grids]
        return _Cells(
            starts=np.cumsum([0, *counts]),
            grids=np.repeat(np.arange(len(counts)), counts),
            hosts=np.array([host for x in self.grids for host in x.hosts], int),
            ranks=np.array([rank for x in self.grids for rank in _ranks(x.hosts)], int),
        )

    @functools.cached_property
    def _before(self) -> dict[int, np.ndarray]:
        """A cache, by host, of how many chunks it has before each row."""
        return {}

    @functools.cached_property
    def _written(self) -> dict[int, ChunkSubset]:
        return {}


class _Cells(NamedTuple):
    """The cells of all the grids, end to end."""

    starts: np.ndarray  # Of each grid.
    grids: np.ndarray
    hosts: np.ndarray
    ranks: np.ndarray  # Among the cells of the same grid and host.


def of_one_host(tensors: Iterable[Tensor]) -> Catalog:
    """Returns the catalog of tensors that are not sharded, all written by host 0."""
    grids = {}
    for tensor in tensors:
        cuts = grid.cut(tensor, [grid.whole(tensor.word_shape)])
        grids[tensor] = Grid(cuts, (0,) * len(grid.boxes(tensor.word_shape, cuts)))
    return Catalog.of(grids)


def _ranks(hosts: Sequence[int]) -> list[int]:
    """Returns, for each item, how many before it have the same host."""
    counters: dict[int, itertools.count[int]] = collections.defaultdict(itertools.count)
    return [next(counters[host]) for host in hosts]


def _check(tensor: Tensor, stored: Grid) -> None:
    """Raises a `ValueError` unless a grid fits the tensor and the limits. It builds no chunk."""
    shape = tensor.word_shape
    edges = [(0, *at, max(size, 1)) for size, at in zip(shape, stored.cuts, strict=False)]
    steps = [[b - a for a, b in itertools.pairwise(axis)] for axis in edges]
    if len(stored.cuts) != len(shape) or any(min(axis) <= 0 for axis in steps):
        raise ValueError(f"the cuts of tensor {tensor.name!r} do not fit its shape")
    if math.prod(size or 1 for size in shape) >= 1 << 58:
        raise ValueError(f"tensor {tensor.name!r} is too large")
    count = math.prod(map(len, steps)) if tensor.size else 0
    if len(stored.hosts) != count:
        raise ValueError(f"tensor {tensor.name!r} does not list its {count} chunks")
    if count and math.prod(map(max, steps)) > grid.MAX_CHUNK_WORDS:
        raise ValueError(
            f"a chunk of tensor {tensor.name!r} is over the limit of {grid.MAX_CHUNK_WORDS} words"
        )
