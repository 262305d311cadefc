"""Horovod's async calls, which return a handle. Autograd does not see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer import compat, dynamo
from commlayer.backend import ReduceOp
from commlayer.core.arguments import ArgumentChecker
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.errors import UnsupportedError
from commlayer.horovod.basics import Adasum, Average, Max, Min, Product, Sum, global_process_set, matcher
from commlayer.horovod.matching import Request

_OPS = {Average: ReduceOp.AVG, Sum: ReduceOp.SUM, Min: ReduceOp.MIN, Max: ReduceOp.MAX, Product: ReduceOp.PROD}


def poll(handle: Work[Any]) -> bool:
    return handle.is_completed()


def synchronize(handle: Work[Any]) -> Any:
    """Wait for a call, and return its result."""
    return handle.wait()


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Work[Tensor]:
    return allreduce_async_(_copy(tensor), average, name, op, prescale_factor, postscale_factor, process_set)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Work[Tensor]:
    scales = prescale_factor, postscale_factor
    return _reduction("allreduce", _allreduce, [tensor], name, chosen_op(op, average), scales, process_set)


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Work[tuple[Tensor, ...]]:
    copies = [_copy(t) for t in tensors]
    return grouped_allreduce_async_(copies, average, name, op, prescale_factor, postscale_factor, process_set)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Work[tuple[Tensor, ...]]:
    op, scales = chosen_op(op, average), (prescale_factor, postscale_factor)
    return _reduction("grouped_allreduce", _grouped_allreduce, list(tensors), name, op, scales, process_set)


def sparse_allreduce_async(
    tensor: Tensor, name: str, op: int, process_set: Any = global_process_set
) -> Callable[[], Tensor]:
    """Return a function that waits for the sum or average of a sparse tensor."""
    if chosen_op(op, None) not in (Sum, Average):
        raise ValueError(f"{name} is sparse, so its op must be hvd.Sum or hvd.Average.")
    tensor, divisor = tensor.detach().coalesce(), matcher().comm.world_size if op == Average else 1
    indices = allgather_async(tensor.indices().T, f"{name}.indices", process_set)
    values = allgather_async(tensor.values(), f"{name}.values", process_set)

    def result() -> Tensor:
        total = values.wait() if divisor == 1 else values.wait() / divisor
        return compat.sparse_tensor(indices.wait().T, total, tensor.shape)

    return result


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Work[Tensor]:
    check = _checks("reducescatter", tensor)
    check.rows(check.tensor(tensor))
    tensor, scales = tensor if prescale_factor == 1 else _copy(tensor), (prescale_factor, postscale_factor)
    return _reduction("reducescatter", _reducescatter, [tensor], name, chosen_op(op, None), scales, process_set)


def allgather_async(tensor: Tensor, name: str | None = None, process_set: Any = global_process_set) -> Work[Tensor]:
    """Start joining the ranks' tensors on dim 0. Row counts may differ between ranks."""
    return matcher(process_set).submit(allgather_request(tensor), name)


def allgather_request(tensor: Tensor) -> Request:
    _checks("allgather", tensor)
    return Request("allgather", _allgather, [tensor], _row(tensor), info=len(tensor) if tensor.dim() else 1)


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: Any = global_process_set
) -> Work[Tensor]:
    return broadcast_async_(_copy(tensor), root_rank, name, process_set)


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: Any = global_process_set
) -> Work[Tensor]:
    root = _checks("broadcast", tensor, written=True).root(root_rank, "root_rank")
    request = Request("broadcast", _broadcast, [tensor], f"{_layout([tensor])}, root {root}", (root,))
    return matcher(process_set).submit(request, name)


def alltoall_async(
    tensor: Tensor, splits: Any = None, name: str | None = None, process_set: Any = global_process_set
) -> Work[tuple[Tensor, Tensor]]:
    """Start an all-to-all. Its result is the rows that arrived, and how many came from each rank."""
    check = _checks("alltoall", tensor)
    sent = check.splits(splits if splits is not None and len(splits) else None, check.tensor(tensor))
    if splits is None and len(tensor) % check.world_size:
        raise check.wrong_value(f"{len(tensor)} rows do not divide among {check.world_size} ranks. Pass splits.")
    like = splits if isinstance(splits, Tensor) else torch.empty(0, dtype=torch.int32, device="cpu")
    return matcher(process_set).submit(Request("alltoall", _alltoall, [tensor, like], _row(tensor), info=sent), name)


