"""Learns what a layer's quantisation method does to its weights, by running it on tagged words.

Tracing its operations would need a rule for each, and would miss kernels. Instead one line along
each axis of each input is tagged, a map is guessed from where the tags land, and the guess is tested
on noise. An output that passes only *moves* its inputs. Any other that depends on them is *computed*.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from jdelta.format import affine
from jdelta.format.affine import Piece
from jdelta.format.tensor import Shape
from jdelta.torch import eager
from jdelta.vllm import state

Tensors = Mapping[str, torch.Tensor]
Process = Callable[[Tensors], Tensors]  # It consumes its inputs. Those that it lacks are zero.

# A digit of a tag is an element's top byte. Up to here that is a finite number in every dtype, and
# in float32 a power of two, which DeepGEMM asserts of its scales.
_BASE = 120
_NOISE_ELEMENTS = 262_139  # Noise repeats after this prime number of them.
# So few elements may pass one test by luck, as the larger of two scales passes for a copy of one.
_FEW_ELEMENTS = 64
_ROUNDS_FOR_FEW = 20
_MOST_REVERSED = 8  # Steps backwards, such as from a gate to its up projection.


class Move(NamedTuple):
    """Where an input's elements lie in an output's memory: at `offset + index . steps`.

    The index is into the input reshaped to `shape`. Steps count its elements, and may be negative.
    """

    input: str
    output: str
    shape: Shape
    offset: int
    steps: Shape

    def pieces(self, piece: Piece) -> Iterator[Piece]:
        """Redirects a piece from the input's row-major positions to the output's memory."""
        for moved in affine.move(piece, self.shape, self.offset, self.steps):
            parts = [moved]
            for k, (extent, _, step) in enumerate(moved.axes):
                if step < 0:
                    parts = [part.take(k, i, i + 1) for part in parts for i in range(extent)]
            yield from (part.tidy() for part in parts)

    def views(
        self, value: torch.Tensor, output: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yields each part of a row-major input, with the part of the output that must equal it."""
        source, target = (state.integers(x, value.itemsize) for x in (value, output))
        for piece in self.pieces(state.whole(value)):
            yield eager.view(source, piece.flip()), eager.view(target, piece)


class Layout(NamedTuple):
    """What a kind of layer's outputs are made of."""

    moves: list[Move]
    computed: list[str]  # The other outputs that depend on the inputs,
    kept: frozenset[str]  # and the inputs that computing them needs.
    powers_of_two: frozenset[str] = frozenset()  # The inputs that DeepGEMM would have rounded.


def unprocessed(inputs: Tensors) -> Layout:
    """Returns the layout of a layer whose tensors stay as the loader leaves them."""
    moves = [Move(key, key, tuple(x.shape), 0, x.stride()) for key, x in inputs.items()]
    return Layout(moves, computed=[], kept=frozenset())


def probe(
    process: Process, inputs: Tensors, powers_of_two: frozenset[str], device: torch.device
) -> Layout:
    """Finds the layout that `process` gives tensors like `inputs`, which need no memory."""

    def noisy(key: str, seed: int) -> torch.Tensor:
        kind = "powers of two" if key in powers_of_two else "bits"
        return noise(inputs[key], f"{key} {seed}", kind, device)

    idle = {path: state.fingerprint(x) for path, x in process({}).items()}
    guesses = _guess(process, inputs, device)
    few = {key for key, x in inputs.items() if x.numel() < _FEW_ELEMENTS}
    results = {}
    varying = set()
    for seed in reversed(range(_ROUNDS_FOR_FEW if few else 1)):
        for path, output in process({key: noisy(key, seed) for key in inputs}).items():
            moves = guesses.get(path, [])
            if not _holds(output, ((move, noisy(move.input, seed)) for move in moves)):
                guesses.pop(path, None)
            results[path] = state.fingerprint(output)
            if results[path] != idle.get(path):
                varying.add(path)
    moves = list(itertools.chain(*guesses.values()))
    computed = sorted(varying - guesses.keys())
    kept = inputs.keys() - {move.input for move in moves} | (few if computed else set())
    for key in sorted(inputs.keys() - kept) if computed else ():
        without = process({other: noisy(other, 0) for other in inputs if other != key})
        if any(state.fingerprint(without[path]) != results[path] for path in computed):
            kept.add(key)
        del without
    return Layout(moves, computed, frozenset(kept), powers_of_two)


