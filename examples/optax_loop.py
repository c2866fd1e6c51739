"""Weight sync added to a plain Optax loop. The lines marked `+` are all that it takes."""

import tempfile

import jax
import jax.numpy as jnp
import optax

import jdelta  # +

x = jax.random.normal(jax.random.key(0), (64, 512))
params = {"w": jax.random.normal(jax.random.key(1), (512, 512)) / 20}
optimizer = optax.adam(1e-6)
state = optimizer.init(params)


@jax.jit(donate_argnums=(0, 1))
def train_step(params, state):
    gradients = jax.grad(lambda p: jnp.mean((x @ p["w"] - x) ** 2))(params)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state


with tempfile.TemporaryDirectory() as url:  # Or "s3://bucket/run".
    with jdelta.Publisher(url, dtype="bfloat16") as publisher:  # +
        for step in range(5):
            params, state = train_step(params, state)
            upload = publisher.publish(params, step=step)  # +
    sent = upload.result()
    print(f"the last step sent {sent.bytes:,} of {sent.full_bytes:,} bytes")

    # In the sampler's process:
    subscriber = jdelta.Subscriber(url)  # +
    subscriber.sync()  # +
    assert jnp.array_equal(subscriber.params["w"], params["w"].astype("bfloat16"))
