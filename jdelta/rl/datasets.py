"""Reading prompts from JSONL, JSON or CSV, as people and their spreadsheets save them."""

import codecs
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

Row = dict[str, Any]
_Numbered = Iterator[tuple[str, Any]]  # Each record after its place, such as "line 3".

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def read(path: str | os.PathLike[str], chat: bool = False) -> list[Row]:
    """Rows with a "prompt". With `chat`, a prompt that is text becomes a user's message."""
    text, suffix = read_text(path), pathlib.Path(path).suffix.lower()
    is_json = suffix not in (".csv", ".tsv") and (
        suffix.startswith(".json") or text.lstrip().startswith(("{", "["))
    )
    try:
        rows = [_row(*item) for item in (_json(text) if is_json else _table(text))]
    except ValueError as error:
        raise UsageError(f"{path}, {error}") from None
    if not rows:
        raise UsageError(f"{path} has no prompts")
    columns = dict.fromkeys(key for row in rows for key in row)
    for row in rows:
        if chat and isinstance(row["prompt"], str):
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    return [columns | row for row in rows]


def read_text(path: str | os.PathLike[str]) -> str:
    """UTF-8, 16 or 32, with or without a byte order mark, and with any line ending."""
    try:
        data = pathlib.Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8; save the file as that") from None
    return text.lstrip(codecs.BOM_UTF8.decode()).replace("\r\n", "\n").replace("\r", "\n")


def _row(place: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f'{place}: expected an object with a "prompt"')
    keys = [key for key in record if _is_prompt(key)]
    if len(keys) != 1:
        found = ", ".join(map(repr, record))
        raise ValueError(f'{place}: expected one "prompt", and the keys are {found}')
    prompt = record.pop(keys[0])
    if not isinstance(prompt, str | list) or not (
        prompt.strip() if isinstance(prompt, str) else prompt
    ):
        raise ValueError(f"{place}: the prompt must be text, messages or token ids, not {prompt!r}")
    return {"prompt": prompt} | record


def _is_prompt(name: str) -> bool:
    return name.strip().lower() == "prompt"


def _json(text: str) -> _Numbered:
    """Any run of JSON values: objects on one line each or on many, or an array of them."""
    decoder, blank = json.JSONDecoder(), re.compile(r"\s*")
    at, line = 0, 1
    while (start := blank.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {line}" if text[start] == "{" else f"line {error.lineno}"
            raise ValueError(f"{where}: this is not JSON: {error.msg}") from None
        if isinstance(value, list):
            yield from ((f"item {i} of the array", item) for i, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _table(text: str) -> _Numbered:
    skipped, delimiter, body = _find_header(text)
    csv.field_size_limit(max(csv.field_size_limit(), len(body)))
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    records: dict[str, dict[str, Any]] = {}
    place = f"line {skipped + 1}"
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise ValueError(f"{place}: two columns are both called {repeated[0]!r}")
        while (place := f"line {skipped + reader.line_num + 1}") and (
            cells := next(reader, None)
        ) is not None:
            if len(names) == 1:  # With no other column, a delimiter can only be part of the text.
                cells = cells if len(cells) < 2 else [body.split("\n")[reader.line_num - 1]]
            cells = [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{place}: there are {len(cells)} values for {len(names)} columns; put quotes "
                    f"around any that holds {delimiter!r}"
                )
            if any(cells) and cells != names:
                records[place] = {
                    n: c for n, c in zip(names, cells + [""] * len(names), strict=False) if n
                }
    except csv.Error as error:
        raise ValueError(f"{place}: {error}; check its quotes") from None
    for name in filter(None, names):
        _type_column(list(records.values()), name)
    yield from records.items()


def _find_header(text: str) -> tuple[int, str, str]:
    """The lines before the header, the delimiter, and the text from the header on."""
    lines = text.split("\n")
    for number, line in enumerate(lines[:20]):
        for delimiter in _DELIMITERS:
            if any(map(_is_prompt, line.replace('"', "").split(delimiter))):
                return number, delimiter, "\n".join(lines[number:])
    raise ValueError(f'line 1: no column is called "prompt" in {lines[0][:80]!r}')


def _type_column(records: list[Row], name: str) -> None:
    """Gives cells the types that JSON would: a column is numbers only if all of it is."""
    cells = [record[name] for record in records]
    numeric = all(_NUMBER.fullmatch(cell) for cell in cells if cell)
    for record, cell in zip(records, cells, strict=True):
        if not _is_prompt(name):
            record[name] = json.loads(cell) if cell and numeric else cell or None
        elif re.match(r'\[\s*\{\s*"', cell):  # Chat messages.
            with contextlib.suppress(ValueError):
                record[name] = json.loads(cell)
