"""The command line of a Python process that jdelta starts."""

import pathlib
import sys

# It may be a clone that is not installed. Putting the clone's folder on the path would let other
# files there shadow libraries, so only the package is taken from it.
_IMPORT_SAME_JDELTA = f"""
import importlib.machinery, importlib.util, sys
folder = {str(pathlib.Path(__file__).absolute().parent.parent)!r}
spec = importlib.machinery.PathFinder.find_spec("jdelta", [folder])
sys.modules["jdelta"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["jdelta"])
"""


def python_command(code: str, *arguments: str) -> list[str]:
    """Returns a command that runs `code` with this process's jdelta.

    The working directory is not on its path. No library is imported before `code`, so no thread has
    started.
    """
    return [sys.executable, "-P", "-c", _IMPORT_SAME_JDELTA + code, *arguments]
