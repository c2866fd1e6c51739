"""Publishing in block-scaled fp8, through a Publisher and through the command."""

import json
import logging
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import jdelta
from jdelta import cli
from jdelta.interop import groups, hf
from jdelta.layout import trees
from jdelta.layout.exporter import Exporter
from tests import fp8
from tests.arrays import abstract, assert_same, mesh, put, random
from tests.sync.streams import at, publish

UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
EXPERTS = "model.layers.1.mlp.experts.gate_up_proj"
SHAPES = {
    UP: (200, 130),
    DOWN: (128, 256),
    EXPERTS: (2, 256, 40),
    "model.embed_tokens.weight": (50, 130),
    "model.norm.weight": (130,),
}
LINEAR = (UP, DOWN, EXPERTS)


def weights(rng, shape):
    """Float32s whose rows and columns differ in size, so that blocks differ in scale."""
    x = rng.normal(0, 0.02, shape)
    for axis in range(len(shape)):
        x *= np.exp(rng.normal(size=[n if i == axis else 1 for i, n in enumerate(shape)]))
    return x.astype(np.float32)


def model(rng, shapes=SHAPES):
    return {name: weights(rng, shape) for name, shape in shapes.items()}


def stepped(rng, tree):
    """Nudges every weight, and makes one so large that its block's scale moves."""
    moved = {name: x + rng.normal(0, 1e-5, x.shape).astype(x.dtype) for name, x in tree.items()}
    for x in moved.values():
        x.flat[-1] = 4 * np.abs(x).max()
    return moved


def run(*arguments):
    result = CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def save(folder, tree=None, config=None):
    folder.mkdir()
    if tree:
        safetensors.numpy.save_file(tree, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def check_out(tmp_path):
    """Checks a stream out, and gives the folder and its config."""

    def check_out(url):
        folder = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        run("checkout", url, folder)
        return folder, json.loads((folder / "config.json").read_text())

    return check_out


def test_every_backend_sends_the_oracles_checkpoint(tmp_path, rng, backend):
    first = model(rng)
    steps = [first, stepped(rng, first)]
    with jdelta.Publisher(tmp_path, quantize="fp8", backend=backend) as publisher:
        for tree in steps:
            params = jax.tree.map(jnp.array, tree)
            future = publisher.publish(params)
            jax.tree.map(lambda x: x.delete(), params)
            report = future.result()
            assert_same(at(tmp_path, report.version).params, fp8.checkpoint(tree, LINEAR))
    assert {UP, f"{UP}_scale_inv"} <= set(report.changed_tensors)
    assert report.bytes < report.full_bytes / 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_numbers_of_all_sizes_are_rounded_as_the_oracle_does(tmp_path, place, dtype):
    """Maxima across the whole range, each with smaller numbers of both signs in its block."""
    values = fp8.every_maximum(jnp.dtype(dtype))
    rows = np.stack([np.roll(values, shift) for shift in range(0, 2500, 125)], axis=1)
    rows = np.minimum(rows, values[:, None]).astype(np.float32)
    rows[:, 1::2] *= -1
    rows[:, ::3] *= 1 - 2.0**-13  # Master weights, which round back to these.
    tree = {"mlp.experts.down_proj": rows[::7, None]}  # An expert, and so a block, for each row.
    publish(tmp_path, [jax.tree.map(place, tree)], quantize="fp8", dtype=dtype)
    assert_same(at(tmp_path, 0).params, fp8.checkpoint(tree, tree, jnp.dtype(dtype)))


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["numpy", "jax"])
def test_a_block_with_a_nan_or_an_infinity_is_all_nan(tmp_path, rng, place):
    x = weights(rng, (256, 384))
    x[0, 0], x[5, 200], x[130, 3] = -np.nan, np.inf, -3.4e38  # The last is infinite in bf16.
    x[128:, 128:256] = 0
    publish(tmp_path, [{UP: place(x)}], quantize="fp8")
    got = at(tmp_path, 0).params
    assert_same(got, fp8.checkpoint({UP: x}, [UP]))
    assert np.isnan(got[f"{UP}_scale_inv"]).tolist() == [[True, True, False], [True, False, False]]
    assert np.isnan(np.asarray(got[UP], np.float32)).sum() == 3 * 128 * 128


