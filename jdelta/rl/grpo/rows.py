"""The order in which a run meets its dataset. It depends only on the seed and the position."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jdelta.errors import UsageError

Row = Mapping[str, Any]


class Rows:
    """What can be indexed is shuffled for each epoch. Anything else is read as it comes."""

    def __init__(self, dataset: Iterable[Row], seed: int) -> None:
        if isinstance(dataset, str | Mapping) or not isinstance(dataset, Iterable):
            raise UsageError(f"train_dataset must be rows, not a {type(dataset).__name__}")
        self._dataset: Any = dataset
        self._seed = seed % 2**64
        self._indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        self._source = iter(dataset)
        self._head = list(itertools.islice(self._source, 1))
        if not self._head:
            raise UsageError("train_dataset is empty")
        self.first = _checked(0, self._head[0])[1]
        for index, row in enumerate(dataset if isinstance(dataset, list) else ()):
            _checked(index, row)

    def starting_at(self, position: int) -> Iterator[tuple[int, Row]]:
        """Rows with their indices, without end."""
        if self._indexed:
            return itertools.starmap(_checked, map(self._shuffled, itertools.count(position)))
        rows = enumerate(itertools.chain(self._head, self._source))
        return itertools.starmap(_checked, itertools.islice(itertools.cycle(rows), position, None))

    def _shuffled(self, position: int) -> tuple[int, Row]:
        epoch, place = divmod(position, len(self._dataset))
        index = int(_permutation(self._seed, epoch, len(self._dataset))[place])
        return index, self._dataset[index]


@functools.lru_cache(1)
def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def _checked(index: int, row: Any) -> tuple[int, Row]:
    if not isinstance(row, Mapping) or row.get("prompt") is None:
        raise UsageError(f"row {index} of train_dataset has no 'prompt'")
    return index, row
