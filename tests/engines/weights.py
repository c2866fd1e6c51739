"""Tiny Transformers models, later versions of their weights, and streams of those."""

import numpy as np
import torch
import transformers

import jdelta
from jdelta.format.tensor import numpy_dtype

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 101,  # vLLM pads it to 128.
    "max_position_embeddings": 64,
}


def tiny(family, seed=0, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():  # Norms and biases start out constant.
        parameter.data += torch.randn_like(parameter) / 20
    return model.eval()


def as_bytes(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1)
    return flat.view(torch.uint8).numpy() if flat.numel() else np.zeros(0, np.uint8)


def bits(tensors):
    """A copy that compares equal only if every bit is."""
    return {name: as_bytes(tensor).tobytes() for name, tensor in dict(tensors).items()}


def versions(first, shares=(0.02, 0.02, 1.0, 0.02)):
    """`first`, and then weights in which each share of the bytes has had its low bits changed."""
    rng = np.random.default_rng(0)
    found = [{name: tensor.detach().clone() for name, tensor in dict(first).items()}]
    for share in shares:
        found.append({name: _changed(x, share, rng) for name, x in found[-1].items()})
    return found


def trained(first, shares):
    """For each share, weights that have had that share of their floats moved by a finite step."""
    generator = torch.Generator().manual_seed(0)

    def stepped(x, share):
        if not x.is_floating_point():
            return x
        is_moved = torch.rand(x.shape, generator=generator) < share
        return x + (torch.randn(x.shape, generator=generator) * is_moved / 20).to(x.dtype)

    found = [dict(first)]
    for share in shares:
        found.append({name: stepped(x, share) for name, x in found[-1].items()})
    return found[1:]


def _changed(tensor, share, rng):
    if not tensor.numel():
        return tensor
    data = as_bytes(tensor)
    limit = 2 if tensor.dtype == torch.bool else 4
    data ^= rng.integers(1, limit, data.size, np.uint8) * (rng.random(data.size) < share)
    return torch.from_numpy(data).view(tensor.dtype).reshape(tensor.shape)


def as_numpy(tensors):
    return {
        name: as_bytes(x).view(numpy_dtype(str(x.dtype).removeprefix("torch."))).reshape(x.shape)
        for name, x in tensors.items()
    }


def publish(url, trees, **options):
    """The step of each version is ten times its place in `trees`."""
    with jdelta.Publisher(url, **options) as publisher:
        return [
            publisher.publish(as_numpy(tree), step=10 * index).result()
            for index, tree in enumerate(trees)
        ]
