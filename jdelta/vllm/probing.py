"""Learns what a layer's quantisation method does to its weights, by running it on tagged words.

Tracing its operations would need a rule for each, and would miss kernels. Instead one line along
each axis of each input is tagged, a map is guessed from where the tags land, and the guess is
tested on noise. An output that passes only *moves* its inputs. Any other that depends on them is
*computed*.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from jdelta.format import affine
from jdelta.format.affine import Piece
from jdelta.format.tensor import Shape
from jdelta.torch import eager
from jdelta.vllm import replay, state
from jdelta.vllm.state import Tensors

Process = Callable[[Tensors], Tensors]  # It consumes its inputs. Those that it lacks are zero.
Noise = Literal["bits", "finite", "powers of two"]

# A digit of a tag is an element's top byte. Up to here that is a finite number in every dtype, and
# in float32 a power of two, which DeepGEMM asserts of its scales.
_BASE = 120
# Noise repeats after a prime number of elements. A wrong move must not hide in the repeats of bits.
_PERIODS = {"bits": 1_048_573, "finite": 4093, "powers of two": 65_521}
# So few elements may pass one test by luck, as the larger of two scales passes for a copy of one.
_FEW_ELEMENTS = 64
_ROUNDS_FOR_FEW = 20
_SLICE_ELEMENTS = 1 << 24  # On a GPU, counting and comparing take up to 9 bytes for each.
_MOST_REVERSED = 8  # Steps backwards, such as from a gate to its up projection.


class LayerInput(NamedTuple):
    """A tensor as the loader leaves it."""

    like: torch.Tensor  # It needs no memory.
    filled: tuple[Piece, ...]  # From its row-major positions to themselves. The rest is padding.

    def noise(self, seed: str, kind: Noise, device: torch.device) -> torch.Tensor:
        """Returns random values, row-major, with zeros for the padding.

        Any bits will show whether an input only moves. But it takes finite, moderate values to
        make what is computed from them differ too.
        """
        rng = np.random.default_rng(zlib.crc32(seed.encode()))
        like = self.like
        count = min(like.numel(), _PERIODS[kind])
        if kind == "powers of two":
            pattern = torch.from_numpy(2.0 ** rng.integers(-40, 8, count)).to(like.dtype)
        elif like.dtype == torch.bool or (kind == "finite" and not like.is_floating_point()):
            pattern = torch.from_numpy(rng.integers(0, 2, count)).to(like.dtype)
        elif kind == "finite":
            pattern = torch.from_numpy(rng.standard_normal(count, np.float32)).to(like.dtype)
        else:
            pattern = torch.from_numpy(rng.integers(0, 256, count * like.itemsize, np.uint8))
        data = pattern.view(torch.uint8).to(device).repeat(math.ceil(like.numel() / count))
        values = state.integers(data[: like.nbytes], like.itemsize)
        if self.filled != (affine.identity(like.numel()),):
            unmasked, values = values, torch.zeros_like(values)
            for piece in self.filled:
                eager.view(values, piece).copy_(eager.view(unmasked, piece))
        return values.view(like.dtype).view(like.shape)


class Move(NamedTuple):
    """The map of an input's elements into an output's memory: to `offset + index . steps`.

    The index is into the input reshaped to `shape`. Steps count its elements, and may be negative.
    """

    input: str
    output: str
    shape: Shape
    offset: int
    steps: Shape

    @classmethod
    def of(cls, input: str, output: str, offset: int, digits: Iterable[tuple[int, int]]) -> Self:
        """Makes a move with the fewest axes, given each digit's extent and step, slowest first."""
        axes: list[tuple[int, int]] = []
        for extent, step in digits:
            if axes and extent > 1 and axes[-1][1] == extent * step:
                axes[-1] = axes[-1][0] * extent, step
            elif extent > 1:
                axes.append((extent, step))
        shape, steps = zip(*axes or [(1, 1)], strict=True)
        return cls(input, output, shape, offset, steps)

    def pieces(self, piece: Piece) -> Iterator[Piece]:
        """Redirects a piece from the input's row-major positions to the output's memory."""
        if self.steps == (1,):  # As a rule it is, and there are many thousands of experts.
            yield piece._replace(dst=self.offset + piece.dst)
            return
        for moved in affine.move(piece, self.shape, self.offset, self.steps):
            parts = [moved]
            for k, (extent, _, step) in enumerate(moved.axes):
                if step < 0:
                    parts = [part.take(k, i, i + 1) for part in parts for i in range(extent)]
            yield from (part.tidy() for part in parts)

    def views(
        self, filled: Iterable[Piece], value: torch.Tensor, output: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the filled parts of a row-major input, each with its place in the output."""
        source, target = (state.integers(x, value.itemsize) for x in (value, output))
        for piece in itertools.chain(*map(self.pieces, filled)):
            for part in affine.split(piece, _SLICE_ELEMENTS):
                yield eager.view(source, part.flip()), eager.view(target, part)


class LayerLayout(NamedTuple):
    """The way in which a kind of layer's outputs are moved or computed from its inputs."""

    moves: list[Move]
    computed: list[str]  # The other outputs that depend on the inputs,
    kept: frozenset[str]  # and the inputs that computing them needs.
    powers_of_two: frozenset[str] = frozenset()  # The scales that DeepGEMM would have rounded.
    shortcut: Process | None = None  # Gives what is computed from what is kept, with less work.


def unprocessed(inputs: Mapping[str, LayerInput]) -> LayerLayout:
    """Returns the layout of a layer whose tensors stay as the loader leaves them."""
    moves = [
        Move.of(key, key, 0, zip(like.shape, like.stride(), strict=True))
        for key, (like, _) in inputs.items()
    ]
    return LayerLayout(moves, computed=[], kept=frozenset())


def probe(
    process: Process,
    inputs: Mapping[str, LayerInput],
    powers_of_two: frozenset[str],
    device: torch.device,
) -> LayerLayout:
    """Finds the layout that `process` gives its inputs."""

    def noisy(key: str, seed: int) -> torch.Tensor:
        kind: Noise = "powers of two" if key in powers_of_two else "bits"
        return inputs[key].noise(f"{key} {seed}", kind, device)

    def holds(output: torch.Tensor, moves: list[Move], seed: int) -> bool:
        """Returns whether an output has each input where its move says, and is zero elsewhere."""
        rest = _nonzero_bytes(output)
        for move in moves:
            value = noisy(move.input, seed)
            pairs = move.views(inputs[move.input].filled, value, output)
            if not all(itertools.starmap(torch.equal, pairs)):
                return False
            rest -= _nonzero_bytes(value)
        return rest == 0

    def test_guesses(seed: int) -> dict[str, object]:
        """Drops the guesses that fail on some noise, and returns the outputs' fingerprints."""
        outputs = process({key: noisy(key, seed) for key in inputs})
        for path, moves in list(guesses.items()):
            if not holds(outputs[path], moves, seed):
                del guesses[path]
        return state.fingerprints(outputs)

    idle = state.fingerprints(process({}))
    guesses = _guess(process, inputs, device)
    few = {key for key, x in inputs.items() if x.like.numel() < _FEW_ELEMENTS}
    rounds = [test_guesses(seed) for seed in range(_ROUNDS_FOR_FEW if few else 1)]
    varying = {
        path
        for fingerprints in rounds
        for path in fingerprints
        if fingerprints[path] != idle.get(path)
    }
    moves = list(itertools.chain(*guesses.values()))
    computed = sorted(varying - guesses.keys())
    kept = inputs.keys() - {move.input for move in moves}
    if not computed:
        return LayerLayout(moves, computed, frozenset(kept), powers_of_two)

    def can_compute(run: Process, keys: Iterable[str]) -> bool:
        outputs = run({key: noisy(key, 0) for key in keys})
        return all(state.fingerprint(outputs[path]) == rounds[0][path] for path in computed)

    kept |= few
    kept |= {key for key in inputs.keys() - kept if not can_compute(process, inputs.keys() - {key})}
    recorded = replay.record(process, {key: noisy(key, -1) for key in inputs}, kept, computed)
    shortcut = recorded.run if recorded and can_compute(recorded.run, kept) else None
    return LayerLayout(moves, computed, frozenset(kept), powers_of_two, shortcut)


def _guess(
    process: Process, inputs: Mapping[str, LayerInput], device: torch.device
) -> dict[str, list[Move]]:
    """Returns, by output, the moves that would put each tag where it lands."""
    lines = {key: _lines(tuple(x.like.shape)) for key, x in inputs.items()}
    tagged = {key: np.unique(np.concatenate(lines[key])) for key in inputs}
    *firsts, count = itertools.accumulate(map(len, tagged.values()), initial=0)
    tags = {
        key: first + np.arange(len(tagged[key])) for key, first in zip(inputs, firsts, strict=True)
    }

    def run(power: int) -> Tensors:
        digits = {key: tags[key] // power % _BASE + 1 for key in inputs}
        return process(
            {k: _marked(x.like, tagged[k], digits[k], device) for k, x in inputs.items()}
        )

    guesses: dict[str, list[Move]] = {}
    for path, (places, nbytes) in _locate(run, count).items():
        for key, (like, filled) in inputs.items():
            landed = (places[tags[key][tagged[key].searchsorted(line)]] for line in lines[key])
            move = _fit(key, path, [line // like.itemsize for line in landed])
            if move is None or nbytes % like.itemsize:
                continue
            pieces = itertools.chain(*map(move.pieces, filled))
            if all(x.dst >= 0 and x.dst_end * like.itemsize <= nbytes for x in pieces):
                guesses.setdefault(path, []).append(move)
    return guesses


def _locate(run: Callable[[int], Tensors], count: int) -> dict[str, tuple[np.ndarray, int]]:
    """Sends `count` tags through `run`, which takes the power of the digit that it is to mark.

    Returns:
        For each output that may only move them: the byte where each tag is, or -1; and its size.
    """
    places: dict[str, torch.Tensor] = {}
    tags: dict[str, np.ndarray] = {}
    sizes = {}

    def add_digit(power: int) -> None:
        for path, output in run(power).items():
            data = state.integers(output, 1)
            if power == 1 and 0 < _nonzero_bytes(data) <= count:
                starts = itertools.count(0, _SLICE_ELEMENTS)
                parts = zip(starts, data.split(_SLICE_ELEMENTS), strict=False)
                places[path] = torch.cat([start + part.nonzero()[:, 0] for start, part in parts])
                tags[path] = np.zeros(len(places[path]), int)
                sizes[path] = len(data)
            if path in places:
                tags[path] += (data[places[path]].cpu().numpy().astype(int) - 1) * power

    power = 1
    while power == 1 or power < count:
        add_digit(power)
        power *= _BASE
    located = {}
    for path, landed in tags.items():
        is_tag = (landed >= 0) & (landed < count)
        where = np.full(count, -1)
        where[landed[is_tag]] = places[path].cpu().numpy()[is_tag]
        located[path] = where, sizes[path]
    return located


def _nonzero_bytes(tensor: torch.Tensor) -> int:
    parts = state.integers(tensor, 1).split(_SLICE_ELEMENTS)
    return sum(int(part.count_nonzero()) for part in parts)


def _lines(shape: Shape) -> list[np.ndarray]:
    """Returns the row-major positions along each axis, from the first element."""
    shape = shape or (1,)
    return [np.arange(n) * step for n, step in zip(shape, affine.strides(shape), strict=True)]


def _marked(
    like: torch.Tensor, positions: np.ndarray, digits: np.ndarray, device: torch.device
) -> torch.Tensor:
    """Returns zeros like `like`, with `digits` in the top bytes of the elements at `positions`."""
    data = torch.zeros(like.numel(), like.itemsize, dtype=torch.uint8, device=device)
    data[torch.from_numpy(positions), -1] = torch.from_numpy(digits).to(device, torch.uint8)
    return data.view(like.dtype).view(like.shape)


def _fit(key: str, path: str, lines: list[np.ndarray]) -> Move | None:
    """Returns the move that puts the tags of each axis's line at its places, or None.

    It splits each axis into digits, along each of which the places are evenly spaced. A place of -1
    is unknown, as where a method has cleared the padding.
    """
    if lines[0][0] < 0:
        return None
    digits: list[tuple[int, int]] = []
    for line in reversed(lines):
        while len(line) > 1:
            step = int(line[1] - line[0]) if line[1] >= 0 else 0
            divisors = (n for n in range(len(line), 1, -1) if len(line) % n == 0)
            extent = next(
                (n for n in divisors if _is_evenly_spaced(line.reshape(-1, n), step)), None
            )
            if extent is None:
                return None
            digits.insert(0, (extent, step))
            line = line[::extent]
    if math.prod(extent for extent, step in digits if step < 0) > _MOST_REVERSED:
        return None
    return Move.of(key, path, int(lines[0][0]), digits)


def _is_evenly_spaced(runs: np.ndarray, step: int) -> bool:
    """Returns whether each row's known places go up by `step` from its first."""
    expected = runs[:, :1] + step * np.arange(runs.shape[1])
    return bool(((runs == expected) | (runs < 0)).all())
