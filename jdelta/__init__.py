"""Bit-exact delta weight sync for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jdelta import lazy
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
    from jdelta import models as models
    from jdelta import torch as torch
    from jdelta.fleet.fleet import Fleet
    from jdelta.fleet.report import ServerReport
    from jdelta.interop.measure import Measurement, measure
    from jdelta.store.relay_tree import relay_parents
    from jdelta.sync.publisher import Publisher
    from jdelta.sync.report import PublishReport, SyncReport
    from jdelta.sync.subscriber import Subscriber
    from jdelta.weights.delta import Delta, apply, diff, digest

__all__ = [
    "ConflictError",
    "Delta",
    "DigestError",
    "Fleet",
    "FormatError",
    "JdeltaError",
    "Measurement",
    "MismatchError",
    "PublishReport",
    "Publisher",
    "ServerReport",
    "StoreError",
    "Subscriber",
    "SyncReport",
    "UsageError",
    "WaitError",
    "apply",
    "diff",
    "digest",
    "measure",
    "relay_parents",
]

_export = lazy.exports(
    __name__,
    {
        "weights.delta": ["Delta", "apply", "diff", "digest"],
        "fleet.fleet": ["Fleet"],
        "fleet.report": ["ServerReport"],
        "interop.measure": ["Measurement", "measure"],
        "sync.publisher": ["Publisher"],
        "sync.report": ["PublishReport", "SyncReport"],
        "sync.subscriber": ["Subscriber"],
        "store.relay_tree": ["relay_parents"],
    },
)


def __getattr__(name: str) -> Any:
    # These are not in `__all__`, where `from jdelta import *` would put one in PyTorch's place.
    is_package = name in ("models", "torch")
    return importlib.import_module(f"jdelta.{name}") if is_package else _export(name)


def __dir__() -> list[str]:
    return __all__
