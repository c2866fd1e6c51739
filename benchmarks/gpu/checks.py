"""What the parts share to check results, and to report cases that fail or do not apply."""

import traceback


class Skipped(Exception):
    """The part does not apply to this machine. That is not a failure."""


def each(cases):
    """Calls every function in a dict, and yields its label with its result, or with its error.

    A check returns nothing, and shows as "ok". If any case failed, this raises after the last.
    """
    failed = []
    for label, case in cases.items():
        try:
            result = case()
        except Exception as error:
            traceback.print_exc()
            failed.append(label)
            result = f"failed: {type(error).__name__}: {str(error)[:500]}"
        yield label, "ok" if result is None else result
    if failed:
        raise RuntimeError(f"these failed: {'; '.join(failed)}")


def synced(sent, got):
    """Raises unless a `SyncReport` is of the version of a `PublishReport`, reached by its delta.

    A subscriber heals wrong weights from a snapshot, so its digest alone would hide a wrong patch.
    """
    assert got.digest == sent.digest, f"the digests of version {sent.version} differ"
    extra = got.bytes_read + got.bytes_prefetched - sent.bytes
    assert extra < sent.full_bytes / 4, f"version {sent.version} had to be loaded from a snapshot"
