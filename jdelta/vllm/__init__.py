"""The vLLM plug-in. Choose it with `--weight-transfer-config '{"backend": "jdelta"}'`.

Every process of vLLM imports this module, through an entry point, so the rest of the plug-in is
imported only where it has been chosen.
"""

import functools
from typing import Any

BACKEND = "jdelta"


@functools.cache  # vLLM may call it again, and refuses a name that it has.
def register() -> None:
    """Gives vLLM jdelta's weight transfer engine, and puts `control.py` in the way of updates."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
        from vllm.v1.engine.core import EngineCore
    except ImportError:
        return  # This vLLM is too old to transfer weights, and must still start.
    WeightTransferEngineFactory.register_engine(BACKEND, "jdelta.vllm.engine", "Engine")
    original = EngineCore.collective_rpc

    @functools.wraps(original)  # vLLM reads the signature, to decode the arguments.
    def collective_rpc(core: Any, *args: Any, **kwargs: Any) -> Any:
        config = core.vllm_config.weight_transfer_config
        is_built = hasattr(core, "step_fn")  # Its constructor makes calls of its own.
        if config is None or config.backend != BACKEND or not is_built:
            return original(core, *args, **kwargs)
        # Not in the constructor, which may have begun already when it loads the plug-ins.
        if not hasattr(core, "jdelta_control"):
            from jdelta.vllm.control import Control

            core.jdelta_control = Control(core)
        return core.jdelta_control.collective_rpc(*args, **kwargs)

    EngineCore.collective_rpc = collective_rpc
