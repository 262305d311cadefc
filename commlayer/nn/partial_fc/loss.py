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
from commlayer.nn.margins import AdaptiveMargin, Margin
from commlayer.nn.partial_fc.batch import GlobalBatch
from commlayer.nn.partial_fc.centres import Selection, inverse_norms
from commlayer.nn.partial_fc.memory import fresh
from commlayer.nn.partial_fc.softmax import Options, TiledSoftmax
from commlayer.nn.partial_fc.targets import Targets


@dataclass(frozen=True)
class Step:
    batch: GlobalBatch
    selection: Selection
    margin: Margin | AdaptiveMargin
    sparse: bool
    #: How much of the logits may be kept for the backward pass, which computes the rest again.
    max_logits_bytes: float
    compute_dtype: torch.dtype | None = None
    label_smoothing: float = 0.0
    interclass_threshold: float | None = None
    reduction: str = "mean"


def margin_softmax(embeddings: Tensor, weight: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Give the loss and the accuracy. ``embeddings`` are this rank's, and serve only to receive their gradient."""
    learned = _learned(step.margin).values()
    differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in (embeddings, weight, *learned))
    results: tuple[Tensor, Tensor] = _MarginSoftmax.apply(step, differentiated, embeddings, weight, *learned)  # type: ignore[no-untyped-call]
    return results


def _learned(margin: Margin | AdaptiveMargin) -> dict[str, Tensor]:
    named = margin.named_parameters() if isinstance(margin, AdaptiveMargin) else ()
    return {name: p for name, p in named if p.requires_grad}


class _MarginSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, differentiated: bool, _embeddings: Tensor, weight: Tensor, *_parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch, selection, smoothing = step.batch, step.selection, step.label_smoothing
        with torch.autocast(batch.comm.device.type, enabled=False):
            units = batch.embeddings * inverse_norms(batch.embeddings)
            targets = Targets(
                weight, units, batch, selection, step.margin, _learned(step.margin) if differentiated else None
            )
            change = targets.change_of_others(step.interclass_threshold)
            budget = step.max_logits_bytes if differentiated else 0
            options = Options(
                float(step.margin.scale), step.compute_dtype or units.dtype, budget, change, smoothing > 0
            )
            softmax = TiledSoftmax(weight, units, selection, options)

            count = torch.full_like(targets.logits, selection.count // selection.sub_centers)
            shards = batch.comm.all_gather(torch.stack([*softmax.sums(), targets.logits, targets.cosines, count])[None])
            others, best = shards[:, 0].logsumexp(0), shards[:, 2].amax(0)
            _, logit_sums, _, own, cosines, classes = shards.sum(0)
            losses = torch.logaddexp(others - own, torch.zeros_like(own))
            if smoothing:
                losses += smoothing * (own - (logit_sums + own) / classes)
            accuracy = (cosines > best).to(units.dtype).sum() / max(len(units), 1)

            ctx.parts = step, targets, softmax
            ctx.save_for_backward(weight, units, others, own, classes)
            ctx.mark_non_differentiable(accuracy)
            if step.reduction == "none":
                return batch.own_entries(losses), accuracy
            return losses.sum() / (max(len(units), 1) if step.reduction == "mean" else 1), accuracy

    @staticmethod
    @once_differentiable
    @dynamo.untraced
    def backward(ctx: Any, grad: Tensor, _accuracy: Tensor) -> tuple[Tensor | None, ...]:
        weight, units, others, own, classes = ctx.saved_tensors
        step: Step
        targets: Targets
        softmax: TiledSoftmax
        step, targets, softmax = ctx.parts
        if not compat.keeps_graph():  # Else a loop that sums its losses would keep every step's batch.
            del ctx.parts
        batch, smoothing, (of_units, of_rows) = step.batch, step.label_smoothing, ctx.needs_input_grad[2:4]
        with torch.autocast(batch.comm.device.type, enabled=False):
            if step.reduction == "none":  # What is minimised is the mean of the ranks' losses.
                weights = batch.joined(grad) / batch.comm.world_size
            else:
                weights = (grad / (max(len(units), 1) if step.reduction == "mean" else 1)).expand(len(units))
            for_units, for_rows = softmax.gradients(
                torch.logaddexp(others, own), weights, smoothing / classes, of_units=of_units, of_rows=of_rows
            )
            for_own = weights * (smoothing - smoothing / classes - torch.sigmoid(others - own))
            for_norms, for_learned = targets.add_gradients(for_own, for_units, for_rows)
            if for_rows is not None:
                for_rows = _shard_gradient(for_rows, weight, step)
            if for_units is not None:
                # A unit vector ignores its embedding's length, which only the margin may care for.
                inverse, along = inverse_norms(batch.embeddings), (for_units * units).sum(1, keepdim=True)
                for_units.mul_(inverse).addcmul_(units, for_norms[:, None] - along * inverse)
                for_units = batch.own_share(for_units.mul_(batch.comm.world_size))
            return None, None, for_units, for_rows, *(batch.comm.all_reduce_many(for_learned) if for_learned else ())


def _shard_gradient(values: Tensor, weight: Tensor, step: Step) -> Tensor:
    rows = step.selection.rows
    if step.sparse:
        rows = torch.arange(len(weight), device=weight.device) if rows is None else rows
        return torch.sparse_coo_tensor(
            rows[None].clone(), values, weight.shape, device=weight.device, check_invariants=False
        )
    return values if rows is None else fresh(weight, *weight.shape).zero_().index_copy_(0, rows, values)
