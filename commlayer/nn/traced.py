"""What torch.compile traces in place of `commlayer.nn.functional`: one custom op, and another for its backward pass.

Whether any rank needs the backward pass is known only at run time, but a graph is compiled with or without one. So a
rank compiles a backward pass if its input needs a gradient or may be a placeholder, and skips it if no rank needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commlayer import dynamo
from commlayer.core import custom_ops
from commlayer.core.arguments import op_name
from commlayer.core.communicator import Communicator
from commlayer.errors import MismatchError
from commlayer.nn.linear_maps import Linear, has_gradients

_LINEAR = "str call, str op, SymInt src, SymInt[]? splits, SymInt[]? recv_splits, bool uneven"
_NO_BACKWARD_PASS = (
    "another rank's input needs a gradient and this one's does not, so this rank's compiled graph would not join "
    "the backward pass. Call requires_grad_() on the input before it enters the compiled function."
)
#: An extra input that requires a gradient, so that a placeholder's result gets a backward pass.
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def differentiable(comm: Communicator, t: Tensor, linear: Linear) -> Tensor:
    dynamo.give_up_on_checkpoint()
    # Treat a broadcast's source as a placeholder too, so that all ranks agree on whether the result needs a gradient.
    is_placeholder = t.numel() == 0 or linear.call == "broadcast"
    anchor = _ANCHOR if has_gradients(t) and not t.requires_grad and is_placeholder else None
    modes = (torch.is_grad_enabled(), t.requires_grad)
    fields = (linear.call, op_name(linear.op), *linear[2:])
    result: Tensor = torch.ops.commlayer.differentiable.default(comm.context.name, t, anchor, *modes, *fields)[0]
    return result


def refuse(condition: Tensor, message: str) -> None:
    torch.ops.commlayer.refuse.default(condition, message)


def joining(t: Tensor, any_needs_grad: Tensor, call: str) -> Tensor:
    if t.numel() == 0:
        return _placeholder(t, any_needs_grad)
    refuse(any_needs_grad, f"{call}: {_NO_BACKWARD_PASS}")
    return t


@dynamo.untraced
def _placeholder(t: Tensor, any_needs_grad: Tensor) -> Tensor:
    return t.detach().requires_grad_(bool(any_needs_grad))


def _run_forward(
    name: str, t: Tensor, anchor: Tensor | None, grad_mode: bool, requires_grad: bool, *fields: Any
) -> list[Tensor]:
    """Return the result, and a tensor that says whether the backward pass communicates and how many rows arrived.

    They are a list, since Inductor loses a data-dependent size in an ordered op's tuple.
    """
    comm = custom_ops.communicator(name)
    linear, any_needs_grad = Linear(*fields).agreed(comm, t, grad_mode and requires_grad)
    any_needs_grad = grad_mode and (requires_grad or bool(any_needs_grad))
    if any_needs_grad and not requires_grad and anchor is None:
        raise MismatchError(f"{linear.call} on rank {comm.rank}: {_NO_BACKWARD_PASS}")
    agreed = [any_needs_grad, *(linear.recv_splits or [0] * comm.world_size)]
    return [linear.apply(comm, t), torch.tensor(agreed, device="cpu")]


def _fake_forward(name: str, t: Tensor, _anchor: Any, _mode: bool, _needs: bool, *fields: Any) -> list[Tensor]:
    comm, arguments = custom_ops.communicator(name), Linear(*fields)._asdict()
    agreed = torch.empty(1 + comm.world_size, dtype=torch.int64, device="cpu")
    return [custom_ops.result_of(comm=comm, t=t, **arguments), agreed]


def _run_backward(name: str, grad: Tensor, agreed: Tensor, shape: Sequence[int], *fields: Any) -> Tensor:
    linear, (any_needs_grad, *arriving) = Linear(*fields), agreed.tolist()
    if not any_needs_grad:
        return grad.new_zeros(shape)
    linear = linear._replace(recv_splits=arriving) if linear.uneven else linear
    return linear.adjoint(custom_ops.communicator(name), grad, shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.comm, ctx.shape, ctx.fields = inputs[0], inputs[1].shape, inputs[5:]
    ctx.save_for_backward(output[1])


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    result = torch.ops.commlayer.differentiable_backward.default(
        ctx.comm, grad, *ctx.saved_tensors, ctx.shape, *ctx.fields
    )
    return None, result if ctx.needs_input_grad[1] else None, *[None] * (3 + len(ctx.fields))


def _run_refuse(condition: Tensor, message: str) -> None:
    if condition:
        raise ValueError(message)


dynamo.ordered_op(
    "differentiable",
    f"(str comm, Tensor t, Tensor? anchor, bool grad_mode, bool requires_grad, {_LINEAR}) -> Tensor[]",
    _run_forward,
    _fake_forward,
    autograd=(lambda ctx, grads: _gradients(ctx, grads[0]), _remember),
)
dynamo.ordered_op(
    "differentiable_backward",
    f"(str comm, Tensor grad, Tensor agreed, SymInt[] shape, {_LINEAR}) -> Tensor",
    _run_backward,
    lambda _name, grad, _agreed, shape, *_: grad.new_empty(shape),
)
dynamo.ordered_op("refuse", "(Tensor condition, str message) -> ()", _run_refuse, lambda *_: None)
