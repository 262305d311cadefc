"""A save, as the ranks carry it out together."""

from __future__ import annotations

import os
import secrets

import torch
from torch import Tensor

from commlayer.errors import CheckpointError
from commlayer.nn.partial_fc.checkpoint import native
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, OptimizerState, Part, Scalar
from commlayer.nn.partial_fc.checkpoint.shard import Shard, kind_of


def save(shard: Shard, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None) -> None:
    path = shard.begin("save", folder, optimizer)

    def prepare() -> str:
        identity = secrets.token_hex(8)  # Not from a generator that the user has seeded.
        native.prepare(path, identity)
        return identity

    def write() -> tuple[Part, OptimizerState | None] | None:
        if not shard.classes:
            return None
        state, rows = (None, {}) if optimizer is None else _state(shard, optimizer)
        part = native.part_of(identity, shard.comm.rank, shard.classes)
        native.write_part(path, identity, part, {WEIGHT: shard.weight, **rows})
        return part, state

    identity = shard.on_first("save", prepare)
    try:
        parts, states = zip(*filter(None, shard.on_all("save", write)), strict=True)
        for rank, state in enumerate(states):
            if state != states[0]:
                raise CheckpointError(
                    f"PartialFC.save: the optimizer has {states[0]} on rank 0, but {state} on rank {rank}. "
                    "Use the same optimizer, and take the same steps, on every rank."
                )
    except CheckpointError:
        native.abandon(path, identity)
        raise
    contents = Contents(identity, shard.outline.num_classes, shard.outline.embedding_size, list(parts), states[0])
    shard.on_first("save", lambda: native.commit(path, contents))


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
