"""SyncBatchNorm over Horovod's calls."""

from __future__ import annotations

from torch import Tensor

from commlayer import nn
from commlayer.horovod import basics, blocking


class _Ranks:
    """Sends the layer's calls through the matcher, so that on a GPU they keep one order with the optimizer's."""

    def __init__(self) -> None:
        self.world_size = basics.size()

    def all_gather(self, t: Tensor) -> Tensor:
        return blocking.allgather(t)

    def all_reduce(self, t: Tensor) -> Tensor:
        return blocking.allreduce_(t, op=basics.Sum)


class SyncBatchNorm(nn.SyncBatchNorm):
    """BatchNorm on the batch that all ranks hold together. It runs on the CPU too."""

    def ranks(self) -> _Ranks:
        return _Ranks()