@pytest.mark.parametrize(
    ("backend", "explicit"), [("host", False), pytest.param("xla", True, marks=pytest.mark.slow)]
)
def test_any_sharding_gives_the_same_bits(tmp_path, rng, backend, explicit):
    on = mesh((2, 2), explicit)
    layouts = {
        "aligned.weight": ((256, 256), ("x", "y")),
        "odd.weight": ((262, 130), ("x", "y")),
        "rows.weight": ((384, 200), (("y", "x"),)),
        "replicated.weight": ((130, 20), ()),
        "mlp.experts.down_proj": ((2, 130, 320), ("x", None, "y")),
    }
    tree = model(rng, {name: shape for name, (shape, _) in layouts.items()})
    params = {name: put(tree[name], on, *spec) for name, (_, spec) in layouts.items()}
    with jax.set_mesh(on), jax.transfer_guard("disallow"):
        publish(tmp_path, [params], quantize="fp8", backend=backend)
    assert_same(at(tmp_path, 0).params, fp8.checkpoint(tree, tree))


def unstack(params):
    """From [layers, experts, inputs, outputs] to each expert's own matrix."""
    return {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": x[layer, expert].T
        for name, x in params.items()
        for layer, expert in np.ndindex(x.shape[:2])
    }


@pytest.mark.parametrize(
    ("backend", "spec"),
    [
        ("xla", None),
        ("host", None),
        ("host", (None, None, "x", "y")),
        ("host", (None, "x", "y")),
        pytest.param("xla", ("y", "x"), marks=pytest.mark.slow),
    ],
)
def test_convert_may_unstack_and_transpose(tmp_path, rng, backend, spec):
    tree = model(rng, {"up": (2, 2, 140, 256)})
    params = {name: put(x, mesh(), *spec) if spec else jnp.array(x) for name, x in tree.items()}
    publish(tmp_path, [params], quantize="fp8", convert=unstack, backend=backend)
    assert_same(at(tmp_path, 0).params, fp8.checkpoint(unstack(tree), unstack(tree)))


def programs(params, convert):
    """The compiled programs that a publish launches. A scan's own runs on one device."""
    exporter = Exporter(trees.flatten(params), convert, None, "xla", "fp8")
    return [program for batch in exporter.batches for program in batch.programs]


def stacked(params):
    return {EXPERTS: params["up"][1].mT}


@pytest.mark.parametrize("convert", [unstack, stacked])
@pytest.mark.parametrize(("inputs", "exchanged"), [(512, 0), (258, 3 * 2)])
def test_sharded_experts_exchange_no_weights(convert, inputs, exchanged):
    """Only shards that cut through blocks exchange anything, which is one maximum for each."""
    up = abstract((2, 2, inputs, 256), mesh(), None, "x", "y", dtype="float32")
    elements = []
    for program in programs({"up": up}, convert):
        text = program.as_text()
        assert not re.search("all-gather|all-to-all|collective-permute|reduce-scatter", text)
        for results in re.findall(r" = (.*) all-reduce\(", text):
            shapes = re.findall(r"\[([\d,]+)\]", results)
            elements += [math.prod(map(int, shape.split(","))) for shape in shapes]
    assert set(elements) == {exchanged} - {0}


