"""What `nvidia-smi` says of this machine, and which CUDA build of JAX suits it.

The Makefile runs this file before anything is installed, so it imports only the standard library.
It then prints the extra to install, if there is one.
"""

import re
import shutil
import subprocess
import sys
from typing import NamedTuple

_TIMEOUT_SECONDS = 60  # With a driver in trouble, nvidia-smi may never answer.

Version = tuple[int, ...]


class _Build(NamedTuple):
    """A CUDA build of JAX, and the oldest driver and GPU that it supports."""

    extra: str  # Of both jdelta and jax.
    least_driver: Version
    least_capability: Version


# From JAX's installation guide, newest first.
_BUILDS = (_Build("cuda13", (580,), (7, 5)), _Build("cuda12", (525,), (5, 2)))
EXTRAS = tuple(build.extra for build in _BUILDS)


class Machine(NamedTuple):
    """A machine's NVIDIA driver, and the oldest of its GPUs."""

    driver: Version
    capability: Version

    @property
    def extra(self) -> str | None:
        """The newest build of JAX that supports both, if any does."""
        for build in _BUILDS:
            if self.driver >= build.least_driver and self.capability >= build.least_capability:
                return build.extra
        return None

    @property
    def shortcoming(self) -> str:
        """The reason why there is no `extra`, for a message."""
        oldest = _BUILDS[-1]
        if self.driver < oldest.least_driver:
            what, least, actual = "an NVIDIA driver of version", oldest.least_driver, self.driver
        else:
            what, least, actual = "compute capability", oldest.least_capability, self.capability
        return f"JAX needs {what} {_text(least)} or later, and this machine has {_text(actual)}"


def query(*fields: str) -> list[list[str]]:
    """Returns a row of these fields for each GPU, or none if `nvidia-smi` is absent or fails."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ") for line in answer.stdout.splitlines()]
    return [row for row in rows if len(row) == len(fields)]


def machine() -> Machine | None:
    """Returns this machine's driver and oldest GPU, or None if it has no NVIDIA GPU."""
    drivers = _versions("driver_version")
    if not drivers:
        return None
    # Old drivers refuse this field. A GPU that does not say gets the build that supports the most.
    capability = min(_versions("compute_cap"), default=_BUILDS[-1].least_capability)
    return Machine(min(drivers), capability)


def _versions(field: str) -> list[Version]:
    texts = [text for (text,) in query(field) if re.fullmatch(r"\d+(\.\d+)*", text)]
    return [tuple(map(int, text.split(".")[:2])) for text in texts]


def _text(version: Version) -> str:
    return ".".join(map(str, version))


def main() -> None:
    """Prints the extra to install, or says on stderr why the GPU will not be used."""
    here = machine()
    if here and here.extra:
        print(here.extra)
    elif here:
        print(f"The GPU will not be used: {here.shortcoming}.", file=sys.stderr)
    elif shutil.which("nvidia-smi"):
        print(
            "No GPU will be used, since nvidia-smi lists none. Run it to see why.", file=sys.stderr
        )


if __name__ == "__main__":
    main()
