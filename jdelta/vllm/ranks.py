"""Agreement among the workers that hold one model, carried by vLLM's own process group."""

import numpy as np
import torch
from vllm.distributed import get_world_group

from jdelta.layout.hosts import Hosts


class Ranks(Hosts):
    """vLLM's world: every tensor and pipeline rank, and the data ranks that share experts.

    It uses the group that vLLM keeps for host memory, so it launches nothing on a device.
    """

    def __init__(self) -> None:
        world = get_world_group()
        self.count = world.world_size
        self.index = world.rank_in_group
        self._group = world.cpu_group

    def gather(self, row: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return row[None]
        ours = torch.frombuffer(bytearray(row.tobytes()), dtype=torch.uint8)
        rows = torch.empty(self.count, row.nbytes, dtype=torch.uint8, device="cpu")
        torch.distributed.all_gather(list(rows), ours, group=self._group)
        return rows.numpy().view(row.dtype).reshape(self.count, *row.shape)
