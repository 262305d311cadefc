"""Horovod's broadcasts of parameters, optimizer state and objects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from torch import Tensor

from commlayer import shards
from commlayer.core import pickles
from commlayer.horovod import asynchronous, blocking
from commlayer.horovod.basics import global_process_set, matcher, rank
from commlayer.shard_tensor import ShardTensor
from commlayer.shards import parameters_of

T = TypeVar("T")


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrite a state dict, named parameters or plain tensors with the root's. A head's shard keeps its own rows."""
    items = (
        params.items() if isinstance(params, Mapping) else (p if isinstance(p, tuple) else (None, p) for p in params)
    )
    sharded = {weight.untyped_storage().data_ptr() for weight in shards.divided() if weight.numel()}
    replicated = [(name, t) for name, t in items if not _is_shard(t, sharded)]
    for handle in [asynchronous.broadcast_async_(t, root_rank, name) for name, t in replicated]:
        handle.wait()


def _is_shard(t: Any, addresses: set[int]) -> bool:
    return isinstance(t, ShardTensor) or (isinstance(t, Tensor) and t.untyped_storage().data_ptr() in addresses)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Copy the root's options and state to every rank, even to one that has no state yet.

    Horovod creates missing state by a step with zero gradients, which decays the weights and counts as a step. This
    does the same if the root has no state, so that a script trains as before. ``model`` shows which gradients are
    sparse.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("broadcast_optimizer_state: LBFGS cannot take a step without a closure. Use broadcast_object.")
    parameters, sharded = parameters_of(optimizer), shards.divided()
    replicated = {index: p for index, p in enumerate(parameters) if p not in sharded}
    options = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    states = {index: optimizer.state[p] for index, p in replicated.items() if p in optimizer.state}
    outline = {
        i: {key: _TensorSpec(v.shape, v.dtype, v.is_cpu) if isinstance(v, Tensor) else v for key, v in s.items()}
        for i, s in states.items()
    }
    has_state, options, outline = broadcast_object((bool(optimizer.state), options, outline), root_rank)
    if rank() != root_rank:
        for group, values in zip(optimizer.param_groups, options, strict=True):
            group.update(values)
        for index, p in replicated.items():
            optimizer.state.pop(p, None)
            for key, value in outline.get(index, {}).items():
                optimizer.state[p][key] = value.empty(p.device) if isinstance(value, _TensorSpec) else value
    if not has_state:
        _step_with_zeros(optimizer, parameters, model)
    named = [(f"{key}.{i}", v) for i, p in replicated.items() for key, v in optimizer.state.get(p, {}).items()]
    broadcast_parameters([(name, v) for name, v in named if isinstance(v, Tensor)], root_rank)


@pickles.plain
class _TensorSpec(NamedTuple):
    """A tensor's shape and dtype, from which a rank without state can allocate it."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu" if self.is_cpu else device)


def _step_with_zeros(optimizer: Any, parameters: list[Tensor], model: torch.nn.Module | None) -> None:
    embeddings = (m for m in (model.modules() if model else ()) if isinstance(m, torch.nn.Embedding) and m.sparse)
    sparse = {m.weight for m in embeddings} if isinstance(optimizer, torch.optim.SGD) else set()
    for p in parameters:
        if p.requires_grad:
            is_sparse = p in sparse or isinstance(optimizer, torch.optim.SparseAdam)
            p.grad = torch.zeros_like(p).to_sparse(1) if is_sparse else torch.zeros_like(p)
    getattr(optimizer, "local_step", optimizer.step)()


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None, process_set: Any = global_process_set) -> T:
    """Return the root's object. It travels pickled, and signed with the job's secret."""
    root = matcher(process_set).comm.context.checks["broadcast_object"].root(root_rank, "root_rank")
    size = torch.tensor(len(payload := _pickled(obj if rank() == root else None)), device="cpu")
    blocking.broadcast_(size, root, name and f"{name}.size")
    payload = blocking.broadcast_(payload if rank() == root else payload.new_empty(int(size)), root, name)
    return obj if rank() == root else _unpickled(payload, root)


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """Return every rank's object, in rank order. They travel pickled, and signed with the job's secret."""
    request = asynchronous.allgather_request(_pickled(obj))
    payloads = matcher().submit(request, name).wait()
    return [_unpickled(payload, sender) for sender, payload in enumerate(payloads.split(request.everyone))]


def _pickled(obj: object) -> Tensor:
    """Use cloudpickle, as Horovod does, since programs also send lambdas and local classes."""
    return torch.frombuffer(pickles.dumps(obj, matcher().comm.context.key, cloudpickle.Pickler), dtype=torch.uint8)


def _unpickled(payload: Tensor, sender: int) -> Any:
    return pickles.loads(payload.numpy().data, matcher().comm.context.key, sender)
