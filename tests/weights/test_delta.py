"""`diff` and `apply`. Every backend must pass the tests that take `backend`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jdelta
from jdelta.backends.host import loops
from tests.arrays import assert_same, bits, changed, mesh, put, random, versions

DTYPES = (
    "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn int4 "
    "uint4 int8 uint16 int32 int64 uint64 bool complex64 complex128"
).split()


def round_trip(old, new, backend=None, **options):
    delta = jdelta.diff(old, new, backend=backend)
    assert delta.to_bytes() == jdelta.diff(old, new, backend="host").to_bytes()
    before = jax.tree.map(bits, old)
    got = jdelta.apply(old, jdelta.Delta.from_bytes(delta.to_bytes()), backend=backend, **options)
    assert_same(got, new)
    assert delta.digest == jdelta.digest(new, backend=backend)
    if not options.get("donate"):
        assert_same(jax.tree.map(bits, old), before)
    return delta


def count_changed(old, new):
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return sum(int((bits(x) != bits(y)).any(-1).sum()) for x, y in pairs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("on_device", [False, True])
def test_every_dtype(backend, rng, dtype, on_device):
    old = {"sparse": random(rng, (20, 30), dtype), "dense": random(rng, (20, 30), dtype)}
    new = {"sparse": changed(rng, old["sparse"]), "dense": changed(rng, old["dense"], 1)}
    expected = count_changed(old, new)
    if on_device:
        with jax.enable_x64(True):
            old, new = jax.device_put((old, new))
    assert round_trip(old, new, backend).changed == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"])
def test_every_bit_pattern_survives_as_old_and_as_new(backend, dtype):
    word = np.dtype(f"u{jnp.dtype(dtype).itemsize}")
    every = np.arange(256**word.itemsize).astype(word)
    sparse = np.where(every % 5 == 0, every[::-1], every)
    old, new = (
        [jnp.asarray(x.view(jnp.dtype(dtype))) for x in xs]
        for xs in ([every] * 2, [sparse, ~every])
    )
    round_trip(old, new, backend, donate=True)


@st.composite
def pairs(draw):
    dtype = jnp.dtype(draw(st.sampled_from(["bfloat16", "float32", "float8_e5m2"])))
    shape = draw(st.sampled_from([(), (1,), (67,), (5, 13), (2, 3, 4)]))
    word, size = np.dtype(f"u{dtype.itemsize}"), int(np.prod(shape))
    words = st.integers(0, np.iinfo(word).max)
    old = np.array(draw(st.lists(words, min_size=size, max_size=size)), word)
    new = old.copy()
    for position, value in draw(st.dictionaries(st.integers(0, size - 1), words)).items():
        new[position] = value
    return tuple(x.view(dtype).reshape(shape) for x in (old, new))


@pytest.mark.parametrize("name", ["host", "xla"])
@settings(max_examples=150)
@given(pair=pairs())
def test_random_bits_round_trip(name, pair):
    old, new = map(jnp.asarray, pair)
    assert round_trip(old, new, name).changed == count_changed(old, new)


def test_nans_and_signed_zeros_count_as_changes(backend):
    old = np.array([0x3F80, 0x7FC0, 0x0000, 0x7FC1, *[0] * 20], np.uint16).view(jnp.bfloat16)
    new = np.array([0x7FC0, 0x7FC5, 0x8000, 0x7FC1, *[0] * 20], np.uint16).view(jnp.bfloat16)
    assert round_trip(jnp.asarray(old), jnp.asarray(new), backend).changed == 3


@pytest.mark.parametrize("donate", [False, True])
def test_views_and_memory_maps_act_like_copies(backend, rng, tmp_path, donate):
    old = random(rng, (30, 40), "float32")
    new = changed(rng, old)
    np.save(tmp_path / "old.npy", old)
    mapped = np.load(tmp_path / "old.npy", mmap_mode="r")
    views = [[x.copy().T, x.copy()[::2, ::-3]] for x in (old, new)]
    views[0].append(mapped)
    views[1].append(new)
    copies = jax.tree.map(lambda x: np.array(x, order="C"), views)
    assert round_trip(*views, backend, donate=donate) == jdelta.diff(*copies)
    assert_same(np.load(tmp_path / "old.npy"), old)


def test_odd_bf16_then_fp32_with_only_low_bits_changed(backend, rng):
    old = {"a": random(rng, (3,)), "b": random(rng, (9,), "float32")}
    new = {"a": random(rng, (3,)), "b": (old["b"].view(np.uint32) ^ 1).view(np.float32)}
    assert round_trip(old, new, backend).changed == 12


def test_scalars_and_empty_leaves(backend):
    old = [
        jnp.float32(1),
        np.zeros((0, 3)),
        jnp.zeros((4, 0)),
        np.array(True),
        3,
        0.5,
        np.int8(1),
        None,
    ]
    new = [
        jnp.float32(2),
        np.zeros((0, 3)),
        jnp.zeros((4, 0)),
        np.array(False),
        2**40,
        -0.0,
        np.int8(2),
        None,
    ]
    assert round_trip(old, new, backend).changed == 5
    assert round_trip({}, {}, backend).changed == 0


def test_nnx_state_with_keys_and_counters(backend):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    old = jax.tree.map(lambda x: x, nnx.state(model))
    model(jnp.ones((1, 4)))
    model.layers[1].rngs.key[...] = jax.random.key(7)
    assert round_trip(old, nnx.state(model), backend).changed == 2
    round_trip(*(jax.random.split(jax.random.key(n, impl="rbg"), 3) for n in (0, 1)), backend)


def test_names_are_paths_joined_with_dots():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        kernel: jax.Array

    x = jnp.arange(4.0)
    trees = [
        {"layers.0.kernel": x},
        {"layers": [Layer(x)]},
        {"layers": {0: {"kernel": linen.Partitioned(x, ("x",))}}},
        nnx.State({"layers": {0: {"kernel": nnx.Param(x)}}}),
    ]
    assert len({jdelta.digest(tree) for tree in trees}) == 1
    assert_same(
        jdelta.apply(trees[1], jdelta.diff(trees[0], {"layers.0.kernel": -x})),
        {"layers": [Layer(-x)]},
    )


@pytest.mark.parametrize(
    "other",
    [
        {"w": np.zeros((3, 2), np.float16)},
        {"w": np.zeros((2, 3), jnp.bfloat16)},
        {},
        {"w": np.zeros((2, 3), np.float16), "wx": np.zeros(1)},
    ],
)
def test_another_structure_is_an_error_that_names_the_tensor(other):
    tree = {"w": np.zeros((2, 3), np.float16)}
    with pytest.raises(jdelta.MismatchError, match="tensor 'w"):
        jdelta.diff(tree, other)
    with pytest.raises(jdelta.MismatchError, match="tensor 'w"):
        jdelta.apply(other, jdelta.diff(tree, tree))


@pytest.mark.parametrize("kind", [np.array, jnp.asarray, functools.partial(put, on=mesh())])
@pytest.mark.parametrize("untie", [False, True])
def test_tied_arrays(backend, rng, kind, untie):
    first = random(rng, (16, 16))
    old, new = kind(first), kind(changed(rng, first, 0.1))
    head = kind(first.copy()) if untie else new
    round_trip({"embed": old, "head": old}, {"embed": new, "head": head}, backend, donate=True)


def test_a_tied_array_is_stored_once(rng):
    old, new = random(rng, (200, 200)), random(rng, (200, 200))
    once, twice = (len(jdelta.diff([old] * n, [new] * n).to_bytes()) for n in (1, 2))
    assert twice < 1.01 * once


def test_unchanged_scales_beside_fp8_weights(backend, rng):
    old = {"w": random(rng, (32, 32), "float8_e4m3fn"), "scale": random(rng, (32,), "float32")}
    round_trip(old, old | {"w": changed(rng, old["w"])}, backend)


def test_no_change_is_tiny(backend, rng):
    (tree,) = versions(rng, 1)
    delta = round_trip(tree, tree, backend)
    assert delta.changed == 0
    assert len(delta.to_bytes()) < 600


@pytest.mark.parametrize("share", [0.001, 0.2, 0.3, 1])
def test_any_number_of_changes(backend, rng, share):
    old = random(rng, (128, 192))
    new = changed(rng, old, share)
    delta = round_trip(jnp.asarray(old), jnp.asarray(new), backend)
    assert delta.changed == count_changed(old, new)
    assert len(delta.to_bytes()) < old.nbytes + 600


def test_many_chunks_and_slabs(backend, rng, small_chunks):
    round_trip(*versions(rng, 2, {"a": (33, 47), "b": (600,), "c": (3, 9, 17)}, 0.1), backend)


@pytest.mark.parametrize("name", ["host", "xla"])
def test_a_tensor_larger_than_a_chunk(rng, name):
    round_trip(*map(jax.device_put, versions(rng, 2, {"w": (2500, 2100)})), name)


def test_a_tensor_past_32_bit_positions():
    shape, places = (65600, 65500), [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 65600 * 65500 - 1]
    old, new = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)  # Untouched pages cost nothing.
    new.reshape(-1)[places] = range(1, 7)
    delta = jdelta.diff(old, new)
    assert delta.changed == 6
    got = jdelta.apply(old, delta, donate=True).reshape(-1)
    assert got[places].tolist() == list(range(1, 7))
    assert np.count_nonzero(got) == 6


@pytest.mark.parametrize("explicit", [False, True])
def test_apply_keeps_the_old_sharding(backend, rng, explicit):
    old = random(rng, (8, 12))
    new = changed(rng, old, 0.1)
    on = mesh(explicit=explicit)
    before, after = put(old, on, "x"), put(new, mesh((4,), start=4), None, "x")
    with jax.set_mesh(on):
        got = jdelta.apply(before, jdelta.diff(before, after, backend=backend), backend=backend)
    assert got.sharding == before.sharding
    assert_same(got, new)
    assert_same(before, old)


def test_donation_patches_in_place(rng):
    old, new = versions(rng, 2)
    delta = jdelta.diff(old, new)
    arrays = jax.tree.map(jnp.copy, old)
    address = arrays["a"].unsafe_buffer_pointer()
    assert jdelta.apply(arrays, delta, donate=True)["a"].unsafe_buffer_pointer() == address
    assert arrays["a"].is_deleted()
    assert jdelta.apply(old, delta, donate=True)["a"] is old["a"]


def test_donation_spares_a_numpy_view_of_the_same_memory(rng):
    old, new = versions(rng, 2)
    arrays = jax.tree.map(jnp.copy, old)
    views = jax.tree.map(np.asarray, arrays)
    assert_same(jdelta.apply(arrays, jdelta.diff(old, new), donate=True), new)
    assert_same(views, old)


@pytest.mark.parametrize("share", [0.02, 1])
def test_the_wrong_base_changes_nothing(backend, rng, share):
    old, new = versions(rng, 2, share=share)
    wrong = old | {"b": changed(rng, old["b"])}
    arrays = jax.tree.map(jnp.copy, wrong)
    with pytest.raises(jdelta.DigestError, match="tensor 'b'"):
        jdelta.apply(arrays, jdelta.diff(old, new), donate=True, backend=backend)
    assert_same(arrays, wrong)


def test_a_faulty_patch_is_caught_and_undone(rng, monkeypatch):
    old, new = versions(rng, 2)
    delta, patch = jdelta.diff(old, new), loops.patch
    monkeypatch.setattr(loops, "patch", lambda words, at, x: patch(words, at[1:], x[1:]))
    with pytest.raises(jdelta.DigestError, match="tensor 'a'") as caught:
        jdelta.apply(jax.tree.map(jnp.copy, old), delta, donate=True)
    assert_same(caught.value.restored, old)


def test_damage_to_any_byte_is_an_error(rng):
    data = jdelta.diff(*versions(rng, 2)).to_bytes()
    for i in range(len(data)):
        for damaged in (data[:i], data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :]):
            with pytest.raises(jdelta.FormatError):
                jdelta.Delta.from_bytes(damaged)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jdelta.diff({}, {}, codec="best"), "unknown codec 'best'"),
        (lambda: jdelta.digest({}, backend="cuda"), "unknown backend 'cuda'"),
        (lambda: jdelta.digest({"name": "gpt"}), "leaf 'name' is a str"),
        (lambda: jdelta.digest({"w": np.array([None])}), "tensor 'w': dtype 'object'"),
        (lambda: jdelta.digest({"a.b": 1, "a": {"b": 2}}), "both named 'a.b'"),
        (lambda: jdelta.apply({}, b""), "from_bytes"),
        (lambda: jax.jit(jdelta.digest)(1.0), "outside jit"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jdelta.UsageError, match=message):
        call()


def test_the_environment_can_force_a_backend(monkeypatch):
    monkeypatch.setenv("JDELTA_BACKEND", "other")
    with pytest.raises(jdelta.UsageError, match="unknown backend 'other'"):
        jdelta.digest({})
