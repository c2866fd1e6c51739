"""Checkpoints that are read straight from MinIO and from the fake of GCS."""

import json
import shutil
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import jdelta
from jdelta.cli import app
from jdelta.interop import checkout, groups, locations, publish, sources, tensor_files
from jdelta.orbax import DeltaSave, DeltaWriter
from jdelta.store.kv import Store
from tests.arrays import assert_same, versions
from tests.interop import test_trl
from tests.interop.test_folders import load, put
from tests.models.tiny import REFERENCE
from tests.sync.streams import at


@pytest.fixture(params=["s3_url", "gs_url"])
def url(request):
    return request.getfixturevalue(request.param)


def upload(folder, url):
    store = Store(url)
    for path in folder.rglob("*"):
        if path.is_file():
            store.write(path.relative_to(folder).as_posix(), path.read_bytes())


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_files_are_measured_and_published_with_the_files_of_a_folder(url, tmp_path, rng):
    trees = versions(rng, 2)
    store = Store(url)
    for name, tree in zip(("old", "new"), trees, strict=True):
        store.write(name, safetensors.numpy.save(tree))
    store.write("model/tokenizer.json", b"{}")
    found = json.loads(run("measure", f"{url}/old", f"{url}/new", "--json"))
    expected = jdelta.measure(*trees)
    assert (found["tensors"], found["bytes"]) == (expected.tensors, expected.bytes)

    run("publish", f"{url}/new", tmp_path / "stream", "--files", f"{url}/model/")
    checkout.to_folder(tmp_path / "stream", tmp_path / "out")
    assert_same(load(tmp_path / "out"), trees[1])
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"


def test_a_sharded_model(url, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tensor_files, "REQUEST_BYTES", 5000)
    model = shutil.copytree(REFERENCE / "llama3", tmp_path / "model")
    (model / "original").mkdir()
    (model / "original/consolidated.pth").write_text("pickle")
    upload(model, url)
    Store(f"{url}2").write("adapter_config.json", b"{}")  # Its name only begins alike.
    put(url, tmp_path / "stream")
    assert caplog.messages == [f"in {url}, jdelta leaves out 'original/'"]
    checkout.to_folder(tmp_path / "stream", tmp_path / "out")
    assert_same(load(tmp_path / "out"), load(model))
    assert (tmp_path / "out/config.json").read_bytes() == (model / "config.json").read_bytes()


@pytest.fixture(scope="module")
def orbax_run(tmp_path_factory):
    """Steps 0 to 2 of a manager, each with a plain item and one of deltas; and their trees."""
    root = tmp_path_factory.mktemp("run")
    trees = versions(np.random.default_rng(0), 3)
    with DeltaWriter(root / "stream") as writer, ocp.CheckpointManager(root) as manager:
        for step, tree in enumerate(trees):
            plain = ocp.args.PyTreeSave({"params": jax.device_put(tree), "step": step})
            manager.save(step, args=ocp.args.Composite(plain=plain, policy=DeltaSave(writer, tree)))
    return root, trees


def test_orbax_checkpoints(url, orbax_run, tmp_path):
    root, trees = orbax_run
    upload(root, url)
    put(f"{url}/0/plain", tmp_path / "stream", select="params")
    put(f"{url}/1/policy", tmp_path / "stream")
    checkout.to_folder(f"{url}/2/policy", tmp_path / "out")
    found = [at(tmp_path / "stream", version).params for version in (0, 1)]
    assert_same([*found, load(tmp_path / "out")], trees)
    with pytest.raises(
        jdelta.UsageError, match=rf"{url}/2 has several items \('plain', 'policy'\)"
    ):
        put(url, tmp_path / "stream")


def test_a_step_that_is_still_being_saved_is_passed_over(gcs, gs_url, orbax_run, tmp_path, caplog):
    root, trees = orbax_run
    upload(root, gs_url)
    for name in list(gcs.objects):
        if "/policy/" in name or name.endswith(("/2/commit_success.txt", "2/plain/manifest.ocdbt")):
            del gcs.objects[name]
    (report,) = put(gs_url, tmp_path / "stream", select="params")
    assert report.digest == jdelta.digest(trees[1])
    assert "step 1 is read" in caplog.text
    with pytest.raises(jdelta.UsageError, match="has Orbax finished saving it"):
        put(f"{gs_url}/2", tmp_path / "stream")


