"""Compares models by every tensor and float that they can reach. It shares no code with jdelta."""

import torch

_HOLDERS = ("_parameters", "_buffers", "_modules")


def reachable(model):
    """By path: parameters, buffers, attributes, and what vLLM's kernel objects hold."""
    found = {}
    seen = set()
    level = [("", model)]
    while level:
        deeper = []
        for path, item in level:
            if isinstance(item, torch.Tensor | float):
                found[path.lstrip(".")] = item
            elif id(item) not in seen:
                seen.add(id(item))
                deeper += [(f"{path}.{key}", value) for key, value in _parts(item)]
        level = deeper
    return found


def bits(model):
    """A copy that compares equal only if every form and bit is."""
    return {path: _bits(item) for path, item in reachable(model).items()}


def addresses(model):
    """Those that a CUDA graph could hold. vLLM names its copies on the host with `_cpu`."""
    found = reachable(model).items()
    return {p: x.data_ptr() for p, x in found if torch.is_tensor(x) and not p.endswith("_cpu")}


def differing(ours, theirs):
    return sorted(
        path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path)
    )


def _parts(item):
    if isinstance(item, dict):
        return item.items()
    if isinstance(item, list | tuple):
        return enumerate(item)
    home = type(item).__module__
    is_ours = home.startswith("vllm") and not home.startswith(("vllm.config", "vllm.distributed"))
    if not (is_ours or isinstance(item, torch.nn.Module)):
        return ()
    fields = dict(getattr(item, "__dict__", {}))
    fields.pop("_ckpt_modules", None)
    for holder in _HOLDERS:
        fields |= fields.pop(holder, {})
    return fields.items()


def _bits(item):
    if isinstance(item, float):
        return item.hex()
    form = str(item.dtype), tuple(item.shape), item.stride()
    if item.is_meta or not item.numel():
        return form
    flat = torch.empty(item.shape, dtype=item.dtype).copy_(item.detach()).view(-1)
    return form, flat.view(torch.uint8).numpy().tobytes()
