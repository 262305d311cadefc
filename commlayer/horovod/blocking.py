"""Horovod's blocking calls. Those that leave their input unchanged have Horovod's gradients.

These differ from `commlayer.nn.functional`: the backward passes of ``allgather`` and ``broadcast`` average, and that of
``reducescatter`` is ``size()`` times as large.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from commlayer import dynamo
from commlayer.core.work import Work
from commlayer.horovod import asynchronous
from commlayer.horovod.basics import Average, Sum, global_process_set, matcher, rank, size
from commlayer.horovod.compression import Compression
from commlayer.horovod.matching import Request

T = TypeVar("T")


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], gradient: Callable[..., Any], *_inputs: Tensor) -> Any:
        ctx.gradient = gradient
        return run()

    @staticmethod
    @dynamo.untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        result = ctx.gradient(*grads)
        return None, None, *(result if isinstance(result, list) else [result])


@dynamo.untraced
def _with_gradient(handle: Work[T], gradient: Callable[..., Any], *inputs: Tensor) -> T:
    return cast(T, _WithGradient.apply(handle.wait, gradient, *inputs))  # type: ignore[no-untyped-call]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Tensor:
    """Return the average over all ranks, or the reduction that ``op`` names."""
    (tensor, context), options = compression.compress(tensor), (op, prescale_factor, postscale_factor)
    handle = asynchronous.allreduce_async(tensor, average, name, *options, process_set)
    total = _with_gradient(handle, lambda grad: allreduce(grad, average, None, Compression.none, *options), tensor)
    result: Tensor = compression.decompress(total, context)
    return result


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> Tensor:
    asynchronous.allreduce_async_(tensor, average, name, op, prescale_factor, postscale_factor, process_set).wait()
    return tensor


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> list[Tensor]:
    compressed, options = [compression.compress(t) for t in tensors], (op, prescale_factor, postscale_factor)
    inputs = [t for t, _ in compressed]
    handle = asynchronous.grouped_allreduce_async(inputs, average, name, *options, process_set)
    totals = _with_gradient(
        handle, lambda *grads: grouped_allreduce(grads, average, None, Compression.none, *options), *inputs
    )
    return [compression.decompress(total, context) for total, (_, context) in zip(totals, compressed, strict=True)]


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> tuple[Tensor, ...]:
    options = op, prescale_factor, postscale_factor, process_set
    return asynchronous.grouped_allreduce_async_(tensors, average, name, *options).wait()


def allgather(tensor: Tensor, name: str | None = None, process_set: Any = global_process_set) -> Tensor:
    """Join the ranks' tensors on dim 0. Row counts may differ."""
    request = asynchronous.allgather_request(tensor)
    handle: Work[Tensor] = matcher(process_set).submit(request, name)
    handle.wait()
    rows, shape = request.everyone, tensor.shape
    return _with_gradient(handle, lambda grad: allreduce(grad).split(rows)[rank()].reshape(shape), tensor)


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None, process_set: Any = global_process_set) -> Tensor:
    handle = asynchronous.broadcast_async(tensor, root_rank, name, process_set)
    share = 1 if rank() == root_rank else 0
    return _with_gradient(handle, lambda grad: allreduce(grad) * share, tensor)


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: Any = global_process_set
) -> Tensor:
    asynchronous.broadcast_async_(tensor, root_rank, name, process_set).wait()
    return tensor


def alltoall(tensor: Tensor, splits: Any = None, name: str | None = None, process_set: Any = global_process_set) -> Any:
    """Return the rows that arrived. With ``splits``, also give how many came from each rank."""
    handle = asynchronous.alltoall_async(tensor, splits, name, process_set)
    arriving = handle.wait()[1]
    results = _with_gradient(handle, lambda grad, _: alltoall(grad, arriving)[0], tensor)
    return results[0] if splits is None else results


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Return this rank's rows of the reduction. The first ranks take the remainder."""
    tensor, context = compression.compress(tensor)
    handle = asynchronous.reducescatter_async(tensor, name, op, process_set, prescale_factor, postscale_factor)
    factor = prescale_factor * postscale_factor * (size() if op == Sum else 1)
    result: Tensor = compression.decompress(_with_gradient(handle, lambda g: allgather(g * factor), tensor), context)
    return result


def barrier(process_set: Any = global_process_set) -> None:
    request = Request("barrier", lambda _comm, requests: [None] * len(requests), [])
    matcher(process_set).submit(request, None).wait()
