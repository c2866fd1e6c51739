"""Bit-exact delta weight sync for JAX.

Names are imported on first use, so that the command line starts without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jdelta.errors import (
    ConflictError,
    DigestError,
    FormatError,
    JdeltaError,
    MismatchError,
    StoreError,
    UsageError,
    WaitError,
)

if TYPE_CHECKING:
    from jdelta.delta.api import Delta, apply, diff, digest
    from jdelta.sync.publisher import Publisher, PublishReport
    from jdelta.sync.subscriber import Subscriber, SyncReport
    from jdelta.sync.tree import relay_parents

__all__ = [
    "ConflictError",
    "Delta",
    "DigestError",
    "FormatError",
    "JdeltaError",
    "MismatchError",
    "PublishReport",
    "Publisher",
    "StoreError",
    "Subscriber",
    "SyncReport",
    "UsageError",
    "WaitError",
    "apply",
    "diff",
    "digest",
    "relay_parents",
]

_MODULES = {
    **dict.fromkeys(["Delta", "apply", "diff", "digest"], "delta.api"),
    **dict.fromkeys(["Publisher", "PublishReport"], "sync.publisher"),
    **dict.fromkeys(["Subscriber", "SyncReport"], "sync.subscriber"),
    "relay_parents": "sync.tree",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jdelta' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jdelta.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
