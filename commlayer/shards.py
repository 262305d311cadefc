"""Tracks which parameters are sharded among the ranks. All other parameters are replicated."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from commlayer.core.communicator import Communicator

_modules: weakref.WeakSet[Sharded] = weakref.WeakSet()
#: The latest `nn.DistributedDataParallel` around each module, by the module's id.
wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Sharded(torch.nn.Module):
    """A module whose `weight` is this rank's rows of a matrix that the ranks of `comm` hold together."""

    weight: torch.nn.Parameter
    comm: Communicator
    class_range: range
    num_classes: int
    #: The number of consecutive rows that belong to one class.
    sub_centers: int

    @property
    def place(self) -> tuple[int, int]:
        """This rank's first row, and the number of rows in the whole matrix."""
        return self.class_range.start * self.sub_centers, self.num_classes * self.sub_centers

    def __new__(cls, *_: object, **__: object) -> Sharded:
        """Register the module here, since a deep copy does not run ``__init__``."""
        module = super().__new__(cls)
        _modules.add(module)
        return module


def owners() -> dict[Tensor, Sharded]:
    """Map every shard in this process to its module. A mark on the parameter would not survive a copy or a load."""
    return {module.weight: module for module in list(_modules) if hasattr(module, "weight")}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return an optimizer's parameters, in the order of its state dict."""
    return [p for group in optimizer.param_groups for p in group["params"]]


def divided() -> dict[Tensor, Sharded]:
    """Like `owners`, but without heads on a single rank, whose whole weight torch's tools handle correctly."""
    return {weight: module for weight, module in owners().items() if module.comm.world_size > 1}
