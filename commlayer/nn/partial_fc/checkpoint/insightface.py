"""insightface's layouts: one or two ``torch.save`` files a rank, with no record of how many ranks there were."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from commlayer import compat
from commlayer.errors import CheckpointError
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, OptimizerState, Part, Scalar
from commlayer.storage.folder import reading

_WHOLE_RUN, _STATE_DICT = "checkpoint_gpu_{}.pt", "softmax_fc_gpu_{}.pt"
#: The newest first. The last two hold a bare tensor, and have the momentum in a file beside it.
_LAYOUTS = (_WHOLE_RUN, _STATE_DICT, "rank_{}_softmax_weight.pt", "rank:{}_softmax_weight.pt")


class _Saved(NamedTuple):
    weight: Tensor
    state: dict[str, Any]
    #: The epoch and step at which the file was saved, if it records them.
    moment: tuple[object, ...]


def layout_in(folder: Path) -> str | None:
    return next((layout for layout in _LAYOUTS if _ranks(folder, layout)), None)


def inspect(folder: Path, layout: str, num_classes: int, *, with_state: bool, extend: bool) -> Contents:
    """Describe a checkpoint from its files' headers. With ``extend``, it may hold fewer classes than the head."""
    with_state = with_state and layout != _STATE_DICT
    first = _read(folder / layout.format(0), layout, with_state=with_state)
    parts: list[Part] = []
    for rank in range(max(_ranks(folder, layout)) + 1):
        path, start = folder / layout.format(rank), parts[-1].stop if parts else 0
        saved = _read(path, layout, with_state=with_state) if rank else first
        # All layouts split as torch.tensor_split does: no shard is larger than the first, or two rows smaller.
        fits = 0 <= len(first.weight) - len(saved.weight) <= 1 and saved.weight.shape[1] == first.weight.shape[1]
        if not fits or (saved.moment, _outline(saved)) != (first.moment, _outline(first)):
            raise CheckpointError(f"{path} was not saved together with {layout.format(0)}. Is it from another run?")
        parts.append(Part(path.name, start, start + len(saved.weight)))
        if parts[-1].stop > num_classes:
            raise CheckpointError(
                f"{path} brings the checkpoint to {parts[-1].stop} classes, but the head has {num_classes}. "
                "Correct num_classes, or remove the file if it is left from a run on more ranks."
            )
    if parts[-1].stop < num_classes and not extend:
        raise CheckpointError(
            f"{folder / layout.format(len(parts))} is missing, or num_classes is wrong: the files before it hold "
            f"{parts[-1].stop} classes, and the head has {num_classes}."
        )
    return Contents(layout, parts[-1].stop, first.weight.shape[1], parts, _outline(first) if with_state else None)


def open_part(folder: Path, contents: Contents, part: Part, _stack: contextlib.ExitStack) -> dict[str, Any]:
    saved = _read(folder / part.file, contents.id, with_state=contents.optimizer is not None)
    if saved.weight.shape != (part.stop - part.start, contents.embedding_size):
        raise CheckpointError(f"{folder / part.file} is not the file that rank 0 finds under that name.")
    return {WEIGHT: saved.weight, **{key: saved.state[key] for key in _outline(saved).rows}}


def _ranks(folder: Path, layout: str) -> list[int]:
    pattern = re.compile(r"(0|[1-9]\d*)".join(map(re.escape, layout.split("{}"))))
    return [int(found[1]) for path in folder.iterdir() if (found := pattern.fullmatch(path.name))]


def _read(path: Path, layout: str, *, with_state: bool) -> _Saved:
    with reading(path):
        content, state = compat.load_data(path), {}
        is_current = layout == _WHOLE_RUN
        weight = content["state_dict_softmax_fc"] if is_current else content
        weight = weight["weight"] if layout in (_WHOLE_RUN, _STATE_DICT) else weight
        if not isinstance(weight, Tensor) or weight.dim() != 2 or not weight.is_floating_point():
            raise ValueError("it holds no matrix of centres")
        if is_current and with_state:
            optimizer = content["state_optimizer"]
            state = optimizer["state"].get(optimizer["param_groups"][-1]["params"][-1], {})
    if not is_current and with_state:
        with reading(path := path.with_stem(f"{path.stem}_mom")):
            state = {"momentum_buffer": compat.load_data(path).detach()}
    for key, value in state.items():
        if key != "step" and value is not None and getattr(value, "shape", None) != weight.shape:
            raise CheckpointError(f"{path} has no {key} for each of its classes. Load it without the optimizer.")
    return _Saved(weight.detach(), state, (content.get("epoch"), content.get("global_step")) if is_current else ())


def _outline(saved: _Saved) -> OptimizerState:
    rows = sorted(key for key, value in saved.state.items() if key != "step" and value is not None)
    scalars = {"step": Scalar(float(saved.state["step"]), "float32")} if "step" in saved.state else {}
    return OptimizerState("Adam" if "exp_avg" in rows else "SGD" if rows or scalars else None, rows, scalars)
