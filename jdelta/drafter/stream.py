"""A drafter as a jdelta stream: its arrays in bf16, and the ids that it can draft."""

from jdelta.drafter.design import Design
from jdelta.drafter.eagle import Eagle
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.sync.publisher import Publisher
from jdelta.sync.subscriber import Subscriber


def publish(url: str, eagle: Eagle, timeout: float = DEFAULT_TIMEOUT) -> int:
    """Adds a version after the newest, whoever wrote that, and returns its number."""
    # Nearly every weight changes, so a snapshot costs what a delta does and few are worth keeping.
    with Publisher(
        url, dtype="bfloat16", snapshot_every=2, keep=2, store_timeout=timeout
    ) as publisher:
        return publisher.publish({**eagle.params, "vocab": eagle.vocab}).result().version


class Follower:
    def __init__(self, url: str, design: Design, timeout: float = DEFAULT_TIMEOUT) -> None:
        self._subscriber = Subscriber(url, donate=False, store_timeout=timeout)
        self._design = design

    def newest(self) -> tuple[int, Eagle]:
        """The version and the drafter. An empty stream is a `WaitError`."""
        version = self._subscriber.sync(timeout=0).version
        tensors = dict(self._subscriber.params)
        vocab, names = tensors.pop("vocab"), [n for n in tensors if n.startswith("layer.")]
        layer = {name.removeprefix("layer."): tensors.pop(name) for name in names}
        return version, Eagle(tensors | {"layer": layer}, vocab, self._design)
