"""Reading prompts from JSONL, JSON, CSV or Parquet. `json`, `csv` and PyArrow do the parsing."""

import contextlib
import csv
import io
import json
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from jdelta.errors import UsageError
from jdelta.notices import logger
from jdelta.rl import messages

Row = dict[str, Any]
_Numbered = Iterator[tuple[str, Any]]  # Each record after its place, such as "line 3".

_HINT = "; --prompt-column names another"
_MOST_TITLE_LINES = 20
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def read(path: str | os.PathLike[str], chat: bool = False, column: str = "prompt") -> list[Row]:
    """Rows with a "prompt", from `column`. With `chat`, text becomes a user's message."""
    suffix = pathlib.Path(path).suffix.lower()
    text = None if suffix in (".parquet", ".pq") else read_text(path)
    try:
        if text is None:
            records = _parquet(path)
        elif _is_json(suffix, text):
            records = _json(text)
        else:
            records = _typed(path, dict(_table(text, column)), column)
        rows = [_row(place, record, chat, column) for place, record in records]
    except ValueError as error:
        raise UsageError(f"{path}, {error}") from None
    if not rows:
        raise UsageError(f"{path} has no prompts")
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def read_text(path: str | os.PathLike[str]) -> str:
    """UTF-8, 16 or 32, with or without a byte order mark, and with any line ending."""
    try:
        data = pathlib.Path(path).expanduser().read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text; is it compressed, in another "
            "encoding, or Parquet whose name does not end in .parquet?"
        ) from None


def _row(place: str, record: Any, chat: bool, column: str) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f'{place}: expected an object with a "{column}"')
    keys = [key for key in record if _is_called(key, column)]
    if len(keys) != 1:
        found = ", ".join(map(repr, record))
        raise ValueError(
            f'{place}: expected one "{column}", and the keys are {found}{_HINT * (not keys)}'
        )
    prompt = record.pop(keys[0]) if _is_called(column, "prompt") else record[keys[0]]
    if "prompt" in record:
        raise ValueError(f'{place}: the prompts are in "{column}", so rename the column "prompt"')
    if not (
        prompt.strip() if isinstance(prompt, str) else isinstance(prompt, list | dict) and prompt
    ):
        raise ValueError(f"{place}: the prompt must be text, messages or token ids, not {prompt!r}")
    if isinstance(prompt, str) and messages.is_written_out(prompt):
        prompt = messages.parse(prompt, f"{place}: the prompt")
    elif isinstance(prompt, str) and chat:
        prompt = [{"role": "user", "content": prompt}]
    return {"prompt": prompt} | record


def _is_called(name: str, column: str) -> bool:
    return name.strip().lower() == column.strip().lower()


def _parquet(path: str | os.PathLike[str]) -> _Numbered:
    from pyarrow import ArrowException, parquet  # It is slow to import.

    try:
        with pathlib.Path(path).expanduser().open("rb") as file:
            records = parquet.ParquetFile(file).read().to_pylist()
    except (OSError, ArrowException) as error:
        raise ValueError(f"reading it as Parquet failed: {error}") from None
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _is_json(suffix: str, text: str) -> bool:
    looks_so = suffix.startswith(".json") or text.lstrip().startswith(("{", "["))
    return looks_so and suffix not in (".csv", ".tsv")


def _json(text: str) -> _Numbered:
    """Any run of JSON values: objects on one line each or on many, or an array of them."""
    decoder, blank = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    at, line = 0, 1
    while (start := blank.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {line}" if text[start] == "{" else f"line {error.lineno}"
            raise ValueError(
                f"{where}: this is not JSON: {error.msg} (column {error.colno})"
            ) from None
        if isinstance(value, list):
            yield from ((f"item {i} of the array", item) for i, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _table(text: str, column: str) -> _Numbered:
    lines = text.lstrip("\ufeff").split("\n")
    skipped, delimiter = _find_header(lines, column)
    del lines[:skipped]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    place = f"line {skipped + 1}"
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"{place}: two columns are both called {repeated[0]!r}")
        place = f"line {skipped + reader.line_num + 1}"
        for found in reader:
            if len(names) == 1 and len(found) > 1:  # Then a comma is part of the text.
                found = [lines[reader.line_num - 1]]
            cells = [cell.strip() for cell in found]
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{place}: there are {len(cells)} values for {len(names)} columns; put quotes "
                    f"around any that holds {delimiter!r}"
                )
            if any(cells) and cells != names:
                pairs = zip(names, cells + [""] * len(names), strict=False)
                yield place, {name: cell for name, cell in pairs if name or cell}
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(f"{place}: {error}; check its quotes") from None


def _find_header(lines: list[str], column: str) -> tuple[int, str]:
    """The index of the first line with the column, and the delimiter that it has.

    A sniffer that read the rows too would take the commas and quotes of prose for the table's own.
    """
    pattern = rf'(.*?[,;\t|])?[\s"]*{re.escape(column.strip())}[\s"]*?([,;\t|].*)?'
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        if header := re.fullmatch(pattern, line, re.IGNORECASE):
            beside = (header[1] or "")[-1:] + (header[2] or "")[:1]
            with contextlib.suppress(csv.Error):
                return index, csv.Sniffer().sniff(line, beside).delimiter if beside else ","
    raise ValueError(f'line 1: no column is called "{column}" in {lines[0][:80]!r}{_HINT}')


def _typed(path: str | os.PathLike[str], records: dict[str, Row], column: str) -> _Numbered:
    """Gives cells the types that JSON would, and says so: a column is numbers only if all is."""
    if unnamed := [place for place, record in records.items() if record.pop("", None)]:
        logger.warning("%s: a column with no name is left out, from %s on", path, unnamed[0])
    for name in [name for name in next(iter(records.values()), {}) if not _is_called(name, column)]:
        cells = {place: record[name] for place, record in records.items() if record[name]}
        texts = [place for place, cell in cells.items() if not _NUMBER.fullmatch(cell)]
        for record in records.values():
            cell = record[name]
            record[name] = json.loads(cell) if cell and not texts else cell or None
        if texts:
            say = logger.warning if len(texts) < len(cells) else logger.info
            why = f"{texts[0]} has {cells[texts[0]][:40]!r}"
            say("%s: the column %r is text in every row, since %s", path, name, why)
        else:
            logger.info("%s: the column %r is numbers, since every value is one", path, name)
    yield from records.items()
