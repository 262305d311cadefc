"""A load, as the ranks carry it out together. Nothing is overwritten until every rank has opened all that it needs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from commlayer.errors import CheckpointError, first_line
from commlayer.nn.partial_fc.checkpoint import insightface, native
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, OptimizerState, Part
from commlayer.nn.partial_fc.checkpoint.shard import Shard, kind_of

_Opener = Callable[[Path, Contents, Part, contextlib.ExitStack], dict[str, Any]]
#: The elements that are copied at a time, since a slice of a file may be a copy itself.
_CHUNK = 2**22


@torch.no_grad()
def load(shard: Shard, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None) -> None:
    path = shard.begin("load", folder, optimizer)
    contents, open_part = shard.on_first("load", lambda: _survey(shard, path, optimizer))
    sources: dict[Part, dict[str, Any]] = {}
    state: dict[str, Any] = {}

    def open_parts() -> None:
        for part in contents.shards:
            if _overlap(shard.classes, part):
                sources[part] = open_part(path, contents, part, stack)
        if optimizer is not None and contents.optimizer is not None:
            state.update(_new_state(shard, optimizer, contents.optimizer))

    def copy_rows() -> None:
        targets = {WEIGHT: shard.weight, **state}
        for part, source in sources.items():
            try:
                for key in source.keys() & targets.keys():
                    _copy(targets[key], shard.classes, source[key], part)
            except Exception as error:
                problem = f"{path / part.file} broke off ({first_line(error)})"
                raise CheckpointError(f"{problem}, so the head is partly overwritten. Load again.") from error

    with contextlib.ExitStack() as stack, torch.device("cpu"):  # safetensors reads onto the default device.
        shard.on_all("load", open_parts)
        shard.on_all("load", copy_rows)
    if optimizer is not None:
        optimizer.state[shard.weight] = state


def _survey(shard: Shard, folder: Path, optimizer: torch.optim.Optimizer | None) -> tuple[Contents, _Opener]:
    classes, size = shard.outline.num_classes, shard.outline.embedding_size
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Pass its folder." if folder.exists() else f"{folder} is missing.")
    open_part: _Opener
    if not (folder / native.MANIFEST).exists() and (layout := insightface.layout_in(folder)):
        contents = insightface.survey(folder, layout, classes, with_state=optimizer is not None)
        open_part = insightface.open_part
    else:
        contents, open_part = native.survey(folder), native.open_part
    if (contents.num_classes, contents.embedding_size) != (classes, size):
        raise CheckpointError(
            f"{folder} holds {contents.num_classes} classes of size {contents.embedding_size}, but the head has "
            f"{classes} of size {size}. Build the head with those."
        )
    if optimizer is not None and (
        contents.optimizer is None or contents.optimizer.kind not in (None, kind_of(optimizer))
    ):
        held = "no optimizer state" if contents.optimizer is None else f"the state of {contents.optimizer.kind}"
        raise CheckpointError(f"{folder} holds {held}. Load it without this {type(optimizer).__name__}.")
    return contents, open_part


def _new_state(shard: Shard, optimizer: torch.optim.Optimizer, saved: OptimizerState) -> dict[str, Any]:
    """Give the state with its scalars, and room for its rows. That is the present state's memory where it fits."""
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
    device = weight.device if group.get("fused") or group.get("capturable") else "cpu"  # As torch places them.
    for key, scalar in saved.scalars.items():
        dtype = scalar.dtype and getattr(torch, scalar.dtype)
        state[key] = torch.tensor(scalar.value, dtype=dtype, device=device) if dtype else scalar.value
    return state


def _overlap(classes: range, part: Part) -> range:
    return range(max(classes.start, part.start), min(classes.stop, part.stop))


def _copy(target: Tensor, classes: range, source: Any, part: Part) -> None:
    wanted, step = _overlap(classes, part), max(_CHUNK // target.shape[1], 1)
    for start in wanted[::step]:
        stop = min(start + step, wanted.stop)
        target[start - classes.start : stop - classes.start] = source[start - part.start : stop - part.start]
