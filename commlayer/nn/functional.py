"""Differentiable collectives.

Each leaves its input unchanged, and gives the gradient of the sum of all ranks' losses. Data parallelism averages,
so together they give the gradient of the mean. The backward pass is a collective too: a result must lead to the loss
on every rank or on none. It requires a gradient if any rank's input does, so a rank may pass a plain placeholder.
Every backward pass is such a collective too, so higher derivatives are right.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import ReduceOp
from commlayer.core import rows as row_counts
from commlayer.core.arguments import Op
from commlayer.core.communicator import Communicator
from commlayer.core.world import current

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]


_LINEAR_OPS = (ReduceOp.SUM, ReduceOp.AVG)

Map = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    """A linear map across ranks, given with its adjoint. The adjoint's own adjoint is the map."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, comm: Communicator, apply: Map, adjoint: Map) -> Tensor:
        ctx.comm, ctx.apply_map, ctx.adjoint = comm, apply, adjoint
        return apply(t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():  # create_graph=True
            return _linear(ctx.comm, grad, ctx.adjoint, ctx.apply_map), None, None, None
        return ctx.adjoint(grad), None, None, None


def _linear(
    comm: Communicator,
    t: Tensor,
    apply: Map,
    adjoint: Map,
    any_needs_grad: bool | None = None,
) -> Tensor:
    """Apply a map. Unless the caller knows already, the ranks first find out whether any needs the backward pass."""
    has_gradients = t.is_floating_point() or t.is_complex()
    verdict: Any = any_needs_grad
    if verdict is None and has_gradients:
        verdict = comm.all_reduce(t.new_full((), _needs_grad(t), dtype=torch.uint8), "max")
    # Reading the verdict waits for the GPU, so a rank whose own input settles the matter does not read it.
    if has_gradients and torch.is_grad_enabled() and not t.requires_grad and verdict:
        t = t.detach().requires_grad_()
    result: Tensor = _Linear.apply(t, comm, apply, adjoint)  # type: ignore[no-untyped-call]
    return result


def _needs_grad(t: Tensor) -> bool:
    return t.requires_grad and torch.is_grad_enabled()


def _exchange_counts(comm: Communicator, call: str, t: Tensor, sent: list[int]) -> tuple[list[int], bool]:
    """Tell rank ``r`` of ``sent[r]`` rows. Give the counts that arrive, and whether any rank needs a gradient."""
    x = comm.context.checks[call].tensor(t)
    mine = torch.tensor([[*row_counts.header(x, count), _needs_grad(t)] for count in sent], device="cpu")
    theirs = comm.all_to_all(mine, recv_splits=[1] * comm.world_size)
    return row_counts.rows_in(theirs[:, :-1].tolist(), call), bool(theirs[:, -1].any())


def _on(comm: Communicator | None, call: str, t: Tensor) -> Communicator:
    comm = comm or current()
    if not isinstance(t, Tensor):
        raise comm.context.checks[call].wrong_type(
            f"t is of type {type(t).__name__}. Only torch tensors have gradients."
        )
    return comm


def _differentiable_op(comm: Communicator, call: str, op: Any, t: Tensor) -> Op:
    check = comm.context.checks[call]
    chosen = check.op(op, t.dtype)
    if chosen not in _LINEAR_OPS and _needs_grad(t):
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

    def reduce(x: Tensor) -> Tensor:
        return on.all_reduce(_copy(x), op)

    return _linear(on, t, reduce, reduce, None if op in _LINEAR_OPS else False)


def all_gather(
    t: Tensor, *, splits: Sequence[int] | None = None, uneven: bool = False, comm: Communicator | None = None
) -> Tensor:
    """Join the ranks' tensors on dim 0. Row counts may differ with ``splits`` or ``uneven``."""
    on = _on(comm, "all_gather", t)
    shape, any_needs_grad = t.shape, None
    if splits is not None:
        splits = on.context.checks["all_gather"].counts(splits, "splits")
    elif uneven:
        splits, any_needs_grad = _exchange_counts(on, "all_gather", t, [shape[0] if shape else 1] * on.world_size)
    return _linear(
        on,
        t,
        lambda x: on.all_gather(x, splits=splits),
        lambda grad: on.reduce_scatter(grad, splits=splits).reshape(shape),
        any_needs_grad,
    )


def reduce_scatter(
    t: Tensor, op: Any = "sum", *, splits: Sequence[int] | None = None, comm: Communicator | None = None
) -> Tensor:
    """Give this rank's rows of the reduction, split by ``splits`` or as ``torch.tensor_split`` does."""
    on = _on(comm, "reduce_scatter", t)
    op = _differentiable_op(on, "reduce_scatter", op, t)
    check = on.context.checks["reduce_scatter"]
    rows = check.splits(splits, check.tensor(t))

    def adjoint(grad: Tensor) -> Tensor:
        return on.all_gather(grad / on.world_size if op is ReduceOp.AVG else grad, splits=rows)

    return _linear(
        on, t, lambda x: on.reduce_scatter(x, op, splits=rows), adjoint, None if op in _LINEAR_OPS else False
    )


def broadcast(t: Tensor, src: int = 0, *, comm: Communicator | None = None) -> Tensor:
    """Give rank ``src``'s ``t``. The others pass a placeholder of its shape and dtype, whose gradient is zero."""
    on = _on(comm, "broadcast", t)
    src = on.context.checks["broadcast"].root(src, "src")

    def adjoint(grad: Tensor) -> Tensor:
        total = on.reduce(_copy(grad), src)
        return total if on.rank == src else total.zero_()

    return _linear(on, t, lambda x: on.broadcast(_copy(x), src), adjoint)


def all_to_all(
    t: Tensor,
    splits: Sequence[int] | None = None,
    *,
    recv_splits: Sequence[int] | None = None,
    comm: Communicator | None = None,
) -> Tensor:
    """Send ``splits[r]`` rows to rank ``r``, and give the rows that arrived, in rank order."""
    on = _on(comm, "all_to_all", t)
    check = on.context.checks["all_to_all"]
    sent, any_needs_grad = check.splits(splits, check.tensor(t)), None
    if recv_splits is None:
        arriving, any_needs_grad = _exchange_counts(on, "all_to_all", t, sent)
    else:
        arriving = check.counts(recv_splits, "recv_splits")
    return _linear(
        on,
        t,
        lambda x: on.all_to_all(x, sent, recv_splits=arriving),
        lambda grad: on.all_to_all(grad, arriving, recv_splits=sent),
        any_needs_grad,
    )
