"""The subscriber of one of vLLM's ranks."""

import contextlib
from collections.abc import Sequence

import torch
from vllm.config import VllmConfig

from jdelta.errors import DigestError, UsageError
from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import Hosts
from jdelta.store.specs import Url
from jdelta.sync.reader import StreamReader
from jdelta.torch.subscriber import Subscriber
from jdelta.vllm.plan import RankPlan
from jdelta.vllm.ranks import Ranks
from jdelta.vllm.weights import RankWeights


class RankSubscriber(Subscriber):
    """Keeps a rank's model equal to a cold start on a version, in step with the other ranks."""

    def __init__(
        self,
        url: Url | Sequence[Url],
        model: torch.nn.Module,
        config: VllmConfig,
        *,
        strict: bool,
        is_blank: bool,
        store_timeout: float,
        scratch: Sequence[str],
    ) -> None:
        super().__init__(url, model, strict=strict, store_timeout=store_timeout)
        self.is_damaged = False  # Whether a failed sync has left weights that must not serve.
        self.weights: RankWeights | None = None  # The latest that were planned.
        self.expected_digest: str | None = None  # A sync refuses a version with another.
        self._config = config
        self._is_blank = is_blank
        self._scratch = scratch

    def unstage(self) -> None:
        """Returns once no prefetch will read the weights, and frees what one has staged."""
        self._finish_prefetch()
        self._prefetched = None

    def forget_weights(self, *, is_blank: bool) -> None:
        """Drops all that it knows of the weights, but for where they are."""
        self.unstage()
        self._served = self._weights = None
        self._is_blank = is_blank

    def abstain(self, reason: str) -> None:
        """Fails the sync that the other ranks are beginning, in place of joining it."""
        with contextlib.suppress(UsageError), self._hosts.together():
            raise UsageError(reason)

    def _find_hosts(self) -> Hosts:
        return Ranks()

    def _open(self, tensors: tuple[Tensor, ...]) -> RankWeights:
        """Plans the model. Its collectives are safe, as no rank can fail alone before the last."""
        plan = self.weights.plan if self.weights else None
        self.weights = None
        with self._hosts.together():
            is_current = plan is not None and plan.tensors == tensors and not plan.has_moved()
        if self._hosts.any(not is_current):  # Hooks may hold collectives, so all ranks rehearse.
            with self._hosts.together():
                plan = RankPlan(
                    tensors,
                    self._model,
                    self._config,
                    scratch=self._scratch,
                    is_blank=self._is_blank,
                )
        assert plan is not None
        self.weights = RankWeights(
            tensors, self._model, plan, self._hosts, strict=self._strict, is_blank=self._is_blank
        )
        return self.weights

    def _recognise(self, head: Head, target: Commit, weights: RankWeights) -> Commit | None:
        """Recognises the version by the live weights alone, and downloads only its kept sources."""
        plan = weights.plan
        if not self._hosts.any(bool(plan.kept)):
            return super()._recognise(head, target, weights)
        held = StreamReader(
            self._stream, head, target, weights.replica_of(plan.in_place)
        ).recognise()
        if held:
            StreamReader(self._stream, head, held, weights.replica_of(plan.kept)).load(None)
        return held

    def _move(self, head: Head, target: Commit) -> str:
        """Moves to `target` if it has the expected digest, and notes any damage by a failure."""
        if self.expected_digest not in (None, target.digest):  # The ranks agree on the target.
            raise DigestError(
                f"{target} in {self._stream.store} has digest {target.digest}, and "
                f"{self.expected_digest} was expected; is that the stream that the sender reads?"
            )
        before = self._served
        try:
            digest = super()._move(head, target)
        except BaseException:
            is_lost = bool(before and before.weights is self._weights and not self._served)
            ours = self.weights
            is_torn = bool(ours and (ours.is_torn or ours.replica.is_unsettled))
            self.is_damaged |= self._is_blank or is_lost or is_torn
            raise
        self._is_blank = self.is_damaged = False
        return digest
