"""One rank's side of a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from commlayer.core.communicator import Communicator
from commlayer.errors import CheckpointError, first_line
from commlayer.nn.partial_fc.batch import Outline

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    weight: torch.nn.Parameter
    classes: range
    outline: Outline
    comm: Communicator

    def begin(self, call: str, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None) -> Path:
        """Check the arguments, here and against the other ranks', and give the folder."""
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

    def on_all(self, call: str, task: Callable[[], T]) -> list[T]:
        """Give every rank's result. If one fails all raise, so none is left waiting, and none goes on alone."""
        result = cause = report = None
        try:
            result = task()
        except Exception as error:
            cause, report = error, str(error) if isinstance(error, CheckpointError) else f"{first_line(error)}."
        outcomes: list[Any] = self.comm.all_gather_object((report, result))
        for rank, (theirs, _) in enumerate(outcomes):
            if theirs is not None:
                raise CheckpointError(f"PartialFC.{call} failed on rank {rank}: {theirs}") from cause
        return [theirs for _, theirs in outcomes]

    def on_first(self, call: str, task: Callable[[], T]) -> T:
        """As `on_all`, for a task that only rank 0 runs."""
        outcomes: list[Any] = self.on_all(call, task if self.comm.rank == 0 else lambda: None)
        first: T = outcomes[0]
        return first


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    """Name what an optimizer's state is for. A subclass has its base's, and AdamW has Adam's."""
    bases = (base for base in type(optimizer).__mro__ if base is not torch.optim.Optimizer)
    name = next((base for base in bases if base.__module__.startswith("torch.optim.")), type(optimizer)).__name__
    return "Adam" if name == "AdamW" else name
