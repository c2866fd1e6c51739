"""Consecutive versions of real weights, and larger or denser workloads made from them."""

import pathlib

import numpy as np

import jdelta
from jdelta.cli import recipe
from jdelta.models.huggingface import HFCheckpoint
from jdelta.rl import GRPOTrainer


def record(folder):
    """Trains on the built-in task for 25 steps, unless `folder` has a run. Returns its stream."""
    if not pathlib.Path(folder, "model").exists():
        task, args = recipe.load(None, {"output_dir": str(folder), "save_steps": 0})
        GRPOTrainer(task.model, task.rewards(), args, task.rows()).train(
            resume_from_checkpoint=True
        )
    return pathlib.Path(folder, "stream")


def from_stream(url, count):
    """The last `count` versions."""
    subscriber = jdelta.Subscriber(url)
    newest = subscriber.sync(timeout=0).version
    for version in range(max(newest + 1 - count, 0), newest + 1):
        subscriber.sync(version)
        yield {name: np.array(x) for name, x in subscriber.params.items()}


def from_masks(path):
    """From XOR masks named "STEP/NAME", which follow on from SmolLM2's own weights."""
    masks, tensors = np.load(path), HFCheckpoint(recipe.DEFAULT_MODEL).tensors()
    tree = {key[2:]: tensors[key[2:]] for key in masks if key.startswith("0/")}
    for step in range(len(masks) // len(tree)):
        tree = {
            n: (x.view(np.uint16) ^ masks[f"{step}/{n}"]).view(x.dtype) for n, x in tree.items()
        }
        yield tree


def repeated(tree, times):
    """A larger model. Each copy is rotated, so that no two have the same bytes."""
    return {f"{i}.{name}": np.roll(x, i) for i in range(times) for name, x in tree.items()}


def stepped(tree, share, seed=0):
    """The weights after a synthetic step, which changes about `share` of them.

    It adds normal noise of the size that does so, since real updates move small weights first.
    """
    rng = np.random.default_rng(seed)

    def step(x, size):
        dither = np.float32(x).view(np.int32) + rng.integers(-0x7FFF, 0x8000, x.shape, np.int32) * (
            x != 0
        )
        moved = (dither.view(np.float32) + size * rng.standard_normal(x.shape, np.float32)).astype(
            x.dtype
        )
        return moved if share < 1 else (moved.view(np.uint16) ^ (moved == x)).view(x.dtype)

    sample, low, high = np.concatenate([x.reshape(-1)[::499] for x in tree.values()]), -30.0, 0.0
    for _ in range(16):
        middle = (low + high) / 2
        enough = np.mean(step(sample, 2**middle) != sample) >= share and share < 1
        low, high = (low, middle) if enough else (middle, high)
    return {name: step(x, 2**high if share < 1 else 0.1) for name, x in tree.items()}
