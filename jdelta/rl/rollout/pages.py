"""Which pages of the pool are in use. A page may have several holders, who then only read it."""

from collections.abc import Iterable

SPARE = 0  # The page that nobody holds. Padding and rows that have ended write to it.


class Pages:
    """The page manager. It counts each page's holders, and hands out the one freed last."""

    def __init__(self) -> None:
        self._holders = [0]
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, pages: int) -> None:
        """The pool now has this many."""
        self._free[:0] = reversed(range(len(self), pages))
        self._holders += [0] * (pages - len(self))

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
