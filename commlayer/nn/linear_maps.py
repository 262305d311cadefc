"""The differentiable collectives as linear maps across ranks, each with its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commlayer import compat
from commlayer.backend import ReduceOp
from commlayer.core import rows, streams
from commlayer.core.arguments import even_splits
from commlayer.core.communicator import Communicator


class Linear(NamedTuple):
    """A collective's name and its arguments. They are plain values, so that a compiled graph can hold them."""

    call: str
    op: Any = "sum"
    src: int = 0
    splits: Sequence[int] | None = None
    recv_splits: Sequence[int] | None = None
    #: Whether the ranks must first exchange their row counts.
    uneven: bool = False

    def agreed(self, comm: Communicator, t: Tensor, needs_grad: bool) -> tuple[Linear, Any]:
        """Check the arguments, and exchange the row counts if needed.

        Return the completed map, and whether any rank needs the backward pass. The latter may be a tensor, and reading
        it then synchronises with the GPU.
        """
        check = comm.context.checks[self.call]
        if not isinstance(t, Tensor):
            raise check.wrong_type(f"t is of type {type(t).__name__}. Only torch tensors have gradients.")
        op, splits, arriving = check.op(self.op, t.dtype), self.splits, self.recv_splits
        if self.call in ("reduce_scatter", "all_to_all"):
            splits = check.splits(splits, check.tensor(t))
        elif splits is not None:
            splits = check.counts(splits, "splits")
        arriving = None if arriving is None else check.counts(arriving, "recv_splits")
        checked = Linear(self.call, op, check.root(self.src, "src"), splits, arriving)
        if op not in (ReduceOp.SUM, ReduceOp.AVG):
            if needs_grad:
                raise check.wrong_value(
                    f"op {op} has no gradient here; sum and avg do. Detach t, or all_gather it and reduce locally."
                )
            return checked, False
        if self.uneven:
            x = check.tensor(t)
            sent = splits or [x.shape[0] if x.shape else 1] * comm.world_size
            mine = torch.tensor([[*rows.header(x, count), needs_grad] for count in sent], device="cpu")
            theirs = comm.all_to_all(mine, recv_splits=[1] * comm.world_size)
            arriving = rows.rows_in(theirs[:, :-1].tolist(), self.call)
            return checked._replace(recv_splits=arriving), has_gradients(t) and bool(theirs[:, -1].any())
        return checked, has_gradients(t) and any_of(comm, t, needs_grad)

    def apply(self, comm: Communicator, t: Tensor) -> Tensor:
        match self.call:
            case "all_reduce":
                return comm.all_reduce(_copy(t), self.op)
            case "broadcast":
                return comm.broadcast(_copy(t), self.src)
            case "all_gather":
                return comm.all_gather(t, splits=self.splits or self.recv_splits)
            case "reduce_scatter":
                return comm.reduce_scatter(t, self.op, splits=self.splits)
        return comm.all_to_all(t, self.splits, recv_splits=self.recv_splits)

    def adjoint(self, comm: Communicator, grad: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the gradient of an input of that shape."""
        match self.call:
            case "all_reduce":
                return self.apply(comm, grad)
            case "broadcast":
                total = comm.reduce(_copy(grad), self.src)
                return total if comm.rank == self.src else total.zero_()
            case "all_gather":
                return comm.reduce_scatter(grad, splits=self.splits or self.recv_splits).reshape(shape)
        splits = self.splits or even_splits(shape[0], comm.world_size)
        if self.call == "all_to_all":
            return comm.all_to_all(grad, self.recv_splits, recv_splits=splits)
        is_mean = comm.context.checks[self.call].op(self.op, grad.dtype) is ReduceOp.AVG
        return comm.all_gather(grad / comm.world_size if is_mean else grad, splits=splits)


def has_gradients(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


def joins_backward(t: Tensor, any_needs_grad: Any, call: str) -> bool:
    """Return whether a rank whose input needs no gradient must join the other ranks' backward pass.

    A CUDA graph is captured with a backward pass or without, and the host cannot read the flag meanwhile. So as under
    torch.compile, only an empty input or a broadcast's joins. The graph checks that the other ranks agree.
    """
    if not isinstance(any_needs_grad, Tensor) or not streams.is_capturing():
        return bool(any_needs_grad)
    if call == "broadcast":
        return True
    joins = t.numel() == 0
    problem = (
        "no rank's input needs a gradient, but a captured rank with an empty input joins the backward pass. Capture "
        "the call under torch.no_grad()."
        if joins
        else "another rank's input needs a gradient and this one's does not, so this rank's CUDA graph would not join "
        "the backward pass. Call requires_grad_() on the input before the capture."
    )
    compat.assert_on_gpu(any_needs_grad == joins, f"{call}: {problem}")
    return joins


def any_of(comm: Communicator, like: Tensor, flag: bool) -> Tensor:
    """Return whether any rank's flag is set, on the device of ``like``."""
    return comm.all_reduce(like.new_full((), flag, dtype=torch.uint8), "max")


def _copy(t: Tensor) -> Tensor:
    return t.clone(memory_format=torch.contiguous_format)
