"""The objects in a state: their state dicts, the roles of their tensors, and whether a checkpoint fits them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from commlayer import compat, shards
from commlayer.errors import CheckpointError
from commlayer.shard_tensor import ShardTensor, mark_state_dicts

#: The keys and indices that lead to a value.
Place = tuple[Any, ...]
#: Stands for optimizer state that another rank holds.
ELSEWHERE = object()


def shown(place: Place) -> str:
    return "state" + "".join(f"[{key!r}]" for key in place)


class Generator(NamedTuple):
    kind: type
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    #: Makes a generator that can take this state. A GPU's state is far shorter than a CPU's.
    new: Callable[[Any], Any]


_BITS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
GENERATORS = {
    "torch": Generator(
        torch.Generator,
        torch.Generator.get_state,
        torch.Generator.set_state,
        lambda state: torch.Generator("cuda" if len(state) < 1000 else "cpu"),
    ),
    "python": Generator(random.Random, random.Random.getstate, random.Random.setstate, lambda _: random.Random()),
    "numpy": Generator(
        np.random.Generator,
        lambda each: each.bit_generator.state,
        lambda each, state: setattr(each.bit_generator, "state", state),
        lambda state: np.random.Generator(_BITS[state["bit_generator"]]()),
    ),
    "numpy's older": Generator(
        np.random.RandomState,
        lambda each: each.get_state(legacy=False),
        np.random.RandomState.set_state,
        lambda state: np.random.RandomState(_BITS[state["bit_generator"]]()),
    ),
}
_IN_PLACE = {torch.nn.Parameter, *(each.kind for each in GENERATORS.values())}


def random_state(device: torch.device) -> dict[str, Any]:
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state(), "gpu": on_gpu}


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and state["gpu"] is not None:
        torch.cuda.set_rng_state(state["gpu"], device)


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def held_parameters(value: object) -> list[Tensor]:
    if isinstance(value, Optimizer):
        return shards.parameters_of(value)
    return list(value.parameters()) if isinstance(value, torch.nn.Module) else []


def may_overwrite(owner: Any) -> Callable[[Tensor, torch.dtype | None], bool]:
    """Return the test of whether a load may write values of a dtype into a tensor of ``owner``, None for plain data.

    An unknown object's tensors are never overwritten, since they may be aliases of a model's.
    """
    if owner is None:
        return lambda t, _: type(t) is torch.nn.Parameter
    if isinstance(owner, torch.nn.Module):
        addresses = {t.data_ptr() for t in (*owner.parameters(), *owner.buffers()) if _has_address(t)}
        return lambda t, _: t.data_ptr() in addresses
    in_place = isinstance(owner, Optimizer) or getattr(owner, "loads_in_place", False)
    return lambda t, dtype: in_place and dtype in (None, t.dtype)


def _has_address(t: Any) -> bool:
    return type(t) in (Tensor, torch.nn.Parameter) and t.layout is torch.strided


def restored_in_place(value: Any) -> set[int]:
    """Return the ids of the parameters and generators in plain data."""
    if isinstance(value, Mapping | list | tuple):
        return set().union(*map(restored_in_place, value.values() if isinstance(value, Mapping) else value))
    return {id(value)} if type(value) in _IN_PLACE else set()


def algorithms_of(value: Any) -> dict[str, Any]:
    """Return the data-parallel algorithms that train a module or its parts, by the part's name."""
    parts = value.named_modules() if isinstance(value := compat.unwrapped(value), torch.nn.Module) else ()
    found = {name: getattr(shards.wrappers.get(id(part)), "commlayer_algorithm", None) for name, part in parts}
    return {f"{name} {type(each).__name__}": each for name, each in found.items() if each is not None}


def wrapped_parameters(*, averaged: bool) -> set[Tensor]:
    """Return the parameters of the wrappers that average their replicas now and then, or that keep them equal."""
    return {p for each in shards.wrappers.values() if each.averages_weights == averaged for p in each.parameters()}


class ParameterState(dict[str, Any]):
    """An optimizer's state for one parameter. ``like`` gives the device and the rows of state that a load creates."""

    def __init__(self, parameter: Tensor, state: Mapping[str, Any]) -> None:
        head = shards.owners().get(parameter)
        super().__init__({name: _marked(value, head) for name, value in state.items()})
        self.like = _marked(parameter.detach(), head)


def _marked(value: Any, head: shards.Sharded | None) -> Any:
    if head is None or not isinstance(value, Tensor):
        return value
    # torch's SGD keeps the momentum of a sparse gradient sparse.
    return ShardTensor.mark(value.to_dense().as_subclass(Tensor), head) if value.dim() else value


