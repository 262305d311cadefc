"""Tells the parameters that are divided among ranks from those that every rank holds a replica of."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from commlayer.core.communicator import Communicator

_modules: weakref.WeakSet[Sharded] = weakref.WeakSet()


class Sharded(torch.nn.Module):
    """A module whose `weight` is this rank's rows of a matrix that the ranks of `comm` hold together."""

    weight: torch.nn.Parameter
    comm: Communicator
    class_range: range
    num_classes: int
    #: The rows of a class, which lie together.
    sub_centers: int

    def __new__(cls, *_: object, **__: object) -> Sharded:
        """Register here, since a deep copy does not run ``__init__``."""
        module = super().__new__(cls)
        _modules.add(module)
        return module


def owners() -> dict[Tensor, Sharded]:
    """Give the module of every shard in this process. A mark on the parameter would not survive a copy or a load."""
    return {module.weight: module for module in list(_modules) if hasattr(module, "weight")}


def divided() -> dict[Tensor, Sharded]:
    """As `owners`, without the modules that have one rank. torch's tools are right for a weight that is whole."""
    return {weight: module for weight, module in owners().items() if module.comm.world_size > 1}
