"""The places where a Transformers model keeps the tensors of its checkpoint.

Transformers renames and fuses tensors as it loads them, such as a layer's experts, and undoes that
as it saves. Undoing it on tensors with no data shows which part of a parameter each saved one is.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jdelta.format.tensor import Tensor
from jdelta.notices import logger
from jdelta.torch import live
from jdelta.torch.copies import TargetView


def choose(model: live.Model, tensors: Sequence[Tensor]) -> dict[str, TargetView]:
    """Returns the model's memory by its own names, or by its saved ones if more tensors fit."""
    named = live.tensors(model)
    own = {name: TargetView(name, value) for name, value in named.items()}
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        return own

    def fitting(places: Mapping[str, TargetView]) -> int:
        return sum(t.name in places and places[t.name].view.shape == t.shape for t in tensors)

    if fitting(own) == len(tensors):
        return own
    try:
        saved = _as_saved(model, named)
    except Exception as error:  # The tensors that are then left over make the error.
        logger.warning("cannot follow the names that the model is saved under: %s", error)
        return own
    return max(own, saved, key=fitting)


def _as_saved(model: Any, named: Mapping[str, torch.Tensor]) -> dict[str, TargetView]:
    """Finds the place of each saved tensor that is a view of a live one, and is not computed."""
    from transformers.core_model_loading import revert_weight_conversion

    blanks = {
        name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        for name, value in named.items()
    }
    targets = {live.storage_id(blank): name for name, blank in blanks.items()}
    with torch.no_grad(), _KeepViews():
        saved = revert_weight_conversion(model, dict(blanks))
    places = {}
    for name, part in saved.items():
        target = targets.get(live.storage_id(part))
        if target is not None and part.dtype == named[target].dtype:
            whole = named[target].detach()
            start = whole.storage_offset() + part.storage_offset()
            places[name] = TargetView(target, whole.as_strided(part.shape, part.stride(), start))
    return places


class _KeepViews(TorchDispatchMode):
    """Lets a view stand for its copy, so that `contiguous` does not lose where it came from."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op is torch.ops.aten.clone.default:
            return args[0].detach()
        if op is torch.ops.aten._unsafe_view.default:  # The end of a reshape that has to copy.
            return args[0].new_empty(args[1])
        if op._schema.is_mutable:
            raise NotImplementedError(f"saving applies {op} in place")
        return op(*args, **(kwargs or {}))
