"""One rank's model, as the weights that a subscriber patches."""

from torch import nn

from jdelta.format.manifest import Manifest
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import Hosts
from jdelta.torch import live
from jdelta.torch.weights import ModelWeights
from jdelta.vllm.plan import RankPlan


class RankWeights(ModelWeights):
    """Patches a plan's copies, and then brings what is computed from them up to date."""

    # vLLM gives the KV cache all the memory that its largest batch does not need.
    stages_on_device = False

    def __init__(
        self,
        tensors: tuple[Tensor, ...],
        model: nn.Module,
        plan: RankPlan,
        hosts: Hosts,
        *,
        strict: bool,
        is_blank: bool,
    ) -> None:
        self.plan = plan
        self.is_torn = False  # Whether only some of what is computed has been written.
        copies = plan.in_place + plan.kept
        super().__init__(tensors, model, copies, hosts, strict=strict, is_blank=is_blank)

    def has_moved(self) -> bool:
        return self.plan.has_moved()

    def assemble(self, manifest: Manifest) -> live.Model:
        """Computes the residual. A collective, and hooks may hold others, so it goes in stages."""
        with self._hosts.together():
            loaded = self.plan.prepare()
        self.is_torn = True
        with self._hosts.together():
            self.plan.compute(loaded)
        with self._hosts.together():
            self.plan.run_hooks()
        self.is_torn = False
        return super().assemble(manifest)

    def _unfilled(self) -> list[str]:
        return self.plan.unfilled
