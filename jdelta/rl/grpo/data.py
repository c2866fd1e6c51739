"""A run's datasets: checking their rows, and the order in which it meets them."""

import functools
import itertools
import json
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from jdelta import notices
from jdelta.engine.prompts import is_written_out, parse_messages
from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl.rollout.episodes import Example
from jdelta.rl.user_code import own_copy

Row = Mapping[str, Any]
Datasets = Iterable[Row] | Mapping[str, Iterable[Row]]

_MOST_CHECKED = 100_000  # Rows. A dataset may make each on demand, and have billions.


class DatasetIdentity(msgspec.Struct, frozen=True):
    """A dataset's length and hash, by which a run that resumes sees whether it has changed."""

    rows: int | None  # None if it cannot be indexed.
    hash: str


class Dataset:
    """The rows of a dataset, in an order that depends only on the seed and the position.

    With a seed, what can be indexed is shuffled for each epoch. The rest is read as it comes.
    """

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
        self._prompt_type = _column_type(dataset, "prompt")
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

    def sample(self) -> Iterator[Example]:
        """Yields examples that stand for it: all, or of very many an even sample, or the first."""
        if self.size is None:
            return iter([_example(0, self.first)])
        return map(self._at, range(0, self.size, -(-self.size // _MOST_CHECKED)))

    @property
    def is_sampled(self) -> bool:
        """Whether there are too many rows for `sample` to have them all."""
        return (self.size or 0) > _MOST_CHECKED

    def all(self) -> list[Row]:
        """Returns every row, in the dataset's own order."""
        rows = self._dataset if self._is_indexed else self._replay
        return list(itertools.starmap(self._checked, enumerate(rows)))

    def starting_at(self, position: int) -> Iterator[Example]:
        """Yields examples without end. Each one's position in the run is its group."""
        drawn: Iterator[Example] = map(self._shuffled, itertools.count(position))
        if not self._is_indexed:
            drawn = itertools.islice(self._in_order(), position, None)
        return (example._replace(group=group) for group, example in enumerate(drawn, position))

    def _shuffled(self, position: int) -> Example:
        epoch, place = divmod(position, len(self._dataset))
        if self._seed is None:
            return self._at(place)
        return self._at(int(_permutation(self._seed % 2**64, epoch, len(self._dataset))[place]))

    def _at(self, number: int) -> Example:
        return _example(number, self._checked(number, self._dataset[number]))

    def _in_order(self) -> Iterator[Example]:
        trail = xxhash.xxh3_128()
        while True:
            for number, given in enumerate(self._replay):
                row = self._checked(number, given)
                trail.update(_serialised(row))
                yield _example(number, row)._replace(trail=trail.hexdigest())

    def _checked(self, number: int, row: Any) -> Row:
        if not isinstance(row, Mapping) or (self._needs_prompts and row.get("prompt") is None):
            hint = f"; its keys are {notices.listing(row)}" if isinstance(row, Mapping) else ""
            raise UsageError(f"row {number} of {self._what} has no 'prompt'{hint}")
        if isinstance(row.get("prompt"), str) and is_written_out(row["prompt"]):
            return {**row, "prompt": parse_messages(row["prompt"], f"the prompt of row {number}")}
        if self._prompt_type is not None and "prompt" in row:
            return {**row, "prompt": without_padding(row["prompt"], self._prompt_type)}
        return row


def validate_dataset(
    dataset: Dataset, check: Callable[[Example], int], most_drawn: int
) -> tuple[DatasetIdentity, int]:
    """Raises for a prompt that would stop the run later.

    Args:
        check: Raises for a bad example, or returns its prompt's length in tokens.
        most_drawn: How many rows the run may use.

    Returns:
        The dataset's identity, and the length of the longest prompt that was seen.
    """
    hashed = xxhash.xxh3_128()
    wait = notices.Wait()
    refused: list[str] = []
    longest = 0
    for example in dataset.sample():
        hashed.update(_serialised(example.row))
        wait.mention("checking the dataset's prompts before the first step")
        try:
            longest = max(longest, check(example))
        except UsageError as error:
            refused.append(str(error))
    if refused or dataset.is_sampled:
        for example in itertools.islice(dataset.starting_at(0), min(most_drawn, dataset.size or 1)):
            check(example)
    if refused:
        logger.warning(
            "%s. This run will not draw it, but a longer one would stop at it (rows like this: %d)",
            refused[0],
            len(refused),
        )
    return DatasetIdentity(dataset.size, hashed.hexdigest()), longest


def evaluation_sets(datasets: Datasets, needs_prompts: bool) -> dict[str, list[Example]]:
    """Reads one dataset or a dict of them, and returns their examples by their metrics' prefix.

    Every evaluation of them draws the same noise.
    """
    named: Mapping[Any, Any] = datasets if isinstance(datasets, Mapping) else {None: datasets}
    groups = itertools.count(-1, -1)
    sets = {}
    for name, rows in named.items():
        what = "eval_dataset" if name is None else f"eval_dataset[{name!r}]"
        numbered = enumerate(Dataset(rows, what=what, needs_prompts=needs_prompts).all())
        examples = [Example(row, f"row {i} of {what}", next(groups)) for i, row in numbered]
        sets["eval_" if name is None else f"eval_{name}_"] = examples
    return sets


def _example(number: int, row: Row) -> Example:
    return Example(row, f"the prompt of row {number}")


def _serialised(row: Row) -> bytes:
    """Returns bytes that are the same for equal rows in any process. Objects count by type."""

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
            elif following := list(itertools.islice(self._source, 1)):
                (row,) = own_copy(following)  # A generator may fill one dict again and again.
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


def _column_type(dataset: Any, name: str) -> Any:
    """Returns the Arrow type of a Hugging Face dataset's column, or for other datasets None."""
    schema = getattr(getattr(dataset, "features", None), "arrow_schema", None)
    return schema.field(name).type if schema is not None and name in schema.names else None


def without_padding(value: Any, kind: Any, is_argument: bool = False) -> Any:
    """Returns a prompt of an Arrow type, less the nulls among its tool calls' arguments.

    A struct has every key that any row has, so a call gets a null for each argument of the others.
    In JSON, a null was written as one, and stays.
    """
    if isinstance(value, Mapping) and isinstance(kind, pa.StructType):
        types = {field.name: field.type for field in kind}
        return {
            key: without_padding(x, types.get(key), is_argument or key == "arguments")
            for key, x in value.items()
            if x is not None or not is_argument
        }
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and isinstance(value, list) and kind.value_type.num_fields:
        return [without_padding(x, kind.value_type, is_argument) for x in value]
    return value
