"""What jdelta tells its user without stopping. All of it goes to the `jdelta` logger."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Collection, Iterator

logger = logging.getLogger("jdelta")
versions_logger = logger.getChild("versions")  # A line for each publish and sync.

PATIENCE_SECONDS = 10.0  # A wait that may never end is mentioned after this long.
_USUAL = 6  # Times as long, for a kind of wait that healthy runs have too.


class Once:
    """A filter that logs each warning only once, for what happens at every step or row."""

    def __init__(self) -> None:
        self._given: set[object] = set()

    def warn(self, message: str, topic: object = None) -> None:
        """Logs a warning, unless it, or another on the same `topic`, has been logged."""
        if (topic or message) not in self._given:
            self._given.add(topic or message)
            logger.warning("%s", message)

    def reset(self) -> None:
        """Forgets the warnings so far, so that trouble that comes back is reported again."""
        self._given.clear()


class Wait:
    """A wait, which says once what it is for if it grows long, unless it `is_quiet`."""

    def __init__(self, *, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._started = time.monotonic()
        self._once = Once()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def mention(self, message: str, *, is_usual: bool = False) -> None:
        """Logs `message` once, if the wait has grown long. One that `is_usual` gets longer."""
        if not self._is_quiet and self.seconds > (usual_wait() if is_usual else PATIENCE_SECONDS):
            self._once.warn(message, topic="the wait")


def listing(names: Collection[str], most: int = 12) -> str:
    """Joins up to `most` names for a message, quoted so that none holds a control character."""
    shown = ", ".join(map(repr, itertools.islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def printable(text: str) -> str:
    """Spells out the control characters in one line, so that a terminal does not act on them."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text.expandtabs(4))


def printable_lines(text: str) -> str:
    """Makes each line of a message `printable`."""
    return "\n".join(map(printable, text.split("\n")))


def usual_wait() -> float:
    """Returns the seconds after which a kind of wait that healthy runs have too is mentioned."""
    return _USUAL * PATIENCE_SECONDS


@contextlib.contextmanager
def if_slow(once: Once, message: str) -> Iterator[None]:
    """Gives a warning if the block takes as long as a usual wait may. It is for others' code."""
    timer = threading.Timer(usual_wait(), once.warn, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
