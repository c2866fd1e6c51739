"""The oracle is always `subscriber.params == convert(published)`, bit for bit."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jdelta
from jdelta.layout import exporter
from jdelta.weights import residual
from tests.arrays import (
    abstract,
    assert_same,
    changed,
    flip_in_memory,
    mesh,
    put,
    random,
    versions,
)
from tests.sync.streams import publish


def on_words(convert, tree):
    """`convert` of bf16 tensors by way of integers, since XLA may rewrite NaNs that it moves."""
    words = convert({name: jnp.asarray(x.view(np.uint16)) for name, x in tree.items()})
    return jax.tree.map(lambda x: np.asarray(x).view(jnp.bfloat16), words)


def follow(path, trees, convert, *, place=lambda tree: tree, oracle=on_words, **options):
    subscriber = jdelta.Subscriber(path, convert=convert, **options)
    with jdelta.Publisher(path) as publisher:
        for tree in trees:
            publisher.publish(place(tree)).result()
            subscriber.sync()
            assert_same(subscriber.params, oracle(convert, tree))
    return subscriber


def eager(convert, tree):
    return convert(jax.tree.map(jnp.asarray, tree))


def finite_versions(rng, count, shapes):
    trees = [{name: rng.normal(size=shape).astype(jnp.bfloat16) for name, shape in shapes.items()}]
    for _ in range(count - 1):
        trees.append({n: np.where(rng.random(x.shape) < 0.1, -x, x) for n, x in trees[-1].items()})
    return trees


def random_operation(rng, shape):
    """A function of an array of `shape`, and of a second one to join it with."""
    axis, rank = int(rng.integers(len(shape))), len(shape)
    size, before = shape[axis], (slice(None),) * axis
    start, step, times = int(rng.integers(size)), int(rng.integers(1, 4)), int(rng.integers(2, 4))
    stop, order = int(rng.integers(start, size)) + 1, rng.permutation(rank).tolist()
    divisor = int(rng.choice([n for n in range(1, 13) if math.prod(shape) % n == 0]))
    widths = [(start % 3, times) if k == axis else (0, 0) for k in range(rank)]
    shrinking = [
        lambda x, y: x.transpose(order),
        lambda x, y: x.reshape(divisor, -1),
        lambda x, y: x.reshape(-1, divisor).T,
        lambda x, y: x[(*before, slice(start, stop, step))],
        lambda x, y: jnp.split(x, [start], axis)[1],
        lambda x, y: jnp.atleast_1d(jnp.unstack(x, axis=axis)[start]),
        lambda x, y: jnp.roll(x, start, axis),
    ]
    growing = [
        lambda x, y: jnp.concatenate([x, y], axis),
        lambda x, y: jnp.stack([y, x], axis),
        lambda x, y: jnp.repeat(x, times, axis),
        lambda x, y: jnp.tile(x, [times if k == axis else 1 for k in range(rank)]),
        lambda x, y: jnp.pad(x, widths),
    ]
    options = shrinking + growing * (math.prod(shape) < 1500)
    operation = options[rng.integers(len(options))]
    return jax.jit(operation) if rng.random() < 0.3 else operation


def random_sharding(rng, on, shape):
    spec = [()] * len(shape)
    for name in rng.permutation(on.axis_names).tolist():
        axis = rng.integers(len(shape))
        if shape[axis] % math.prod(on.shape[n] for n in (*spec[axis], name)) == 0:
            spec[axis] = (*spec[axis], name)
    return NamedSharding(on, PartitionSpec(*(names or None for names in spec)))


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 48))]
)
def test_random_chains_and_shardings(tmp_path, small_chunks, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice([4, 6, 8, 12], rng.integers(2, 4)).tolist())
    chain, value = [], jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    for _ in range(rng.integers(1, 6)):
        chain.append(random_operation(rng, value.shape))
        value = jax.eval_shape(chain[-1], value, value)

    def convert(tree):
        x, y = tree["a"], tree["b"]
        for operation in chain:
            x, y = operation(x, y), operation(y, x)
        return {"x": x, "tied": x, "y": [y]} if seed % 2 else {"x": x}

    trees = versions(rng, 3, {"a": shape, "b": shape}, share=0.1)
    trees.append(changed(rng, trees[-1], 0.7))
    meshes = [
        mesh(rng.permutation([1, 2, 4]), rng.random() < 0.5),
        mesh((2, 3), rng.random() < 0.5, 1),
    ]
    sending = {name: random_sharding(rng, meshes[0], shape) for name in "ab"}
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=random_sharding(rng, meshes[1], x.shape)
        ),
        jax.eval_shape(convert, trees[0]),
    )
    backend = "xla" if seed % 8 == 0 else "host"
    place = lambda tree: jax.device_put(tree, sending)
    subscriber = follow(tmp_path, trees, convert, place=place, like=like, backend=backend)
    assert subscriber.plan.affine_share == 1
    assert subscriber.params["x"].sharding == like["x"].sharding
    # Any one word, of any copy, is checked: it is healed from the store.
    x = subscriber.params["x"]
    flip_in_memory(x, rng.integers(6), int(rng.integers(x.addressable_shards[0].data.nbytes)))
    subscriber.sync()
    assert_same(subscriber.params, on_words(convert, trees[-1]))


def test_fused_experts_and_fused_qkv(tmp_path, rng, backend):
    shapes = {f"{e}.{name}": (32, 64) for e in range(2) for name in ("gate", "up")}
    shapes |= {"q": (128, 64), "k": (32, 64), "v": (32, 64)}

    def convert(w):
        experts = [jnp.concatenate([w[f"{e}.gate"], w[f"{e}.up"]]) for e in range(2)]
        return {"experts": jnp.stack(experts), "qkv": jnp.concatenate([w[n].T for n in "qkv"], 1)}

    on = mesh((2,))
    like = {"experts": abstract((2, 64, 64), on, "x"), "qkv": abstract((64, 192), on, None, "x")}
    trees = versions(rng, 2, shapes)
    trees.append(jax.tree.map(lambda x: (x.view(np.uint16) ^ 1).view(x.dtype), trees[-1]))
    assert follow(tmp_path, trees, convert, like=like, backend=backend).plan.affine_share == 1


def test_two_kv_heads_over_four_devices(tmp_path, rng, backend):
    like = abstract((4, 8, 16), mesh((4,)), "x")
    trees = versions(rng, 3, {"k": (16, 16)})
    follow(
        tmp_path,
        trees,
        lambda w: jnp.repeat(w["k"].reshape(2, 8, 16), 2, 0),
        like=like,
        backend=backend,
    )


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: jnp.pad(x, [(0, 3), (0, 0)], constant_values=-1.5),
        lambda x: jnp.concatenate([x, jnp.arange(12, dtype=x.dtype).reshape(3, 4)]),
    ],
)
def test_padding_stays_as_convert_made_it(tmp_path, rng, backend, pad):
    trees, like = finite_versions(rng, 3, {"w": (5, 4)}), abstract((8, 4), mesh((4,)), "x")
    subscriber = follow(
        tmp_path, trees, lambda w: pad(w["w"]), oracle=eager, like=like, backend=backend
    )
    assert subscriber.plan.affine_share == 1
    flip_in_memory(subscriber.params, shard=3)
    subscriber.sync()
    assert_same(subscriber.params, pad(jnp.asarray(trees[-1]["w"])))


def test_layers_stacked_on_axis_1(tmp_path, rng, backend):
    trees = versions(rng, 3, {f"layer.{i}": (8, 6) for i in range(3)}, 0.2)
    like = abstract((8, 3, 6), mesh(), "x", None, "y")
    follow(tmp_path, trees, lambda w: jnp.stack(list(w.values()), 1), like=like, backend=backend)


def test_a_leaf_that_the_stream_lacks(tmp_path, rng):
    (tree,) = versions(rng, 1, {"w": (4,)})
    with jdelta.Publisher(tmp_path) as publisher:
        publisher.publish(tree)
    w, rope = jax.ShapeDtypeStruct((4,), jnp.bfloat16), jnp.arange(3.0)
    subscriber = jdelta.Subscriber(tmp_path, like={"w": w, "rope": rope})
    subscriber.sync()
    assert_same(subscriber.params, tree | {"rope": rope})
    for like, name in [({"w": w, "rope": w}, "rope"), ({"v": rope}, "v"), ({"w": rope}, "w")]:
        with pytest.raises(jdelta.MismatchError, match=f"tensor '{name}'"):
            jdelta.Subscriber(tmp_path, like=like).sync()
    with pytest.raises(jdelta.UsageError, match="tracing convert failed: KeyError: 'v'"):
        jdelta.Subscriber(tmp_path, convert=lambda tensors: tensors["v"]).sync()


@pytest.mark.parametrize(
    ("convert", "left", "unused"),
    [
        (None, np.zeros((2, 4), "bfloat16"), "b"),
        (None, jnp.zeros(3), "b"),
        (lambda stream: {"a": stream["a"]}, jnp.zeros(3), "b"),
        (lambda stream: {"a": -stream["a"]}, jnp.zeros(3), "b"),
        (lambda stream: {"a": stream["a"] + stream["b"][0]}, 0.5, "rate"),
        (lambda stream: {"a": stream["b"][0], "rate": stream["rate"]}, jnp.zeros(3), "b"),
    ],
    ids=["misnamed", "reshaped", "forgotten", "beside a residual", "a number", "a layer"],
)
def test_a_leaf_that_may_be_meant_for_an_unused_tensor_is_refused(
    tmp_path, rng, convert, left, unused
):
    (tree,) = versions(rng, 1, {"a": (4,), "b": (2, 4), "rate": ()})
    publish(tmp_path, [tree])
    like = {"a": tree["a"], "rate": tree["rate"], "B": left}
    if unused == "rate":
        del like["rate"]
    strict = jdelta.Subscriber(tmp_path, like=like, convert=convert)
    with pytest.raises(jdelta.MismatchError, match=f"'B'.* would never be updated.*'{unused}'"):
        strict.sync()
    assert strict.version is None
    lenient = jdelta.Subscriber(tmp_path, like=like, convert=convert, strict=False)
    lenient.sync()
    assert_same(lenient.params["B"], left)


@pytest.mark.parametrize(
    "own", [{"b": jnp.ones(4, "bfloat16"), "frozen": jnp.ones(3)}, {"dropout": 0.1}, {}]
)
def test_leftovers_that_cannot_be_partners_are_allowed(tmp_path, rng, own):
    (tree,) = versions(rng, 1, {"a": (4,), "b": (4,)})
    publish(tmp_path, [tree])
    like = {"a": jnp.zeros(4, "bfloat16")} | own
    subscriber = jdelta.Subscriber(tmp_path, like=like)
    subscriber.sync()
    assert_same(subscriber.params, {name: tree.get(name, x) for name, x in like.items()})


def quantise_and_merge(w):
    scale = jnp.abs(w["q"]).max(axis=1, keepdims=True).astype(jnp.float32) / 448
    return {
        "plain": w["p"].T,
        "cast": w["c"].astype(jnp.float32),
        "fp8": (w["q"].astype(jnp.float32) / scale).astype(jnp.float8_e4m3fn),
        "scale": scale,
        "merged": w["w"] + w["a"] @ w["b"],
    }


@pytest.mark.parametrize("placing", ["default", "auto", "explicit"])
def test_residual_leaves(tmp_path, rng, monkeypatch, placing):
    shapes = dict.fromkeys("pcqw", (16, 16)) | {"a": (16, 8), "b": (8, 16), "unused": (64, 64)}
    trees = finite_versions(rng, 2, shapes)
    trees.append(trees[-1] | {"a": -trees[-1]["a"], "p": -trees[-1]["p"]})
    like, on = None, mesh(explicit=placing == "explicit")
    if placing != "default":
        shaped = jax.eval_shape(quantise_and_merge, trees[0])
        like = {name: abstract(x.shape, on, "x", dtype=x.dtype) for name, x in shaped.items()}
    computed, compute = [], residual.Residuals._compute

    def spy(self, group, sources):
        computed.append([leaf.tensor.name for leaf in group.leaves])
        return compute(self, group, sources)

    monkeypatch.setattr(residual.Residuals, "_compute", spy)
    subscriber = follow(tmp_path, trees, quantise_and_merge, oracle=eager, like=like)
    assert computed == [["cast"], ["fp8", "scale"], ["merged"]] * 2 + [["merged"]]
    if like:
        assert all(subscriber.params[name].sharding == x.sharding for name, x in like.items())
    lines = [line.split(maxsplit=4) for line in str(subscriber.plan).splitlines()]
    assert lines[0] == [
        "cast",
        "float32[16,",
        "16]",
        "residual",
        "because of a cast from bfloat16 to float32; keeps 512 bytes",
    ]
    assert lines[3][3:] == ["affine", "from p"]
    assert (
        str(subscriber.plan)
        .splitlines()[-1]
        .startswith("21.62% of bytes affine, 78.38% residual, which keep")
    )

    flip_in_memory(subscriber.params["fp8"])
    subscriber.sync()
    assert_same(subscriber.params, eager(quantise_and_merge, trees[-1]))


@pytest.mark.parametrize("explicit", [False, True])
def test_under_the_callers_mesh(tmp_path, rng, explicit):
    on, trees = mesh(explicit=explicit), finite_versions(rng, 2, {"w": (8, 4)})
    constrain = jax.sharding.reshard if explicit else jax.lax.with_sharding_constraint

    def convert(w):
        moved = constrain(w["w"].T, PartitionSpec("x"))
        return moved, moved * 2

    with jax.set_mesh(on):
        like = (abstract((4, 8), on, "x"),) * 2
        follow(tmp_path, trees, convert, place=lambda t: put(t, on, "y"), oracle=eager, like=like)


def test_wide_and_packed_dtypes_move_too(tmp_path, rng):
    first = {
        "n": random(rng, (4, 6), "int64"),
        "q": random(rng, (4, 6), "int4"),
        "z": random(rng, (4, 6), "complex64"),
    }
    transpose = lambda tree: {name: x.T for name, x in tree.items()}
    trees = [first, changed(rng, first, 0.2)]
    subscriber = follow(tmp_path, trees, transpose, oracle=lambda convert, tree: convert(tree))
    assert subscriber.plan.affine_share == 1


def test_a_subscriber_reads_only_the_chunks_that_it_touches(tmp_path, rng, small_chunks):
    trees = versions(rng, 1, {"w": (128, 128)})
    full = follow(tmp_path / "all", trees, lambda w: w["w"])
    reads = [
        jdelta.Subscriber(tmp_path / "all", convert=lambda w, part=part: w["w"][part])
        .sync()
        .bytes_read
        for part in (np.s_[:], np.s_[:32], np.s_[:, :32])
    ]
    assert full.version == 0
    assert max(reads[1:]) < 0.35 * reads[0]


@pytest.mark.parametrize("convert", [lambda w: w["w"].T, lambda w: w["w"][3:21, 1::2]])
def test_the_trainer_restarts_on_another_mesh(tmp_path, rng, small_chunks, convert):
    trees, subscriber = (
        versions(rng, 6, {"w": (24, 48)}, 0.1),
        jdelta.Subscriber(tmp_path, convert=convert),
    )
    for i, spec in enumerate([("x",), (None, "x"), ()]):
        with jdelta.Publisher(tmp_path) as publisher:
            for tree in trees[2 * i : 2 * i + 2]:
                report = publisher.publish(put(tree, mesh((3,)), *spec)).result()
                assert report.version == 0 or report.changed < 200
        subscriber.sync()
        assert_same(subscriber.params, on_words(convert, tree))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("baseline", ["device", "host"])
def test_the_publisher_converts_and_casts(tmp_path, rng, monkeypatch, explicit, baseline):
    monkeypatch.setattr(exporter, "BATCH_BYTES", 64)
    on = mesh(explicit=explicit)

    def convert(params):
        layers = {f"layers.{i}": params["stack"][i].T for i in range(3)}
        return layers | {"norm": params["norm"], "count": params["count"]}

    subscriber = jdelta.Subscriber(tmp_path)
    options = {"convert": convert, "dtype": "bfloat16", "baseline": baseline, "backend": "xla"}
    with jdelta.Publisher(tmp_path, **options) as publisher:
        for step in range(3):
            stack, norm = rng.normal(size=(3, 4, 6)).astype("f4"), rng.normal(size=4).astype("f4")
            params = {"stack": put(stack, on, None, "x", "y"), "norm": put(norm, on), "count": step}
            publisher.publish(params).result()
            subscriber.sync()
            cast = {"stack": stack.astype(jnp.bfloat16), "norm": norm.astype(jnp.bfloat16)}
            assert_same(subscriber.params, convert(cast | {"count": np.array(step)}))


def test_the_publishers_convert_keeps_nan_payloads(tmp_path):
    tree = {"w": np.arange(65536, dtype=np.uint16).view(jnp.bfloat16).reshape(256, 256)}
    convert = lambda w: {"w": jnp.pad(jnp.concatenate([w["w"].T, w["w"]]), 2)}
    with jdelta.Publisher(tmp_path, convert=convert) as publisher:
        report = publisher.publish(put(tree, mesh(), "x", "y")).result()
    assert report.digest == jdelta.digest(on_words(convert, tree))


def test_convert_may_close_over_an_explicitly_sharded_adapter(tmp_path, rng):
    trees, on = versions(rng, 2, {"w": (8, 16)}), mesh(explicit=True)
    adapter = put(np.ones((8, 16), jnp.bfloat16), on, "x", "y")
    merge = lambda w: {"w": jnp.nan_to_num(w["w"]) + adapter}
    publish(tmp_path, trees)
    subscriber = jdelta.Subscriber(tmp_path, like={"w": adapter}, convert=merge)
    for version, tree in enumerate(trees):
        subscriber.sync(version)
        assert_same(subscriber.params, merge(tree))


def test_a_convert_that_donates_leaves_the_sources_alone(tmp_path):
    trees = [{"w": np.float32([1, 2, i])} for i in range(3)]
    publish(tmp_path, trees)
    double = jax.jit(lambda w: {"w": 2 * w["w"]}, donate_argnums=0)
    subscriber = jdelta.Subscriber(tmp_path, convert=double)
    for version in range(3):
        report = subscriber.sync(version)
        assert subscriber.params["w"].tolist() == [2, 4, 2 * version]
    assert report.version == 2
    assert subscriber.sync().bytes_read < 100


def test_computing_on_64_bit_tensors(tmp_path):
    publish(tmp_path, [{"n": np.arange(4), "x": np.linspace(0, 1, 4)}])
    convert = lambda w: {"n": w["n"] + 1, "x": w["x"].astype("float32")}
    expected = {"n": jnp.arange(1, 5), "x": jnp.asarray(np.linspace(0, 1, 4))}
    subscriber = jdelta.Subscriber(tmp_path, like=expected, convert=convert)
    subscriber.sync()
    assert_same(subscriber.params, expected)


def test_a_publisher_refuses_integers_that_convert_would_wrap(tmp_path):
    with jdelta.Publisher(tmp_path, convert=lambda w: {"n": w["n"].reshape(2, 1)}) as publisher:
        publisher.publish({"n": np.array([1, 2])})
        with pytest.raises(jdelta.UsageError, match="'n' has values that do not fit in int32"):
            publisher.publish({"n": np.array([1, 2**40])})
        publisher.publish({"n": np.array([1, 3])})
    subscriber = jdelta.Subscriber(tmp_path)
    assert (subscriber.sync().version, subscriber.params["n"].tolist()) == (1, [[1], [3]])


def test_a_publisher_converts_leaves_that_are_on_different_devices(tmp_path):
    params = {name: put(np.float32([1, 2]), mesh((2,), start=2 * i)) for i, name in enumerate("ab")}
    double = lambda tree: jax.tree.map(lambda x: 2 * x, tree)
    (report,) = publish(tmp_path, [params], convert=double)
    assert report.digest == jdelta.digest(double(params))


def test_an_offloaded_array_is_a_clear_error():
    x = put(np.ones(4, np.float32), mesh((2,)))
    with pytest.raises(jdelta.UsageError, match="'w' is offloaded"):
        jdelta.digest({"w": jax.device_put(x, x.sharding.with_memory_kind("pinned_host"))})
