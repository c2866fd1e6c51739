"""An Orbax checkpoint of the policy at every step, each for the cost of a delta."""

import pathlib
import tempfile

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from jdelta.orbax import DeltaRestore, DeltaSave, DeltaWriter

start = jax.random.normal(jax.random.key(0), (1024, 1024)) / 20


def policy_at(step):
    return {"w": (start + 1e-6 * step).astype("bfloat16")}


with tempfile.TemporaryDirectory() as folder:
    root = pathlib.Path(folder)
    with DeltaWriter(root / "stream") as writer, ocp.CheckpointManager(root) as manager:
        for step in range(10):
            items = ocp.args.Composite(
                policy=DeltaSave(writer, policy_at(step)),
                progress=ocp.args.JsonSave({"step": step}),
            )
            manager.save(step, args=items)

    with ocp.CheckpointManager(root) as manager:
        restored = manager.restore(7, args=ocp.args.Composite(policy=DeltaRestore(policy_at(0))))
    assert jnp.array_equal(restored["policy"]["w"], policy_at(7)["w"])

    size = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
    print(f"ten steps take {size / policy_at(0)['w'].nbytes:.2f} of one raw copy")
