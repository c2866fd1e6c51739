"""A layer's products: by a matrix, by fp8 codes and scales, and by each token's own experts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike

from jdelta.format import fp8
from jdelta.models import kernels
from jdelta.models.config import ModelConfig
from jdelta.pallas import grouped_reference, products
from jdelta.pallas.grouped_reference import Matrices

# For a program that `fuses_sums` on a CPU, which is then about three times as fast.
_PASSES_OFF = (
    # Each would split a sum from the gather or the cast that feeds it, and so copy the weights. The
    # library's own fusion of sums does so too.
    "tree_reduction_rewriter",
    "while-loop-invariant-code-motion",
    "cse_barrier_expander",  # In jax 0.10 it removes barriers before fusion.
)
FUSED_SUMS_ON_CPU = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": ",".join(_PASSES_OFF),
}
_MOST_SUMMED = 4  # Rows for each matrix, up to which a sum of products beats a matrix product.


@dataclasses.dataclass(frozen=True)
class Matmuls:
    """How one program multiplies by experts and by fp8 weights. The default is XLA, on any mesh.

    Each device of the "tp" axis has some of the experts, and all of the tokens.

    Attributes:
        dtype: The type of the rows that meet fp8 codes.
        is_training: Whether there will be a gradient, and the batch is split over the "fsdp" axis.
        fuses_sums: Whether a few rows are multiplied elementwise and summed, which XLA fuses with
            the choice of experts and with their scales.
    """

    mesh: Mesh | None = None
    dtype: np.dtype = np.dtype(jnp.bfloat16)  # noqa: RUF009
    has_kernels: bool = False
    is_training: bool = False
    fuses_sums: bool = False

    @classmethod
    def for_training(cls, mesh: Mesh, config: ModelConfig, dtype: np.dtype) -> Self:
        """Makes one that uses the kernels, if the model has experts and they pass a check."""
        device = mesh.local_devices[0]
        has_kernels = bool(config.routed_layers) and not grouped_kernel_obstacle(device, dtype)
        return cls(mesh, dtype, has_kernels, is_training=True)

    @classmethod
    def for_sampling(
        cls, mesh: Mesh, config: ModelConfig, dtype: np.dtype, is_quantized: bool
    ) -> Self:
        """Makes one likewise, if the model has experts or is in fp8."""
        if not (config.routed_layers or is_quantized):
            return cls(mesh, dtype)
        has_kernels = not grouped_kernel_obstacle(mesh.devices.flat[0], dtype)
        return cls(mesh, dtype, has_kernels, fuses_sums=not has_kernels)

    @property
    def compiler_options(self) -> dict[str, str] | None:
        """The XLA options that a program with these products needs, if any."""
        return FUSED_SUMS_ON_CPU if self.fuses_sums and jax.default_backend() == "cpu" else None

    def linear(self, x: jax.Array, weight: Matrices, tp_axis: int | None = None) -> jax.Array:
        """Returns `x @ weight.T` in float32. `tp_axis` is the one along which any codes are cut."""
        rows, is_quantized = x.reshape(-1, x.shape[-1]), weight.scales is not None
        is_summed = self.fuses_sums and len(rows) <= _MOST_SUMMED
        if is_summed and (is_quantized or jax.default_backend() == "cpu"):
            y = _sum_of_products(rows.astype(self.dtype), weight.dequantized()[None])
        elif not is_quantized:
            y = linear(rows, weight.values)
        elif self.has_kernels:
            y = self._sharded_linear(rows.astype(self.dtype), weight, tp_axis)
        else:
            y = linear(rows, weight.dequantized().astype(self.dtype))
        return y.reshape(*x.shape[:-1], -1)

    def experts(
        self,
        x: jax.Array,
        routes: jax.Array,
        gates: jax.Array,
        weights: tuple[Matrices, Matrices],
        activation: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        """Runs each token through the gated MLPs of its experts, and returns the weighted sum.

        Args:
            x: [batch, tokens, hidden_size]. The result has this shape, in float32.
            routes: int32[batch, tokens, top_k]: the experts. A negative one is left out.
            gates: float32[batch, tokens, top_k]: their weights.
            weights: Each expert's gate projection above its up projection, and its down projection.
        """
        count = len(weights[0].values)
        x = x.astype(weights[0].values.dtype if weights[0].scales is None else self.dtype)
        is_split = self.mesh is not None and count % self.mesh.shape["tp"] == 0

        def own_experts(
            x: jax.Array, routes: jax.Array, gates: jax.Array, weights: tuple[Matrices, Matrices]
        ) -> jax.Array:
            if (own := len(weights[0].values)) < count:
                routes = routes - jax.lax.axis_index("tp") * own
            rows, routes, gates = (y.reshape(-1, y.shape[-1]) for y in (x, routes, gates))
            outputs = self._by_choice(rows, routes, weights, activation, routes.size / count)
            return (outputs.astype(jnp.float32) * gates[..., None]).sum(1).reshape(1, *x.shape)

        if self.mesh is None:
            return own_experts(x, routes, gates, weights)[0]
        rows, experts = "fsdp" if self.is_training else None, "tp" if is_split else None
        return jax.shard_map(
            own_experts,
            mesh=self.mesh,
            in_specs=(*[PartitionSpec(rows)] * 3, PartitionSpec(experts)),
            out_specs=PartitionSpec(experts, rows),
            check_vma=False,
        )(x, routes, gates, weights).sum(0)

    def _by_choice(
        self,
        x: jax.Array,
        routes: jax.Array,
        weights: tuple[Matrices, Matrices],
        activation: Callable[[jax.Array], jax.Array],
        load: float,
    ) -> jax.Array:
        """Returns each choice's output, [tokens, top_k, hidden_size]. An expert has `load` rows."""
        (gate_up, down), count = weights, len(weights[0].values)

        def gated(both: jax.Array) -> jax.Array:
            gate, up = jnp.split(both.astype(jnp.float32), 2, axis=-1)
            return (activation(gate) * up).astype(x.dtype)

        if self.fuses_sums and load <= _MOST_SUMMED:
            groups = grouped_reference.group(routes, count, tile=1)  # Sorted, for the caches' sake.

            def multiply(
                x: jax.Array, weights: Matrices, groups: grouped_reference.Groups
            ) -> jax.Array:
                return _sum_of_products(x, weights.take(groups.owners).dequantized())

        elif self._takes(x.dtype, down):
            from jdelta.pallas.grouped_product import multiply  # type: ignore[assignment]

            groups = grouped_reference.group(routes, count, kernel_tile(load, self.is_training))
        else:
            multiply = grouped_reference.multiply  # type: ignore[assignment]
            groups = grouped_reference.group(routes, count, _power_of_two(load / 2, 8, 256))
        inner = gated(multiply(grouped_reference.dispatch(x, groups), gate_up, groups))
        return grouped_reference.collect(multiply(inner, down, groups), groups)

    def _sharded_linear(self, x: jax.Array, weight: Matrices, tp_axis: int | None) -> jax.Array:
        """Multiplies by fp8 codes with the kernel, each device by its own."""
        from jdelta.pallas import grouped_product

        def own_part(x: jax.Array, weight: Matrices) -> jax.Array:
            if not self._takes(x.dtype, weight):
                return linear(x, weight.dequantized().astype(x.dtype))[None]
            tile = _power_of_two(len(x), 8, 128)
            padded = jnp.pad(x, ((0, -len(x) % tile), (0, 0)))
            stack = jax.tree.map(lambda y: y[None], weight)
            y = grouped_product.multiply_tiles(
                padded, stack, jnp.zeros(len(padded) // tile, "int32")
            )
            return y[None, : len(x)].astype(jnp.float32)

        outputs, inputs = ("tp" if tp_axis == axis else None for axis in range(2))
        cut = Matrices(PartitionSpec(outputs, inputs), PartitionSpec(inputs, outputs))  # type: ignore[arg-type]
        return jax.shard_map(
            own_part,
            mesh=self.mesh,
            in_specs=(PartitionSpec(None, inputs), cut),
            out_specs=PartitionSpec(inputs, None, outputs),
            check_vma=False,
        )(x, weight).sum(0)

    def _takes(self, dtype: np.dtype, weight: Matrices) -> bool:
        if not self.has_kernels:
            return False
        from jdelta.pallas import grouped_product

        return grouped_product.takes(dtype, weight.values.shape)


def kernel_tile(load: float, is_training: bool) -> int:
    """Returns the rows in a kernel's tile: enough that most experts' weights are read only once."""
    return _power_of_two(1.5 * load, 64 if is_training else 8, 128)


def _power_of_two(size: float, least: int, most: int) -> int:
    return min(max(1 << (int(np.ceil(size)) - 1).bit_length(), least), most)


def _sum_of_products(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Multiplies [rows, inputs] by float32[rows or 1, outputs, inputs]."""
    # Without the barriers, XLA would compute `x` anew for each output.
    x = jax.lax.optimization_barrier(x.astype(jnp.float32))
    return jax.lax.optimization_barrier((weights * x[:, None]).sum(-1))


def check_grouped_kernels(dtype: DTypeLike, tiles: Sequence[int] = (8, 16, 32, 64, 128)) -> None:
    """Raises unless both passes, and fp8, agree with XLA on small inputs, on the default device."""
    from jdelta.pallas import grouped_product

    rng = np.random.default_rng(0)
    routes = jnp.asarray([rng.permutation([0, 2]) for _ in range(70)])  # Expert 1 has no rows.
    x = jnp.asarray(rng.normal(size=(len(routes), 9 * fp8.BLOCK)), dtype)  # More than the stages.
    weights = jnp.asarray(rng.normal(size=(3, fp8.BLOCK, x.shape[1])), dtype)
    scales = 2 ** rng.integers(-2, 3, (3, 9, fp8.BLOCK)).astype(np.float32)
    quantized = Matrices(weights.astype(jnp.float8_e4m3fn), jnp.asarray(scales))

    @functools.partial(jax.jit, static_argnums=0)
    def results(multiply: Callable[..., jax.Array]) -> list[jax.Array]:
        def run(x: jax.Array, weights: Matrices, tile: int) -> jax.Array:
            groups = grouped_reference.group(routes[: len(x)], 3, tile)
            y = multiply(grouped_reference.dispatch(x, groups), weights, groups)
            return grouped_reference.collect(y, groups)

        outputs = []
        for tile in tiles:
            outputs.append(run(x[: tile + 1], quantized, tile))
            if tile < 64:
                outputs.append(run(x[: tile + 1], Matrices(weights), tile))
            else:
                y, back = jax.vjp(functools.partial(run, tile=tile), x, Matrices(weights))
                outputs += [y, *jax.tree.leaves(back(y))]
        return outputs

    kernels.compare(results(grouped_product.multiply), results(grouped_reference.multiply))


@functools.cache
def grouped_kernel_obstacle(device: jax.Device, dtype: np.dtype) -> str | None:
    """Returns why the kernels are not used, or None if they have passed their check."""
    if obstacle := kernels.obstacle(device):
        return obstacle
    if dtype.itemsize != 2:
        return f"the Pallas kernels do not take {dtype}"
    check = functools.partial(check_grouped_kernels, dtype)
    return kernels.check_failure(check, "grouped product", device)


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x @ weight.T`, in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    count, on_cpu = len(rows), jax.default_backend() == "cpu"
    product = _narrow_product if weight.dtype.itemsize < 4 else _product
    fewest = 1 if weight.dtype == jnp.float32 else 16
    if on_cpu and fewest <= count <= 64:
        # XLA's CPU backend repacks the right operand on every call, so make that the small one.
        y = jax.lax.optimization_barrier(product(weight, rows)).T
    elif on_cpu and count == 1 and jax.__version_info__ < (0, 12):
        # For a single row it first converts all the weights, which is ten times slower.
        y = product(jax.lax.optimization_barrier(jnp.concatenate([rows, rows])), weight)[:1]
    else:
        y = product(rows, weight)
    return y.reshape(*x.shape[:-1], -1)


def _product(x: jax.Array, y: jax.Array) -> jax.Array:
    return products.einsum("ai,bi->ab", x, y)


def _narrow_backward(inputs: Sequence[jax.Array], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    """Differentiates a product in its inputs' dtype. JAX would use the cotangent's, float32."""
    x, y = inputs
    cotangent = cotangent.astype(x.dtype)
    return jnp.einsum("ab,bi->ai", cotangent, y), jnp.einsum("ab,ai->bi", cotangent, x)


_narrow_product = jax.custom_vjp(_product)
_narrow_product.defvjp(lambda x, y: (_product(x, y), (x, y)), _narrow_backward)
