"""The subscriber for PyTorch: follows a stream, patching a model's own tensors."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jdelta.errors import DigestError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import ALONE, Hosts
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.store.specs import Url
from jdelta.sync.base_subscriber import BaseSubscriber, Recognise

if TYPE_CHECKING:
    import torch

    from jdelta.torch.weights import ModelWeights


class Subscriber(BaseSubscriber):
    """Moves a PyTorch model to the versions of a stream, bit for bit and in place.

    The stream's tensors go to the parameters and buffers of the same names, on the devices where
    those are. A Transformers model also follows the names that it saves its weights under. After a
    failed `sync`, even the first, the model has the weights that it had before. Do not run the
    model during a `sync`.

    Args:
        url: The stream, or a list of its relays to try in turn.
        model: A `torch.nn.Module`, or a dict of tensors. If it already holds a recent version,
            that saves its download.
        strict: Raise a `MismatchError` if the model and the stream both have tensors left over,
            since one that is misnamed would stay stale. Other leftovers are named in a warning.
        store_timeout: Seconds for which a store or relay that is silent or busy is tried.
    """

    def __init__(
        self,
        url: Url | Sequence[Url],
        model: "torch.nn.Module | Mapping[str, torch.Tensor]",
        *,
        strict: bool = True,
        store_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        from jdelta.torch import live

        live.check_model(model)
        self._model = model
        self._strict = strict
        self._ties: Mapping[str, str] = {}
        super().__init__(url, self._find_hosts(), store_timeout)

    def _find_hosts(self) -> Hosts:
        """Returns the hosts that hold the model between them."""
        return ALONE

    def _open(self, tensors: tuple[Tensor, ...]) -> "ModelWeights":
        """Returns the model's weights, with a place for each of the stream's tensors."""
        from jdelta.torch import copies, saved_names, weights

        by_name = copies.by_name(tensors, saved_names.choose(self._model, tensors))
        return weights.ModelWeights(tensors, self._model, by_name, self._hosts, strict=self._strict)

    def _plan(self, tensors: tuple[Tensor, ...]) -> "ModelWeights":
        weights = self._open(tensors)
        self._ties = weights.ties
        return weights

    def _start(self, weights: "ModelWeights", recognise: Recognise) -> Commit | None:
        return recognise()

    def _has_moved(self, weights: "ModelWeights") -> bool:
        with self._hosts.together():
            has_moved = weights.has_moved()
        return self._hosts.any(has_moved)

    def _move(self, head: Head, target: Commit) -> str:
        """Moves to `target`, and explains a digest's mismatch if it is of a tied tensor."""
        try:
            return super()._move(head, target)
        except DigestError as error:
            for name, other in self._ties.items():
                if repr(name) in str(error):
                    raise DigestError(
                        f"{error}: the model ties it to {other!r}, and the stream's two differ. "
                        "Untie them in the model."
                    ) from None
            raise
