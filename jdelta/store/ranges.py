"""Choosing the requests that read many byte ranges of some objects."""

from collections.abc import Sequence
from typing import NamedTuple

_REQUEST_BYTES = 4 << 20
# Past a few round trips' worth of requests, it is quicker to read across small gaps.
_FEW_REQUESTS = 128
_GAP_BYTES = 16 << 10


Wanted = tuple[str, int, int]  # A key, and where its bytes start and stop.


class RangeRequest(NamedTuple):
    """One ranged read of an object, which may serve several of the ranges that were wanted."""

    key: str
    span: range
    serves: list[int]  # Places in the list of what was wanted.


def requests(wanted: Sequence[Wanted]) -> list[RangeRequest]:
    """Returns the reads that cover `wanted`, with neighbouring ranges fetched together."""
    order = sorted(range(len(wanted)), key=wanted.__getitem__)
    exact = _merged(wanted, order, gap=0)
    return exact if len(exact) <= _FEW_REQUESTS else _merged(wanted, order, gap=_GAP_BYTES)


def _merged(wanted: Sequence[Wanted], order: Sequence[int], gap: int) -> list[RangeRequest]:
    """Joins ranges at most `gap` bytes apart into requests of up to `_REQUEST_BYTES`."""
    groups: list[list[int]] = []
    spans: list[Wanted] = []
    for place in order:
        key, start, stop = wanted[place]
        if spans:
            last, low, high = spans[-1]
            if key == last and start <= high + gap and stop <= max(high, low + _REQUEST_BYTES):
                groups[-1].append(place)
                spans[-1] = (key, low, max(stop, high))
                continue
        groups.append([place])
        spans.append((key, start, stop))
    pairs = zip(spans, groups, strict=True)
    return [RangeRequest(key, range(start, stop), serves) for (key, start, stop), serves in pairs]
