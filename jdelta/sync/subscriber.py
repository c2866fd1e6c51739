"""The subscriber: follows a stream, patching a pytree in place."""

from collections.abc import Sequence

from jdelta.backends import choice
from jdelta.errors import UsageError
from jdelta.format.manifest import Commit
from jdelta.format.tensor import Tensor
from jdelta.layout.plan import Plan
from jdelta.layout.processes import Processes
from jdelta.layout.program import Convert
from jdelta.layout.trees import PyTree
from jdelta.store.kv import DEFAULT_TIMEOUT
from jdelta.store.specs import Url
from jdelta.sync.base_subscriber import BaseSubscriber, Recognise
from jdelta.weights.params import Like, Params


class Subscriber(BaseSubscriber):
    """A holder of one version of a stream's weights, which moves to others bit for bit.

    Use it in a `with` block, or `close` it, to end a `prefetch` that is still waiting.

    Args:
        url: The stream, or a list of its relays to try in turn.
        like: A tree of arrays or `ShapeDtypeStruct`s that gives the structure and shardings of
            `params`. By default that is a flat dict on the default device. Arrays that hold a
            recent version save its download, and leaves that the stream lacks keep their values.
        convert: A JAX function from the stream's flat dict of tensors to `params`.
        strict: Raise a `MismatchError` if `like` and the stream both have tensors left over, since
            a leaf that is misnamed would stay stale.
        donate: Patch in place. Any `sync`, even a failed one, invalidates earlier `params`.
        adopt: Take over the arrays in `like`, which then must not be used again.
        backend: "pallas", "xla" or "host". By default it follows the arrays.
        store_timeout: Seconds for which a store or relay that is silent or busy is tried.
    """

    def __init__(
        self,
        url: Url | Sequence[Url],
        *,
        like: PyTree = None,
        convert: Convert | None = None,
        strict: bool = True,
        donate: bool = True,
        adopt: bool = False,
        backend: str | None = None,
        store_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if adopt and like is None:
            raise UsageError("adopt=True takes over the arrays in like, and there is no like")
        self._like = None if like is None else Like.of(like)
        self._convert = convert
        self._strict = strict
        self._donate = donate
        self._adopt = adopt
        self._backend = choice.resolve(backend)
        self._processes = Processes(self._like.leaves.values() if self._like else ())
        super().__init__(url, self._processes, store_timeout)

    @property
    def params(self) -> PyTree:
        """The weights at `version`."""
        served = self._served
        if served is None:
            raise UsageError("the subscriber holds no verified version; call sync() first")
        return served.tree

    @property
    def plan(self) -> Plan:
        """The plan by which each leaf follows from the stream. Print it."""
        params = self._served.weights if self._served else self._weights
        if not isinstance(params, Params):
            raise UsageError("the plan depends on the stream's tensors; call sync() first")
        return params.plan

    def _plan(self, tensors: tuple[Tensor, ...]) -> Params:
        if self._like and not self._convert:
            self._like = self._like.named_as(tensors)
        return Params(
            tensors,
            convert=self._convert,
            like=self._like,
            hosts=self._processes,
            backend=self._backend,
            donate=self._donate,
            strict=self._strict,
        )

    def _start(self, weights: Params, recognise: Recognise) -> Commit | None:
        """Begins with the arrays in `like`, if they hold a version that is worth starting from."""
        if self._like is None:
            return None
        held = None
        if weights.start_from(self._like.values, adopt=self._adopt):
            held = recognise()
            if not self._adopt:
                weights.part_from_caller(keep=held is not None)
        self._like = self._like._replace(values=weights.own)
        return held
