"""Decides whether a model can be followed, by rehearsing an update and comparing with a cold start.

One twin is started cold on some noise, and then updated to other noise just as the live model would
be. Another is started cold on that second noise. They must then be equal, in every tensor and float
that they can reach. Noise changes every weight, so nothing can be stale and go unseen.

To bound the memory this goes by *unit*: a decoder layer, or a module that has no list of layers.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed

from jdelta.torch import live
from jdelta.vllm import state, support, twin
from jdelta.vllm.layers import Layer
from jdelta.vllm.twin import Twin

_HOOK = "process_weights_after_loading"


class RehearsalResult(NamedTuple):
    """The facts about the live model that a successful rehearsal has learnt."""

    hooked: list[nn.Module]  # The units whose hooks derive something from their weights.
    dependent: list[str]  # The tensors in units that change with the weights.
    shapes: dict[str, torch.Size]  # Of every tensor that a cold start leaves.


def run_hooks(unit: nn.Module) -> None:
    """Has a unit derive its tensors again, as vLLM does after loading weights in kernel format."""
    with weights_already_processed():
        finalize_model_weights(unit)


def rehearse(
    model: nn.Module, layers: Sequence[Layer], config: VllmConfig, device: torch.device
) -> RehearsalResult:
    """Rehearses an update of each unit on twins, and returns what that showed.

    It raises a `UsageError` that names the tensor, if an update would not equal a cold start.
    """
    updated, cold = Twin(config, device), Twin(config, device)
    units, outer = _partition(cold.model)
    hooked = []
    dependent = []
    for path in units:
        prefix = f"{path}." if path else ""
        inside = {
            layer.path[len(prefix) :]: layer
            for layer in layers
            if f"{layer.path}.".startswith(prefix)
        }
        unit = _Unit(path, model.get_submodule(path), inside)
        if inside or any(hasattr(module, _HOOK) for module in unit.live.modules()):
            with support.refusing(f"starting {path!r} on its own"), ZeroedMemory():
                needs_hooks, changing = unit.rehearse(updated, cold)
            hooked += [unit.live] if needs_hooks else []
            dependent += [state.join(path, key) for key in changing]
    for path in outer:
        _check_outer_hook(path, cold)
    shapes = {path: x.shape for path, x in state.tensors(state.of_tree(cold.model)).items()}
    return RehearsalResult(hooked, dependent, shapes)


class ZeroedMemory(TorchDispatchMode):
    """Clears each tensor that is made uninitialised, such as a workspace, so that runs repeat."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        is_blank = op.__name__.startswith(("empty", "new_empty"))
        return result.zero_() if is_blank else result


