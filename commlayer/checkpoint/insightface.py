"""insightface's layouts: one or two ``torch.save`` files a rank, with no record of how many ranks there were."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer.checkpoint import earlier, manifest
from commlayer.errors import CheckpointError

_WHOLE_RUN, _STATE_DICT = "checkpoint_gpu_{}.pt", "softmax_fc_gpu_{}.pt"
#: The newest first, each with its weight's keys. The last two have the momentum in a file beside it.
_LAYOUTS: dict[str, list[str]] = {
    _WHOLE_RUN: ["state_dict_softmax_fc", "weight"],
    _STATE_DICT: ["weight"],
    "rank_{}_softmax_weight.pt": [],
    "rank:{}_softmax_weight.pt": [],
}


class _Shard(NamedTuple):
    shape: torch.Size
    #: The file and the keys of each of the optimizer's tensors for the weight.
    state: dict[str, list[Any]]
    #: The optimizer's count of steps, and the epoch and step of the save, if the file records them.
    moment: tuple[Any, ...]


def layout_in(folder: Path) -> str | None:
    is_foreign = folder.is_dir() and not (folder / manifest.NAME).exists()
    return next((layout for layout in _LAYOUTS if is_foreign and _ranks(folder, layout)), None)


def inspect(folder: Path, layout: str, num_classes: int, *, with_state: bool, extend: bool) -> manifest.Saved:
    """Describe a checkpoint from its files' headers. With ``extend``, it may hold fewer classes than the head."""
    tensors, with_state, total = earlier.Tensors(folder), with_state and layout != _STATE_DICT, 0
    shards: list[_Shard] = []
    for rank in range(max(_ranks(folder, layout)) + 1):
        shards.append(shard := _read(tensors, layout, rank, with_state=with_state))
        path, first, total = folder / layout.format(rank), shards[0], total + shard.shape[0]
        # All layouts split as torch.tensor_split does: no shard is larger than the first, or two rows smaller.
        fits = 0 <= first.shape[0] - shard.shape[0] <= 1 and shard.shape[1] == first.shape[1]
        if not fits or (shard.moment, shard.state.keys()) != (first.moment, first.state.keys()):
            raise CheckpointError(f"{path} was not saved together with {layout.format(0)}. Is it from another run?")
        if total > num_classes:
            raise CheckpointError(
                f"{path} brings the checkpoint to {total} classes, but the head has {num_classes}. "
                "Correct num_classes, or remove the file if it is left from a run on more ranks."
            )
    if total < num_classes and not extend:
        raise CheckpointError(
            f"{folder / layout.format(len(shards))} is missing, or num_classes is wrong: the files before it hold "
            f"{total} classes, and the head has {num_classes}."
        )
    weight = tensors.rows([[layout.format(rank), *_LAYOUTS[layout]] for rank in range(len(shards))])
    state = {key: tensors.rows([shard.state[key] for shard in shards]) for key in first.state}
    if first.moment[0] is not None:
        state["step"] = {"scalar": [first.moment[0], "torch.float32"]}
    kind = "Adam" if "exp_avg" in state else "SGD" if state else None
    about = {"sub_centers": 1, "margin": None, "optimizer": {"kind": kind} if with_state else None}
    return earlier.head_alone(tensors, about, {"weight": weight}, state)


def _ranks(folder: Path, layout: str) -> list[int]:
    pattern = re.compile(r"(0|[1-9]\d*)".join(map(re.escape, layout.split("{}"))))
    return [int(found[1]) for path in folder.iterdir() if (found := pattern.fullmatch(path.name))]


def _read(tensors: earlier.Tensors, layout: str, rank: int, *, with_state: bool) -> _Shard:
    file, state, step = layout.format(rank), {}, None
    content, weight = tensors.open(file), tensors.get(file, *_LAYOUTS[layout])
    with manifest.reading(tensors.folder / file):
        if not isinstance(weight, Tensor) or weight.dim() != 2 or not weight.is_floating_point():
            raise ValueError("it holds no matrix of centres")
        if with_state and layout == _WHOLE_RUN:
            last = content["state_optimizer"]["param_groups"][-1]["params"][-1]
            held = {key: t for key, t in content["state_optimizer"]["state"].get(last, {}).items() if t is not None}
            step = float(held.pop("step")) if "step" in held else None
            state = {key: [file, "state_optimizer", "state", last, key] for key in held}
        elif with_state:
            state = {"momentum_buffer": [file.replace(".pt", "_mom.pt")]}
    for key, place in state.items():
        if getattr(tensors.get(*place), "shape", None) != weight.shape:
            path = tensors.folder / place[0]
            raise CheckpointError(f"{path} has no {key} for each of its classes. Load it without the optimizer.")
    moment = (content.get("epoch"), content.get("global_step")) if layout == _WHOLE_RUN else ()
    return _Shard(weight.shape, state, (step, *moment))
