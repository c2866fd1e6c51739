"""Language models as Flax NNX modules, and the families that jdelta loads."""

from typing import TYPE_CHECKING

from jdelta import lazy

if TYPE_CHECKING:
    from jdelta.models.layers import Layer
    from jdelta.models.llama import llama_config
    from jdelta.models.loading import Model, load
    from jdelta.models.registry import register
    from jdelta.models.spec import ModelConfig, WeightSpec

__all__ = ["Layer", "Model", "ModelConfig", "WeightSpec", "llama_config", "load", "register"]

__getattr__ = lazy.exports(
    __name__,
    {
        "layers": ["Layer"],
        "llama": ["llama_config"],
        "loading": ["Model", "load"],
        "registry": ["register"],
        "spec": ["ModelConfig", "WeightSpec"],
    },
)


def __dir__() -> list[str]:
    return __all__
