"""Gradient clipping that treats every rank alike."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.nn.partial_fc import sharing_ranks
from commlayer.optim.rows import summed


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, *, comm: Communicator | None = None
) -> Tensor:
    """Scale the gradients down to a joint norm of ``max_norm`` at most, and give their norm before that.

    This is a collective. The norm counts every rank's shard of a `PartialFC`, and each other parameter once, so all
    ranks scale by the same factor. Gradients may be sparse.
    """
    comm, max_norm, norm_type = comm or current(), float(max_norm), float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"clip_grad_norm_: max_norm {max_norm} must be 0 or more, and norm_type {norm_type} above 0.")
    gradients, dtype, members = [], torch.float32, frozenset(comm._adapter.group.ranks)
    shards, replicas = ([torch.zeros((), dtype=torch.float64, device=comm.device)] for _ in range(2))
    for parameter in dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters):
        if (gradient := parameter.grad) is None:
            continue
        if (ranks := sharing_ranks(parameter)) not in (None, members):
            raise ValueError(
                f"clip_grad_norm_ on rank {comm.rank}: a head is divided among other ranks than those of comm. "
                "Pass comm=head.comm."
            )
        if gradient.is_sparse:
            parameter.grad = summed(gradient)
            gradient = parameter.grad.values()
        gradients.append(gradient)
        dtype = torch.promote_types(dtype, gradient.real.dtype)
        if gradient.numel():
            (shards if ranks else replicas).append(_norm(gradient, norm_type).to(comm.device))

    own, shared = (torch.linalg.vector_norm(torch.stack(norms), norm_type) for norms in (shards, replicas))
    if norm_type == math.inf:
        total: Tensor = comm.all_reduce(torch.maximum(own, shared), "max")
    else:
        total = comm.all_reduce(own**norm_type + shared**norm_type / comm.world_size) ** (1 / norm_type)
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor.to(gradient.device))
    return total.to(dtype)


def _norm(gradient: Tensor, order: float) -> Tensor:
    """Row by row, then in float64: in one float32 pass over millions of classes, the later ones are rounded away."""
    within_rows = tuple(range(1, gradient.dim())) or None
    rows = torch.linalg.vector_norm(
        gradient, order, within_rows, dtype=torch.promote_types(gradient.dtype, torch.float32)
    )
    norm: Tensor = torch.linalg.vector_norm(rows, order, dtype=torch.float64)
    return norm
