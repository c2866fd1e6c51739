"""Reading the records of some chunks from the indexes that a version's hosts wrote."""

import numpy as np

from jdelta import threads
from jdelta.errors import FormatError
from jdelta.format import index, parts
from jdelta.format.catalog import Catalog
from jdelta.format.index import RECORD_BYTES, Records
from jdelta.store import keys, ranges
from jdelta.store.kv import Store
from jdelta.store.ranges import RangeRequest, Wanted


def read(store: Store, prefix: str, catalog: Catalog, numbers: np.ndarray) -> Records:
    """Reads the records of the chunks `numbers`, from the parts under an attempt's `prefix`."""
    hosts = catalog.hosts(numbers)
    wanted: list[Wanted] = []
    runs: list[np.ndarray] = []  # For each range that is wanted, the places in `numbers` it fills.
    order = np.argsort(hosts, kind="stable")
    for ours in np.split(order, np.flatnonzero(np.diff(hosts[order])) + 1) if order.size else ():
        host = int(hosts[ours[0]])
        places = catalog.places(host, numbers[ours])
        is_break = (np.diff(places) != 1) | (places[1:] % index.PART_RECORDS == 0)
        starts = np.flatnonzero(is_break) + 1
        for first, run in zip(places[[0, *starts]].tolist(), np.split(ours, starts), strict=True):
            part, place = divmod(first, index.PART_RECORDS)
            start = parts.DATA_START + place * RECORD_BYTES
            stop = start + run.size * RECORD_BYTES
            wanted.append((keys.part(prefix, host, part), start, stop))
            runs.append(run)

    def fetch(request: RangeRequest) -> tuple[np.ndarray, Records]:
        key, span, serves = request
        filled = np.concatenate([runs[i] for i in serves])
        with store.checking(key):
            data = store.read(key, span)
            if data is None:
                raise FormatError(f"{key} is missing")
            bounds = (wanted[i][1:] for i in serves)
            pieces = (data[start - span.start : stop - span.start] for start, stop in bounds)
            return filled, index.unpack(index.as_rows(b"".join(pieces)), hosts[filled], key)

    sums = np.empty((numbers.size, 2), np.uint32)
    payloads: list[parts.Payload | None] = [None] * numbers.size
    for filled, records in threads.transfer(fetch, ranges.requests(wanted), lambda x: len(x.span)):
        sums[filled] = records.sums
        for place, payload in zip(filled.tolist(), records.payloads, strict=True):
            payloads[place] = payload
    return Records(sums, payloads)
