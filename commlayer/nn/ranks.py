"""One interface over a Communicator and a process group of torch's, for code that takes either."""

from __future__ import annotations

from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks(Protocol):
    world_size: int

    def all_gather(self, t: Tensor, /) -> Tensor: ...
    def all_reduce(self, t: Tensor, /) -> Tensor: ...


class TorchGroup:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.world_size = dist.get_world_size(group)

    def all_gather(self, t: Tensor) -> Tensor:
        parts = [torch.empty_like(t) for _ in range(self.world_size)]
        dist.all_gather(parts, t, self._group)
        return torch.cat(parts)

    def all_reduce(self, t: Tensor) -> Tensor:
        dist.all_reduce(t, group=self._group)
        return t
