"""Versions of a tiny model, each as a Hugging Face folder, and the stream of them."""

import safetensors.torch

from jdelta.interop import checkout
from tests.engines.weights import publish, tiny, trained, versions


class Run:
    """Versions whose bits change at random, and `other`, with weights that the stream never had."""

    def __init__(self, folder, family="qwen3", codec="fast", edit=dict, **settings):
        self.url = str(folder / "stream")
        self.other = folder / "other"
        tiny(family, seed=1, **settings).save_pretrained(self.other)
        model = tiny(family, **settings)
        model.save_pretrained(folder / "first")
        self.trees = versions(safetensors.torch.load_file(folder / "first" / "model.safetensors"))
        self.folders = [folder / str(index) for index in range(len(self.trees))]
        for tree, path in zip(self.trees, self.folders, strict=True):
            model.config.save_pretrained(path)
            safetensors.torch.save_file(tree, path / "model.safetensors")
        publish(self.url, map(edit, self.trees), codec=codec)

    def is_held(self, ranks, version):
        assert ranks.version() == [version] * ranks.count
        assert ranks.differences(self.folders[version]) == [[]] * ranks.count
        return True


class TrainedRun(Run):
    """Versions that a publisher may quantise, checked out of the stream. Some scales change."""

    def __init__(self, folder, family, quantize=None, **settings):
        self.url = str(folder / "stream")
        tiny(family, **settings).save_pretrained(folder / "first")
        first = safetensors.torch.load_file(folder / "first" / "model.safetensors")
        trees = trained(first, shares=(0.0, 0.01, 1.0, 0.01))
        publish(self.url, trees, quantize=quantize, files=folder / "first")
        self.folders = [folder / str(index) for index in range(len(trees))]
        for version, path in enumerate(self.folders):
            checkout.to_folder(self.url, path, version=version)
