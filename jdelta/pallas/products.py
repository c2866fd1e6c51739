"""The matrix product that the models and XLA's versions of attention are made of."""

import jax
import jax.numpy as jnp


def einsum(spec: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiplies in the dtype of `y`, and returns float32.

    Given no precision, a GPU rounds float32 operands to TF32, and a TPU to bfloat16. So they get
    the highest, in their gradients too, unless `jax.default_matmul_precision` is set.
    """
    is_chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    precision = "highest" if y.dtype == jnp.float32 and not is_chosen else None
    return jnp.einsum(
        spec, x.astype(y.dtype), y, precision=precision, preferred_element_type=jnp.float32
    )
