"""A sharded NNX model, synced into a sampler that has fused weights on another mesh."""

import tempfile

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jdelta
from jdelta.models.layers import nnx  # `from flax import nnx`, which fails on jax 0.12.2.

jax.config.update("jax_num_cpu_devices", 4)  # For a machine with no accelerators.
by_rows = NamedSharding(Mesh(jax.devices(), "fsdp"), PartitionSpec("fsdp"))
by_columns = NamedSharding(Mesh(jax.devices()[-2:], "tp"), PartitionSpec(None, "tp"))


class MLP(nnx.Module):
    def __init__(self, rngs):
        self.gate = nnx.Linear(256, 1024, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(256, 1024, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(1024, 256, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.silu(self.gate(x)) * self.up(x))


def fuse(tensors):
    """The sampler's own loading code. jdelta traces it to learn where each change goes."""
    gate_up = jnp.concatenate([tensors["gate.kernel"], tensors["up.kernel"]], axis=1)
    return {"gate_up": gate_up, "down": tensors["down.kernel"].T}


graph, params = nnx.split(MLP(nnx.Rngs(0)))
params = jax.device_put(params, by_rows)
gradient = jax.jit(jax.grad(lambda p: jnp.sum(nnx.merge(graph, p)(jnp.ones((8, 256))) ** 2)))
like = {
    "gate_up": jax.ShapeDtypeStruct((256, 2048), "bfloat16", sharding=by_columns),
    "down": jax.ShapeDtypeStruct((256, 1024), "bfloat16", sharding=by_columns),
}

with tempfile.TemporaryDirectory() as url, jdelta.Publisher(url, dtype="bfloat16") as publisher:
    subscriber = jdelta.Subscriber(url, like=like, convert=fuse)
    for step in range(3):
        params = jax.tree.map(lambda x, g: x - 1e-6 * jnp.sign(g), params, gradient(params))
        version = publisher.publish(params, step=step).result().version
        print(f"version {version}: read {subscriber.sync(version).bytes_read:,} bytes")

print(subscriber.plan)
expected = fuse(
    {f"{name}.kernel": layer["kernel"][...].astype("bfloat16") for name, layer in params.items()}
)
assert jdelta.digest(subscriber.params) == jdelta.digest(expected)
