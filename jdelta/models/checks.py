"""Checks of the weights that a model is given: their names, shapes, dtypes and values."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jdelta import notices
from jdelta.errors import UsageError
from jdelta.format import quantized
from jdelta.layout import trees
from jdelta.models.spec import Params
from jdelta.notices import logger


def check_tensors(
    given: Mapping[str, Any], wanted: Mapping[str, Sequence[int]], where: str, needed: str = ""
) -> None:
    """Raises unless the `wanted` shapes are there as plain floats, and warns of any others.

    Args:
        given: Anything with a dtype and a shape, by name.
        where: Names them in messages.
        needed: A regular expression for the other names that are an error, since the logits would
            be wrong without those tensors.
    """
    tensors = {name: trees.describe(name, x) for name, x in given.items()}
    sign = quantized.sign_in_tensors(tensors.values())
    if sign:
        raise UsageError(
            f"{where} is quantised, which is not supported: {sign}. Only a sampler with "
            "quantize='fp8' takes such weights, from a stream that was published with that too"
        )
    for name, shape in wanted.items():
        actual = list(tensors[name].shape) if name in tensors else "missing"
        if actual != list(shape):
            raise UsageError(
                f"tensor {name!r} is {actual} in {where}, and the config needs {list(shape)}"
                + trees.hint(name, tensors)
            )
        if "float" not in tensors[name].dtype:
            raise UsageError(f"tensor {name!r} is {tensors[name].dtype} in {where}, not floats")
    unused = sorted(tensors.keys() - wanted.keys())
    lost = [name for name in unused if re.fullmatch(needed, name)]
    if lost:
        raise UsageError(
            f"{where} has {notices.listing(lost)}, for which the config has no place; the samples "
            "would not be those of these weights"
        )
    if unused:
        logger.warning("the config has no use for %s in %s", notices.listing(unused), where)


def check_finite(params: Params, named: Callable[[Params], Params], where: str) -> None:
    """Raises if any weight is NaN or infinite. `named` gives them the names that users know."""
    if all(jax.device_get([_is_finite(x) for x in jax.tree.leaves(params)])):
        return
    names = [name for name, x in named(params).items() if not _is_finite(x)]
    raise UsageError(f"{where} has weights that are NaN or infinite, in {notices.listing(names)}")


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all()