def state_dict_of(value: Any, key: str) -> Any:
    """Return an object's state dict. That of an optimizer has an entry for every parameter."""
    for part in value.modules() if isinstance(value, torch.nn.Module) else ():
        if isinstance(part, shards.Sharded) and not isinstance(part.weight, torch.nn.Parameter):
            raise CheckpointError(f"{shown((key,))} has a head with a parametrized weight, whose rows cannot be told.")
    if is_zero := compat.is_instance(value, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        # Its own state_dict() works only on the rank to which the state has been consolidated.
        saved, local = Optimizer.state_dict(value), value.optim
        own = set(held_parameters(local))
    else:
        saved = compat.unwrapped(value).state_dict()
    if not isinstance(value, Optimizer) or not {"state", "param_groups"} <= saved.keys():
        return saved
    keys, state = [each for group in saved["param_groups"] for each in group["params"]], dict(saved["state"])
    for each, p in zip(keys, held_parameters(value), strict=False):
        held = local.state.get(p, {}) if is_zero else state.get(each, {})
        if isinstance(held, Mapping):
            state[each] = ELSEWHERE if is_zero and p not in own else ParameterState(p, held)
    return saved | {"state": {each: state[each] for each in (*keys, *state) if each in state}}


def load_state_dict(value: Any, saved: Any) -> None:
    if not isinstance(value, Optimizer) or "state" not in saved:
        compat.unwrapped(value).load_state_dict(saved)
        return
    saved["state"] = {key: held for key, held in saved["state"].items() if held is not ELSEWHERE and held != {}}
    value.load_state_dict(saved)
    if not shards.owners().keys().isdisjoint(held_parameters(value)):
        mark_state_dicts(value)
    # torch copies the options. A CUDA graph reads a rate from the tensor that it has captured.
    for group, options in zip(value.param_groups, saved.get("param_groups", ()), strict=False):
        group.update({key: each for key, each in options.items() if isinstance(each, Tensor)})


def heads_in(state: Mapping[str, Any]) -> list[shards.Sharded]:
    """Return the heads that the state's modules and optimizers hold.

    Without any, return all in this process. The state may still hold their rows, in an EMA or in an object of its own.
    """
    owners = shards.owners()
    held = [owners[p] for value in state.values() for p in held_parameters(value) if p in owners] if owners else []
    return held or list(owners.values())


class Roles:
    """Tells how a tensor that differs between ranks is loaded on another number of them."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._heads = {head.weight.shape: head for head in heads_in(state)}
        self._owners = shards.owners()
        averaged = wrapped_parameters(averaged=True)
        #: The replicated parameters and their optimizer state, by address, and whether each may be averaged.
        self._replicated = {p.data_ptr(): True for p in averaged if p not in self._owners}
        for value in state.values():
            for p in held_parameters(value):
                held = value.state.get(p) if isinstance(value, Optimizer) else None
                if p not in self._owners:
                    tensors = p, *(held.values() if isinstance(held, Mapping) else ())
                    self._replicated |= {t.data_ptr(): p in averaged for t in tensors if _has_address(t)}

    def of(self, t: Tensor, in_module: bool) -> dict[str, Any]:
        """Return ``rows``: the first, the total, and whether they are a head's for certain. Or return a ``rule``."""
        if isinstance(t, ShardTensor) and t.place is not None:
            return {"rows": [*t.place, True]}
        if t in self._owners:
            return {"rows": [*self._owners[t].place, True]}
        if (is_averaged := self._replicated.get(t.data_ptr())) is not None:
            rule = "mean" if t.dim() and (t.is_floating_point() or t.is_complex()) else "first"
            return {"rule": rule} if is_averaged else {}
        found: dict[str, Any] = {"rule": "first"} if in_module else {}
        return found | ({"rows": [*self._heads[t.shape].place, False]} if t.shape in self._heads else {})


def require_fit(value: Any, key: str, present: Any, saved: Any) -> None:
    """Refuse a mismatch now, which ``load_state_dict`` would refuse only after overwriting part of the object."""
    value = compat.unwrapped(value)
    theirs, ours = _outline(value, saved), _outline(value, present)
    for name, t, parameter in _moments(value, saved):
        theirs[name], ours[name] = f"shape {list(t.shape)}", f"shape {list(parameter.shape)}"
    for name in {**theirs, **ours}:
        if theirs.get(name, "nothing") != ours.get(name, "nothing"):
            raise CheckpointError(
                f"{shown((key,))} does not fit: for {name}, the checkpoint has {theirs.get(name, 'nothing')} "
                f"and this {type(value).__name__} has {ours.get(name, 'nothing')}. Build it as it was saved."
            )


def _moments(optimizer: Any, saved: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the saved optimizer tensors that must have their parameter's shape, each with that parameter."""
    if isinstance(optimizer, Optimizer) and type(optimizer).__module__.startswith(("torch.", "commlayer.")):
        keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
        for key, parameter in zip(keys, held_parameters(optimizer), strict=False):
            for name in ("momentum_buffer", "exp_avg", "exp_avg_sq"):
                if isinstance(held := saved["state"].get(key), Mapping) and isinstance(held.get(name), Tensor):
                    yield f"{name} of parameter {key}", held[name], parameter


def _outline(value: Any, state: Any) -> dict[str, str]:
    if not isinstance(state, Mapping):
        return {}
    if isinstance(value, Optimizer):
        return {
            f"group {i}": f"{len(group['params'])} parameters" for i, group in enumerate(state.get("param_groups", ()))
        }
    if not isinstance(value, torch.nn.Module):
        return {}
    # A layer's own loader may resize a buffer, and a lazy layer's parameters have no size yet.
    sized = {name for name, p in value.named_parameters(remove_duplicate=False) if not torch.nn.parameter.is_lazy(p)}
    return {name: f"shape {list(t.shape)}" if name in sized else "an entry" for name, t in state.items()}
