"""Cross entropy over logits whose classes are divided among the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from commlayer.core.communicator import Communicator


class _ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor, counted: Tensor, comm: Communicator) -> Tensor:
        targets = logits.new_zeros(len(logits)).index_put_((rows,), logits[rows, columns])
        # Log space throughout: a probability of exp(-2 * scale) is 0 in float32.
        shards = comm.all_gather(torch.stack([logits.logsumexp(1), targets])[None])
        log_total = shards[:, 0].logsumexp(0)
        weights = counted.to(logits.dtype) / counted.sum().clamp(min=1)
        ctx.save_for_backward(logits, rows, columns, log_total, weights)
        return ((log_total - shards[:, 1].sum(0)).where(counted, 0) * weights).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, rows, columns, log_total, weights = ctx.saved_tensors
        errors = (logits - log_total[:, None]).exp_()
        errors[rows, columns] -= 1
        return errors.mul_((weights * grad)[:, None]), None, None, None, None


def sharded_cross_entropy(logits: Tensor, rows: Tensor, columns: Tensor, counted: Tensor, comm: Communicator) -> Tensor:
    """Give the mean loss of the ``counted`` rows, the same on every rank, with its exact gradient for this shard.

    ``logits`` has every sample's row, and this rank's classes. ``logits[rows, columns]`` are the targets among them.
    """
    loss: Tensor = _ShardedCrossEntropy.apply(logits, rows, columns, counted, comm)  # type: ignore[no-untyped-call]
    return loss