def test_experts_share_programs_and_launches():
    up = abstract((4, 128, 128, 128), mesh((2,)), None, "x", dtype="float32")
    launched = programs({"up": up}, unstack)
    assert (len(launched), len(set(launched))) == (4 * 128 // 32, 2)  # One for each device.


@pytest.mark.parametrize("backend", ["host", "xla"])
def test_sharded_experts_are_taken_apart_exactly_with_no_quantize(tmp_path, rng, backend):
    def convert(params, xp=jnp):
        gate, up = xp.split(params["w"].transpose(1, 0, 2), 2, axis=2)
        return {"gate": gate[3].T, "up": up[0, 1], "pair": up[2:], "across": gate[1:3]}

    tree = {"w": random(rng, (2, 4, 16))}
    on = mesh()
    with jax.set_mesh(on):
        publish(tmp_path, [{"w": put(tree["w"], on, "y", "x")}], convert=convert, backend=backend)
    assert_same(at(tmp_path, 0).params, convert(tree, np))


def test_convert_may_give_a_sharding_that_the_mesh_cannot_name(tmp_path, rng):
    def convert(params):
        return {"mlp.experts.down_proj": params["flat"].reshape(2, 192, 130), UP: params["up"] * 2}

    tree = model(rng, {"flat": (384, 130), "up": (384, 130)})
    params = {name: put(x, mesh((4,)), "x") for name, x in tree.items()}
    publish(tmp_path, [params], quantize="fp8", convert=convert)
    assert_same(at(tmp_path, 0).params, fp8.checkpoint(convert(tree), convert(tree)))


def test_the_command_and_a_publisher_continue_each_other(tmp_path, rng, monkeypatch, check_out):
    monkeypatch.setattr(groups, "GROUP_BYTES", 4000)  # Codes and their scales are read apart.
    first = model(rng)
    second = stepped(rng, first)
    config = {"model_type": "qwen3_moe", "dtype": "float32"}
    url = tmp_path / "stream"
    run("publish", save(tmp_path / "0", first, config), url, "--quantize", "fp8")
    same, moved = publish(
        url, [jax.tree.map(jnp.array, x) for x in (first, second)], quantize="fp8"
    )
    assert same.changed == 0 < moved.changed
    run("publish", save(tmp_path / "1", second), url, "--quantize", "fp8")
    assert at(url, 2).sync(3).changed_tensors == ()
    folder, written = check_out(url)
    assert_same(dict(hf.read(folder)), fp8.checkpoint(second, LINEAR))
    assert written == {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "scale_fmt": "ue8m0",
            "modules_to_not_convert": ["lm_head", "model.embed_tokens", "model.norm"],
        },
    }


def test_quantised_weights_pass_through(tmp_path, rng, check_out):
    tensors = fp8.checkpoint(model(rng), LINEAR)
    tensors[f"{UP}_scale_inv"] *= np.float32(1.1)
    config = {"quantization_config": {"quant_method": "fp8"}}
    url = tmp_path / "stream"
    publish(url, [tensors], quantize="fp8", files=save(tmp_path / "files", config=config))
    folder, _ = check_out(url)
    run("publish", folder, url, "--quantize", "fp8")
    assert_same(at(url, 1).params, tensors)
    assert check_out(url)[1] == config


def test_which_layers_are_quantised(tmp_path, rng, check_out):
    layer = "model.layers.0."
    linear = """self_attn.q_proj self_attn.kv_a_proj_with_mqa self_attn.kv_b_proj mlp.gate_proj
        linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.out_proj mlp.experts.3.gate_proj
        mlp.shared_experts.down_proj block_sparse_moe.experts.0.w1 shared_mlp.input_linear"""
    inner = """mlp.gate mlp.shared_expert_gate block_sparse_moe.router.layer eh_proj
        linear_attn.in_proj_a linear_attn.in_proj_b linear_attn.in_proj_ba linear_attn.conv1d
        shared_head.head self_attn.indexer.weights_proj self_attn.q_norm"""
    outer = """model.embed_tokens lm_head mtp.fc model.visual.blocks.0.attn.qkv
        audio_tower.layers.0.fc1 multi_modal_projector.linear_1"""
    linear = [layer + name for name in linear.split()]
    left = [layer + name for name in inner.split()] + outer.split()
    tree = {f"{module}.weight": weights(rng, (4, 4)) for module in linear + left}
    tree[f"{layer}self_attn.q_proj.bias"] = weights(rng, (4,))
    kept = {
        f"{layer}mlp.gate.e_score_correction_bias": weights(rng, (4,)),
        f"{layer}linear_attn.A_log": weights(rng, (4,)),
        f"{layer}mlp.token_counts": np.arange(4, dtype=np.int32).reshape(2, 2),
    }
    granite = weights(rng, (2, 256, 8))
    moe = "model.layers.1.block_sparse_moe."
    publish(tmp_path / "s", [tree | kept | {f"{moe}input_linear.weight": granite}], quantize="fp8")
    expected = fp8.checkpoint(tree, [f"{module}.weight" for module in linear]) | kept
    names = f"{moe}input_linear.weight", f"{moe}experts.gate_up_proj_scale_inv"
    expected |= zip(names, fp8.quantized(granite), strict=True)
    folder, config = check_out(tmp_path / "s")
    assert_same(dict(hf.read(folder)), expected)
    assert list(config) == ["quantization_config"]
    assert config["quantization_config"]["modules_to_not_convert"] == sorted(left)


