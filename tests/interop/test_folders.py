"""Publishing from files, and checking out to them."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import jdelta
from jdelta.interop import checkout, follow, groups, hf, publish
from tests.arrays import assert_same, random, trained, versions
from tests.models.tiny import REFERENCE
from tests.sync import streams
from tests.sync.streams import at, parts_read


@pytest.fixture(autouse=True)
def small_groups(monkeypatch, small_chunks):
    monkeypatch.setattr(groups, "GROUP_BYTES", 4000)


def put(source, url, **options):
    return list(publish.from_path(source, url, **options))


def load(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: x for path in files for name, x in safetensors.numpy.load_file(path).items()}


def test_a_sharded_model_comes_back_with_its_files_through_a_relay(tmp_path, relays, monkeypatch):
    model = shutil.copytree(REFERENCE / "llama3", tmp_path / "model")
    (model / "tokenizer.json").write_text("{}")
    (model / "evil.py").write_text("")
    put(model, tmp_path / "stream", dtype="float16")
    expected = {name: x.astype("float16") for name, x in load(model).items()}
    streams.publish(tmp_path / "stream", [expected])  # A later version has the same files.
    monkeypatch.setattr(hf, "SHARD_BYTES", 30_000)
    checkout.to_folder(relays(tmp_path / "stream").url, out := tmp_path / "out")
    assert_same(load(out), expected)
    assert (
        hf.read_json(out / "model.safetensors.index.json")["weight_map"].keys() == expected.keys()
    )
    assert hf.read_json(out / "config.json") == hf.read_json(model / "config.json") | {
        "dtype": "float16"
    }
    assert {path.name for path in out.glob("[!m]*")} == {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
    }
    with pytest.raises(jdelta.UsageError, match="already exists"):
        checkout.to_folder(tmp_path / "stream", out)


@pytest.mark.parametrize("codec", ["fast", "compact"])
def test_files_make_the_stream_that_a_publisher_would(tmp_path, rng, codec):
    extra = {"n": np.arange(5), "on": np.array(True), "none": np.zeros((0, 3), np.float32)}
    trees = [tree | extra for tree in trained(rng, 4, rate=3e-4)]
    expected = streams.publish(tmp_path / "theirs", trees, codec=codec)
    for tree, theirs in zip(trees, expected, strict=True):
        safetensors.numpy.save_file(tree, tmp_path / "step.safetensors")
        (ours,) = put(
            tmp_path / "step.safetensors", tmp_path / "ours", codec=codec, snapshot_every=2
        )
        assert (ours.version, ours.digest, ours.changed) == (
            theirs.version,
            theirs.digest,
            theirs.changed,
        )
    with streams.intercepted() as seen:
        assert jdelta.digest(at(tmp_path / "ours", None).params) == expected[3].digest
    assert parts_read(seen) == {"s2", "v3"}
    checkout.to_folder(tmp_path / "ours", tmp_path / "out", version=1)
    assert_same(load(tmp_path / "out"), trees[1])


def test_fp8_and_keys(tmp_path, rng):
    tree = {"w": random(rng, (9, 7), "float8_e4m3fn"), "key": jax.random.key(1)}
    streams.publish(tmp_path / "a", [tree])
    checkout.to_folder(tmp_path / "a", tmp_path / "out")
    put(tmp_path / "out", tmp_path / "b")
    assert_same(at(tmp_path / "b", 0).params, tree | {"key": jax.random.key_data(tree["key"])})


def test_orbax_in_and_out(tmp_path, rng):
    trees = [{"layer": tree} for tree in trained(rng, 2, dtype="float32")]
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step, tree in zip((9, 10), trees, strict=True):
            state = {"params": jax.device_put(tree), "step": step, "optimizer": [tree]}
            manager.save(step, args=ocp.args.StandardSave(state))
    for source in (tmp_path / "run" / "9", tmp_path / "run"):
        put(source, tmp_path / "stream", select="params", dtype="bfloat16")
    checkout.to_folder(tmp_path / "stream", out := tmp_path / "out", "orbax")
    expected = jax.tree.map(lambda x: x.astype("bfloat16"), trees[1])
    assert_same(ocp.StandardCheckpointer().restore(out), expected)
    assert_same(ocp.v1.load(out), expected)
    with pytest.raises(jdelta.UsageError, match="under 'model', only optimizer, params, step"):
        put(tmp_path / "run", tmp_path / "stream", select="model")


@pytest.mark.parametrize(
    ("items", "is_marked"),
    [
        (["actor", "critic_1", "critic_2"], True),
        (["critic_1", "critic_2"], True),
        (["actor", "critic_1"], False),  # As older releases of Orbax left a step.
        (["actor_1", "critic_2"], False),
    ],
)
def test_items_whose_names_end_in_numbers_are_not_steps(tmp_path, items, is_marked):
    saves = {name: ocp.args.StandardSave({"w": np.full(3, i)}) for i, name in enumerate(items)}
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(5, args=ocp.args.Composite(**saves))
    if not is_marked:
        (tmp_path / "run/5/_CHECKPOINT_METADATA").unlink()
    for source in ("run", "run/5"):
        with pytest.raises(jdelta.UsageError, match="has several items"):
            put(tmp_path / source, tmp_path / "stream")
    (report,) = put(tmp_path / "run/5" / items[0], tmp_path / "stream")
    assert (report.version, report.digest) == (0, jdelta.digest({"w": np.full(3, 0)}))


def test_steps_that_are_items_are_steps_and_runs_are_not(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        for path in ("seed_1/step_9", "seed_1/step_10", "seed_2/step_3"):
            checkpointer.save(tmp_path / "runs" / path, {"w": np.full(3, len(path))})
    shutil.copytree(
        tmp_path / "runs/seed_1/step_9", tmp_path / "runs/seed_1/step_11.orbax-checkpoint-tmp"
    )
    (report,) = put(tmp_path / "runs/seed_1", tmp_path / "stream")
    assert report.digest == jdelta.digest({"w": np.full(3, len("seed_1/step_10"))})
    with pytest.raises(jdelta.UsageError, match="is not an Orbax checkpoint"):
        put(tmp_path / "runs", tmp_path / "stream")


def test_a_damaged_stream_leaves_no_folder(tmp_path, rng):
    streams.publish(tmp_path / "stream", versions(rng, 2))
    streams.corrupt(streams.parts(tmp_path / "stream", 0)[-1])
    with pytest.raises(jdelta.FormatError, match="version 0"):
        checkout.to_folder(tmp_path / "stream", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["stream"]


@pytest.mark.parametrize("damaged", ["part", "manifest"])
def test_publishing_repairs_a_damaged_stream_as_a_publisher_does(tmp_path, rng, damaged):
    trees = versions(rng, 3)
    url = tmp_path / "stream"
    streams.publish(url, trees[:2])
    manifest = streams.folder(url, 1) / "manifest"
    streams.corrupt(streams.parts(url, 1)[0] if damaged == "part" else manifest)
    safetensors.numpy.save_file(trees[2], tmp_path / "next")
    (report,) = put(tmp_path / "next", url)
    with streams.intercepted() as seen:
        assert_same(at(url, None).params, trees[2])
    assert (report.version, parts_read(seen)) == (2, {"v2"})


def test_following_reads_only_deltas_and_keeps_the_version_before(tmp_path, rng):
    trees, url, link = versions(rng, 5), tmp_path / "stream", tmp_path / "live"
    streams.publish(url, trees[:1])
    following = follow.follow(url, link)
    assert next(following).version == 0
    for version in (1, 2, 3):
        before = link.resolve()
        streams.publish(url, [trees[version]])
        following = follow.follow(url, link) if version == 3 else following  # A restart.
        with streams.intercepted() as seen:
            assert next(following).version == version
        assert parts_read(seen) == {f"v{version}"}
        assert_same([load(before), load(link)], trees[version - 1 : version + 1])
        assert len(list(before.parent.iterdir())) == 2
    streams.corrupt(link / "model.safetensors")
    streams.publish(url, trees[4:])
    next(following)
    assert_same(load(link), trees[4])
    shutil.rmtree(url)
    streams.publish(url, trees[:1])
    assert next(following).version == 0
    assert_same(load(link), trees[0])


def test_following_refuses_a_folder_of_the_users(tmp_path):
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(jdelta.UsageError, match="not made by --follow"):
        next(follow.follow(tmp_path / "stream", tmp_path))


def test_the_commands(tmp_path, rng):
    command, trees = [sys.executable, "-m", "jdelta"], trained(rng, 2, dtype="float32")
    for name, tree in zip("ab", trees, strict=True):
        safetensors.numpy.save_file(tree, tmp_path / name)
    arguments = ["checkout", "stream", "live", "--follow", "--exec", "echo reload $JDELTA_VERSION"]
    with subprocess.Popen(
        [*command, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as follower:
        try:
            subprocess.run([*command, "publish", "a", "stream"], cwd=tmp_path, check=True)
            assert [follower.stdout.readline() for _ in range(2)][1] == "reload 0\n"
        finally:
            follower.kill()
    assert_same(load(tmp_path / "live"), trees[0])
    arguments = ["measure", "a", "b", "--dtype", "bfloat16", "--json", "--plot", "plot.png"]
    found = json.loads(subprocess.check_output([*command, *arguments], cwd=tmp_path))
    assert found["bytes"]["full"] == sum(x.nbytes for x in trees[0].values()) // 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["\x1b[2J.w", "\x9b2J\r.w", "a\u202e\x07.w"])
def test_a_tensors_name_stays_text(tmp_path, name):
    trees = [{name: np.full(3, value), "b.w": np.zeros(3), "b.v": np.zeros(3)} for value in (0, 1)]
    streams.publish(tmp_path, trees)
    with pytest.raises(jdelta.UsageError) as caught:
        jdelta.measure(*trees, select="c")
    for shown in (jdelta.measure(*trees), at(tmp_path, 0).plan, caught.value):
        assert ascii(name[:-2])[1:-1] in str(shown)
        assert str(shown).replace("\n", "").isprintable()


def test_measure(rng, monkeypatch):
    monkeypatch.undo()
    trees = trained(rng, 3, {"w": (200, 300), "v": (50,)})
    found = jdelta.measure(*trees, link_mbps=1)
    share = np.mean([trees[i]["w"] != trees[i + 1]["w"] for i in range(2)])
    assert found.tensors["w"] == pytest.approx(share)
    sizes = [len(jdelta.diff(*trees[i : i + 2]).to_bytes()) for i in range(2)]
    assert found.bytes["compact"] < found.bytes["fast"] == sum(sizes) // 2
    assert found.seconds["full"] == pytest.approx(8e-6 * 2 * 60_050)
    with pytest.raises(jdelta.MismatchError, match=r"'v'.*missing in checkpoint 2"):
        jdelta.measure(trees[0], {"w": trees[1]["w"]})


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no file or folder"), (b"PK\3\4 a pickle", "as safetensors"), ({}, "not an Orbax")],
)
def test_a_bad_source_starts_no_stream(tmp_path, content, message):
    source = tmp_path / "source"
    if content is not None:
        source.write_bytes(content) if content else source.mkdir()
    with pytest.raises(jdelta.UsageError, match=message):
        put(source, tmp_path / "stream")
    assert not (tmp_path / "stream").exists()


def test_a_config_that_is_not_json_is_refused(tmp_path):
    model = shutil.copytree(REFERENCE / "qwen2", tmp_path / "model")
    (model / "config.json").write_text('{"a": 1,}')
    with pytest.raises(jdelta.UsageError, match=r"config\.json in .* is not JSON"):
        put(model, tmp_path / "stream")
    assert not (tmp_path / "stream").exists()


def test_mistakes_with_an_index_are_named(tmp_path):
    (index := tmp_path / "model.safetensors.index.json").write_text("{}")
    for source, message in [(tmp_path, "has no weight_map"), (index, "give the folder")]:
        with pytest.raises(jdelta.UsageError, match=message):
            put(source, tmp_path / "stream")
