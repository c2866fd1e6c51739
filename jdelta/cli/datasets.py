"""Reads the command's prompts from JSONL, JSON, CSV or Parquet, with `json`, `csv` and PyArrow."""

import contextlib
import csv
import itertools
import json
import os
import pathlib
import re
import statistics
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from jdelta.engine.prompts import is_written_out, parse_messages
from jdelta.errors import UsageError
from jdelta.notices import logger

Row = dict[str, Any]
_Numbered = Iterator[tuple[str, Any]]  # Each record after its place, such as "line 3".

_HINT = "; --prompt-column names another"
_MOST_TITLE_LINES = 20
_NUMBER = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|inf)")
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BOOLEANS = {"true": True, "false": False}


def read_dataset(
    path: str | os.PathLike[str], chat: bool = False, column: str = "prompt"
) -> list[Row]:
    """Reads rows with a "prompt", from `column`. With `chat`, text becomes a user's message."""
    suffix = pathlib.Path(path).suffix.lower()
    text = None if suffix in (".parquet", ".pq") else _read_as_it_is(path)
    try:
        if text is None:
            records = _parquet(path, column)
        elif _is_json(suffix, text):
            records = _json(_with_newlines(text))
        else:
            records = _typed(path, dict(_table(_with_newlines(text), column)), column)
        rows = [_row(place, record, chat, column) for place, record in records]
    except ValueError as error:
        raise UsageError(f"{path}, {error}") from None
    if not rows:
        raise UsageError(f"{path} has no prompts")
    columns = dict.fromkeys(key for row in rows for key in row)
    return [columns | row for row in rows]


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, 16 or 32, with or without a byte order mark, and with any line ending."""
    return re.sub(r"\r\n?", "\n", _read_as_it_is(path))


def _with_newlines(text: str) -> str:
    """Changes the first line's kind of ending to "\\n". Any other kind may be part of a value."""
    ending = re.search(r"\r*\n|\r", text)
    if not ending or ending[0] == "\n":
        return text
    # On Windows, Python's `csv` writes "\r\r\n" into a file that was opened as usual.
    return re.sub(r"\r+\n" if "\n" in ending[0] else "\r", "\n", text)


def _read_as_it_is(path: str | os.PathLike[str]) -> str:
    try:
        data = pathlib.Path(path).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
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
        listed = ", ".join(map(repr, record))
        raise ValueError(
            f'{place}: expected one "{column}", and the keys are {listed}{_HINT * (not keys)}'
        )
    prompt = record.pop(keys[0]) if _is_called(column, "prompt") else record[keys[0]]
    if "prompt" in record:
        raise ValueError(f'{place}: the prompts are in "{column}", so rename the column "prompt"')
    if not (
        prompt.strip() if isinstance(prompt, str) else isinstance(prompt, list | dict) and prompt
    ):
        raise ValueError(f"{place}: the prompt must be text, messages or token ids, not {prompt!r}")
    if isinstance(prompt, dict) and "role" not in prompt and "0" in prompt:
        raise ValueError(f"{place}: this is a whole table; give pandas' to_json orient='records'")
    if isinstance(prompt, str) and is_written_out(prompt):
        prompt = parse_messages(prompt, f"{place}: the prompt")
    elif isinstance(prompt, str) and chat:
        prompt = [{"role": "user", "content": prompt}]
    return {"prompt": prompt} | record


def _is_called(name: str, column: str) -> bool:
    return name.strip().lower() == column.strip().lower()


def _parquet(path: str | os.PathLike[str], column: str) -> _Numbered:
    from jdelta.rl.grpo.data import without_padding  # It imports JAX, which takes seconds.

    try:
        with pathlib.Path(path).expanduser().open("rb") as file:
            records, types = _read_parquet(file)
    except OSError as error:
        raise ValueError(f"reading it failed: {error.strerror}") from None
    prompts = [name for name in types if _is_called(name, column)]
    for number, record in enumerate(records, 1):
        unpadded = {name: without_padding(record[name], types[name]) for name in prompts}
        yield f"row {number}", record | unpadded


def _is_json(suffix: str, text: str) -> bool:
    looks_so = suffix.startswith(".json") or text.lstrip().startswith(("{", "["))
    return looks_so and suffix not in (".csv", ".tsv")


