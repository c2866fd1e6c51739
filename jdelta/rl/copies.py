"""Copies for the user's code, so that what it does to its arguments changes nothing else."""

import copy
from typing import Any, TypeVar

T = TypeVar("T")

_IMMUTABLE = frozenset([bool, bytes, float, int, str, type(None)])


def own_copy(value: T) -> T:
    """A deep copy, in which no two places hold the same list or dict.

    It shares what is code rather than data, as a function or a model is, and what cannot be copied,
    as a lock or a connection cannot.
    """
    return _copy(value)


def _copy(value: Any) -> Any:
    # `deepcopy` takes ten times as long for a list of token ids, and gives up on a whole container
    # for one thing in it.
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([x if type(x) in _IMMUTABLE else _copy(x) for x in value])
    if kind is dict:
        return {key: _copy(x) for key, x in value.items()}
    if kind in _IMMUTABLE or callable(value):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # Objects refuse with errors of every kind.
        return value
