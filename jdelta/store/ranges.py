"""Choosing the requests that read many byte ranges of some objects."""

from collections.abc import Sequence
from typing import NamedTuple

_REQUEST_BYTES = 4 << 20
# Past a few round trips' worth of requests, it is quicker to read across small gaps.
_FEW_REQUESTS = 128
_GAP_BYTES = 16 << 10


class Wanted(NamedTuple):
    key: str
    start: int
    stop: int


class Request(NamedTuple):
    key: str
    span: range
    serves: list[int]  # Places in the list of what was wanted.


def requests(wanted: Sequence[Wanted]) -> list[Request]:
    """Ranges that lie side by side in an object are fetched together."""
    order = sorted(range(len(wanted)), key=wanted.__getitem__)
    exact = _merged(wanted, order, gap=0)
    return exact if len(exact) <= _FEW_REQUESTS else _merged(wanted, order, gap=_GAP_BYTES)


def _merged(wanted: Sequence[Wanted], order: Sequence[int], gap: int) -> list[Request]:
    found: list[Request] = []
    for place in order:
        key, start, stop = wanted[place]
        if found and found[-1].key == key:
            _, span, serves = found[-1]
            if start <= span.stop + gap and stop <= max(span.stop, span.start + _REQUEST_BYTES):
                serves.append(place)
                found[-1] = Request(key, range(span.start, max(stop, span.stop)), serves)
                continue
        found.append(Request(key, range(start, stop), [place]))
    return found
