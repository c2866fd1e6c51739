"""Checks of the arguments that publishers, subscribers and samplers take."""

import json
import operator
from collections.abc import Mapping
from typing import Any

from jdelta.errors import UsageError
from jdelta.format.manifest import MAX_METADATA_BYTES


def whole(name: str, value: Any, least: int | None = None) -> int:
    """Returns any kind of integer as Python's, and raises for anything else."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r:.80}") from None
    if least is not None and number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    return number


def optional_int(name: str, value: Any, least: int = -(2**63)) -> int | None:
    """Returns None as it is, or else a checked integer from `least` to 2**63 - 1."""
    number = None if value is None else whole(name, value)
    if number is not None and not least <= number < 2**63:
        raise UsageError(f"{name} must be from {least} to 2**63 - 1, not {number}")
    return number


def version_or_step(version: int | None, step: int | None) -> tuple[int | None, int | None]:
    """Checks the two ways to say what a `sync` moves to, of which at most one may be given."""
    version, step = optional_int("version", version, least=0), optional_int("step", step)
    if version is not None and step is not None:
        raise UsageError("sync takes a version or a step, and not both")
    return version, step


def metadata_json(metadata: Mapping[str, Any] | None) -> str:
    """Returns a version's metadata as JSON, or raises if it is not JSON or is too long."""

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
