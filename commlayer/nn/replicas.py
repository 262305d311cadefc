"""Keeps a model's replicas equal, for loops that use no wrapper."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from commlayer import compat, dynamo, shards
from commlayer.core import collectives
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import MismatchError

# Codes for a gradient's layout, of which the ranks take the maximum. A sparse gradient's code is its sparse_dim.
_NONE, _DENSE = 0, 255


@dynamo.untraced
def broadcast_parameters(module: torch.nn.Module, src: int = 0, *, comm: Communicator | None = None) -> None:
    """Overwrite the parameters and buffers with rank ``src``'s. The shard of a `PartialFC` stays as it is."""
    comm = comm or current()
    comm.broadcast_many(_replicated("broadcast_parameters", module, comm), src)


@torch.no_grad()
@dynamo.untraced
def average_gradients(module: torch.nn.Module, *, comm: Communicator | None = None) -> None:
    """Average the gradients over the ranks, in few calls, apart from that of a `PartialFC`'s shard.

    A gradient that is None on some ranks counts as zero there. One that is None on all of them stays None.
    """
    comm = comm or current()
    own = _not_replicated("average_gradients", module)
    parameters = [parameter for parameter in module.parameters() if id(parameter) not in own]
    forms = torch.tensor([_form(parameter.grad) for parameter in parameters], dtype=torch.uint8, device="cpu")
    dense = []
    for parameter, form in zip(parameters, comm.all_reduce(forms, "max").tolist(), strict=True):
        if form == _NONE:
            continue
        grad = _zeros(parameter, form) if parameter.grad is None else parameter.grad
        if form == _DENSE:
            dense.append(grad := grad.to_dense())
        else:
            collectives.all_reduce_sparse(comm.context, grad)
            grad = grad / comm.world_size
        parameter.grad = grad
    comm.all_reduce_many(dense, "avg")


@dynamo.untraced
def average_parameters(module: torch.nn.Module, *, comm: Communicator | None = None) -> None:
    """Make the replicas equal. Call this before evaluating or saving, under an algorithm that averages weights.

    Trained parameters and floating-point buffers are averaged, and the rest are copied from rank 0. The shard of a
    `PartialFC` stays as it is.
    """
    comm = comm or current()
    state = _replicated("average_parameters", module, comm)
    averaged = {t for t in module.buffers() if t.is_floating_point()}
    averaged |= {p for p in module.parameters() if p.requires_grad}
    # Average the differences from rank 0's values, so that values which are already equal stay exactly as they are.
    with torch.no_grad():
        own = {t: t.clone() for t in state if t in averaged}
        comm.broadcast_many(state)
        differences = [mine.sub(t).masked_fill_(mine == t, 0) for t, mine in own.items()]
        for t, difference in zip(own, comm.all_reduce_many(differences, "avg"), strict=True):
            t.add_(difference)
    for part in module.modules():
        if algorithm := getattr(shards.wrappers.get(id(part)), "commlayer_algorithm", None):
            algorithm.start_interval()


def require_alike(call: str, tensors: Mapping[str, Tensor], comm: Communicator) -> None:
    """Raise on all ranks unless they have the same names, dtypes and shapes."""
    everyone = comm.all_gather_object([f"{name} {t.dtype}{list(t.shape)}" for name, t in tensors.items()])
    for rank, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            pairs = zip([*everyone[0], "nothing"], [*theirs, "nothing"], strict=False)
            first, other = next(pair for pair in pairs if pair[0] != pair[1])
            raise MismatchError(
                f"{call}: the model has {first} on rank 0, but {other} on rank {rank}. "
                "Build the same model on every rank."
            )


def _replicated(call: str, module: torch.nn.Module, comm: Communicator) -> list[Tensor]:
    """Return the replicated parameters and buffers, once the ranks have checked that theirs are alike."""
    own = _not_replicated(call, module)
    state = {name: t for name, t in (*module.named_parameters(), *module.named_buffers()) if id(t) not in own}
    require_alike(call, state, comm)
    return list(state.values())


def _not_replicated(call: str, module: torch.nn.Module) -> set[int]:
    """Return the ids of the heads' shards, and of what DDP has been told to ignore."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"{call}: module is a {type(module).__name__}. Pass the torch.nn.Module itself.")
    own = {id(part.weight) for part in module.modules() if isinstance(part, shards.Sharded)}
    for part in module.modules():
        if excluded := compat.excluded_from_ddp(part):
            own |= {id(t) for name, t in (*part.named_parameters(), *part.named_buffers()) if name in excluded}
    return own


def _form(grad: Tensor | None) -> int:
    return _NONE if grad is None else grad.sparse_dim() if grad.is_sparse else _DENSE


def _zeros(parameter: Tensor, form: int) -> Tensor:
    if form == _DENSE:
        return torch.zeros_like(parameter)
    indices, values = parameter.new_empty((form, 0), dtype=torch.int64), parameter.new_empty(0, *parameter.shape[form:])
    return compat.sparse_tensor(indices, values, parameter.shape)
