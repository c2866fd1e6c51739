"""TRL's anchors and deltas, written and read here with the safetensors library alone."""

import json

import numpy as np
import pytest
import safetensors.numpy

import jdelta
from jdelta.interop import checkout, follow, publish
from tests.arrays import assert_same, versions
from tests.sync import streams
from tests.sync.streams import at


def save(folder, step, tensors, **metadata):
    path = (
        folder
        / ("deltas" if metadata.get("sparse") else "anchors")
        / f"step_{step:06d}.safetensors"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, path, {"sparse": "False"} | metadata)


def patch(old, new):
    found = {}
    for name, x in new.items():
        where = np.flatnonzero(x.view(np.uint16) != old[name].view(np.uint16))
        found |= {f"{name}.indices": np.int32(where), f"{name}.values": x.reshape(-1)[where]}
    return found


def test_reading_with_a_missing_step_and_a_partial_anchor(tmp_path, rng):
    trees, folder, url = versions(rng, 4), tmp_path / "trl", tmp_path / "stream"
    trees[3] = trees[2] | {"a": trees[3]["a"]}
    save(folder, 1, trees[0])
    save(folder, 2, patch(*trees[:2]), sparse="True")
    assert [report.step for report in publish.from_path(folder, url)] == [1, 2]
    save(folder, 5, patch(*trees[1:3]), sparse="True")
    save(folder, 10, {"a": trees[3]["a"]})
    assert [report.step for report in publish.from_path(folder, url)] == [5, 10]
    for version, tree in enumerate(trees):
        assert_same(at(url, version).params, tree)


def test_writing(tmp_path, rng):
    trees, folder, url = versions(rng, 12), tmp_path / "trl", tmp_path / "stream"
    streams.publish(url, trees[:11])
    checkout.to_folder(url, folder, "trl", version=8)
    following = follow.follow(url, folder, "trl")
    next(following)
    streams.publish(url, trees[11:])
    next(following)
    for step, tree in enumerate(trees, 1):
        anchor = step in (1, 10)
        path = folder / ("anchors" if anchor else "deltas") / f"step_{step:06d}.safetensors"
        assert_same(
            safetensors.numpy.load_file(path), tree if anchor else patch(trees[step - 2], tree)
        )
        metadata = safetensors.safe_open(path, "numpy").metadata()
        assert (metadata["sparse"], metadata["model_version"]) == (str(not anchor), str(step))
        assert json.loads(metadata["changed_params"]) == sorted(tree)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        (
            {"b.idx": np.uint16([1]), "b.val": None},
            {"encoding": "gap_delta"},
            "other dialect.*gap_delta",
        ),
        ({"b.indices": np.int32([300]), "b.values": None}, {}, "do not fit"),
        ({"b.indices": np.int32([-1]), "b.values": None}, {}, "do not fit"),
        ({"z.indices": np.int32([0]), "z.values": None}, {}, "'z', which no anchor has"),
    ],
)
def test_deltas_that_cannot_be_used(tmp_path, rng, tensors, metadata, message):
    (tree,) = versions(rng, 1)
    save(tmp_path / "trl", 1, tree)
    tensors = {name: tree["b"][:1] if x is None else x for name, x in tensors.items()}
    save(tmp_path / "trl", 2, tensors, sparse="True", **metadata)
    with pytest.raises(jdelta.UsageError, match=message):
        list(publish.from_path(tmp_path / "trl", tmp_path / "stream"))


def test_only_bf16_is_written(tmp_path):
    streams.publish(tmp_path / "stream", [{"w": np.ones(3, np.float32)}])
    with pytest.raises(jdelta.UsageError, match=r"hold bf16.*'w' is float32"):
        checkout.to_folder(tmp_path / "stream", tmp_path / "trl", "trl")
