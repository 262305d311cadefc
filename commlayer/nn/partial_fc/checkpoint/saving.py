"""Saves a head's checkpoint from all ranks."""

from __future__ import annotations

import dataclasses
import os

import torch
from torch import Tensor

from commlayer.errors import CheckpointError
from commlayer.nn.partial_fc.checkpoint import native
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, MarginState, OptimizerState, Part, Scalar
from commlayer.nn.partial_fc.checkpoint.shard import Shard, kind_of
from commlayer.storage import folder as storage
from commlayer.storage.together import Together


def save(shard: Shard, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None) -> None:
    path, head, together = shard.begin("save", folder, optimizer), shard.head, Together(shard.comm, "PartialFC.save")

    def write() -> tuple[Part, OptimizerState | None, MarginState | None] | None:
        if not head.class_range:
            return None
        (state, rows), margin = (None, {}) if optimizer is None else _state(shard, optimizer), None
        if shard.comm.rank == 0 and (tensors := shard.margin_state()):
            file = storage.file_of(identity, "margin")
            margin = MarginState(type(shard.margin).__name__, file, storage.write_tensors(path / file, tensors))
        part = native.write_part(path, identity, shard.comm.rank, head.class_range, {WEIGHT: shard.weight, **rows})
        return part, state, margin

    identity = together.on_first(lambda: storage.prepare(path, lambda: native.inspect(path).id))
    with storage.abandoned_on_failure(path, identity):
        parts, states, margins = zip(*filter(None, together.on_all(write)), strict=True)
        for rank, state in enumerate(states):
            if state != states[0]:
                raise CheckpointError(
                    f"PartialFC.save: the optimizer has {states[0]} on rank 0, but {state} on rank {rank}. "
                    "Use the same optimizer, and take the same steps, on every rank."
                )
    sizes = head.num_classes, shard.outline.embedding_size
    contents = Contents(identity, *sizes, list(parts), states[0], head.sub_centers, margins[0])
    together.on_first(lambda: storage.commit(path, native.FORMAT, dataclasses.asdict(contents)))


def _state(shard: Shard, optimizer: torch.optim.Optimizer) -> tuple[OptimizerState, dict[str, Tensor]]:
    rows, scalars = {}, {}
    for key, value in optimizer.state.get(shard.weight, {}).items():
        if isinstance(value, Tensor) and value.shape == shard.weight.shape:
            rows[key] = value.to_dense()  # torch's SGD keeps the momentum of a sparse gradient sparse.
        elif isinstance(value, Tensor) and value.dim() == 0:
            scalars[key] = Scalar(value.item(), str(value.dtype).removeprefix("torch."))
        elif isinstance(value, int | float):
            scalars[key] = Scalar(value, None)
        elif value is not None:
            raise CheckpointError(
                f"{type(optimizer).__name__}'s {key} is neither a number nor shaped like the weight, so it cannot be "
                "divided among other ranks. Save the head without the optimizer, and each rank's optimizer by itself."
            )
    return OptimizerState(kind_of(optimizer) if rows or scalars else None, sorted(rows), scalars), rows
