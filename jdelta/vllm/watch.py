"""Watches a live model for what a rehearsal cannot show: the tensors that it makes as it runs."""

import fnmatch
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from jdelta import notices
from jdelta.torch import live
from jdelta.vllm import state, support
from jdelta.vllm.layers import Layer
from jdelta.vllm.rehearsal import RehearsalResult

_KV_CACHE = "*kv_cache*"


class TensorWatch:
    """Notes where the tensors that follow the stream are, and raises if the model has *strays*.

    A stray is a floating-point tensor that a cold start does not leave, in a module that has
    weights in it or beneath it. It may be a copy of them that `forward` made, and would go stale.

    Args:
        model: The live model.
        layers: Its layers.
        rehearsed: What its rehearsal learnt.
        scratch: Patterns for the names of tensors that are known not to be strays.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        rehearsed: RehearsalResult,
        scratch: Sequence[str],
    ) -> None:
        self._model = model
        self._shapes = rehearsed.shapes
        self._scratch = [_KV_CACHE, *scratch]
        outputs = (state.join(layer.path, key) for layer in layers for key in layer.outputs)
        self._followed = {*rehearsed.dependent, *outputs}
        self._paths = {""}  # Of the modules that hold such a tensor, and of those above them.
        for path in self._followed:
            names = path.split(".")
            self._paths.update(".".join(names[:count]) for count in range(len(names)))
        self._locations, strays = self._inspect()
        if strays:
            raise support.refusal(
                f"it made {notices.listing(strays, most=3)} while it ran, which a sync would leave "
                "stale. If no weight goes into them, name them in init_info's scratch, or with "
                "jdelta follow --scratch"
            )

    def has_changed(self) -> bool:
        """Returns whether a tensor that follows the stream has moved, or a stray has appeared."""
        return self._inspect() != (self._locations, [])

    def _inspect(self) -> tuple[dict[str, object], list[str]]:
        """Returns the locations of the tensors that follow the stream, and the strays' names."""
        held = {
            state.join(path, key): x
            for path, module in state.modules(self._model)
            if path in self._paths
            for key, x in state.tensors(state.of_module(module)).items()
        }
        followed = {path: x for path, x in held.items() if path in self._followed}
        with torch._C.DisableTorchFunctionSubclass():  # vLLM's parameters would run Python.
            strays = self._strays(held)
        return live.locations(followed), strays

    def _strays(self, held: Mapping[str, torch.Tensor]) -> list[str]:
        """Returns the paths of the strays among `held`. A view of a known tensor is not one."""
        new = [
            path
            for path, x in held.items()
            if self._shapes.get(path) != x.shape and x.is_floating_point() and x.numel()
            if not any(fnmatch.fnmatchcase(path, pattern) for pattern in self._scratch)
        ]
        known = {live.storage_id(held[path]) for path in held.keys() - new} if new else set()
        return [path for path in new if live.storage_id(held[path]) not in known]
