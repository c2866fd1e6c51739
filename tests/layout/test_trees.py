"""The trees that JAX programs really have: Flax's, Optax's and Equinox's."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jdelta
from jdelta.interop import checkout, groups
from jdelta.interop import publish as publishing
from jdelta.orbax import DeltaRestore, DeltaSave, DeltaWriter
from tests.arrays import assert_same, mesh, put
from tests.sync.streams import at, publish

OPTIMIZER = optax.chain(optax.clip(1.0), optax.adamw(1e-2))


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def fresh():
    params = {"dense": [jnp.ones((4, 3)), jnp.zeros(3)], "frozen": {}}
    return TrainState.create(apply_fn=jnp.dot, params=params, tx=OPTIMIZER)


@jax.jit
def stepped(state):
    return state.apply_gradients(grads=jax.tree.map(jnp.ones_like, state.params))


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, 3, use_bias=i > 0, rngs=rngs) for i in range(11)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


def save(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, tree)
    return folder


def publish_folder(folder, url, **options):
    return list(publishing.from_path(folder, url, **options))


@pytest.mark.parametrize("convert", [None, lambda s: {"step": s.step, "w": s.params["dense"][0]}])
@pytest.mark.parametrize("restarting", [False, True])
def test_a_fresh_train_state_and_a_stepped_one_share_a_stream(tmp_path, restarting, convert):
    states = [fresh(), stepped(fresh()), stepped(stepped(fresh())), fresh()]
    for run in [[state] for state in states[1:]] + [[states[0]]] if restarting else [states]:
        publish(tmp_path, run, convert=convert)
    steps = [int(at(tmp_path, version).params["step"]) for version in range(4)]
    assert steps == ([1, 2, 0, 0] if restarting else [0, 1, 2, 0])


@pytest.mark.parametrize("first", [fresh, lambda: stepped(fresh())])
@pytest.mark.parametrize("adopt", [False, True])
def test_either_train_state_serves_as_like(tmp_path, first, adopt):
    last = stepped(stepped(fresh()))
    publish(tmp_path, [first(), last])
    assert_same(at(tmp_path, 1, like=fresh(), adopt=adopt).params, last.replace(step=2))
    like = put(stepped(fresh()), mesh())
    sharding = like.step.sharding
    subscriber = at(tmp_path, 0, like=like, adopt=adopt)
    subscriber.sync(1)
    assert_same(subscriber.params, last)
    assert subscriber.params.step.sharding == sharding
    assert_same(at(tmp_path, 1, like=jax.eval_shape(stepped, fresh())).params, last)


def test_train_states_in_deltas_and_checkpoints(tmp_path):
    old, new = fresh(), stepped(fresh())
    assert jdelta.digest(jdelta.apply(old, jdelta.diff(old, new))) == jdelta.digest(new)
    with DeltaWriter(tmp_path / "stream") as writer, ocp.CheckpointManager(tmp_path) as manager:
        for step, state in enumerate([old, new]):
            manager.save(step, args=ocp.args.Composite(state=DeltaSave(writer, state)))
        manager.wait_until_finished()
        found = manager.restore(1, args=ocp.args.Composite(state=DeltaRestore(old)))["state"]
    assert_same(found, new.replace(step=1))

    measured = jdelta.measure(tmp_path / "0", tmp_path / "1" / "state")
    assert measured.changed == jdelta.measure(old, new).changed > 0
    assert measured.subtrees == {"opt_state": 1, "params": 1, "step": 1}
    assert "--select" in str(measured)


def test_a_number_is_never_changed_to_fit(tmp_path):
    publish(tmp_path / "a", [{"n": jnp.int32(0), "x": jnp.float32(0)}])
    for tree in ({"n": 2**40, "x": 0.5}, {"n": 1, "x": 0.1}):
        with pytest.raises(jdelta.MismatchError, match="32 cannot hold"):
            publish(tmp_path / "a", [tree])
    publish(tmp_path / "b", [{"n": 2**40}])
    with pytest.raises(jdelta.MismatchError, match="int32 cannot hold"):
        at(tmp_path / "b", 0, like={"n": jnp.int32(0)})


def test_an_nnx_state_that_orbax_saved(tmp_path):
    states = [nnx.state(Net(seed)) for seed in range(3)]
    (report,) = publish_folder(save(tmp_path / "saved", states[0]), tmp_path / "stream")
    assert report.digest == jdelta.digest(states[0])
    assert_same(at(tmp_path / "stream", 0, like=states[1]).params, states[0])
    publish(tmp_path / "stream", states[2:])


def test_a_stream_with_orbaxs_names_for_nnx_is_read_and_continued(tmp_path):
    states = [nnx.state(Net(seed)) for seed in range(3)]
    as_released = ocp.StandardCheckpointer().restore(save(tmp_path / "0", states[0]))
    key = as_released["dropout"]["rngs"]["key"]
    key["value"] = jax.random.key_data(key["value"])
    publish(tmp_path / "stream", [as_released, states[1]])
    publish_folder(save(tmp_path / "2", states[2]), tmp_path / "stream")
    for version, state in enumerate(states):
        assert_same(at(tmp_path / "stream", version, like=states[0]).params, state)


def test_a_plain_key_called_value_keeps_its_name(tmp_path):
    tree = {"attention": {"key": np.ones(2), "value": np.ones(3)}, "critic": {"value": np.ones(4)}}
    (report,) = publish_folder(save(tmp_path / "saved", tree), tmp_path / "stream")
    assert report.digest == jdelta.digest(tree)


TREES = {
    "optax": lambda: stepped(fresh()).opt_state,
    "train state": lambda: stepped(fresh()),
    "nnx": lambda: nnx.state(Net(0)),
    "nnx optimizer": lambda: nnx.state(nnx.Optimizer(Net(0), OPTIMIZER, wrt=nnx.Param)),
    "dotted": lambda: {"a.b": {"c": jnp.ones(2)}},
    "equinox state": lambda: eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="ema")[1],
    "mixed": lambda: {"a.b": (jnp.ones(2), None, []), "c": [{}, jnp.ones(1)]},
    "equinox": lambda: eqx.filter(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)), eqx.is_array),
}


@pytest.mark.parametrize("way", ["publisher", "command"])
@pytest.mark.parametrize("name", TREES)
def test_an_orbax_checkout_restores_into_the_saved_structure(tmp_path, monkeypatch, name, way):
    monkeypatch.setattr(groups, "GROUP_BYTES", 1000 if "nnx" in name else 50)
    tree = TREES[name]()
    if way == "publisher":
        publish(tmp_path / "stream", [tree])
    else:
        saved = save(tmp_path / "saved", {"state": tree, "other": np.ones(1)})
        publish_folder(saved, tmp_path / "stream", select="state")
    checkout.to_folder(tmp_path / "stream", tmp_path / "out", "orbax")
    like = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
    assert_same(ocp.StandardCheckpointer().restore(tmp_path / "out", like), tree)


class Model(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    finish: object
    pooling: str

    def __init__(self, seed):
        self.mlp = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(seed))
        self.dropout = eqx.nn.Dropout(0.1, inference=True)
        self.finish = FINISH
        self.pooling = "mean"

    def __call__(self, x):
        return self.finish(self.dropout(self.mlp(x)))


FINISH = functools.partial(jax.nn.gelu, approximate=False)


@pytest.mark.parametrize("prepare", [lambda m: m, lambda m: eqx.filter(m, eqx.is_array)])
def test_an_equinox_model_on_both_sides(tmp_path, prepare):
    publish(tmp_path, [prepare(Model(seed)) for seed in range(2)])
    found = at(tmp_path, 1, like=Model(2)).params
    assert eqx.tree_equal(found, Model(1), typematch=True)
    x = jnp.ones(2)
    np.testing.assert_array_equal(eqx.filter_jit(found)(x), eqx.filter_jit(Model(1))(x))
    assert eqx.tree_equal(jdelta.apply(Model(0), jdelta.diff(Model(0), Model(1))), Model(1))


def test_equinoxs_shared_weights(tmp_path):
    def tied(seed):
        pair = [eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed))]
        return eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)

    publish(tmp_path, [tied(0)])
    assert_same(at(tmp_path, 0, like=tied(1)).params(), tied(0)())


def test_the_checkout_of_an_nnx_module_can_be_read(tmp_path):
    publish(tmp_path / "stream", [net := Net(0)])
    checkout.to_folder(tmp_path / "stream", tmp_path / "out", "orbax")
    found = ocp.StandardCheckpointer().restore(tmp_path / "out")
    assert_same(found["layers"]["10"]["kernel"]["value"], np.asarray(net.layers[10].kernel[...]))


def test_a_layer_that_is_not_a_pytree_is_not_taken_for_a_function():
    class Layer:
        def __call__(self):
            pass

    with pytest.raises(jdelta.UsageError, match="'layer' is a Layer"):
        jdelta.digest({"w": np.ones(2), "layer": Layer()})
    with pytest.raises(jdelta.UsageError, match="'head' is a partial"):
        jdelta.digest({"w": np.ones(2), "head": functools.partial(np.dot, np.ones(2))})


def test_a_number_in_a_dict_is_served_as_an_array_unless_it_is_the_subscribers_own(tmp_path):
    publish(tmp_path, [{"step": 3}])
    found = at(tmp_path, 0, like={"step": 0, "rate": 0.1}).params
    assert_same(found, {"step": np.array(3), "rate": 0.1})
