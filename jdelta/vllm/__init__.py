"""The vLLM plug-in. Choose it with `--weight-transfer-config '{"backend": "jdelta"}'`.

Every process of vLLM imports this module, through an entry point, so it imports nothing itself.
"""

import functools


@functools.cache  # vLLM may call it again, and refuses a name that it has.
def register() -> None:
    """Gives vLLM the name of jdelta's weight transfer engine."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    except ImportError:
        return  # This vLLM is too old to transfer weights, and must still start.
    WeightTransferEngineFactory.register_engine("jdelta", "jdelta.vllm.engine", "Engine")
