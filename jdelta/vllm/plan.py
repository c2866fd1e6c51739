"""The plan for following one rank's model: what is patched in place, and what is computed again.

What the engine only moves, the stream patches where it ends up. The rest is *residual*: the stream
patches its few sources, which are kept in host memory, and vLLM's own code is run on them again.
"""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from jdelta.format.tensor import Tensor
from jdelta.torch import live
from jdelta.torch.copies import Copy
from jdelta.vllm import rehearsal, state, support, tracing, twin
from jdelta.vllm.layers import HOST, Layer
from jdelta.vllm.probing import LayerLayout
from jdelta.vllm.state import Tensors
from jdelta.vllm.twin import Twin
from jdelta.vllm.watch import TensorWatch

MOST_KEPT = 0.1  # Of the bytes of a rank's weights. Any more, and a reload would do as well.


class RankPlan:
    """The plan by which a stream's tensors become a live model's.

    Making one raises if the model cannot follow the stream, and changes no weight.

    Args:
        tensors: Those of the stream.
        model: The rank's model.
        config: What it was built from.
        scratch: Patterns for the names of tensors that the model makes as it runs, from no weights.
        is_blank: Whether the model's weights are junk.

    Attributes:
        in_place: The copies into the live model's memory.
        kept: The copies into the sources that are kept.
        unfilled: The model's tensors of which the stream lacks all or part.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        model: nn.Module,
        config: VllmConfig,
        *,
        scratch: Sequence[str],
        is_blank: bool,
    ) -> None:
        self.tensors = tensors
        self._model = model
        self._config = config
        support.check_quantization(config, tensors)
        device = next(model.parameters()).device
        sources = {tensor.name: tracing.without_data(tensor) for tensor in tensors}
        with support.refusing("building it on the meta device"):
            self._twin = Twin(config, device)
            self._twin.copy_tables(model)
        with twin.loading(self._twin.config):
            trace = tracing.trace(self._twin.model, sources)
            self.layers = list(self._find_layers(trace))
            self.unfilled = self._never_loaded(trace)
            contents = [x for layer in self.layers for x in layer.contents.values()]
            names = {name for x in contents for name in x.computed_from}
            kept = {name: x for name, x in sources.items() if name in names}
            self._check_kept(kept)
            self._reloaded = self._check_reload(kept)
            self.rehearsed = rehearsal.rehearse(model, self.layers, config, device)
        gc.collect()  # The rehearsal's twins have cycles, and some memory on the device.
        self._watch = TensorWatch(model, self.layers, self.rehearsed, scratch)
        self._sources = {name: torch.zeros_like(x, device=HOST) for name, x in kept.items()}
        self.in_place = [copy for layer in self.layers for copy in layer.live_copies()]
        self.kept = [copy for layer in self.layers for copy in layer.keep()]
        self.kept += [Copy.of(name, x, name, x) for name, x in self._sources.items() if x.numel()]
        for layer in self.layers:
            self._close_gaps(layer, is_blank)

    def has_moved(self) -> bool:
        """Returns whether a tensor that is followed has moved, or the model has made another."""
        return self._watch.has_changed()

    def prepare(self) -> dict[Layer, Tensors]:
        """Runs the loader on the kept sources, and checks the scales. It changes no weight.

        Returns:
            The inputs that the loader computes, for each layer that has any.
        """
        loaded: dict[Layer, Tensors] = {}
        if self._sources:
            self._twin.give_memory(x for x, _ in self._reloaded)
            try:
                for tensor, like in self._reloaded:
                    tensor.copy_(self._twin.initial(like))
                with twin.loading(self._twin.config):
                    self._twin.model.load_weights((n, x.clone()) for n, x in self._sources.items())
                for layer in (layer for layer in self.layers if layer.loader_computed):
                    module = self._twin.model.get_submodule(layer.path)
                    loaded[layer] = {k: getattr(module, k).detach() for k in layer.loader_computed}
            finally:
                twin.take_memory(x for x, _ in self._reloaded)
        for layer in self.layers:
            layer.check_scales(loaded.get(layer, {}))
        return loaded

    def compute(self, loaded: Mapping[Layer, Tensors]) -> None:
        """Writes what the loader and the quantisation methods compute into the live model."""
        with twin.loading(self._twin.config):
            for layer in self.layers:
                inputs = loaded.get(layer, {})
                for key, value in inputs.items():
                    layer.place(key, value)
                layer.compute({**layer.kept, **inputs})

    def run_hooks(self) -> None:
        """Has the live model derive its other tensors again, such as those of latent attention."""
        with twin.loading(self._config):
            for unit in self.rehearsed.hooked:
                rehearsal.run_hooks(unit)

    def _find_layers(self, trace: tracing.Trace) -> Iterator[Layer]:
        """Yields a probed `Layer` for each module that the loader writes to."""
        parameters = {live.storage_id(x) for x in self._model.parameters()}
        layouts: dict[object, LayerLayout] = {}
        first_paths: dict[nn.Module, str] = {}
        for path, module in state.modules(self._twin.model):
            first_paths.setdefault(module, path)
        for module, path in first_paths.items():
            with support.refusing(f"probing {path!r}"), rehearsal.ZeroedMemory():
                ours = self._model.get_submodule(path)
                contents = _loaded_inputs(trace, module, ours, parameters)
                for key in contents:
                    # A rehearsal writes to the twin's tensor.
                    if getattr(ours, key, None) is getattr(module, key):
                        raise support.refusal(f"every model shares {state.join(path, key)!r}")
                if contents:
                    yield Layer(path, self._twin, ours, contents, layouts)

    def _check_kept(self, sources: Tensors) -> None:
        """Raises if too much is computed, as by a cast or by Marlin's repacking."""
        sizes = {f"the stream's {n!r}, of {x.dtype}": x.nbytes for n, x in sources.items()}
        for layer in self.layers:
            for key in layer.kept_keys:
                sizes[repr(state.join(layer.path, key))] = layer.inputs[key].like.nbytes
        total = sum(x.like.nbytes for layer in self.layers for x in layer.inputs.values())
        if sum(sizes.values()) > MOST_KEPT * total:
            raise support.refusal(
                f"vLLM casts, repacks or quantises more than {MOST_KEPT:.0%} of its weights as it "
                f"loads them, such as {max(sizes, key=sizes.__getitem__)}. Publish the dtype that "
                "is served, or choose another kernel"
            )

    def _never_loaded(self, trace: tracing.Trace) -> list[str]:
        """Lists the parameters and saved buffers that the loader does not write to at all."""
        scales = {  # For a quantised KV cache. vLLM has them even without one.
            id(x)
            for module in self._twin.model.modules()
            if isinstance(module, AttentionLayerBase)
            for x in state.attributes(module).values()
            if not x.ndim
        }
        served = live.tensors(self._model)
        built = {name: x for name, x in live.tensors(self._twin.model).items() if name in served}
        # By the live tensor, since vLLM may tie a head only once it has seen the weights.
        loaded = {id(served[name]) for name, x in built.items() if trace.has_written(x)}
        return [
            name
            for name, x in built.items()
            if x.numel() and id(x) not in scales and id(served[name]) not in loaded
        ]

    def _close_gaps(self, layer: Layer, is_blank: bool) -> None:
        """Adds a layer's padding to the copies, and raises if it would compute from a gap."""
        padding, lacking = layer.gaps(is_blank=is_blank)
        self.in_place += padding
        self.unfilled += [state.join(layer.path, key) for key in lacking]
        needed = [state.join(layer.path, key) for key in lacking if key in layer.loader_computed]
        if layer.layout.computed:
            needed += [name for name in self.unfilled if name.rpartition(".")[0] == layer.path]
        if needed:
            raise support.refusal(f"the stream lacks all or part of {needed[0]!r}, which it needs")

    def _check_reload(self, sources: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Raises unless the loader, given only the kept sources, computes the same tensors again.

        Returns:
            The twin's tensors that need memory for that, each with a meta tensor like it.
        """
        if not sources:
            return []
        again = tracing.trace(self._twin.model, sources)
        for layer in self.layers:
            module = self._twin.model.get_submodule(layer.path)
            for key in layer.loader_computed:
                if again.contents(getattr(module, key)) != layer.contents[key]:
                    name = state.join(layer.path, key)
                    raise support.refusal(f"its loader computes {name!r}, and only the first time")
        held = state.tensors(state.of_tree(self._twin.model)).values()
        return [(x, x.detach()) for x in held if x.is_meta and again.has_written(x)]


def _loaded_inputs(
    trace: tracing.Trace, module: nn.Module, served: nn.Module, parameters: Collection[int]
) -> dict[str, tracing.Contents]:
    """Returns what the loader puts in a twin's module.

    It leaves out the tensors that, in the `served` module, are only views of the storages in
    `parameters`, since patching those patches them.
    """
    views = {k for k, x in state.attributes(served).items() if live.storage_id(x) in parameters}
    return {
        key: contents
        for key, tensor in state.attributes(module).items()
        if (key in module._parameters or key not in views) and (contents := trace.contents(tensor))
    }