def chosen_op(op: int | None, average: bool | None) -> int:
    if op is not None and average is not None:
        raise ValueError("Pass op or average, not both.")
    if op == Adasum:
        raise UnsupportedError("Adasum is not available. Use hvd.Average, and scale the learning rate by hvd.size().")
    if op is not None and op not in _OPS:
        raise ValueError(f"op is {op!r}. Use hvd.Average, hvd.Sum, hvd.Min, hvd.Max or hvd.Product.")
    if op is None:
        return Average if average is None or average else Sum
    return op


@dynamo.untraced
def _checks(kind: str, *tensors: Tensor, written: bool = False) -> ArgumentChecker:
    """Check the arguments on the caller's thread, since a call must run once the ranks have matched it."""
    check = matcher().comm.context.checks[kind]
    for t in tensors:
        if not isinstance(t, Tensor):
            raise check.wrong_type(f"tensor is of type {type(t).__name__}. Pass a torch tensor.")
        check.tensor(t, "tensor", written=written)
    return check


def _copy(t: Tensor) -> Tensor:
    return t.detach().clone() if isinstance(t, Tensor) else t


def _layout(tensors: list[Tensor]) -> str:
    return ", ".join(f"{t.dtype} {list(t.shape)}" for t in tensors)


def _row(t: Tensor) -> str:
    return f"{t.dtype} rows of {list(t.shape[1:])}"


@dynamo.untraced
def _reduction(
    kind: str, run: Any, tensors: list[Tensor], name: str | None, op: int, scales: tuple[float, float], process_set: Any
) -> Work[Any]:
    check, ours, (before, after) = _checks(kind, *tensors, written=run is not _reducescatter), _OPS[op], scales
    if ours is ReduceOp.AVG and not all(t.is_floating_point() or t.is_complex() for t in tensors):
        ours, after = ReduceOp.SUM, after / check.world_size  # Horovod's average of integers rounds toward zero.
    for t in tensors:
        check.op(ours, t.dtype)
    request = Request(kind, run, tensors, f"{_layout(tensors)}, {ours}, {before}, {after}", (ours, before, after))
    return matcher(process_set).submit(request, name)


def _scale(tensors: list[Tensor], factor: float) -> None:
    if factor == 1:
        return
    with torch.inference_mode():  # In inference mode, both inference tensors and normal ones may be written.
        for t in tensors:
            if t.is_floating_point() or t.is_complex():
                t.mul_(factor)
            else:
                t.copy_(t.double() * factor)


def _grouped_allreduce(comm: Communicator, requests: list[Request]) -> list[tuple[Tensor, ...]]:
    (op, before, after), tensors = requests[0].options, [t for request in requests for t in request.tensors]
    _scale(tensors, before)
    comm.all_reduce_many(tensors, op)
    _scale(tensors, after)
    return [tuple(request.tensors) for request in requests]


def _allreduce(comm: Communicator, requests: list[Request]) -> list[Tensor]:
    return [t for (t,) in _grouped_allreduce(comm, requests)]


def _reducescatter(comm: Communicator, requests: list[Request]) -> list[Tensor]:
    (op, before, after), tensors = requests[0].options, [request.tensors[0] for request in requests]
    _scale(tensors, before)
    _scale(results := [comm.reduce_scatter(t, op) for t in tensors], after)
    return results


def _broadcast(comm: Communicator, requests: list[Request]) -> list[Tensor]:
    return comm.broadcast_many([request.tensors[0] for request in requests], requests[0].options[0])


def _allgather(comm: Communicator, requests: list[Request]) -> list[Tensor]:
    return [comm.all_gather(request.tensors[0], splits=request.everyone) for request in requests]


def _alltoall(comm: Communicator, requests: list[Request]) -> list[tuple[Tensor, Tensor]]:
    results = []
    for request in requests:
        (t, like), arriving = request.tensors, [sent[comm.rank] for sent in request.everyone]
        results.append((comm.all_to_all(t, request.info, recv_splits=arriving), like.new_tensor(arriving)))
    return results
