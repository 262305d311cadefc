"""One rank's view of the head, for saving and loading."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from commlayer.core.communicator import Communicator
from commlayer.nn.partial_fc.batch import Outline
from commlayer.shards import Sharded


@dataclass(frozen=True)
class Shard:
    head: Sharded
    margin: object
    outline: Outline

    @property
    def weight(self) -> torch.nn.Parameter:
        return self.head.weight

    @property
    def comm(self) -> Communicator:
        return self.head.comm

    def rows_of(self, start: int, stop: int) -> range:
        """Return the rows of some classes."""
        return range(start * self.head.sub_centers, stop * self.head.sub_centers)

    def margin_state(self) -> dict[str, Any]:
        return self.margin.state_dict() if isinstance(self.margin, torch.nn.Module) else {}

    def begin(self, call: str, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None) -> Path:
        """Check the arguments, compare them with the other ranks', and return the folder."""
        path = Path(folder).expanduser()
        if optimizer is not None and self.group_in(optimizer) is None:
            raise ValueError(
                f"PartialFC.{call} on rank {self.comm.rank}: this {type(optimizer).__name__} does not hold the head's "
                "weight. Pass the optimizer that was given head.parameters()."
            )
        outlines, have_optimizers = zip(*self.comm.all_gather_object((self.outline, bool(optimizer))), strict=True)
        Outline.require_alike(list(outlines))
        if len(set(have_optimizers)) > 1:
            raise ValueError(
                f"PartialFC.{call}: rank {have_optimizers.index(True)} passed an optimizer, but rank "
                f"{have_optimizers.index(False)} did not. Each holds other rows of its state, so all must."
            )
        return path

    def group_in(self, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        groups = getattr(optimizer, "param_groups", ())
        return next((group for group in groups if any(p is self.weight for p in group["params"])), None)


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    """Name the kind of an optimizer's state. A subclass has the state of its torch base, and AdamW has Adam's."""
    bases = (base for base in type(optimizer).__mro__ if base is not torch.optim.Optimizer)
    name = next((base for base in bases if base.__module__.startswith("torch.optim.")), type(optimizer)).__name__
    return "Adam" if name == "AdamW" else name
