"""The stateful objects in a checkpoint: their state dicts, and which of their tensors are sharded."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlayer import compat, shards
from commlayer.checkpoint.tree import Place, shown
from commlayer.errors import CheckpointError
from commlayer.nn.shard_tensor import ShardTensor


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def state_dict_of(value: Any, key: str) -> Any:
    """Return an object's state dict, with an optimizer's state for a head marked as sharded."""
    for part in value.modules() if isinstance(value, torch.nn.Module) else ():
        if isinstance(part, shards.Sharded) and not isinstance(part.weight, torch.nn.Parameter):
            raise CheckpointError(f"{shown((key,))} has a head with a parametrized weight, whose rows cannot be told.")
    saved = compat.unwrapped(value).state_dict()
    for index, head in heads_in(value, saved).items():
        if index in saved["state"]:
            state = saved["state"][index].items()
            saved["state"][index] = {name: _marked(t, head, (key, "state", index, name)) for name, t in state}
    return saved


def heads_in(optimizer: Any, saved: Any) -> dict[Any, shards.Sharded]:
    """Return the heads whose weights an optimizer holds, by the weight's key in its state dict ``saved``."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return {}
    keys, parameters = (
        [each for group in groups for each in group["params"]]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    owners = shards.owners()
    return {key: owners[p] for key, p in zip(keys, parameters, strict=True) if p in owners}


def _marked(value: Any, head: shards.Sharded, place: Place) -> Any:
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    if value.shape != head.weight.shape:
        raise CheckpointError(
            f"{shown(place)} is neither a number nor shaped like the head's weight, so it cannot be divided among "
            "other ranks. Give the head another optimizer."
        )
    return value if isinstance(value, ShardTensor) else ShardTensor.mark(value.to_dense(), head)


class Target:
    """An object that is about to be restored."""

    def __init__(self, value: Any, key: str) -> None:
        self.value, self._key = compat.unwrapped(value), key
        self._present = self.value.state_dict()
        self._heads = heads_in(value, self._present)

    def present(self, place: Place) -> Any:
        try:
            return functools.reduce(lambda node, key: node[key], place[1:], self._present)
        except (LookupError, TypeError):
            return None

    def rows(self, place: Place, total: int, width: int) -> range:
        """Return this rank's rows of a saved matrix."""
        if isinstance(t := self.present(place), ShardTensor) and t.place is not None:
            candidates = {(range(t.place[0], t.place[0] + len(t)), t.place[1], t.shape[1])}
        elif len(place) > 2 and place[2] in self._heads:
            candidates = {_layout(self._heads[place[2]])}
        else:  # For example, an optimizer that has no state yet, nested in another object.
            candidates = {_layout(head) for head in shards.owners().values()}
        if len(fitting := [rows for rows, *shape in candidates if shape == [total, width]]) != 1:
            here = " or ".join(f"{rows} of size {size}" for _, rows, size in candidates) or "none"
            raise CheckpointError(
                f"{shown(place)} was saved for a head with {total} centres of size {width}, but here there are {here}. "
                "Build the head as it was. To add classes, use head.save() and head.load(extend=True)."
            )
        return fitting[0]

    def check(self, saved: Any) -> None:
        """Refuse a mismatch now, which ``load_state_dict`` would refuse only after overwriting part of the object."""
        theirs, ours = _outline(self.value, saved), _outline(self.value, self._present)
        for name, t, parameter in _moments(self.value, saved):
            theirs[name], ours[name] = f"shape {list(t.shape)}", f"shape {list(parameter.shape)}"
        for name in {**theirs, **ours}:
            if theirs.get(name, "nothing") != ours.get(name, "nothing"):
                raise CheckpointError(
                    f"{shown((self._key,))} does not fit: for {name}, the checkpoint has {theirs.get(name, 'nothing')} "
                    f"and this {type(self.value).__name__} has {ours.get(name, 'nothing')}. Build it as it was saved."
                )


def _moments(optimizer: Any, saved: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the saved optimizer tensors that must have their parameter's shape, each with that parameter."""
    if isinstance(optimizer, torch.optim.Optimizer):
        for theirs, ours in zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False):
            for key, parameter in zip(theirs["params"], ours["params"], strict=False):
                for name in ("momentum_buffer", "exp_avg", "exp_avg_sq"):
                    t = saved["state"].get(key, {}).get(name)
                    if isinstance(t, Tensor) and type(optimizer).__module__.startswith(("torch.", "commlayer.")):
                        yield f"{name} of parameter {key}", t, parameter


def _layout(head: shards.Sharded) -> tuple[range, int, int]:
    start, count = head.class_range.start * head.sub_centers, len(head.weight)
    return range(start, start + count), head.num_classes * head.sub_centers, head.weight.shape[1]


def _outline(value: Any, state: Any) -> dict[str, str]:
    if not isinstance(state, Mapping):
        return {}
    if isinstance(value, torch.optim.Optimizer):
        return {
            f"group {i}": f"{len(group['params'])} parameters" for i, group in enumerate(state.get("param_groups", ()))
        }
    if not isinstance(value, torch.nn.Module):
        return {}
    # A layer's own loader may resize a buffer, and a lazy layer's parameters have no size yet.
    sized = {name for name, p in value.named_parameters(remove_duplicate=False) if not torch.nn.parameter.is_lazy(p)}
    return {name: f"shape {list(t.shape)}" if name in sized else "an entry" for name, t in state.items()}


def random_state(device: torch.device) -> dict[str, Any]:
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state(), "gpu": on_gpu}


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and state["gpu"] is not None:
        torch.cuda.set_rng_state(state["gpu"], device)
