"""Block-scaled fp8 worked out by search in float64, with no help from jdelta."""

import itertools

import ml_dtypes
import numpy as np

E4M3 = ml_dtypes.float8_e4m3fn
MAGNITUDES = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float64)  # 0 to 448.


def quantized(weights, dtype=ml_dtypes.bfloat16):
    """The codes and the scales of a matrix, or of a stack of them."""
    with np.errstate(all="ignore"):
        x = np.asarray(weights).astype(dtype).astype(np.float64)
    *stack, rows, columns = x.shape
    codes = np.empty(x.shape, np.uint8)
    scales = np.empty((*stack, (rows + 127) // 128, (columns + 127) // 128), np.float32)
    for place in itertools.product(*map(range, scales.shape)):
        block = (*place[:-2], *(slice(128 * i, 128 * i + 128) for i in place[-2:]))
        codes[block], scales[place] = _block(x[block])
    return codes.view(E4M3), scales


def checkpoint(tree, linear, dtype=ml_dtypes.bfloat16):
    """The tensors of an fp8 checkpoint in which the weights named in `linear` are quantised."""
    tensors = {name: np.asarray(x).astype(dtype) for name, x in tree.items()}
    for name in linear:
        tensors[name], tensors[f"{name}_scale_inv"] = quantized(tree[name], dtype)
    return tensors


def every_maximum(dtype=ml_dtypes.bfloat16):
    """Each finite number that is not negative."""
    infinity = np.array(np.inf, dtype).view(np.uint16)
    return np.arange(infinity, dtype=np.uint16).view(dtype)


def _block(x):
    if not np.isfinite(x).all():
        return 0x7F, np.nan
    largest, scale = max(np.abs(x).max(), 1e-4), 2.0**-30
    while largest / scale > 464:
        scale *= 2
    scaled = np.minimum(np.abs(x) / scale, 448)
    above = np.maximum(np.searchsorted(MAGNITUDES, scaled), 1)
    excess = scaled - (MAGNITUDES[above - 1] + MAGNITUDES[above]) / 2
    is_up = (excess > 0) | ((excess == 0) & (above % 2 == 0))
    return above - 1 + is_up + 128 * np.signbit(x), scale