def noise(like: torch.Tensor, seed: str, kind: str, device: torch.device) -> torch.Tensor:
    """Returns a row-major tensor of random "bits", "powers of two" or "weights".

    Weights are finite and moderate, so that whatever is computed from them differs too.
    """
    rng = np.random.default_rng(zlib.crc32(seed.encode()))
    count = min(like.numel(), _NOISE_ELEMENTS)
    if kind == "powers of two":
        pattern = torch.from_numpy(2.0 ** rng.integers(-40, 8, count)).to(like.dtype)
    elif like.dtype == torch.bool or (kind == "weights" and not like.is_floating_point()):
        pattern = torch.from_numpy(rng.integers(0, 2, count)).to(like.dtype)
    elif kind == "weights":
        pattern = torch.from_numpy(rng.standard_normal(count, np.float32)).to(like.dtype)
    else:
        pattern = torch.from_numpy(rng.integers(0, 256, count * like.itemsize, np.uint8))
    repeated = pattern.view(torch.uint8).to(device).repeat(math.ceil(like.numel() / count))
    return repeated[: like.nbytes].view(like.dtype).view(like.shape)


def _guess(process: Process, inputs: Tensors, device: torch.device) -> dict[str, list[Move]]:
    """Returns, by output, the moves that would put each tag where it lands."""
    lines = {key: _lines(tuple(x.shape)) for key, x in inputs.items()}
    tagged = {key: np.unique(np.concatenate(lines[key])) for key in inputs}
    starts = list(itertools.accumulate(map(len, tagged.values()), initial=0))
    count = starts[-1]
    tags = {key: start + np.arange(len(tagged[key])) for key, start in zip(inputs, starts)}
    places: dict[str, torch.Tensor] = {}  # In each output, the bytes that hold a tag,
    landed: dict[str, np.ndarray] = {}  # and those tags.
    sizes = {}
    power = 1
    while power == 1 or power < count:
        digits = {key: tags[key] // power % _BASE + 1 for key in inputs}
        values = {key: _marked(x, tagged[key], digits[key], device) for key, x in inputs.items()}
        outputs = {path: state.integers(x, 1) for path, x in process(values).items()}
        for path, data in outputs.items():
            if power == 1 and 0 < data.count_nonzero() <= count:
                places[path] = data.nonzero()[:, 0]
                landed[path] = np.zeros(len(places[path]), int)
                sizes[path] = len(data)
            if path in places:
                landed[path] += (data[places[path]].cpu().numpy().astype(int) - 1) * power
        del values, outputs
        power *= _BASE
    guesses: dict[str, list[Move]] = {}
    for path, found in landed.items():
        where = np.full(count + 1, -1)  # The byte at which each tag is. The last is for nonsense.
        where[np.where((found >= 0) & (found < count), found, count)] = places[path].cpu().numpy()
        for key, x in inputs.items():
            at = [where[tags[key][tagged[key].searchsorted(line)]] for line in lines[key]]
            move = _fit(key, path, [line // x.itemsize for line in at])
            if (
                move
                and sizes[path] % x.itemsize == 0
                and _is_within(move, sizes[path] // x.itemsize)
            ):
                guesses.setdefault(path, []).append(move)
    return guesses


def _lines(shape: Shape) -> list[np.ndarray]:
    """Returns the row-major positions along each axis, from the first element."""
    shape = shape or (1,)
    return [np.arange(n) * step for n, step in zip(shape, affine.strides(shape), strict=True)]


def _marked(
    like: torch.Tensor, positions: np.ndarray, digits: np.ndarray, device: torch.device
) -> torch.Tensor:
    data = torch.zeros(like.numel(), like.itemsize, dtype=torch.uint8, device=device)
    data[torch.from_numpy(positions), -1] = torch.from_numpy(digits).to(device, torch.uint8)
    return data.view(like.dtype).view(like.shape)


def _fit(key: str, path: str, lines: list[np.ndarray]) -> Move | None:
    """Splits each axis into digits, along each of which the line's places are evenly spaced."""
    if any(line.min() < 0 for line in lines):
        return None
    shape: list[int] = []
    steps: list[int] = []
    for line in reversed(lines):
        while len(line) > 1:
            gaps = np.diff(line)
            extent = int(np.argmax(gaps != gaps[0])) + 1 if (gaps != gaps[0]).any() else len(line)
            if len(line) % extent:
                return None
            shape.insert(0, extent)
            steps.insert(0, int(gaps[0]))
            line = line[::extent]
    backwards = math.prod(n for n, step in zip(shape, steps, strict=True) if step < 0)
    if backwards > _MOST_REVERSED:
        return None
    return Move(key, path, tuple(shape), int(lines[0][0]), tuple(steps))


def _is_within(move: Move, size: int) -> bool:
    reaches = [(n - 1) * step for n, step in zip(move.shape, move.steps, strict=True)]
    lowest = move.offset + sum(reach for reach in reaches if reach < 0)
    return lowest >= 0 and lowest + sum(map(abs, reaches)) < size


def _holds(output: torch.Tensor, inputs: Iterator[tuple[Move, torch.Tensor]]) -> bool:
    """Whether an output has each input where its move says, and is zero everywhere else."""
    rest = int(state.integers(output, 1).count_nonzero())
    for move, value in inputs:
        if not all(torch.equal(*pair) for pair in move.views(value, output)):
            return False
        rest -= int(state.integers(value, 1).count_nonzero())
    return rest == 0