def _json(text: str) -> _Numbered:
    """Reads any run of JSON values: objects on one line each or on many, or an array of them."""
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
    """Reads the rows of a CSV file, with each cell's text as it was written.

    Spaces around an unquoted cell are taken for padding only if the header has some too.
    """
    lines = text.lstrip("\ufeff").split("\n")
    skipped, delimiter = _find_header(lines, column)
    del lines[:skipped]
    is_padded = any(name != name.strip() for name in lines[0].split(delimiter))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=is_padded,
        strict=True,
    )
    start = 0  # The index of the row's first line.
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"line {skipped + 1}: two columns are both called {repeated[0]!r}")
        start = reader.line_num
        for cells in reader:
            place = f"line {skipped + start + 1}"
            written = "\n".join(lines[start : reader.line_num])
            start = reader.line_num
            if len(names) == 1 and len(cells) > 1:  # Then a comma is part of the text.
                cells = [written]
            # No program leaves a quote unquoted, so a person has typed a space before it.
            is_typed = any(re.match(r'\s+"', x) and _quoted(x) not in written for x in cells)
            if is_typed:
                cells = next(csv.reader([written], delimiter=delimiter, skipinitialspace=True))
            if is_padded or is_typed:
                cells = [x if _quoted(x) in written else x.strip() for x in cells]
            if "".join(cells).strip() and [cell.strip() for cell in cells] != names:
                yield place, _named(place, names, cells, delimiter)
    except csv.Error as error:
        raise ValueError(f"line {skipped + start + 1}: {error}; check its quotes") from None


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _named(place: str, names: list[str], cells: list[str], delimiter: str) -> Row:
    """Returns a row's cells by name. A column that has none is named as pandas would name it."""
    count = max(index for index, name in enumerate(names, 1) if name)
    if "".join(cells[count:]).strip():
        raise ValueError(
            f"{place}: there are {len(cells)} values for {count} columns; put quotes around any "
            f"that holds {delimiter!r}, or give each column a name"
        )
    pairs = enumerate(itertools.zip_longest(names[:count], cells[:count], fillvalue=""))
    return {name or f"Unnamed: {index}": cell for index, (name, cell) in pairs if name or cell}


def _find_header(lines: list[str], column: str) -> tuple[int, str]:
    """Returns the index of the first line with the column, and the delimiter that it has.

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
    """Makes a column numbers or booleans if all of its cells are, and says which type it got."""
    names = dict.fromkeys(name for record in records.values() for name in record)
    for name in [name for name in names if not _is_called(name, column)]:
        cells = {place: record.get(name, "") for place, record in records.items()}
        values = {place: _value(cell.strip()) for place, cell in cells.items() if cell.strip()}
        kinds = {place: _kind(value) for place, value in values.items()}
        usual = statistics.mode(kinds.values()) if kinds else "text"
        odd = [place for place, kind in kinds.items() if kind != usual]
        if usual == "text" or odd:
            values = {place: cell for place, cell in cells.items() if cell}
        for place, record in records.items():
            record[name] = values.get(place)
        if usual != "text" and odd:
            why = f"{odd[0]} has {cells[odd[0]][:40]!r}"
            logger.warning("%s: the column %r is text in every row, since %s", path, name, why)
        else:
            logger.info("%s: the column %r is %s", path, name, usual)
    yield from records.items()


def _value(text: str) -> Any:
    """Parses a number as JSON or pandas writes one, or a boolean, or else returns the text."""
    if _NUMBER.fullmatch(text):
        return json.loads(text.replace("inf", "Infinity"))
    return _BOOLEANS.get(text.lower(), text)


def _kind(value: Any) -> str:
    return {str: "text", bool: "booleans"}.get(type(value), "numbers")


def _read_parquet(file: BinaryIO) -> tuple[list[Row], dict[str, Any]]:
    """Reads a Parquet file's rows, and the Arrow type of each column. It raises `ValueError`.

    `datasets` could, but it reads 0.3 in JSON as 0.30000000000000004, and refuses long integers.
    """
    try:
        table = parquet.ParquetFile(file).read()
        types = dict(zip(table.schema.names, table.schema.types, strict=True))
        if len(types) < table.num_columns:
            raise ValueError("two of its columns have one name")
        columns = list(map(_values, table.columns))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise ValueError(f"reading it as Parquet failed: {error}") from None
    return [dict(zip(types, values, strict=True)) for values in zip(*columns, strict=True)], types


def _values(column: pa.ChunkedArray) -> list[Any]:
    """Returns a column's values, whichever libraries have registered extension types."""
    arrays = (x.storage if isinstance(x, pa.ExtensionArray) else x for x in column.chunks)
    return [_decoded(value, column.type) for array in arrays for value in array.to_pylist()]


def _decoded(value: Any, kind: Any) -> Any:
    """Returns a value as it was written. PyArrow leaves JSON as text, and a map as pairs."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.StructType):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(kind, pa.MapType):
        return {key: _decoded(x, kind.item_type) for key, x in value}
    if isinstance(kind, _LISTS) and not pa.types.is_primitive(kind.value_type):
        return [_decoded(x, kind.value_type) for x in value]
    return value
