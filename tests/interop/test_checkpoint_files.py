"""jdelta reads and writes safetensors and Orbax files itself. Their libraries are the oracles."""

import json
import struct

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors

import jdelta
from jdelta.interop import checkout, groups, orbax_arrays, sources
from tests.arrays import assert_same, random
from tests.interop.test_folders import put
from tests.sync import streams

DTYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "int4", "bool"]


def entry(start, stop, dtype="U8", shape=(4,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 4), "b": entry(2, 6)}, r"'b' is at \(2, 6\), and not \(4, 8\)"),
        ({"a": entry(4, 8)}, r"'a' is at \(4, 8\), and not \(0, 4\)"),
        ({"a": entry(0, 8, "F32")}, r"'a' is at \(0, 8\), and not \(0, 16\)"),
        ({"a": entry(0, 8, shape=(-2, -4))}, "shape"),
        ({"a": entry(0, 8, "F128")}, "'a' is F128, which is not supported"),
        ({"a": entry(0, 9, shape=(9,))}, "cut short"),
        ({"a": entry(0, 4)}, "goes on past"),
        ({"a": entry(0, 8, "U16"), "__metadata__": {"step": 1}}, "Expected `str`"),
        ([], "Expected `object`"),
    ],
)
def test_a_header_that_the_library_refuses_is_refused(tmp_path, header, message):
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(text)) + text + bytes(8))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(tmp_path / "file", "numpy")
    with pytest.raises(jdelta.UsageError, match=f"file as safetensors: .*{message}"):
        sources.read(tmp_path / "file")


def test_a_pointer_of_git_lfs(tmp_path):
    (tmp_path / "file").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(jdelta.UsageError, match="run git lfs pull"):
        sources.read(tmp_path / "file")


@pytest.mark.parametrize("use_ocdbt", [False, True])
@pytest.mark.parametrize("use_zarr3", [False, True])
def test_each_of_orbaxs_layouts_is_read(tmp_path, rng, caplog, use_ocdbt, use_zarr3):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "x"), jax.P("x"))
    tree = {
        "host": {dtype: random(rng, (3, 5), dtype) for dtype in DTYPES},
        "list": [jax.device_put(rng.random((8, 100), np.float32), rows), None, np.zeros(3)],
        "key": jax.random.key(1),
        "a/b": 3,
    }
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt, use_zarr3=use_zarr3)
    ocp.Checkpointer(handler).save(tmp_path / "item", tree | {"note": "text"})
    (report,) = put(tmp_path / "item", tmp_path / "stream")
    assert report.digest == jdelta.digest(tree)
    assert "only arrays are read, and not 'note'" in caplog.text


def test_a_damaged_orbax_checkpoint_is_never_read_as_zeros(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    ocp.Checkpointer(handler).save(tmp_path / "item", {"w": np.ones(3)})
    (tmp_path / "item/w/0").unlink()
    with pytest.raises(jdelta.UsageError, match="cannot read 'w' from an Orbax checkpoint"):
        put(tmp_path / "item", tmp_path / "stream")
    (tmp_path / "item/_METADATA").write_text("{}")
    with pytest.raises(jdelta.UsageError, match="_METADATA as part of an Orbax checkpoint"):
        put(tmp_path / "item", tmp_path / "stream")


def test_orbax_restores_a_checkout_of_many_groups_and_chunks(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_BYTES", 500)
    monkeypatch.setattr(orbax_arrays, "CHUNK_BYTES", 100)
    tree = {
        "host": {dtype: random(rng, (11, 13), dtype) for dtype in DTYPES},
        "list": [np.zeros(3, np.float32), -np.zeros(3, np.float32), np.array(3, np.int32)],
        "keys": jax.random.split(jax.random.key(1)),
    }
    streams.publish(tmp_path / "stream", [tree])
    checkout.to_folder(tmp_path / "stream", out := tmp_path / "out", "orbax")
    assert_same(ocp.StandardCheckpointer().restore(out), tree)
    assert_same(ocp.v1.load(out), tree)
    assert put(out, tmp_path / "again")[0].digest == jdelta.digest(tree)


@pytest.mark.parametrize(("shape", "dtype", "kind"), [(0, "uint8", "empty"), (2, "uint4", "uint4")])
def test_what_orbax_cannot_hold_is_named(tmp_path, shape, dtype, kind):
    streams.publish(tmp_path / "stream", [{"w": np.ones(shape, dtype)}])
    with pytest.raises(jdelta.UsageError, match=f"Orbax cannot hold the {kind} tensor 'w'"):
        checkout.to_folder(tmp_path / "stream", tmp_path / "out", "orbax")


@pytest.mark.parametrize("tree", [np.ones(3), {"a/": np.ones(3)}])
def test_a_lone_array_and_a_final_slash_are_where_orbax_has_them(tmp_path, tree):
    ocp.PyTreeCheckpointer().save(tmp_path / "item", tree)
    assert put(tmp_path / "item", tmp_path / "read")[0].digest == jdelta.digest(tree)
    streams.publish(tmp_path / "stream", [tree])
    checkout.to_folder(tmp_path / "stream", tmp_path / "out", "orbax")
    assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "out"), tree)


def test_two_arrays_for_one_place_are_refused(tmp_path):
    streams.publish(tmp_path / "stream", [{"a": np.ones(2), "a/": np.ones(3)}])
    with pytest.raises(jdelta.UsageError, match="Orbax cannot hold both 'a' and 'a/'"):
        checkout.to_folder(tmp_path / "stream", tmp_path / "out", "orbax")


def test_a_header_that_is_nested_too_deeply_is_refused(tmp_path):
    text = b'{"a":' + b"[" * 100_000
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(text)) + text)
    with pytest.raises(jdelta.UsageError, match="file as safetensors"):
        sources.read(tmp_path / "file")
