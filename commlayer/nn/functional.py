"""Differentiable collectives.

Each leaves its input unchanged, and its backward pass computes the gradient of the sum of all ranks' losses. Data
parallelism averages, so together they give the gradient of the mean. Higher derivatives work.

The backward pass is a collective too, so a result must lead to the loss on every rank or on none. A result requires a
gradient if any rank's input does, so a rank without data may pass a plain placeholder.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer import dynamo
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.nn import traced
from commlayer.nn.linear_maps import Linear, any_of, joins_backward

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]


def all_reduce(t: Tensor, op: Any = "sum", *, comm: Communicator | None = None) -> Tensor:
    """Return the reduction of ``t`` over all ranks. Only ``sum`` and ``avg`` take a ``t`` that requires a gradient."""
    return _differentiable(comm or current(), t, Linear("all_reduce", op))


def all_gather(
    t: Tensor, *, splits: Sequence[int] | None = None, uneven: bool = False, comm: Communicator | None = None
) -> Tensor:
    """Join the ranks' tensors on dim 0. Row counts may differ with ``splits`` or ``uneven``."""
    linear = Linear("all_gather", splits=splits, uneven=bool(uneven) and splits is None)
    return _differentiable(comm or current(), t, linear)


def reduce_scatter(
    t: Tensor, op: Any = "sum", *, splits: Sequence[int] | None = None, comm: Communicator | None = None
) -> Tensor:
    """Return this rank's rows of the reduction, split by ``splits`` or as ``torch.tensor_split`` does."""
    return _differentiable(comm or current(), t, Linear("reduce_scatter", op, splits=splits))


def broadcast(t: Tensor, src: int = 0, *, comm: Communicator | None = None) -> Tensor:
    """Return rank ``src``'s ``t``. The others pass a placeholder of its shape and dtype, whose gradient is zero."""
    return _differentiable(comm or current(), t, Linear("broadcast", src=src))


def all_to_all(
    t: Tensor,
    splits: Sequence[int] | None = None,
    *,
    recv_splits: Sequence[int] | None = None,
    comm: Communicator | None = None,
) -> Tensor:
    """Send ``splits[r]`` rows to rank ``r``, and return the rows that arrived, in rank order."""
    linear = Linear("all_to_all", splits=splits, recv_splits=recv_splits, uneven=recv_splits is None)
    return _differentiable(comm or current(), t, linear)


@dynamo.traced_as(traced.differentiable)
def _differentiable(comm: Communicator, t: Tensor, linear: Linear) -> Tensor:
    linear, any_needs_grad = linear.agreed(comm, t, torch.is_grad_enabled() and getattr(t, "requires_grad", False))
    return _joined(t, any_needs_grad, comm, linear, t.shape, False)


def _joined(t: Tensor, any_needs_grad: Any, comm: Communicator, linear: Linear, *arguments: Any) -> Tensor:
    # Ask the other ranks last: reading their flag synchronises with the GPU, which a rank that needs a gradient avoids.
    if torch.is_grad_enabled() and not t.requires_grad and joins_backward(t, any_needs_grad, linear.call):
        t = t.detach().requires_grad_()
    result: Tensor = _Map.apply(t, comm, linear, *arguments)  # type: ignore[no-untyped-call]
    return result


class _Map(torch.autograd.Function):
    """Applies a linear map to an input of ``shape``, or applies its adjoint. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, comm: Communicator, linear: Linear, shape: torch.Size, is_adjoint: bool) -> Tensor:
        ctx.reverse = comm, linear, shape, not is_adjoint
        return linear.adjoint(comm, t, shape) if is_adjoint else linear.apply(comm, t)

    @staticmethod
    @dynamo.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        # With create_graph=True, this pass has a backward pass of its own.
        any_needs_grad = torch.is_grad_enabled() and any_of(ctx.reverse[0], grad, grad.requires_grad)
        return _joined(grad, any_needs_grad, *ctx.reverse), None, None, None, None