class _Unit(NamedTuple):
    """A part of the model that is rehearsed by itself, such as a decoder layer."""

    path: str
    live: nn.Module
    layers: Mapping[str, Layer]  # By their paths within the unit.

    def rehearse(self, updated: Twin, cold: Twin) -> tuple[bool, list[str]]:
        """Returns whether the unit's hooks are needed, and the tensors that its weights change."""
        with self._started(cold, "new") as unit:
            expected = state.fingerprints(state.of_tree(unit))
        with self._started(updated, "old") as unit:
            start = state.of_tree(unit)
            changing = _differing(start, expected)
            self._check_kernels(unit)
            self._check_alike(state.tensors(start), changing)
            # CUDA graphs go on reading this memory, whatever a hook assigns to the attribute.
            captured = start | {key: x.detach() for key, x in state.tensors(start).items()}
            written = self._update(unit)
            stale = _differing(captured, expected)
            rewritten = [key for key in stale if key in written]
            if rewritten:
                raise self._refusal(rewritten[0], "is changed by a hook after loading")
            needs_hooks = bool(stale)
            if needs_hooks:
                run_hooks(unit)
                stale = _differing(captured, expected) or _differing(state.of_tree(unit), expected)
            if stale:
                raise self._refusal(stale[0], "is derived from weights, and would go stale")
            for owner in (updated, cold):
                held = state.tensors(state.of_tree(owner.model.get_submodule(self.path)))
                twin.take_memory(held[key] for key in changing if key in held)
        return needs_hooks, changing

    @contextlib.contextmanager
    def _started(self, owner: Twin, seed: str) -> Iterator[nn.Module]:
        """Gives a twin's unit memory and noise, and has vLLM process it as after a load."""
        unit = owner.model.get_submodule(self.path)
        for path, layer in self.layers.items():
            layer.add_inputs(unit.get_submodule(path))
        ours = state.tensors(state.of_tree(self.live))
        lent = {key: x for key, x in state.tensors(state.of_tree(unit)).items() if x.is_meta}
        inputs = {state.join(path, key) for path, x in self.layers.items() for key in x.inputs}
        loaded = {live.storage_id(lent[key]) for key in inputs if key in lent}
        others = {
            key: owner.unloaded(x, ours.get(key))
            for key, x in lent.items()
            if live.storage_id(x) not in loaded
        }
        owner.give_memory(lent.values())
        try:
            while others:
                key, value = others.popitem()
                lent[key].copy_(value)
            for path, layer in self.layers.items():
                for key in layer.inputs:
                    into = getattr(unit.get_submodule(path), key)
                    into.copy_(layer.noise(key, seed))
            with twin.loading(owner.config), twin.without_requantizing():
                process_weights_after_loading(unit, owner.config.model_config, owner.device)
                yield unit
        finally:
            twin.take_memory(lent.values())

    def _update(self, unit: nn.Module) -> set[str]:
        """Writes the new noise where a sync would, and returns the paths of those tensors."""
        written = set()
        for path, layer in self.layers.items():
            outputs = state.tensors(state.of_module(unit.get_submodule(path)))
            if name := layer.mismatch(outputs):
                raise support.refusal(f"{name!r} is rearranged after its layer is processed")
            for key in layer.inputs:
                layer.place(key, layer.noise(key, "new"), outputs)
            layer.compute({key: layer.noise(key, "new") for key in layer.layout.kept}, outputs)
            written |= {state.join(path, key) for key in layer.outputs}
        return written

    def _check_kernels(self, unit: nn.Module) -> None:
        """Raises unless the live layers chose what the twin's did. Shapes would not show it."""
        for path in self.layers:
            ours, theirs = (state.choices(x.get_submodule(path)) for x in (self.live, unit))
            for key in sorted(ours.keys() & theirs.keys()):
                if ours[key] != theirs[key]:
                    problem = f"is {ours[key]}, and a new model's is {theirs[key]}"
                    raise self._refusal(state.join(path, key), problem)

    def _check_alike(self, twins: Mapping[str, torch.Tensor], changing: Sequence[str]) -> None:
        """Raises unless the live unit holds the tensors that change just as the twin's does."""
        for key, x in twins.items():
            if x.is_meta:
                raise self._refusal(key, "is derived from the weights of another layer")
        lives = state.tensors(state.of_tree(self.live))
        keys = [key for key in changing if key in twins]
        for key in keys:
            if key not in lives or state.form(lives[key]) != state.form(twins[key]):
                raise self._refusal(key, "is not as a cold start leaves it")
        for key, ours, theirs in zip(
            keys, _sharing(lives, keys), _sharing(twins, keys), strict=True
        ):
            if ours != theirs:
                raise self._refusal(key, "does not share memory as it does after a cold start")

    def _refusal(self, key: str, problem: str) -> Exception:
        return support.refusal(f"{state.join(self.path, key)!r} {problem}")


def _partition(model: nn.Module) -> tuple[list[str], list[str]]:
    """Returns the paths of the units, and of the modules above them, children first."""
    units: list[str] = []
    outer: list[str] = []
    seen = set()

    def visit(path: str, module: nn.Module, is_listed: bool) -> None:
        if module in seen:
            return
        seen.add(module)
        if is_listed or not any(isinstance(x, nn.ModuleList) for x in module.modules()):
            units.append(path)
            return
        for name, child in module.named_children():
            visit(state.join(path, name), child, isinstance(module, nn.ModuleList))
        outer.append(path)

    visit("", model, is_listed=False)
    return units, outer


def _check_outer_hook(path: str, owner: Twin) -> None:
    """Runs a hook above the units, which must not use weights: they cannot all be given memory."""
    module = owner.model.get_submodule(path)
    name = f"{path!r} ({type(module).__name__})" if path else type(module).__name__
    if hasattr(getattr(module, "quant_method", None), _HOOK):
        raise support.refusal(f"{name} is quantised as a whole")
    if hook := getattr(module, _HOOK, None):
        watch = _MetaWatch()
        with (
            support.refusing(f"the hook of {name}"),
            twin.loading(owner.config),
            twin.without_kernels(),
            watch,
        ):
            hook()
        if watch.has_seen:
            raise support.refusal(f"{name} has a hook that uses the weights of whole layers")


class _MetaWatch(TorchDispatchMode):
    """Notes whether any operation reads or writes a tensor that has no memory."""

    has_seen = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen |= not op.is_view and any(x.is_meta for x in state.leaves((args, kwargs)))
        return op(*args, **kwargs or {})


def _differing(actual: state.State, expected: Mapping[str, object]) -> list[str]:
    """Returns the paths whose fingerprints differ from `expected`, or that only one side has."""
    ours = state.fingerprints(actual)
    return [key for key in {**expected, **ours} if ours.get(key) != expected.get(key)]


def _sharing(tensors: Mapping[str, torch.Tensor], keys: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yields for each tensor the first that shares its storage, and the distance between them."""
    first: dict[int, str] = {}
    for key in keys:
        other = first.setdefault(live.storage_id(tensors[key]), key)
        yield other, tensors[key].data_ptr() - tensors[other].data_ptr()
