"""Patches a PyTorch model in place. It needs no JAX, and imports PyTorch only when it is used."""

from jdelta.torch.subscriber import Subscriber

__all__ = ["Subscriber"]
