"""Gradient clipping by a norm that is equal on all ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from commlayer import dynamo, shards
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.optim.rows import rescale, summed


@torch.no_grad()
@dynamo.untraced
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    comm: Communicator | None = None,
) -> Tensor:
    """Scale the gradients down to a total norm of at most ``max_norm``, and return their norm before that.

    This is a collective. The norm counts every rank's shard of a `PartialFC`, and each other parameter once, so all
    ranks scale by the same factor. Gradients may be sparse. ``foreach`` is accepted for compatibility, and ignored.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"clip_grad_norm_: max_norm {max_norm} must be 0 or more, and norm_type {norm_type} above 0.")
    gradients, heads = {}, shards.owners()
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            if parameter.grad.is_sparse:
                parameter.grad = summed(parameter.grad)
            gradients[parameter] = parameter.grad
    total = total_norm(list(gradients.values()), norm_type, error_if_nonfinite, comm or current())
    # Our kernel leaves a gradient alone if it needs no clipping. torch's scales many small ones at once.
    ours = {p: gradient for p, gradient in gradients.items() if gradient.is_sparse or p in heads}
    torch.nn.utils.clip_grads_with_norm_([p for p in gradients if p not in ours], max_norm, total)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient in ours.values():
        rescale(gradient, factor)
    return total


def heads_by_gradient() -> dict[Tensor, shards.Sharded]:
    return {weight.grad: head for weight, head in shards.owners().items() if weight.grad is not None}


def total_norm(gradients: list[Tensor], order: float, error_if_nonfinite: bool, comm: Communicator) -> Tensor:
    """Return the norm of all ranks' gradients, counting every rank's shard, and each replicated gradient once."""
    heads, dtype, members = heads_by_gradient(), torch.float32, set(comm.context.group.ranks)
    of_shards, of_replicas = ([torch.zeros((), dtype=torch.float64, device=comm.device)] for _ in range(2))
    together = []
    for gradient in gradients:
        if gradient in heads and set(heads[gradient].comm.context.group.ranks) != members:
            raise ValueError(
                f"clip_grad_norm_ on rank {comm.rank}: a head is divided among other ranks than those of comm. "
                "Pass comm=head.comm."
            )
        values = summed(gradient).values() if gradient.is_sparse else gradient
        dtype = torch.promote_types(dtype, values.real.dtype)
        if not values.numel():
            continue
        if gradient in heads:
            of_shards.append(_norm(values, order).to(comm.device))
        elif values.is_cuda and values.dtype is torch.float32:  # A GPU sums in a tree, which loses little.
            together.append(values)
        else:
            of_replicas.append(_norm(values, order).to(comm.device))
    if together:
        of_replicas.append(torch.nn.utils.get_total_norm(together, order).to(comm.device, torch.float64))

    own, shared = (torch.linalg.vector_norm(torch.stack(norms), order) for norms in (of_shards, of_replicas))
    if order == math.inf:
        total: Tensor = comm.all_reduce(torch.maximum(own, shared), "max")
    else:
        total = comm.all_reduce(own**order + shared**order / comm.world_size) ** (1 / order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"clip_grad_norm_ on rank {comm.rank}: the gradients' norm over all ranks is non-finite ({total.item()}), "
            "so they were not clipped. Skip this step, or pass error_if_nonfinite=False."
        )
    return total.to(dtype)


def _norm(gradient: Tensor, order: float) -> Tensor:
    """Take each row's norm, then combine them in float64.

    One float32 pass over millions of rows loses the later ones.
    """
    within_rows, wide = tuple(range(1, gradient.dim())) or None, torch.promote_types(gradient.dtype, torch.float32)
    if gradient.is_cpu and gradient.dtype is not wide and within_rows:  # The CPU would first widen all of it.
        rows = torch.cat([torch.linalg.vector_norm(t, order, within_rows, dtype=wide) for t in gradient.split(1024)])
    else:
        rows = torch.linalg.vector_norm(gradient, order, within_rows, dtype=wide)
    norm: Tensor = torch.linalg.vector_norm(rows, order, dtype=torch.float64)
    return norm
