"""The margin softmax over all shards, as one autograd function that works in tiles of classes.

A sample's own class is masked out of the tiles and handled separately, so the margin sees only those few cosines. The
loss is then ``softplus(others - own)``, where ``others`` is the log-sum-exp of the other classes' logits. This form is
accurate for very small and very large losses.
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
from commlayer.nn.partial_fc.memory import allocate
from commlayer.nn.partial_fc.softmax import Options, TiledSoftmax
from commlayer.nn.partial_fc.targets import Targets


@dataclass(frozen=True)
class Step:
    batch: GlobalBatch
    selection: Selection
    margin: Margin | AdaptiveMargin
    sparse: bool
    #: How many bytes of logits may be kept for the backward pass, which recomputes the rest.
    max_logits_bytes: float
    compute_dtype: torch.dtype | None = None
    label_smoothing: float = 0.0
    interclass_threshold: float | None = None
    reduction: str = "mean"


def margin_softmax(embeddings: Tensor, weight: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Return the loss and the accuracy. ``embeddings`` are this rank's, and are passed only to receive a gradient."""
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
        # Free the step's state, or a loop that sums its losses would keep every batch alive.
        if not compat.keeps_graph():
            del ctx.parts
        batch, smoothing, (needs_grad_units, needs_grad_rows) = (
            step.batch,
            step.label_smoothing,
            ctx.needs_input_grad[2:4],
        )
        with torch.autocast(batch.comm.device.type, enabled=False):
            if step.reduction == "none":  # The objective is the mean of the ranks' weighted losses.
                weights = batch.joined(grad) / batch.comm.world_size
            else:
                weights = (grad / (max(len(units), 1) if step.reduction == "mean" else 1)).expand(len(units))
            grad_units, grad_rows = softmax.gradients(
                torch.logaddexp(others, own),
                weights,
                smoothing / classes,
                needs_grad_units=needs_grad_units,
                needs_grad_rows=needs_grad_rows,
            )
            grad_own = weights * (smoothing - smoothing / classes - torch.sigmoid(others - own))
            grad_norms, grad_learned = targets.add_gradients(grad_own, grad_units, grad_rows)
            if grad_rows is not None:
                grad_rows = _shard_gradient(grad_rows, weight, step)
            if grad_units is not None:
                # Go back through the normalisation. Only the margin can add a gradient along the embedding's length.
                inverse, along = inverse_norms(batch.embeddings), (grad_units * units).sum(1, keepdim=True)
                grad_units.mul_(inverse).addcmul_(units, grad_norms[:, None] - along * inverse)
                grad_units = batch.own_share(grad_units.mul_(batch.comm.world_size))
            return (
                None,
                None,
                grad_units,
                grad_rows,
                *(batch.comm.all_reduce_many(grad_learned) if grad_learned else ()),
            )


def _shard_gradient(values: Tensor, weight: Tensor, step: Step) -> Tensor:
    rows = step.selection.rows
    if step.sparse:
        rows = torch.arange(len(weight), device=weight.device) if rows is None else rows
        return compat.sparse_tensor(rows[None].clone(), values, weight.shape)
    return values if rows is None else allocate(weight, *weight.shape).zero_().index_copy_(0, rows, values)
