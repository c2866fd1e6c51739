"""The arrays that the compiled programs take, made from requests on the host."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jdelta.drafter.ngrams import CONTEXT as NGRAM_CONTEXT
from jdelta.drafter.ngrams import NO_TOKEN
from jdelta.engine.decode import (
    EOS_IDS,
    LOOKBACK,
    SEGMENT,
    DecodeBatch,
    RowState,
    Segments,
)
from jdelta.engine.kv_cache import SPARE_PAGE, CacheSpec, bucket
from jdelta.engine.request import Request
from jdelta.engine.scheduler import Slot
from jdelta.models import sampling
from jdelta.models.layers import NO_EXPERT
from jdelta.pallas.paged_reference import MOST_NEW

NO_SLOT = np.iinfo(np.int32).max
_LEAST_SLOTS = 256  # So that engines of different batch sizes share their programs.


class Segment(NamedTuple):
    """Up to `SEGMENT` tokens of one request: a row of a prefill."""

    request: Request
    start: int
    size: int  # Its real tokens.
    tokens: list[int]  # See `Segments.tokens`.


def cut_segments(request: Request, first: int, end: int) -> Iterator[Segment]:
    """Yields a request's tokens between two positions."""
    tokens = [NO_TOKEN] * LOOKBACK + request.tokens() if first < end else []
    for start in range(first, end, SEGMENT):
        count = min(end - start, SEGMENT)
        yield Segment(request, start, count, tokens[start : start + LOOKBACK + count + 1])


def table_width(cache_spec: CacheSpec) -> int:
    """Returns the columns of a page table: a whole context's, so no length changes a program."""
    return -(-(cache_spec.policy.max_position_embeddings + MOST_NEW) // cache_spec.page_size)


def empty_slots(max_batch: int) -> RowState:
    """Returns the state of slots that hold no request."""
    count = bucket(max_batch, _LEAST_SLOTS)
    recent, lengths = np.zeros((count, NGRAM_CONTEXT), np.int32), np.zeros(count, np.int32)
    return RowState(recent, lengths, has_ended=np.ones(count, bool))


def prefill_inputs(segments: Sequence[Segment], size: int, cache_spec: CacheSpec) -> Segments:
    """Returns the arrays for a prefill of `size` segments, padded with empty ones."""
    routes = None
    if (blank := cache_spec.policy.blank_routes(SEGMENT)).size:
        routes = np.full((size, *blank.shape), NO_EXPERT, np.int16)
        for row, (request, start, count, _) in zip(routes, segments, strict=False):
            if start < len(request.routes):
                known = request.routes.array()[start : start + count]
                row[: len(known)] = known
    return Segments(
        table=_page_tables([s.request for s in segments], size, cache_spec),
        states=column([s.request.state for s in segments], size),
        routes=routes,
        starts=column([s.start for s in segments], size),
        counts=column([s.size for s in segments], size),
        is_last=column([s.start + s.size == s.request.cached for s in segments], size) == 1,
        prompts=column([s.request.prompt_hash for s in segments], size),
        tokens=_table([s.tokens for s in segments], size, LOOKBACK + SEGMENT + 1, NO_TOKEN),
    )


def decode_inputs(slots: Mapping[Request, Slot], size: int, cache_spec: CacheSpec) -> DecodeBatch:
    """Returns a batch of the first `size` requests. Any further rows are new, and have ended.

    It has the filters that any of the requests needs, so those that are left out change no program.
    """
    padded = [*slots, *itertools.repeat(next(iter(slots)), size - len(slots))]
    settings = sampling.stack([request.params.sampling for request in padded])
    slots = dict(itertools.islice(slots.items(), size))
    requests = list(slots)
    recent = [
        ([NO_TOKEN] * NGRAM_CONTEXT + request.tokens())[-NGRAM_CONTEXT:] if slot.is_new else []
        for request, slot in slots.items()
    ]
    return DecodeBatch(
        slots=column([slot.index for slot in slots.values()], size, NO_SLOT),
        is_new=column([slot.is_new for slot in slots.values()], size, 1) == 1,
        start=RowState(
            recent=_table(recent, size, NGRAM_CONTEXT, NO_TOKEN),
            lengths=column([request.cached for request in requests], size),
            has_ended=np.arange(size) >= len(requests),
        ),
        table=_page_tables(requests, size, cache_spec),
        states=column([request.state for request in requests], size),
        capacities=column([len(r.pages[0]) * cache_spec.page_size for r in requests], size),
        limits=column([request.limit for request in requests], size),
        keys=np.stack([request.key for request in padded[:size]]),
        eos=_table([device_eos(r) for r in requests], size, EOS_IDS, NO_TOKEN),
        prompts=column([request.prompt_hash for request in requests], size),
        sampling=jax.tree.map(lambda x: x[:size], settings),
        smaller_batch=np.int32(min(bucket(len(requests)), size) // 2),
    )


def device_eos(request: Request) -> list[int]:
    """Returns the tokens at which the device itself stops a request."""
    return list(request.params.eos)[:EOS_IDS]


def _page_tables(requests: Sequence[Request], size: int, cache_spec: CacheSpec) -> np.ndarray:
    groups, tables = len(cache_spec.groups.windows), [x for r in requests for x in r.pages]
    return _table(tables, size * groups, table_width(cache_spec), SPARE_PAGE).reshape(
        size, groups, -1
    )


def column(values: Sequence[int], size: int, fill: int = 0) -> np.ndarray:
    """Returns int32[size]: the values, and then `fill`."""
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


def _table(rows: Sequence[Sequence[int]], size: int, width: int, fill: int) -> np.ndarray:
    table = np.full((size, width), fill, np.int32)
    for line, row in zip(table, rows, strict=False):
        line[: len(row)] = row
    return table
