"""`jdelta.models.load`, in a user's own loop."""

import copy
import json
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import jdelta
from jdelta.interop import hf
from jdelta.models import Model, load
from jdelta.rl import Sampler
from tests.arrays import assert_same
from tests.engine.samplers import MODEL, with_tokenizer
from tests.models.tiny import REFERENCE

TOKENS = np.arange(5, 29).reshape(2, 12)


@pytest.mark.usefixtures("granite")
def test_a_padded_batch_has_transformers_logprobs_and_gradients(monkeypatch):
    monkeypatch.setattr("jdelta.models.decoder.LOGITS_ON_CPU", 2000)  # Several chunks.
    stored = np.load(REFERENCE / "granite.npz")
    tokens, mask = stored["tokens"], stored["mask"][:, 1:]
    model = load(REFERENCE / "granite", mesh=(2, 2))  # Two devices share three rows.

    def total(model):
        logprobs = model.logprobs(tokens)
        return logprobs.sum(where=mask), logprobs

    gradients, logprobs = nnx.jit(nnx.grad(total, has_aux=True))(model)
    np.testing.assert_allclose(np.asarray(logprobs)[mask], stored["logprobs"][mask], atol=1e-4)
    np.testing.assert_allclose(model(tokens)[0], stored["logits"], atol=1e-4)
    named = nnx.merge(nnx.graphdef(model), gradients).to_hf()
    assert named.keys() == {name for name in stored if name.endswith("weight")}
    for name, gradient in named.items():
        np.testing.assert_allclose(gradient, stored[name], atol=1e-3, rtol=1e-3)


def test_a_loop_of_ones_own_trains_and_publishes(tmp_path):
    model = load(with_tokenizer(tmp_path / "model"))
    frozen, stream = copy.deepcopy(model), tmp_path / "stream"
    assert frozen.tokenizer("hi").input_ids == [1, 6]

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: -model.logprobs(TOKENS).mean())(model)
        optimizer.update(model, gradients)
        return loss

    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        optimizer = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
        assert step(model, optimizer) > step(model, optimizer)
    assert_same(frozen.to_hf(), {name: x.astype("float32") for name, x in hf.read(MODEL).items()})
    with model.files() as files:
        publisher = jdelta.Publisher(stream, convert=Model.to_hf, files=files)
    with publisher:
        assert publisher.publish(model).result().digest == jdelta.digest(model.to_hf())

    sampler = Sampler.from_pretrained(MODEL, dtype="float32")
    sampler.set_params(model)
    [sample] = sampler.generate([[5, 6]], max_new_tokens=4, temperature=0.7, eos_token_ids=[])
    logprobs = model.logprobs([[5, 6, *sample.token_ids]], temperature=0.7)
    np.testing.assert_allclose(logprobs[0, 1:], sample.logprobs, atol=1e-3)


def test_a_bf16_model_is_near_the_float32_one():
    narrow = load(MODEL, dtype="bfloat16")
    assert {x.dtype for x in jax.tree.leaves(narrow)} == {jnp.dtype("bfloat16")}
    np.testing.assert_allclose(narrow.logprobs(TOKENS), load(MODEL).logprobs(TOKENS), atol=0.15)


def test_bf16_products_leave_the_weights_and_their_gradients_in_float32():
    def gradients(model):
        return nnx.jit(nnx.grad(lambda model: model.logprobs(TOKENS).sum()))(model)

    narrow, wide = (gradients(load(MODEL, compute_dtype=x)) for x in ("bfloat16", None))
    for ours, exact in zip(jax.tree.leaves(narrow), jax.tree.leaves(wide), strict=True):
        assert ours.dtype == jnp.float32
        assert 0 < np.linalg.norm(ours - exact) < 0.1 * np.linalg.norm(exact)


def test_two_loads_of_a_model_are_one_kind_of_pytree():
    assert jax.tree.structure(load(MODEL)) == jax.tree.structure(load(MODEL))


def test_a_long_row_needs_no_array_of_all_its_scores_or_logits():
    model = load(MODEL)
    model.head = nnx.Param(jnp.zeros((1 << 16, 32)))  # 4,096 rows of logits are then four chunks.
    gradient = jax.jit(jax.grad(lambda model, tokens: model.logprobs(tokens).sum()))
    text = gradient.lower(model, np.zeros((1, 4096), np.int32)).as_text()
    assert "1024x65536" in text
    assert "4096x65536" not in text
    assert "4096x4096" not in text


def test_an_adapter_is_added_into_its_base(tmp_path, rng):
    module = "model.layers.{}.mlp.up_proj"
    a, b = np.float32(rng.normal(size=(2, 2, 32))), np.float32(rng.normal(size=(2, 48, 2)))
    tensors = {
        f"base_model.model.{module.format(i)}.lora_{side}.weight": x[i]
        for side, x in (("A", a), ("B", b))
        for i in range(2)
    }
    safetensors.numpy.save_file(tensors, tmp_path / hf.ADAPTER_WEIGHTS)
    settings = {"base_model_name_or_path": str(MODEL), "r": 2, "target_modules": ["up_proj"]}
    (tmp_path / hf.ADAPTER_CONFIG).write_text(json.dumps(settings | {"lora_alpha": 6}))
    merged, name = load(tmp_path).to_hf(), f"{module.format(1)}.weight"
    expected = np.float32(hf.read(MODEL)[name]) + 3 * b[1] @ a[1]
    np.testing.assert_allclose(merged[name], expected, atol=1e-5)
    with pytest.raises(jdelta.UsageError, match="bfloat16 would round away"):
        load(tmp_path, dtype="bfloat16")


def test_a_runs_checkpoint_loads_as_the_sampler_loads_it():
    path = pathlib.Path(__file__).parents[1] / "rl" / "golden" / "v4" / "1"
    [sample] = Sampler.from_pretrained(path, dtype="float32").generate(
        [[5, 6]], max_new_tokens=4, eos_token_ids=[]
    )
    logprobs = load(path).logprobs([[5, 6, *sample.token_ids]])
    np.testing.assert_allclose(logprobs[0, 1:], sample.logprobs, atol=1e-3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: load(MODEL, dtype="int8"), "floating-point"),
        (lambda: load(MODEL, mesh=2), "two sizes"),
        (lambda: load(MODEL, mesh=(64, 1)), "does not fit"),
        (lambda: load(MODEL)([5, 6]), r"int\[batch, length\], not int64\[2\]"),
        (lambda: load(MODEL)([[5.0]]), "not float64"),
        (lambda: load(MODEL)([[5, 6], [7]]), "pad them on the right"),
        (lambda: load(MODEL)(jnp.array([[5, -100]])), "0 to 95, and are -100 to 5"),
        (lambda: load(MODEL)(np.ones((1, 4097), int)), "context of 4096"),
        (lambda: load(MODEL).logprobs(TOKENS, temperature=0), "above zero"),
        (lambda: load(MODEL).logprobs(TOKENS, np.ones_like(TOKENS)), "no attention mask"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(jdelta.UsageError, match=message):
        attempt()


def test_the_package_is_lazy():
    code = "import jdelta, sys; jdelta.models; print({'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
