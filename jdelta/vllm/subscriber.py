"""The subscriber of one of vLLM's ranks."""

from collections.abc import Sequence

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention

from jdelta.format.head import Head
from jdelta.format.manifest import Commit
from jdelta.format.tensor import Tensor
from jdelta.layout.hosts import Hosts
from jdelta.store.specs import Url
from jdelta.torch.subscriber import Subscriber
from jdelta.torch.weights import ModelWeights
from jdelta.vllm import tracing
from jdelta.vllm.ranks import Ranks


class RankSubscriber(Subscriber):
    """Puts the stream's tensors where the model's loader would, and agrees with the other ranks."""

    def __init__(
        self,
        url: Url | Sequence[Url],
        model: torch.nn.Module,
        config: VllmConfig,
        *,
        strict: bool,
        is_blank: bool,
        store_timeout: float,
    ) -> None:
        super().__init__(url, model, strict=strict, store_timeout=store_timeout)
        self._config = config
        self._is_blank = is_blank
        self.is_damaged = False  # Whether a failed sync has left weights that must not serve.

    def _find_hosts(self) -> Hosts:
        return Ranks()

    def _open(self, tensors: tuple[Tensor, ...]) -> ModelWeights:
        """It holds collectives, which is safe because no rank can fail alone before the last."""
        model: torch.nn.Module = self._model
        with self._hosts.together(), set_current_vllm_config(self._config):
            copies = tracing.trace(model, tensors)
            scales = frozenset(  # For a quantised KV cache. vLLM has them even without one.
                name
                for path, module in model.named_modules()
                if isinstance(module, Attention)
                for name, _ in module.named_buffers(path)
            )
        return ModelWeights(
            tensors,
            model,
            copies,
            self._hosts,
            strict=self._strict,
            is_blank=self._is_blank,
            optional=scales,
        )

    def _move(self, head: Head, target: Commit) -> str:
        had_version = self.version is not None
        try:
            digest = super()._move(head, target)
        except BaseException:
            self.is_damaged |= self._is_blank or (had_version and self.version is None)
            raise
        self._is_blank = self.is_damaged = False
        return digest
