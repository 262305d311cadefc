"""Loads a head's checkpoint on all ranks. Nothing is overwritten until every rank has opened all that it needs."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from commlayer.errors import CheckpointError, first_line
from commlayer.nn.partial_fc.checkpoint import insightface, native
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, OptimizerState, Part
from commlayer.nn.partial_fc.checkpoint.shard import Shard, kind_of
from commlayer.storage import folder as storage
from commlayer.storage import rows
from commlayer.storage.together import Together


@torch.no_grad()
def load(
    shard: Shard, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None, *, extend: bool
) -> None:
    path, together = shard.begin("load", folder, optimizer), Together(shard.comm, "PartialFC.load")
    contents, is_native = together.on_first(lambda: _inspect(shard, path, optimizer, extend))
    open_part = native.open_part if is_native else insightface.open_part
    classes = shard.head.class_range
    mine = shard.rows_of(classes.start, classes.stop)
    sources: dict[Part, dict[str, Any]] = {}
    state: dict[str, Any] = {}
    margin: dict[str, Tensor] = {}

    def open_parts() -> None:
        for part in contents.shards:
            if rows.overlap(classes, range(part.start, part.stop)):
                sources[part] = open_part(path, contents, part, stack)
            # Only the rank with the file's first class reads all of it for the checksum.
            if part.crc32 is not None and part.start in classes:
                storage.verify(path / part.file, part.crc32)
        if optimizer is not None and contents.optimizer is not None:
            state.update(_new_state(shard, optimizer, contents.optimizer))
        if contents.margin is not None and contents.margin.kind == type(shard.margin).__name__:
            margin.update(_margin_state(shard, path / contents.margin.file, contents.margin.crc32, stack))

    def copy_rows() -> None:
        targets = {WEIGHT: shard.weight, **state}
        for part, source in sources.items():
            try:
                for key in source.keys() & targets.keys():
                    rows.copy(targets[key], mine, source[key], shard.rows_of(part.start, part.stop))
            except Exception as error:
                problem = f"{path / part.file} broke off ({first_line(error)})"
                raise CheckpointError(f"{problem}, so the head is partly overwritten. Load again.") from error
        for key in contents.optimizer.rows if contents.optimizer and state else ():
            state[key][len(shard.rows_of(classes.start, contents.num_classes)) :] = 0
        for key, t in shard.margin_state().items() if margin else ():
            t.copy_(margin[key])

    with contextlib.ExitStack() as stack, torch.device("cpu"):  # safetensors reads onto the default device.
        together.on_all(open_parts)
        together.on_all(copy_rows)
    if optimizer is not None:
        for key, old in optimizer.state.get(shard.weight, {}).items():
            # A CUDA graph may hold the address of a count of steps.
            if isinstance(new := state.get(key), Tensor) and isinstance(old, Tensor) and old.dim() == new.dim() == 0:
                state[key] = old.copy_(new)
        optimizer.state[shard.weight] = state


def _inspect(
    shard: Shard, folder: Path, optimizer: torch.optim.Optimizer | None, extend: bool
) -> tuple[Contents, bool]:
    """Return what the folder holds, and whether its layout is commlayer's own."""
    classes, size, sub_centers = shard.head.num_classes, shard.outline.embedding_size, shard.head.sub_centers
    storage.require_folder(folder)
    layout = None if (folder / storage.MANIFEST).exists() else insightface.layout_in(folder)
    if layout:
        contents = insightface.inspect(folder, layout, classes, with_state=optimizer is not None, extend=extend)
    else:
        contents = native.inspect(folder)
    can_extend = contents.num_classes < classes and contents.embedding_size == size
    if (contents.num_classes, contents.embedding_size) != (classes, size) and not (extend and can_extend):
        raise CheckpointError(
            f"{folder} holds {contents.num_classes} classes of size {contents.embedding_size}, but the head has "
            f"{classes} of size {size}. Build the head with those{', or pass extend=True' * can_extend}."
        )
    if contents.sub_centers != sub_centers:
        raise CheckpointError(f"{folder} has sub_centers = {contents.sub_centers}, but the head {sub_centers}.")
    if optimizer is not None and (
        contents.optimizer is None or contents.optimizer.kind not in (None, kind_of(optimizer))
    ):
        held = "no optimizer state" if contents.optimizer is None else f"the state of {contents.optimizer.kind}"
        raise CheckpointError(f"{folder} holds {held}. Load it without this {type(optimizer).__name__}.")
    return contents, not layout


def _new_state(shard: Shard, optimizer: torch.optim.Optimizer, saved: OptimizerState) -> dict[str, Any]:
    """Return new optimizer state with the saved scalars and unfilled rows. Existing tensors are reused if they fit."""
    weight, present, state = shard.weight, optimizer.state.get(shard.weight, {}), {}
    for key in saved.rows:
        old = present.get(key)
        fits = isinstance(old, Tensor) and all(
            getattr(old, name) == getattr(weight, name) for name in ("shape", "dtype", "device", "layout")
        )
        state[key] = old if fits else torch.empty_like(weight)
    group = shard.group_in(optimizer) or {}
    if group.get("amsgrad") and saved.rows and "max_exp_avg_sq" not in saved.rows:
        raise CheckpointError("The optimizer's state was saved without amsgrad. Turn that off, or load without it.")
    # torch keeps scalars on the CPU, except for these two options.
    device = weight.device if group.get("fused") or group.get("capturable") else "cpu"
    for key, scalar in saved.scalars.items():
        dtype = scalar.dtype and getattr(torch, scalar.dtype)
        state[key] = torch.tensor(scalar.value, dtype=dtype, device=device) if dtype else scalar.value
    return state


def _margin_state(shard: Shard, path: Path, crc32: str, stack: contextlib.ExitStack) -> dict[str, Tensor]:
    storage.verify(path, crc32)
    file = storage.open_tensors(path, stack)
    saved = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    theirs, ours = ({key: list(t.shape) for key, t in state.items()} for state in (saved, shard.margin_state()))
    if theirs != ours:
        raise CheckpointError(f"{path} holds {theirs}, but the head's {type(shard.margin).__name__} has {ours}.")
    return saved
