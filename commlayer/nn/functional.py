"""Differentiable collectives.

Each leaves its input unchanged, and gives the gradient of the sum of all ranks' losses. Data parallelism averages,
so together they give the gradient of the mean. The backward pass is a collective too: a result must lead to the loss
on every rank or on none. Every backward pass is made of these same functions, so higher derivatives are right.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import ReduceOp
from commlayer.core.communicator import Communicator
from commlayer.core.world import current

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]


class _Linear(torch.autograd.Function):
    """A linear map across ranks, given with its adjoint."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, apply: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.adjoint = adjoint
        return apply(t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None


def _linear(t: Tensor, apply: Callable[[Tensor], Tensor], adjoint: Callable[[Tensor], Tensor]) -> Tensor:
    result: Tensor = _Linear.apply(t, apply, adjoint)  # type: ignore[no-untyped-call]
    return result


def _on(comm: Communicator | None, call: str, t: Tensor) -> Communicator:
    comm = comm or current()
    if not isinstance(t, Tensor):
        raise comm._checks[call].wrong_type(f"t is of type {type(t).__name__}. Only torch tensors have gradients.")
    return comm


def _differentiable_op(comm: Communicator, call: str, op: Any, t: Tensor) -> ReduceOp:
    check = comm._checks[call]
    chosen = check.op(op, t.dtype)
    if chosen not in (ReduceOp.SUM, ReduceOp.AVG) and t.requires_grad and torch.is_grad_enabled():
        raise check.wrong_value(
            f"op {chosen} has no gradient here; sum and avg do. Detach t, or all_gather it and reduce locally."
        )
    return chosen


def _copy(t: Tensor) -> Tensor:
    return t.clone(memory_format=torch.contiguous_format)


def all_reduce(t: Tensor, op: Any = "sum", *, comm: Communicator | None = None) -> Tensor:
    """Give the reduction of ``t`` over all ranks. Only ``sum`` and ``avg`` take a ``t`` that requires a gradient."""
    on = _on(comm, "all_reduce", t)
    op = _differentiable_op(on, "all_reduce", op, t)
    return _linear(t, lambda x: on.all_reduce(_copy(x), op), lambda grad: all_reduce(grad, op, comm=on))


def all_gather(
    t: Tensor, *, splits: Sequence[int] | None = None, uneven: bool = False, comm: Communicator | None = None
) -> Tensor:
    """Join the ranks' tensors on dim 0. Row counts may differ with ``splits`` or ``uneven``."""
    on = _on(comm, "all_gather", t)
    shape = t.shape
    if splits is not None:
        splits = on._checks["all_gather"].counts(splits, "splits")
    elif uneven:
        splits = on.all_gather(torch.tensor(shape[0] if shape else 1, device="cpu")).tolist()
    return _linear(
        t,
        lambda x: on.all_gather(x, splits=splits),
        lambda grad: reduce_scatter(grad, splits=splits, comm=on).reshape(shape),
    )


def reduce_scatter(
    t: Tensor, op: Any = "sum", *, splits: Sequence[int] | None = None, comm: Communicator | None = None
) -> Tensor:
    """Give this rank's rows of the reduction, split by ``splits`` or as ``torch.tensor_split`` does."""
    on = _on(comm, "reduce_scatter", t)
    op = _differentiable_op(on, "reduce_scatter", op, t)
    check = on._checks["reduce_scatter"]
    rows = check.splits(splits, check.tensor(t))

    def adjoint(grad: Tensor) -> Tensor:
        return all_gather(grad / on.world_size if op is ReduceOp.AVG else grad, splits=rows, comm=on)

    return _linear(t, lambda x: on.reduce_scatter(x, op, splits=rows), adjoint)


def broadcast(t: Tensor, src: int = 0, *, comm: Communicator | None = None) -> Tensor:
    """Give rank ``src``'s ``t``. The others pass a placeholder of its shape and dtype, whose gradient is zero."""
    on = _on(comm, "broadcast", t)
    if torch.is_grad_enabled() and (t.is_floating_point() or t.is_complex()):
        # A placeholder seldom requires a gradient, yet its rank has to join the backward pass if any other does.
        needed = on.all_reduce(torch.tensor(t.requires_grad, device="cpu"), "max")
        if needed and not t.requires_grad:
            t = t.detach().requires_grad_()

    def adjoint(grad: Tensor) -> Tensor:
        total = all_reduce(grad, comm=on)
        return total.where(total.new_full((), on.rank == src, dtype=torch.bool), 0)

    return _linear(t, lambda x: on.broadcast(_copy(x), src), adjoint)


def all_to_all(
    t: Tensor,
    splits: Sequence[int] | None = None,
    *,
    recv_splits: Sequence[int] | None = None,
    comm: Communicator | None = None,
) -> Tensor:
    """Send ``splits[r]`` rows to rank ``r``, and give the rows that arrived, in rank order."""
    on = _on(comm, "all_to_all", t)
    check = on._checks["all_to_all"]
    sent = check.splits(splits, check.tensor(t))
    if recv_splits is None:
        arriving = on.all_to_all(torch.tensor(sent, device="cpu"), recv_splits=[1] * on.world_size).tolist()
    else:
        arriving = check.counts(recv_splits, "recv_splits")
    return _linear(
        t,
        lambda x: on.all_to_all(x, sent, recv_splits=arriving),
        lambda grad: all_to_all(grad, arriving, recv_splits=sent, comm=on),
    )
