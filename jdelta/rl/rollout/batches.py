"""The programs' inputs, from requests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jdelta.drafter.ngram import CONTEXT, NO_TOKEN
from jdelta.models import sampling
from jdelta.rl.rollout.pages import SPARE
from jdelta.rl.rollout.prefill import BEFORE, SEGMENT, Segments
from jdelta.rl.rollout.requests import Request
from jdelta.rl.rollout.scheduler import Entry, Seat
from jdelta.rl.rollout.steps import EOS_IDS, Batch, Progress

_NO_SLOT = np.iinfo(np.int32).max


class Segment(NamedTuple):
    request: Request
    start: int
    size: int  # Its real tokens.
    tokens: list[int]  # See `Segments.tokens`.


def bucket(size: int, least: int = 1) -> int:
    """Shapes are powers of two, which bounds the number of compilations."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def cut(entries: Iterable[Entry]) -> Iterator[Segment]:
    """All that is still to be prefilled, in an order in which it can be."""
    for request, first, *_ in entries:
        tokens = [NO_TOKEN] * BEFORE + request.tokens()
        for start in range(first, request.cached, SEGMENT):
            count = min(request.cached - start, SEGMENT)
            yield Segment(request, start, count, tokens[start : start + BEFORE + count + 1])


def for_prefill(segments: Sequence[Segment], size: int, table_width: int) -> Segments:
    return Segments(
        table=_table([s.request.pages for s in segments], size, table_width, SPARE),
        starts=_column([s.start for s in segments], size),
        counts=_column([s.size for s in segments], size),
        is_last=_column([s.start + s.size == s.request.cached for s in segments], size) == 1,
        tokens=_table([s.tokens for s in segments], size, BEFORE + SEGMENT + 1, NO_TOKEN),
    )


def for_decode(seats: Mapping[Request, Seat], size: int, table_width: int, page_size: int) -> Batch:
    """The rows beyond the requests are new, and have ended."""
    requests = list(seats)
    padded = requests + requests[:1] * (size - len(requests))
    recent = [
        ([NO_TOKEN] * CONTEXT + request.tokens())[-CONTEXT:] if seat.is_new else []
        for request, seat in seats.items()
    ]
    return Batch(
        slots=_column([seat.slot for seat in seats.values()], size, _NO_SLOT),
        is_new=_column([seat.is_new for seat in seats.values()], size, 1) == 1,
        start=Progress(
            recent=_table(recent, size, CONTEXT, NO_TOKEN),
            lengths=_column([request.cached for request in requests], size),
            has_ended=np.arange(size) >= len(requests),
        ),
        table=_table([request.pages for request in requests], size, table_width, SPARE),
        rooms=_column([len(request.pages) * page_size for request in requests], size),
        limits=_column([request.limit for request in requests], size),
        keys=np.stack([request.key for request in padded]),
        eos=_table([list(r.rules.eos)[:EOS_IDS] for r in requests], size, EOS_IDS, NO_TOKEN),
        how=sampling.stack([request.rules.sampling for request in padded]),
    )


def _column(values: Sequence[int], size: int, fill: int = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


def _table(rows: Sequence[Sequence[int]], size: int, width: int, fill: int) -> np.ndarray:
    table = np.full((size, width), fill, np.int32)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table
