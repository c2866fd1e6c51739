"""Language models as Flax NNX modules, and the families that jdelta loads."""

from typing import TYPE_CHECKING

from jdelta import lazy

if TYPE_CHECKING:
    from jdelta.models.config import Experts, LayerKind, ModelConfig
    from jdelta.models.layers import Layer
    from jdelta.models.llama import llama_config
    from jdelta.models.loading import Model, load
    from jdelta.models.registry import register
    from jdelta.models.rope import Rope
    from jdelta.models.spec import WeightSpec

__all__ = [
    "Experts",
    "Layer",
    "LayerKind",
    "Model",
    "ModelConfig",
    "Rope",
    "WeightSpec",
    "llama_config",
    "load",
    "register",
]

__getattr__ = lazy.exports(
    __name__,
    {
        "config": ["Experts", "LayerKind", "ModelConfig"],
        "layers": ["Layer"],
        "llama": ["llama_config"],
        "loading": ["Model", "load"],
        "registry": ["register"],
        "rope": ["Rope"],
        "spec": ["WeightSpec"],
    },
)


def __dir__() -> list[str]:
    return __all__
