"""The order in which a run meets its dataset. It depends only on the seed and the position."""

import functools
import itertools
import json
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jdelta import notices
from jdelta.engine.prompts import is_written_out, parse_messages
from jdelta.errors import UsageError
from jdelta.rl import tables
from jdelta.rl.agent.transcript import Group
from jdelta.rl.copies import own_copy

Row = Mapping[str, Any]

_MOST_SURVEYED = 100_000  # Rows. A dataset may make each on demand, and have billions.


class Drawn(NamedTuple):
    number: int  # Of the row in the dataset.
    row: Row
    trail: str = ""  # If the dataset cannot be indexed: a hash of all that has been drawn so far.

    def group(self, request: int, size: int) -> Group:
        return Group(self.row, request, size, f"the prompt of row {self.number}")


class Rows:
    """With a seed, what can be indexed is shuffled for each epoch. The rest is read as it comes."""

    def __init__(
        self,
        dataset: Iterable[Row],
        seed: int | None = None,
        what: str = "train_dataset",
        needs_prompts: bool = True,
    ) -> None:
        if isinstance(dataset, str | Mapping) or not isinstance(dataset, Iterable):
            hint = (
                "; of splits, choose one, as with ['train']" if isinstance(dataset, Mapping) else ""
            )
            raise UsageError(f"{what} must be rows, not a {type(dataset).__name__}{hint}")
        if hasattr(dataset, "iloc"):  # Iterating over it gives the names of its columns.
            raise UsageError(f"{what} must be rows, as from a DataFrame's to_dict('records')")
        self._dataset: Any = dataset
        self._seed = seed
        self._what = what
        self._needs_prompts = needs_prompts
        self._is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        self._prompt_type = tables.column_type(dataset, "prompt")
        source = iter(dataset)
        head = own_copy(list(itertools.islice(source, 1)))
        if not head:
            raise UsageError(f"{what} is empty")
        self.first = self._checked(0, head[0])
        self._replay = _Replay(itertools.chain(head, source))
        for number, row in enumerate(dataset if isinstance(dataset, list) else ()):
            self._checked(number, row)

    @property
    def size(self) -> int | None:
        return len(self._dataset) if self._is_indexed else None

    def survey(self) -> Iterator[Drawn]:
        """Rows that stand for the dataset: all, or of very many an even sample, or the first."""
        if self.size is None:
            return iter([Drawn(0, self.first)])
        return map(self._at, range(0, self.size, -(-self.size // _MOST_SURVEYED)))

    @property
    def is_sampled(self) -> bool:
        """Whether there are too many rows for the survey to have them all."""
        return (self.size or 0) > _MOST_SURVEYED

    def all(self) -> list[Row]:
        """In the dataset's order."""
        rows = self._dataset if self._is_indexed else self._replay
        return list(itertools.starmap(self._checked, enumerate(rows)))

    def starting_at(self, position: int) -> Iterator[Drawn]:
        """Rows without end."""
        if self._is_indexed:
            return map(self._shuffled, itertools.count(position))
        return itertools.islice(self._in_order(), position, None)

    def _shuffled(self, position: int) -> Drawn:
        epoch, place = divmod(position, len(self._dataset))
        if self._seed is None:
            return self._at(place)
        return self._at(int(_permutation(self._seed % 2**64, epoch, len(self._dataset))[place]))

    def _at(self, number: int) -> Drawn:
        return Drawn(number, self._checked(number, self._dataset[number]))

    def _in_order(self) -> Iterator[Drawn]:
        trail = xxhash.xxh3_128()
        while True:
            for number, found in enumerate(self._replay):
                row = self._checked(number, found)
                trail.update(serialised(row))
                yield Drawn(number, row, trail.hexdigest())

    def _checked(self, number: int, row: Any) -> Row:
        if not isinstance(row, Mapping) or (self._needs_prompts and row.get("prompt") is None):
            found = f"; its keys are {notices.listing(row)}" if isinstance(row, Mapping) else ""
            raise UsageError(f"row {number} of {self._what} has no 'prompt'{found}")
        if isinstance(row.get("prompt"), str) and is_written_out(row["prompt"]):
            return {**row, "prompt": parse_messages(row["prompt"], f"the prompt of row {number}")}
        if self._prompt_type is not None and "prompt" in row:
            return {**row, "prompt": tables.without_padding(row["prompt"], self._prompt_type)}
        return row


def serialised(row: Row) -> bytes:
    """Bytes that are the same for equal rows in any process. Objects count by their type alone."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return xxhash.xxh3_128_hexdigest(value)
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    columns = sorted(row.items(), key=lambda item: str(item[0]))
    return json.dumps(columns, default=plain, skipkeys=True).encode()


class _Replay:
    """An iterator that can be read many times. What it has given waits in a file, not in memory."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._count = 0
        self._unpicklable: dict[int, Any] = {}

    @functools.cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def __iter__(self) -> Iterator[Any]:
        offset = 0
        for number in itertools.count():
            self._file.seek(offset)
            if number < self._count:
                row = self._unpicklable.get(number, pickle.load(self._file))
            elif found := list(itertools.islice(self._source, 1)):
                (row,) = own_copy(found)  # A generator may fill one dict again and again.
                self._file.write(self._pickled(number, row))
                self._count += 1
            else:
                return
            offset = self._file.tell()
            yield row

    def _pickled(self, number: int, row: Any) -> bytes:
        try:
            return pickle.dumps(row)
        except Exception:  # Objects refuse it with errors of every kind.
            self._unpicklable[number] = row
            return pickle.dumps(None)


@functools.lru_cache(1)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
