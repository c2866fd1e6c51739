"""One process of a two-process job. It obeys JSON lines on stdin."""

import json
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jdelta
from jdelta.format import grid
from jdelta.weights.replica import Replica
from tests import fp8
from tests.arrays import assert_same, flip_in_memory, versions
from tests.sync.streams import fail, intercepted

SHAPES = {
    "q": (64, 32),
    "k": (16, 32),
    "embed": (50, 32),
    "norm": (32,),
    "shared": (64, 64),
    "steps": (4,),
}
TREES = versions(np.random.default_rng(0), 12, SHAPES, 0.05)


def convert(w, xp=jnp):
    return {
        "qk": xp.concatenate([w["q"], w["k"]]).T,
        "embed": w["embed"][:44],
        "norm": w["norm"],
        "sign": xp.signbit(w["k"]),
        "local": w["steps"],
    }


def sharded(x, mesh, *spec):
    return jax.make_array_from_callback(
        x.shape, NamedSharding(mesh, PartitionSpec(*spec)), x.__getitem__
    )


def die(verb, key):
    if verb == "write":
        os.kill(os.getpid(), signal.SIGKILL)


def trained(step):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("fsdp", "tp"))
    specs = {"q": ("fsdp", "tp"), "k": ("tp",), "embed": (None, "fsdp"), "norm": (), "shared": ()}
    tree = TREES[step]
    return tree | {name: sharded(tree[name], mesh, *spec) for name, spec in specs.items()}


def checkpointer(url):
    import orbax.checkpoint as ocp

    from jdelta.orbax import DeltaRestore, DeltaSave, DeltaWriter

    writer = DeltaWriter(f"{url}/stream", snapshot_every=2)
    manager = ocp.CheckpointManager(url, options=ocp.CheckpointManagerOptions(max_to_keep=2))
    columns = Mesh(np.array(jax.devices()), ("tp",))
    like = {name: sharded(TREES[0][name], columns, None, "tp") for name in ("q", "k", "shared")}

    def save_and_restore(step, fault=None):
        manager.save(step, args=ocp.args.Composite(policy=DeltaSave(writer, trained(step))))
        manager.wait_until_finished()
        for kept in manager.all_steps():
            found = manager.restore(kept, args=ocp.args.Composite(policy=DeltaRestore(like)))
            assert_same(found["policy"], {name: TREES[kept][name] for name in like})
        return {"steps": list(manager.all_steps())}

    return save_and_restore


def trainer(url, codec="fast"):
    publisher = jdelta.Publisher(url, codec=codec, snapshot_every=4, store_timeout=8)

    def publish(step, fault=None):
        params = trained(step)
        assert jdelta.digest(params) == jdelta.digest(TREES[step])
        hooks = {None: {}, "write": {"before": fail("write", "safetensors")}, "die": {"after": die}}
        with intercepted(**hooks[fault]):
            report = publisher.publish(params, step=step).result()
        return {"version": report.version, "changed": report.changed}

    return publish


def each_expert(params):
    return {f"{name}.{i}.weight": x[i].T for name, x in params.items() for i in range(len(x))}


def quantizer(url):
    """Experts that are each on one device, on one host, on both, or twice on one."""
    # On a CPU, jax 0.12 hangs in any all-reduce between processes that it has read from its cache.
    jax.config.update("jax_enable_compilation_cache", False)
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("hosts", "local"))
    specs = {
        "device": (("hosts", "local"),),
        "host": ("hosts", "local"),
        "both": ("local", "hosts"),
        "twice": ("hosts",),
    }
    publisher = jdelta.Publisher(url, quantize="fp8", convert=each_expert, backend="xla")

    def publish(step, fault=None):
        rng = np.random.default_rng(step)
        tree = {name: rng.standard_normal((4, 130, 6), np.float32) for name in specs}
        params = {name: sharded(tree[name], mesh, *spec) for name, spec in specs.items()}
        report = publisher.publish(params).result()
        expected = fp8.checkpoint(each_expert(tree), each_expert(tree))
        return {"is_exact": report.digest == jdelta.digest(expected)}

    return publish


def sampler(url):
    mesh = Mesh(np.array(jax.devices()), ("tp",))
    specs = {"qk": (None, "tp"), "embed": ("tp",), "norm": (), "sign": ("tp",)}
    shaped = jax.eval_shape(convert, TREES[0])
    like = shaped | {
        n: shaped[n].update(sharding=NamedSharding(mesh, PartitionSpec(*s)))
        for n, s in specs.items()
    }
    subscriber, held = jdelta.Subscriber(url, like=like, convert=convert), {}

    def sync(fault=None):
        if fault == "flip":
            flip_in_memory(subscriber.params["norm"], shard=1)
        hook = {"read": fail("read", "safetensors")}
        stage = Replica.stage
        if fault == "patch":
            Replica.stage = lambda self, updates, **options: stage(self, updates[1:], **options)
        try:
            with intercepted(hook.get(fault)):
                report = subscriber.sync(timeout=60)
            held["step"] = report.step
            return {"version": report.version, "bytes_read": report.bytes_read}
        finally:
            Replica.stage = stage
            assert_same(subscriber.params, convert(TREES[held["step"]], np))

    return sync


if __name__ == "__main__":
    role, index, address, *arguments = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # gloo prints.
    grid.TARGET_CHUNK_WORDS = 256
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        2,
        int(index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    roles = {job.__name__: job for job in (trainer, sampler, checkpointer, quantizer)}
    run = roles[role](*arguments)
    for line in sys.stdin:
        try:
            answer = run(**json.loads(line))
        except jdelta.JdeltaError as error:
            answer = {"error": type(error).__name__, "message": str(error)}
        print(json.dumps(answer), file=answers)
