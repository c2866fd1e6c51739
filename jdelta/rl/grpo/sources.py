"""The names and the source of the user's functions."""

import inspect
import sys
from typing import Any


def name(fn: Any) -> str:
    fn = getattr(fn, "func", fn)
    return getattr(fn, "__name__", type(fn).__name__)


def text(fn: Any) -> str:
    """With its file's helpers and constants, unless that is the script, with all its settings.

    It is empty where Python does not have it.
    """
    fn = getattr(fn, "func", fn)
    try:
        is_scripts = getattr(fn, "__module__", "__main__") == "__main__"
        return inspect.getsource(fn if is_scripts else sys.modules.get(fn.__module__, fn))
    except (OSError, TypeError):
        return ""
