"""Keeps vLLM on this machine, and quiet. Import this before vLLM, which reads these once."""

import os

os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",  # Without it, vLLM opens a socket to find its address.
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
