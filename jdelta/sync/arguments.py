"""Checks of the arguments that publishers and subscribers take."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from jdelta.errors import UsageError
from jdelta.format.manifest import MAX_METADATA_BYTES


def optional_int(name: str, value: Any, least: int = -(2**63)) -> int | None:
    try:
        number = None if value is None else operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer or None, not {value!r}") from None
    if number is not None and not least <= number < 2**63:
        raise UsageError(f"{name} must be from {least} to 2**63 - 1, not {number}")
    return number


def metadata_json(metadata: Mapping[str, Any] | None) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # A loss is usually a JAX scalar.
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    if not isinstance(metadata, Mapping | None):
        raise UsageError(f"metadata must be a dict, not a {type(metadata).__name__}")
    try:
        text = json.dumps(dict(metadata or {}), default=plain, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise UsageError(f"metadata must be JSON: {error}") from None
    if len(text) > MAX_METADATA_BYTES:
        raise UsageError(f"metadata is {len(text)} bytes, and the limit is {MAX_METADATA_BYTES}")
    return text