def test_trl_patches(url, tmp_path, rng):
    trees = versions(rng, 3)
    test_trl.save(tmp_path / "trl", 1, trees[0])
    for step in (2, 3):
        test_trl.save(
            tmp_path / "trl", step, test_trl.patch(*trees[step - 2 : step]), sparse="True"
        )
    upload(tmp_path / "trl", url)
    reports = publish.from_path(url, tmp_path / "stream")
    assert [report.digest for report in reports] == list(map(jdelta.digest, trees))


def test_what_is_missing_or_of_the_wrong_length(url, rng):
    (tree,) = versions(rng, 1)
    data = safetensors.numpy.save(tree)
    store = Store(url)
    store.write("short", data[:-1])
    store.write("long", data + b"\0")
    store.write("sharded/model.safetensors.index.json", b'{"weight_map": {"a": "gone"}}')
    for name, message in {
        "absent": f"no file or folder {url}/absent",
        "short": f"{url}/short as safetensors: it is cut short",
        "long": "goes on past",
        "sharded": f"{url}/sharded/gone as safetensors: No such file",
    }.items():
        with pytest.raises(jdelta.UsageError, match=message):
            jdelta.measure(f"{url}/{name}", tree)


def test_a_file_that_is_replaced_while_it_is_read(gcs, rng):
    old, new = map(safetensors.numpy.save, versions(rng, 2))
    gcs.put("latest", old)
    source = sources.read(locations.parse("gs://streams/latest"))
    gcs.put("latest", new)
    with pytest.raises(jdelta.UsageError, match="gs://streams/latest was replaced"):
        source.load_group(source.tensors)


def test_a_whole_bucket_with_a_folder_marker(gcs, tmp_path, rng):
    (tree,) = versions(rng, 1)
    gcs.put("model.safetensors", safetensors.numpy.save(tree))
    gcs.put("logs/", b"")
    assert put("gs://streams", tmp_path / "stream")[0].digest == jdelta.digest(tree)


def test_urls_that_cannot_be_used_say_what_to_do(gs_url, tmp_path):
    with pytest.raises(jdelta.UsageError, match=f"check out to one, and copy it to {gs_url}"):
        run("checkout", tmp_path / "stream", gs_url)
    with pytest.raises(jdelta.UsageError, match=r"from ftp://; use a path, s3:// or gs://"):
        put("ftp://127.0.0.1/model", tmp_path / "stream")


def meet_in_fours(gcs):
    """Lets the next four requests through only once all of them have arrived."""
    four = threading.Barrier(4, timeout=30)

    def meet(method, name):
        four.wait()
        gcs.before = lambda method, name: None

    gcs.before = meet


def test_neighbours_share_a_request_and_only_one_group_is_read(gcs, rng, monkeypatch):
    monkeypatch.setattr(groups, "GROUP_BYTES", 100 * 400)
    monkeypatch.setattr(tensor_files, "REQUEST_BYTES", 25 * 400)
    tree = {f"t{i:03}": rng.random(100, np.float32) for i in range(300)}
    gcs.put("file", safetensors.numpy.save(tree))
    source = sources.read(locations.parse("gs://streams/file"))
    group = list(groups.of(source.tensors))[1]
    gcs.requests.clear()
    meet_in_fours(gcs)
    found = source.load_group(group)
    assert [request.size for request in gcs.requests] == [25 * 400] * 4
    assert_same(list(found.values()), [tree[f"t{i}"] for i in range(100, 200)])


def test_only_the_orbax_arrays_that_are_asked_for_are_read_side_by_side(gcs, gs_url, tmp_path, rng):
    tree = {f"t{i:02}": rng.integers(256, size=5000, dtype=np.uint8) for i in range(12)}
    ocp.PyTreeCheckpointer().save(tmp_path / "item", tree)
    upload(tmp_path / "item", gs_url)
    source = sources.read(locations.parse(gs_url))
    gcs.requests.clear()
    meet_in_fours(gcs)
    names = ["t01", "t04", "t07", "t10"]
    assert_same(source.load(names), [tree[name] for name in names])
    assert [request.size // 1000 for request in gcs.requests] == [5] * 4
