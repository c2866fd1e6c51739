"""A model's own memory, as the weights that a subscriber patches."""

import collections
from collections.abc import Sequence

import torch

from jdelta import notices
from jdelta.backends.base import Buffers
from jdelta.errors import MismatchError
from jdelta.format.digest import Segment
from jdelta.format.manifest import Manifest
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import Hosts
from jdelta.notices import logger
from jdelta.torch import buffers, live, overlaps, placing
from jdelta.torch.copies import Copy
from jdelta.weights.replica import Replica


class ModelWeights:
    """The replica that a reader patches, over the memory that some copies fill.

    Making one is a collective.

    Args:
        tensors: Those of the stream.
        model: The module or dict that has the memory.
        copies: What loading the stream's tensors would write, in order.
        hosts: Those that hold the rest of the model.
        strict: Whether it is an error for the stream and the model both to have tensors left over.
        is_blank: Whether the model was never loaded. It then has nothing worth going back to, and
            the stream must fill all of it.
    """

    stages_on_device = True  # Whether a prefetch may take memory where the weights are.

    def __init__(
        self,
        tensors: tuple[Tensor, ...],
        model: live.Model,
        copies: Sequence[Copy],
        hosts: Hosts,
        *,
        strict: bool,
        is_blank: bool = False,
    ) -> None:
        self.tensors = tensors
        self._model = model
        self._hosts = hosts
        self._is_blank = is_blank
        with hosts.together():
            self._named = live.tensors(model)
            self._locations = live.locations(self._named)
            self._copies, self.ties = overlaps.resolve(copies)
        self._addresses = self._current_addresses()
        placed = placing.place(tensors, self._copies, self.ties, hosts)
        _check_leftovers(tensors, placed.unused, self._unfilled(), strict=strict, is_blank=is_blank)
        patched = {self._locations.get(copy.target) for copy in self._copies}
        self._targets = [name for name, place in self._locations.items() if place in patched]
        self.replica = self._replica(self._copies, placed)

    def replica_of(self, copies: Sequence[Copy]) -> Replica:
        """Returns a replica of the memory that only some of the copies fill. A collective."""
        chosen = set(map(id, copies))
        ours = [copy for copy in self._copies if id(copy) in chosen]
        return self._replica(ours, placing.place(self.tensors, ours, self.ties, self._hosts))

    def has_moved(self) -> bool:
        """Returns whether any tensor was replaced, cast or moved since this was planned."""
        self._named = live.tensors(self._model)
        return live.locations(self._named) != self._locations

    def has_lost_leaves(self) -> bool:
        """Returns whether a storage has moved to other memory, as `share_memory_` makes it."""
        return self._current_addresses() != self._addresses

    def reopen(self) -> None:
        """Starts an undo log for a load, unless the model is blank.

        Its weights may be their owner's only copy.
        """
        if not self._is_blank:
            self.replica.begin()

    def join(self) -> None:
        """Does nothing, since the model has no shards to join."""

    def assemble(self, manifest: Manifest) -> live.Model:
        """Returns the model, having told autograd of the writes.

        Autograd then refuses a graph that saved the old weights.
        """
        torch.autograd.graph.increment_version([self._named[name] for name in self._targets])
        self._is_blank = False
        return self._model

    def _replica(self, copies: Sequence[Copy], placed: placing.CopyPlacement) -> Replica:
        def open_buffers(slots: Sequence[int], segments: Sequence[tuple[int, Segment]]) -> Buffers:
            words = {slot: copies[slot].words for slot in slots}
            return buffers.over(words, segments, stages_on_device=self.stages_on_device)

        by_device: dict[object, list[int]] = {}
        for slot, copy in enumerate(copies):
            by_device.setdefault(copy.words.device, []).append(slot)
        return Replica(
            placement=placed.placement,
            groups=list(by_device.values()),
            open_buffers=open_buffers,
            hosts=self._hosts,
            constants=placed.constants,
        )

    def _current_addresses(self) -> list[int]:
        return [copy.words.data_ptr() for copy in self._copies]

    def _unfilled(self) -> list[str]:
        """Returns the model's tensors that the copies do not fill, under any of their names."""
        written: collections.Counter[object] = collections.Counter()
        for copy in self._copies:
            if copy.source not in self.ties:
                written[self._locations[copy.target]] += copy.nbytes
        return [
            name
            for name, value in self._named.items()
            if written[self._locations[name]] < value.numel() * value.element_size()
        ]


def _check_leftovers(
    tensors: Sequence[Tensor],
    unused: list[str],
    unfilled: list[str],
    *,
    strict: bool,
    is_blank: bool,
) -> None:
    """Names what the stream and the model do not have in common, and raises if that is unsafe."""
    theirs = notices.listing(unused, most=3)
    ours = notices.listing(unfilled, most=3)
    if unused and len(unused) == sum(tensor.size > 0 for tensor in tensors):
        raise MismatchError(
            f"the model uses none of the stream's tensors. The stream has {theirs}, and the model "
            f"{ours}"
        )
    if unfilled and is_blank:
        raise MismatchError(
            f"the stream lacks all or part of the model's {ours}, which would keep its random "
            "values. Publish the whole model, or load its checkpoint first"
        )
    if unfilled and unused and strict:
        raise MismatchError(
            f"all or part of the model's {ours} would never be updated, while nothing uses the "
            f"stream's {theirs}. Publish under the model's names, or set strict to false if "
            "that is meant"
        )
    if unused:
        logger.warning("the model does not use the stream's %s", notices.listing(unused))
    if unfilled:
        logger.warning(
            "the stream lacks all or part of the model's %s; that will never be updated",
            notices.listing(unfilled),
        )
