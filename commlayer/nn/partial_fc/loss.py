"""The margin softmax over all shards, as one autograd function that works in tiles of classes.

A sample's own class is masked out of the tiles and handled apart, so the margin meets only those few cosines. The loss
is then ``softplus(others - own)``, where ``others`` is the log-sum-exp of the other classes' logits. That stays exact
however small or large it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from commlayer import compat, dynamo
from commlayer.nn.margins import Margin
from commlayer.nn.partial_fc.batch import GlobalBatch
from commlayer.nn.partial_fc.centres import Selection, inverse_norms
from commlayer.nn.partial_fc.memory import fresh
from commlayer.nn.partial_fc.softmax import TiledSoftmax


@dataclass(frozen=True)
class Step:
    batch: GlobalBatch
    selection: Selection
    margin: Margin
    sparse: bool
    #: How much of the logits may be kept for the backward pass, which computes the rest again.
    max_logits_bytes: float


def margin_softmax(embeddings: Tensor, weight: Tensor, step: Step) -> Tensor:
    """Give the global batch's mean loss. ``embeddings`` are this rank's, and serve only to receive their gradient."""
    differentiated = torch.is_grad_enabled() and (embeddings.requires_grad or weight.requires_grad)
    loss: Tensor = _MarginSoftmax.apply(embeddings, weight, step, differentiated)  # type: ignore[no-untyped-call]
    return loss


class _MarginSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _embeddings: Tensor, weight: Tensor, step: Step, differentiated: bool) -> Tensor:
        with torch.autocast(step.batch.comm.device.type, enabled=False):
            selection = step.selection
            units = step.batch.embeddings * inverse_norms(step.batch.embeddings)
            budget = step.max_logits_bytes if differentiated else 0
            softmax = TiledSoftmax(weight, units, selection, step.margin.scale, budget)
            others = softmax.log_sums()

            centres = weight.index_select(0, selection.own_rows).to(units.dtype)
            cosines = (units.index_select(0, selection.owners) * centres * inverse_norms(centres)).sum(1)
            # The margin gets an entry for every sample, so one that draws random numbers draws as many on all ranks.
            cosines = torch.zeros_like(others).index_copy_(0, selection.owners, cosines)
            lowered, slopes = _with_slopes(step.margin, cosines) if differentiated else (step.margin(cosines), None)
            own = (lowered * step.margin.scale).where(selection.positions >= 0, 0)

            shards = step.batch.comm.all_gather(torch.stack([others, own])[None])
            others, own = shards[:, 0].logsumexp(0), shards[:, 1].sum(0)
            ctx.step, ctx.softmax = step, softmax
            ctx.save_for_backward(weight, units, slopes, others, own)
            return torch.logaddexp(others - own, torch.zeros_like(own)).sum() / max(len(units), 1)

    @staticmethod
    @once_differentiable
    @dynamo.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        weight, units, slopes, others, own = ctx.saved_tensors
        step: Step = ctx.step
        softmax: TiledSoftmax = ctx.softmax
        if not compat.keeps_graph():  # Else a loop that sums its losses would keep every step's batch.
            del ctx.step, ctx.softmax
        with torch.autocast(step.batch.comm.device.type, enabled=False):
            selection, owners = step.selection, step.selection.owners
            factor = grad * step.margin.scale / max(len(units), 1)
            scaled_units, work = units * factor, softmax.spare_tile(weight.shape[1])
            for_units = torch.zeros_like(units) if ctx.needs_input_grad[0] else None
            for_rows = softmax.gradient_memory() if ctx.needs_input_grad[1] else None

            for span, tile, inverse, grad_logits in softmax.grad_logits(torch.logaddexp(others, own)):
                if for_units is not None:
                    for_units.addmm_(grad_logits.T, tile)
                if for_rows is not None:
                    is_wide = weight.dtype is units.dtype
                    product = torch.mm(grad_logits, scaled_units, out=for_rows[span] if is_wide else None)
                    _across(product, tile, inverse, work[: len(tile)])
                    if not is_wide:
                        for_rows[span] = product

            centres = weight.index_select(0, selection.own_rows).to(units.dtype)
            inverse = inverse_norms(centres)
            grad_logits = -(torch.sigmoid(others - own) * slopes).index_select(0, owners)[:, None] * inverse
            if for_rows is not None:
                change = _across(grad_logits * scaled_units.index_select(0, owners), centres, inverse)
                for_rows.index_add_(0, selection.positions.index_select(0, owners), change.to(weight.dtype))
                for_rows = _shard_gradient(for_rows, weight, step)
            if for_units is not None:
                for_units = _own_gradient(
                    for_units.index_add_(0, owners, grad_logits * centres).mul_(factor), step.batch
                )
            return for_units, for_rows, None, None


def _with_slopes(margin: Margin, cosines: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        lowered = margin(cosines.requires_grad_())
        if _learns_beside(cosines, lowered * margin.scale):
            raise TypeError(
                f"PartialFC: the margin {type(margin).__name__} uses a tensor that requires a gradient, which the head "
                "does not compute. Detach that tensor, or make it a number."
            )
        return lowered.detach(), torch.autograd.grad(lowered.sum(), cosines)[0]


def _learns_beside(leaf: Tensor, result: Tensor) -> bool:
    """Whether the graph of ``result`` has another leaf than this one."""
    nodes: list[Any] = [result.grad_fn]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            if getattr(node, "variable", leaf) is not leaf:
                return True
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
    return False


def _across(gradient: Tensor, vectors: Tensor, inverse: Tensor, work: Tensor | None = None) -> Tensor:
    """Take from each row of ``gradient`` its part along the vector, whose length does not matter to a cosine."""
    along = torch.mul(gradient, vectors, out=work).sum(1, keepdim=True).mul_(inverse).mul_(inverse)
    return gradient.addcmul_(vectors, along, value=-1)


def _shard_gradient(values: Tensor, weight: Tensor, step: Step) -> Tensor:
    rows = step.selection.rows
    if step.sparse:
        rows = torch.arange(len(weight), device=weight.device) if rows is None else rows
        return torch.sparse_coo_tensor(
            rows[None].clone(), values, weight.shape, device=weight.device, check_invariants=False
        )
    return values if rows is None else fresh(weight, *weight.shape).zero_().index_copy_(0, rows, values)


def _own_gradient(for_units: Tensor, batch: GlobalBatch) -> Tensor:
    inverse = inverse_norms(batch.embeddings)
    return batch.own_share(_across(for_units.mul_(inverse * batch.comm.world_size), batch.embeddings, inverse))
