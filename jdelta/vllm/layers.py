"""A layer of the live model: where its loaded tensors are, and what is computed from them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from jdelta.errors import UsageError
from jdelta.format import affine
from jdelta.torch import eager, live
from jdelta.torch.copies import Copy
from jdelta.vllm import probing, state, twin
from jdelta.vllm.probing import LayerInput, LayerLayout
from jdelta.vllm.state import Tensors
from jdelta.vllm.tracing import Contents, LoadedPart
from jdelta.vllm.twin import Twin

HOST = torch.device("cpu")
_SIGN_AND_MANTISSA = ~0x7F800000  # Of a float32, as an int32.


class Layer:
    """A module that the loader writes to.

    Its *inputs* are its tensors as the loader leaves them, and its *outputs* are those that the
    engine computes with, once its quantisation method has processed them.

    Args:
        path: The module's name in the model.
        owner: The twin that the loader was traced on.
        module: The live module.
        contents: What the loader puts in each input.
        layouts: Those of the kinds of layer that have been probed. This adds to them.
    """

    def __init__(
        self,
        path: str,
        owner: Twin,
        module: nn.Module,
        contents: Mapping[str, Contents],
        layouts: dict[object, LayerLayout],
    ) -> None:
        self.path = path
        self.contents = contents
        self.loader_computed = {key for key, x in contents.items() if x.computed_from}
        self.kept: dict[str, torch.Tensor] = {}  # In host memory, where the stream patches them.
        self._owner = owner
        self._twin = owner.model.get_submodule(path)
        self._live = state.tensors(state.of_module(module))
        self.inputs = {key: _input(getattr(self._twin, key), x) for key, x in contents.items()}
        method = getattr(self._twin, "quant_method", None)
        kind = (
            type(module),
            type(method),
            *((key, state.form(x.like), x.filled) for key, x in self.inputs.items()),
            *((key, state.form(x)) for key, x in self._live.items()),
        )
        if kind not in layouts:
            is_processed = isinstance(method, QuantizeMethodBase)
            layouts[kind] = self._probe() if is_processed else probing.unprocessed(self.inputs)
        self.layout = layouts[kind]

    @property
    def kept_keys(self) -> list[str]:
        """The inputs to keep in host memory.

        For those that the loader computes, their sources are kept instead.
        """
        return sorted(self.layout.kept - self.loader_computed)

    @property
    def outputs(self) -> list[str]:
        """The outputs that depend on the inputs."""
        return list(dict.fromkeys([*(x.output for x in self.layout.moves), *self.layout.computed]))

    def live_copies(self) -> Iterator[Copy]:
        """Yields what a cold start would copy from the stream into the live module's memory."""
        for move in self.layout.moves:
            target = state.join(self.path, move.output)
            parts = [
                LoadedPart(source, moved)
                for source, piece in self.contents[move.input].parts
                for moved in move.pieces(piece)
            ]
            size = self.inputs[move.input].like.itemsize
            yield from _copies(parts, target, state.integers(self._live[move.output], size))

    def keep(self) -> Iterator[Copy]:
        """Makes room for the kept inputs, and yields the copies that fill it."""
        for key in self.kept_keys:
            kept = self.kept[key] = self._owner.initial(self.inputs[key].like, HOST)
            yield from _copies(self.contents[key].parts, state.join(self.path, key), kept)

    def gaps(self, *, is_blank: bool) -> tuple[list[Copy], list[str]]:
        """Finds what the stream does not fill, given whether the live weights are junk.

        Returns:
            Constant copies for the padding, and the tensors of which the stream lacks a part.
        """
        padding: list[Copy] = []
        lacking = []
        for output, key in {move.output: move.input for move in self.layout.moves}.items():
            gap = self._gap(output)
            if gap is None:
                continue
            copies = self._padding(output, key, gap, is_blank)
            padding += copies
            lacking += [] if copies else [output]
        if not padding:  # Else the gaps in the other inputs, such as scales, are padding too.
            others = sorted(self.layout.kept | self.loader_computed)
            lacking += [k for k in others if self.contents[k].written < self.inputs[k].like.numel()]
        return padding, lacking

    def check_scales(self, loaded: Tensors) -> None:
        """Raises unless the scales are powers of two, where DeepGEMM takes them to be."""
        for key in self.layout.powers_of_two:
            moved = (self._live[move.output] for move in self.layout.moves if move.input == key)
            scales = loaded.get(key, self.kept.get(key, next(moved, None)))
            if (state.integers(scales, 4) & _SIGN_AND_MANTISSA).any():
                raise UsageError(
                    f"vLLM would requantise {self.path!r} for DeepGEMM, since its scales in the "
                    "stream are not powers of two. Publish with quantize='fp8', or start vLLM "
                    "with VLLM_USE_DEEP_GEMM_E8M0=0"
                )

    def place(self, key: str, value: torch.Tensor, outputs: Tensors | None = None) -> None:
        """Writes one input to where it moves, in `outputs` or else in the live module."""
        for move in self.layout.moves:
            if move.input == key:
                output = (outputs or self._live)[move.output]
                for part, into in move.views(self.inputs[key].filled, value.contiguous(), output):
                    into.copy_(part)

    def compute(self, kept: Tensors, outputs: Tensors | None = None) -> None:
        """Runs the quantisation method on the kept inputs, and copies in what it computes."""
        if self.layout.computed:
            device = self._owner.device
            process = self.layout.shortcut or self._process
            results = process({key: kept[key].to(device, copy=True) for key in self.layout.kept})
            for path in self.layout.computed:
                live.flat_words((outputs or self._live)[path]).copy_(live.flat_words(results[path]))

    def noise(self, key: str, seed: str) -> torch.Tensor:
        """Returns finite values for an input. Those with one source, as when tied, get the same."""
        source = min(self.contents[key].sources)
        is_scale = key in self.layout.powers_of_two
        return self.inputs[key].noise(
            f"{seed} {source}", "powers of two" if is_scale else "finite", self._owner.device
        )

    def add_inputs(self, module: nn.Module) -> None:
        """Gives this layer of another twin the inputs that the loader itself makes or replaces."""
        for key, (x, _) in self.inputs.items():
            held = getattr(module, key, None)
            if held is None or state.form(held) != state.form(x):
                blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
                setattr(module, key, twin.like(getattr(self._twin, key), blank))

    def mismatch(self, outputs: Tensors) -> str | None:
        """Names an output that the live module lacks, or holds in another form than `outputs`."""
        for path in self.outputs:
            ours = self._live.get(path)
            if ours is None or path not in outputs or state.form(ours) != state.form(outputs[path]):
                return state.join(self.path, path)
        return None

    def _probe(self) -> LayerLayout:
        """Returns the layout that the layer's quantisation method gives its inputs."""
        values = {key: self._zeros(key) for key in self.inputs}
        keys = {live.storage_id(x): key for key, x in values.items()}
        scales = self._run(values)[1]
        del values
        if not scales <= keys.keys():
            raise NotImplementedError("it is requantised, with scales that were not loaded")
        powers_of_two = frozenset(keys[storage] for storage in scales)
        return probing.probe(self._process, self.inputs, powers_of_two, self._owner.device)

    def _process(self, values: Tensors) -> Tensors:
        """Returns what the method makes of `values`, less the tensors that are views of others."""
        outputs, _ = self._run(values)
        sizes = {path: live.flat_words(x).nbytes for path, x in outputs.items()}
        spans: dict[str, tuple[int, int]] = {}
        for path in sorted(outputs, key=sizes.__getitem__, reverse=True):
            start = outputs[path].data_ptr()
            stop = start + sizes[path]
            if not any(first <= start and stop <= last for first, last in spans.values()):
                spans[path] = start, stop
        return {path: outputs[path] for path in spans}

    def _run(self, values: Tensors) -> tuple[Tensors, set[int]]:
        """Runs the quantisation method on a scratch copy of the twin's layer.

        Returns:
            Its tensors, and the storage ids of the scales whose requantising was skipped.
        """
        given = {key: values[key] if key in values else self._zeros(key) for key in self.inputs}
        for key, x in state.attributes(self._twin).items():
            if key not in given and x.is_meta:
                given[key] = self._owner.unloaded(x, self._live.get(key))
        scratch = twin.scratch_layer(self._twin, given)
        with twin.without_requantizing() as scales:
            scratch.quant_method.process_weights_after_loading(scratch)
        processed = state.tensors(state.of_module(scratch))
        for holder in (scratch.quant_method, scratch):  # Their cycles would hold on to the memory.
            vars(holder).clear()
        return {
            key: x.detach() for key, x in processed.items() if x.numel() and not x.is_meta
        }, scales

    def _zeros(self, key: str) -> torch.Tensor:
        return torch.zeros_like(self.inputs[key].like, device=self._owner.device)

    def _padding(self, output: str, key: str, gap: torch.Tensor, is_blank: bool) -> list[Copy]:
        """Returns the copies that keep a gap constant, or none if it is not padding.

        Padding is in the same place in every expert or row, and has one value. In a blank model
        it is told from a missing projection by being less than half of the tensor.
        """
        tensor = self._live[output]
        if not gap.equal(gap[:1].expand_as(gap)):
            return []
        memory = state.integers(tensor, tensor.itemsize).as_strided(tensor.shape, tensor.stride())
        views = [memory[:, *box] for box in _boxes(gap[0])]
        if is_blank:
            value = torch.tensor([self._owner.fill_value(self.inputs[key].like)]).to(tensor.dtype)
            is_padding = 2 * sum(view.numel() for view in views) < tensor.numel()
        else:
            value = views[0][(0,) * tensor.ndim].reshape(1)
            is_padding = all(bool((view == value).all()) for view in views)
        bits = bytes(value.view(torch.uint8).tolist())
        target = state.join(self.path, output)
        return [Copy.of(bits, torch.empty(()), target, view) for view in views if is_padding]

    def _gap(self, output: str) -> torch.Tensor | None:
        """Returns a mask of an output's elements that no input fills, if there are any."""
        tensor = self._live[output]
        placed = [
            (piece, self.inputs[move.input].like.itemsize)
            for move in self.layout.moves
            if move.output == output
            for piece in itertools.chain(*map(move.pieces, self.inputs[move.input].filled))
        ]
        if sum(piece.size * size for piece, size in placed) >= tensor.nbytes:
            return None
        reached = torch.zeros_like(state.integers(tensor, tensor.itemsize))
        for piece, size in placed:
            eager.view(state.integers(reached, size), piece).fill_(1)
        return reached.as_strided(tensor.shape, tensor.stride()) == 0


