"""Block-scaled fp8: each 128 by 128 block of a matrix becomes e4m3 codes and one scale.

A weight is its code times its block's scale, which is a power of two. vLLM requantises such weights
for DeepGEMM, and these scales are the ones that it arrives at, so it changes no bit.

The same functions run on NumPy arrays and under `jax.jit`, and give the same words. Maxima and
scales are integer arithmetic, the one product is exact, and whatever a device may flush to zero
has the code zero anyway. Axes before the last two are a stack of matrices.
"""

from typing import Any

import ml_dtypes
import numpy as np

from jdelta import threads
from jdelta.format.tensor import Shape

BLOCK = 128
Tile = tuple[int, int]  # Rows and columns: a block, or a part of one that no shard's edge cuts.

_LARGEST_CODE = 448
_NAN_CODE = 0x7F
_MAGNITUDE = 0x7FFF  # All but the sign of a 16-bit float.
_STRIPE_WEIGHTS = 1 << 18  # NumPy's intermediate arrays then stay in a core's cache.

# The bits of float32s.
_FRACTION_BITS = 23
_ONE = 0x3F800000
_INFINITY = 0x7F800000
_NAN = 0x7FC00000
_FLOOR = 0x38D1B717  # 1e-4, the least maximum that vLLM allows.
_FRACTION_OF_464 = 0x680000  # 464 is 1.8125 * 2**8, and halfway from the largest code to the next.


def scale_shape(shape: Shape, tile: Tile = (BLOCK, BLOCK)) -> Shape:
    """Returns the shape of the scales of weights of this shape.

    A block at an edge may be partial.
    """
    *stack, rows, columns = shape
    return (*stack, -(-rows // tile[0]), -(-columns // tile[1]))


def maxima(weights: Any, tile: Tile = (BLOCK, BLOCK)) -> Any:
    """Returns the largest magnitude in each tile of 16-bit floats, as the int32 bits of a float32.

    Those order as the magnitudes do, with NaN above infinity.
    """
    xp = weights.__array_namespace__()
    *stack, down, across = scale_shape(weights.shape, tile)
    edges = [(0, -size % step) for size, step in zip(weights.shape[-2:], tile, strict=True)]
    magnitudes = xp.pad(weights.view(np.uint16) & _MAGNITUDE, [(0, 0)] * len(stack) + edges)
    tiles = magnitudes.reshape(*stack, down, tile[0], across, tile[1])
    largest = tiles.max(axis=-3).max(axis=-1)
    return largest.view(weights.dtype).astype(np.float32).view(np.int32) & 0x7FFFFFFF


def scales(maxima: Any) -> Any:
    """Returns the power of two that puts each of `maxima` in (232, 464], as int32 bits.

    The usual (224, 448] is no fixed point: a maximum of 232 or less rounds to the code 224, for
    which vLLM halves the scale. A block with a NaN or an infinity gets the scale NaN.
    """
    xp = maxima.__array_namespace__()
    carry = (1 << _FRACTION_BITS) - 1 - _FRACTION_OF_464  # Any larger fraction raises the exponent.
    exponents = (xp.clip(maxima, _FLOOR, _INFINITY) + carry) >> _FRACTION_BITS
    return xp.where(maxima < _INFINITY, (exponents - 8) << _FRACTION_BITS, np.int32(_NAN))


def codes(weights: Any, scales: Any, tile: Tile = (BLOCK, BLOCK)) -> Any:
    """Returns the e4m3 codes of 16-bit floats as uint8, given each tile's scale.

    NaN scales give NaNs.
    """
    xp = weights.__array_namespace__()
    rows, columns = weights.shape[-2:]
    spread = xp.repeat(xp.repeat(scales, tile[1], axis=-1), tile[0], axis=-2)[..., :rows, :columns]
    inverses = (2 * _ONE - spread).view(np.float32)
    # By way of its words, or XLA may skip the rounding that made a weight 16 bits wide.
    words = weights.view(np.uint16)
    magnitudes = (words & _MAGNITUDE).view(weights.dtype).astype(np.float32)
    rounded = xp.minimum(magnitudes * inverses, _LARGEST_CODE).astype(ml_dtypes.float8_e4m3fn)
    signs = (words >> 8).astype(np.uint8) & 0x80
    return xp.where(spread == _NAN, np.uint8(_NAN_CODE), rounded.view(np.uint8) | signs)


def quantize(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes and the scales of a NumPy array of 16-bit floats, using every core."""
    all_codes = np.empty(weights.shape, np.uint8)
    all_scales = np.empty(scale_shape(weights.shape), np.int32)
    *stack, rows, columns = weights.shape
    height = max(_STRIPE_WEIGHTS // (BLOCK * columns), 1) * BLOCK

    def quantize_stripe(place: tuple[Shape, int]) -> None:
        matrix, top = place
        stripe = weights[matrix][top : top + height]
        with np.errstate(all="ignore"):
            stripe_scales = scales(maxima(stripe))
            all_codes[matrix][top : top + height] = codes(stripe, stripe_scales)
        all_scales[matrix][top // BLOCK : (top + height) // BLOCK] = stripe_scales

    stripes = [(matrix, top) for matrix in np.ndindex(*stack) for top in range(0, rows, height)]
    threads.compute_all(quantize_stripe, stripes, weights.size)
    return all_codes.view(ml_dtypes.float8_e4m3fn), all_scales.view(np.float32)
