"""The shape of the relay tree."""

from collections.abc import Sequence

from jdelta.errors import UsageError


def relay_parents(relays: Sequence[str], index: int, store: str, *, fanout: int = 2) -> list[str]:
    """Returns the upstreams of a relay, in the order to try them: its ancestors, then the store.

    Relay 0 is the root, and relay `i` feeds `fanout * i + 1` to `fanout * i + fanout`. Every
    upstream is nearer the store than the relay is, so failing over can never form a loop.

    >>> relay_parents(["http://a", "http://b", "http://c", "http://d"], 3, "s3://bucket/run")
    ['http://b', 'http://a', 's3://bucket/run']

    Args:
        relays: The URLs of all the relays, in the same order for each of them.
        index: This relay's place in `relays`.
        store: The stream's own URL.
        fanout: How many relays each one feeds.
    """
    if not 0 <= index < len(relays) or fanout < 1:
        raise UsageError(f"there is no relay {index} among {len(relays)} with a fanout of {fanout}")
    parents = []
    while index:
        index = (index - 1) // fanout
        parents.append(relays[index])
    return [*parents, store]
