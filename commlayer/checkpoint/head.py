"""`PartialFC.save` and `PartialFC.load`: a checkpoint of the head, and of an optimizer's state for its weight."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from commlayer.checkpoint import insightface, loading, objects, saving
from commlayer.checkpoint.manifest import Saved
from commlayer.checkpoint.together import Folder, Together
from commlayer.errors import CheckpointError
from commlayer.shard_tensor import mark_state_dicts

_OPTIMIZER = "head's optimizer"


class _WeightState:
    """An optimizer's state for the head's weight alone."""

    loads_in_place = True

    def __init__(self, head: Any, optimizer: Optimizer) -> None:
        self._weight, self._optimizer = head.weight, optimizer

    def state_dict(self) -> dict[str, Any]:
        return objects.ParameterState(self._weight, self._optimizer.state.get(self._weight, {}))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        options, present = _group_of(self._weight, self._optimizer), self._optimizer.state.get(self._weight, {})
        # torch keeps scalars on the CPU, except for these two options.
        device = self._weight.device if options.get("fused") or options.get("capturable") else "cpu"
        for key, t in state.items():
            if isinstance(t, Tensor) and t.dim() == 0 and t is not present.get(key):
                state[key] = t.to(device)
        self._optimizer.state[self._weight] = state
        mark_state_dicts(self._optimizer)


class _Centres:
    """A head without its margin, for a checkpoint that has another."""

    loads_in_place = True

    def __init__(self, head: Any) -> None:
        self._head = head

    def state_dict(self) -> dict[str, Any]:
        return {key: t for key, t in self._head.state_dict().items() if not key.startswith("margin.")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._head.load_state_dict({key: state[key] for key in self.state_dict()}, strict=False)


def save(head: Any, folder: Folder, optimizer: Optimizer | None) -> None:
    together, path = _begin("PartialFC.save", head, folder, optimizer)
    about = {name: int(getattr(head, name)) for name in ("num_classes", "embedding_size", "sub_centers")}
    held = None if optimizer is None else {"kind": _kind_of(optimizer) if optimizer.state.get(head.weight) else None}
    state = {"head": head} if optimizer is None else {"head": head, _OPTIMIZER: _WeightState(head, optimizer)}
    saving.write(together, path, state, about | {"margin": type(head.margin).__name__, "optimizer": held})


def load(head: Any, folder: Folder, optimizer: Optimizer | None, *, extend: bool) -> None:
    together, path = _begin("PartialFC.load", head, folder, optimizer)

    def find() -> Saved:
        if layout := insightface.layout_in(path):
            return insightface.inspect(path, layout, head.num_classes, with_state=optimizer is not None, extend=extend)
        return loading.inspect(path)

    def state_for(saved: Saved) -> dict[str, Any]:
        if saved.head is not None:
            _require_fit(head, path, saved, optimizer, extend)
        elif optimizer is not None:
            raise CheckpointError(f"{path} holds a training. Restore its optimizer with checkpoint.load.")
        has_margin = saved.head is None or saved.head["margin"] == type(head.margin).__name__
        state: dict[str, Any] = {"head": head if has_margin else _Centres(head)}
        return state if optimizer is None else state | {_OPTIMIZER: _WeightState(head, optimizer)}

    loading.restore(together, path, find, state_for, random_state=False, extend=extend)


def _begin(call: str, head: Any, folder: Folder, optimizer: Optimizer | None) -> tuple[Together, Path]:
    if optimizer is not None and not _group_of(head.weight, optimizer):
        raise ValueError(
            f"{call} on rank {head.comm.rank}: this {type(optimizer).__name__} does not hold the head's weight. Pass "
            "the optimizer that was given head.parameters()."
        )
    if len(set(given := head.comm.all_gather_object(optimizer is not None))) > 1:
        raise ValueError(
            f"{call}: rank {given.index(True)} passed an optimizer, but rank {given.index(False)} did not. Each holds "
            "other rows of its state, so all must."
        )
    together = Together(head.comm, call)
    return together, together.begin(folder, {})


def _require_fit(head: Any, folder: Path, saved: Saved, optimizer: Optimizer | None, extend: bool) -> None:
    about: Any = saved.head
    classes, size = about["num_classes"], about["embedding_size"]
    can_extend = classes < head.num_classes and size == head.embedding_size
    if (classes, size) != (head.num_classes, head.embedding_size) and not (extend and can_extend):
        raise CheckpointError(
            f"{folder} holds {classes} classes of size {size}, but the head has {head.num_classes} of size "
            f"{head.embedding_size}. Build the head with those{', or pass extend=True' if can_extend else ''}."
        )
    if about["sub_centers"] != head.sub_centers:
        raise CheckpointError(f"{folder} has sub_centers = {about['sub_centers']}, but the head {head.sub_centers}.")
    if optimizer is None:
        return
    if about["optimizer"] is None or about["optimizer"]["kind"] not in (None, _kind_of(optimizer)):
        held = "no optimizer state" if about["optimizer"] is None else f"the state of {about['optimizer']['kind']}"
        raise CheckpointError(f"{folder} holds {held}. Load it without this {type(optimizer).__name__}.")
    keys = [key for key, _ in saved.sections["objects"][_OPTIMIZER].get("dict", [[]])[0]]
    if _group_of(head.weight, optimizer).get("amsgrad") and keys and "max_exp_avg_sq" not in keys:
        raise CheckpointError("The optimizer's state was saved without amsgrad. Turn that off, or load without it.")


def _group_of(weight: Tensor, optimizer: Optimizer) -> dict[str, Any]:
    """Return the group that holds the weight, or an empty one."""
    groups = getattr(optimizer, "param_groups", ())
    return next((group for group in groups if any(p is weight for p in group["params"])), {})


def _kind_of(optimizer: Optimizer) -> str:
    """Name the kind of an optimizer's state. A subclass has the state of its torch base, and AdamW has Adam's."""
    bases = (base for base in type(optimizer).__mro__ if base is not torch.optim.Optimizer)
    name = next((base for base in bases if base.__module__.startswith("torch.optim.")), type(optimizer)).__name__
    return "Adam" if name == "AdamW" else name
