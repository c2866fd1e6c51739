"""Reading prompts from a file."""

import json
import os
import pathlib
from typing import Any

from jdelta.errors import UsageError


def read_jsonl(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One JSON object on each line, with a "prompt". Blank lines and byte order marks are fine."""
    try:
        data = pathlib.Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8; save the file as that") from None
    rows = []
    for number, line_text in enumerate(
        text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1
    ):
        if not line_text.strip():
            continue
        try:
            row = json.loads(line_text)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {number}: this is not JSON: {error.msg}") from None
        if not isinstance(row, dict) or not row.get("prompt"):
            raise UsageError(f'{path}, line {number}: expected an object with a "prompt"')
        rows.append(row)
    if not rows:
        raise UsageError(f"{path} has no prompts")
    return rows