def test_the_config_of_another_quantisation_is_replaced(tmp_path, rng, check_out, caplog):
    awq = {"quantization_config": {"quant_method": "awq"}}
    text = json.dumps({"name": "é", "text_config": awq} | awq, indent=1, ensure_ascii=False)
    files = save(tmp_path / "files")
    (files / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (files / "quant_config.json").write_text("{}")
    with caplog.at_level(logging.WARNING):
        publish(tmp_path / "stream", [model(rng)], quantize="fp8", files=files)
    assert "replace 'quant_config.json', 'the quantization_config" in caplog.text
    folder, config = check_out(tmp_path / "stream")
    assert config.pop("quantization_config")["quant_method"] == "fp8"
    assert config == {"name": "é", "text_config": {}}
    assert not (folder / "quant_config.json").exists()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [("fp8", None, "is quantised; pass quantize='fp8'"), (None, "fp8", "is not quantised")],
)
def test_a_stream_is_fp8_or_not_for_life(tmp_path, rng, first, second, message):
    tree = model(rng)
    publish(tmp_path, [tree], quantize=first, dtype="bfloat16")
    with pytest.raises(jdelta.MismatchError, match=message):
        publish(tmp_path, [tree], quantize=second, dtype="bfloat16")


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (SHAPES, {"quantize": "int4"}, "'fp8' or None, not 'int4'"),
        (SHAPES, {"dtype": "float32"}, "bfloat16 or float16, not float32"),
        ({"Dense_0.kernel": (8, 8)}, {}, "nothing to quantise among 'Dense_0.kernel'.*convert"),
        ({"q_proj.lora_A.weight": (2, 8)}, {}, "'q_proj.lora_A.weight' is an adapter's"),
        (SHAPES | {f"{UP}_scale_inv": (2, 2)}, {}, "scale of a weight that is not quantised"),
        (SHAPES | {f"{EXPERTS}_bias": (2, 256)}, {}, "experts with biases"),
        (SHAPES | {EXPERTS: (2, 128, 40)}, {}, "multiple of 128 wide"),
        (SHAPES | {UP: (2, 8, 8)}, {}, "give each layer's and each expert's matrix"),
        (SHAPES | {"feed_forward.experts.down_proj": (2, 8, 8)}, {}, "each expert's matrix"),
        (SHAPES | {"model.layers.1.self_attn.kv_b_proj.weight": (8, 8)}, {}, "each expert's"),
    ],
)
def test_what_vllm_could_not_serve_is_refused(tmp_path, rng, shapes, options, message):
    with pytest.raises(jdelta.UsageError, match=message):
        publish(tmp_path, [model(rng, shapes)], **{"quantize": "fp8"} | options)


def test_a_model_that_vllm_cannot_fuse_gets_a_warning(tmp_path, caplog):
    tree = {"model.layers.7.self_attn.k_proj.weight": np.ones((192, 128), np.float32)}
    with jdelta.Publisher(tmp_path, quantize="fp8") as publisher:
        publisher.publish(tree)
    assert "its 192 outputs would have to be a multiple of 128" in caplog.text


def test_a_model_that_vllm_would_load_wrongly_is_refused_with_its_config(tmp_path):
    tree = {"model.layers.7.self_attn.k_proj.weight": np.ones((192, 128), np.float32)}
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    publisher = jdelta.Publisher(tmp_path / "stream", quantize="fp8", files=tmp_path)
    with publisher, pytest.raises(jdelta.UsageError, match=r"wrong scales.* its 192 outputs"):
        publisher.publish(tree)
    assert jdelta.Subscriber(tmp_path / "stream").latest is None