def _input(tensor: torch.Tensor, contents: Contents) -> LayerInput:
    """Returns a loaded tensor's form, with the positions that the loader fills."""
    if contents.computed_from or contents.written == tensor.numel():
        return LayerInput(tensor.detach(), (affine.identity(tensor.numel()),))
    filled = dict.fromkeys(piece.flip().in_source() for _, piece in contents.parts)
    return LayerInput(tensor.detach(), tuple(filled))


def _copies(parts: Iterable[LoadedPart], target: str, memory: torch.Tensor) -> Iterator[Copy]:
    """Yields the copy of each part to its place in `memory`, whose elements are of its size."""
    words = live.flat_words(memory)
    per_element = memory.itemsize // words.itemsize
    for source, piece in parts:
        piece = piece.widen(per_element) if per_element > 1 else piece
        yield Copy(source, target, words[piece.dst : piece.dst_end], piece._replace(dst=0))


def _boxes(mask: torch.Tensor) -> Iterator[tuple[slice, ...]]:
    """Yields boxes that together cover what is true in `mask`, and nothing else."""
    if not mask.ndim:
        yield from [()] if mask else []
        return
    rows = mask.reshape(len(mask), -1)
    changes = (rows[1:] != rows[:-1]).any(dim=1).nonzero()[:, 0] + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(mask)]):
        for box in _boxes(mask[start]):
            yield slice(start, stop), *box
