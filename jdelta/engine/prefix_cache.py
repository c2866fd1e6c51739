"""The prefix cache: it finds the pages that already hold the start of a sequence.

A full page is known by a hash of all tokens up to its end, and of the one after, which the
drafter's last entry was made from. It keeps that name while it is free, until it is needed again.

A recurrent state cannot be cut back to a prefix. So where a request finds pages but no state, it
saves a copy of its own as it passes that place, for those that come later.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from jdelta.engine.kv_cache import SPARE_PAGE, PageAllocator, first_column
from jdelta.engine.recurrent import SPARE_STATE
from jdelta.engine.request import Request, RouteLog


class Prefix(NamedTuple):
    """What the cache holds of a request's first tokens."""

    tables: list[list[int]]  # For each group. Pages that have left its window are the spare one.
    routes: RouteLog | None = None  # Those of a request that had these tokens.
    state: int = SPARE_STATE  # The recurrent state after them.
    # A later position at which only the state is lacking, and the name for that state.
    branch: tuple[int, bytes] | None = None


class PrefixCache:
    """Names the pages and states of two allocators by their tokens, for one set of weights.

    Args:
        states: None if the model has no recurrent states.
        windows: The window of each group of layers that has a page table.
    """

    def __init__(
        self,
        pages: PageAllocator,
        states: PageAllocator | None,
        windows: Sequence[int | None],
        page_size: int,
    ) -> None:
        self._pages = pages
        self._states = states
        self._windows = windows
        self._page_size = page_size
        self._routes: dict[int, RouteLog] = {}  # By page.

    def clear(self) -> None:
        self._pages.forget_names()
        self._routes.clear()
        if self._states is not None:
            self._states.forget_names()

    def add(self, request: Request) -> None:
        """Names a request's full pages. They must be filled before any later request reads them."""
        hashes = self._hashes(request, request.cached - request.unfilled)
        for group, table in enumerate(request.pages):
            # A long prefill goes round a window's pages, and each keeps what was written last.
            columns = {page: column for column, page in enumerate(table) if page != SPARE_PAGE}
            for page, column in columns.items():
                if column < len(hashes) and self._pages.name(page, (group, hashes[column])):
                    self._routes[page] = request.routes

    def find(self, request: Request, most: int) -> Prefix:
        """Returns the longest prefix of at most `most` tokens from which a request can go on."""
        hashes = self._hashes(request, most)
        found = [
            [self._pages.find((group, digest)) for digest in hashes]
            for group in range(len(self._windows))
        ]
        ends = set.intersection(*map(self._ends, found, self._windows))
        end, state, branch = max(ends), SPARE_STATE, None
        if end and self._states is not None:
            furthest = end
            end = max((x for x in ends if x and self._states.find(hashes[x - 1])), default=0)
            state = self._states.find(hashes[end - 1]) if end else SPARE_STATE
            if end < furthest:
                branch = furthest * self._page_size, hashes[furthest - 1]
        tables = []
        for pages, window in zip(found, self._windows, strict=True):
            first = first_column(end * self._page_size, window, self._page_size)
            tables.append([SPARE_PAGE] * first + pages[first:end])
        return Prefix(tables, self._routes[found[0][end - 1]] if end else None, state, branch)

    def _ends(self, pages: list[int], window: int | None) -> set[int]:
        """Returns the numbers of columns after which a query would find all that it sees."""
        ends, run_start = {0}, 0
        for end, page in enumerate(pages, 1):
            if page == SPARE_PAGE:
                run_start = end
            elif run_start <= first_column(end * self._page_size, window, self._page_size):
                ends.add(end)
        return ends

    def _hashes(self, request: Request, length: int) -> list[bytes]:
        """Returns a hash for each full page in a request's first `length` tokens."""
        tokens = np.array(request.tokens()[: max(length, 0) + 1], np.int32)
        running, hashes = xxhash.xxh3_128(tokens[:1].tobytes()), []
        for start in range(1, len(tokens) - self._page_size + 1, self._page_size):
            running.update(tokens[start : start + self._page_size].tobytes())
            hashes.append(running.digest())
        return hashes
