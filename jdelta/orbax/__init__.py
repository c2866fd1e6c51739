"""Orbax checkpoints that hold a policy at every step for the cost of a delta.

Importing this registers its handlers with Orbax.
"""

from jdelta.orbax.handlers import DeltaRestore, DeltaSave
from jdelta.orbax.writer import DeltaWriter

__all__ = ["DeltaRestore", "DeltaSave", "DeltaWriter"]
