"""Agreement among the hosts that hold a tree. `processes.py` carries it between JAX's processes."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jdelta import errors

_MESSAGE_BYTES = 512


class Hosts:
    """The hosts that share some arrays. This class is one host alone, and needs no JAX.

    Every method is a collective: all the hosts must call it, in the same order.
    """

    count = 1
    index = 0

    def gather(self, row: np.ndarray) -> np.ndarray:
        """Stacks every host's `row`."""
        return row[None]

    def sum(self, sums: np.ndarray) -> np.ndarray:
        """Returns the uint32 total of every host's `sums`."""
        return self.gather(sums).sum(0, dtype=np.uint32)

    def any(self, flag: bool) -> bool:
        """Returns whether `flag` is set on any host."""
        return bool(self.gather(np.array([flag])).any())

    def first(self, text: str) -> str:
        """Returns the first host's `text`."""
        return self._texts(text)[0]

    def differ(self, text: str) -> bool:
        """Returns whether the hosts have different texts."""
        return len(set(self._texts(text))) > 1

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Makes a block raise on every host if it raises on any. It must hold no collective."""
        try:
            yield
        except Exception as error:
            kinds = type(error).__mro__
            kind = next(k for k in kinds if k.__module__ in ("builtins", errors.__name__))
            self._texts(f"{kind.__name__} {error}")
            raise
        for host, report in enumerate(self._texts("")):
            if report:
                name, _, message = report.partition(" ")
                raise getattr(errors, name, errors.JdeltaError)(f"host {host} failed: {message}")

    def _texts(self, text: str) -> list[str]:
        """Returns every host's `text`, cut to `_MESSAGE_BYTES`."""
        data = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        rows = self.gather(np.frombuffer(data, np.uint8))
        return [row.tobytes().decode(errors="ignore").strip() for row in rows]


ALONE = Hosts()
