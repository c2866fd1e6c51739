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
    collective_rpc, sleep = EngineCore.collective_rpc, EngineCore.sleep

    @functools.wraps(collective_rpc)  # vLLM reads the signature, to decode the arguments.
    def controlled_rpc(core: Any, *args: Any, **kwargs: Any) -> Any:
        if control := _control_of(core):
            return control.collective_rpc(*args, **kwargs)
        return collective_rpc(core, *args, **kwargs)

    @functools.wraps(sleep)
    def controlled_sleep(core: Any, *args: Any, **kwargs: Any) -> Any:
        _control_of(core)  # It must see a sleep that comes before any update.
        return sleep(core, *args, **kwargs)

    EngineCore.collective_rpc, EngineCore.sleep = controlled_rpc, controlled_sleep


def _control_of(core: Any) -> Any:
    """Returns an engine core's `UpdateController`, or None if it does not use the plug-in.

    It is made on first use, since the core's constructor may be what loads the plug-ins.
    """
    config = core.vllm_config.weight_transfer_config
    is_built = hasattr(core, "step_fn")  # Its constructor makes calls of its own.
    if config is None or config.backend != BACKEND or not is_built:
        return None
    if not hasattr(core, "jdelta_control"):
        from jdelta.vllm.control import UpdateController

        core.jdelta_control = UpdateController(core)
    return core.jdelta_control
