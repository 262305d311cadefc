"""The margin softmax over all shards, as one autograd function that works in tiles of classes.

A sample's own class is masked out of the tiles and handled separately, so the margin sees only those few cosines. The
loss is then ``softplus(others - own)``, where ``others`` is the log-sum-exp of the other classes' logits. This form is
accurate for very small and very large losses.

A small head's time is that of launching its operations, so this code makes as few as it can.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from commlayer import compat, dynamo
from commlayer.host_memory import in_huge_pages
from commlayer.nn.margins import AdaptiveMargin, Margin
from commlayer.nn.partial_fc import fused
from commlayer.nn.partial_fc.batch import GlobalBatch, gathered
from commlayer.nn.partial_fc.centres import Selection, lengths_of
from commlayer.nn.partial_fc.softmax import Options, TiledSoftmax, Weights
from commlayer.nn.partial_fc.targets import Targets

#: Above this, softplus equals its argument within float64's rounding.
_LINEAR_FROM = 40


class Step(NamedTuple):
    batch: GlobalBatch
    selection: Selection
    margin: Margin | AdaptiveMargin
    sparse: bool
    #: How many bytes of logits may be kept for the backward pass, which recomputes the rest.
    max_logits_bytes: float
    compute_dtype: torch.dtype | None
    label_smoothing: float
    interclass_threshold: float | None
    reduction: str


def margin_softmax(embeddings: Tensor, weight: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """Return the loss and the accuracy. ``embeddings`` are this rank's, and are passed only to receive a gradient."""
    learned = _learned(step.margin).values()
    differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in (embeddings, weight, *learned))
    with _without_autocast(weight):
        results: tuple[Tensor, Tensor] = _MarginSoftmax.apply(step, differentiated, embeddings, weight, *learned)  # type: ignore[no-untyped-call]
    return results


def _learned(margin: Margin | AdaptiveMargin) -> dict[str, Tensor]:
    named = margin.named_parameters() if isinstance(margin, AdaptiveMargin) else ()
    return {name: p for name, p in named if p.requires_grad}


def _without_autocast(t: Tensor) -> contextlib.AbstractContextManager[Any]:
    kind = t.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext()


class _MarginSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, differentiated: bool, _embeddings: Tensor, weight: Tensor, *_parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        batch, selection, smoothing = step.batch, step.selection, step.label_smoothing
        units = batch.embeddings / (lengths := lengths_of(batch.embeddings))
        learned, budget = (_learned(step.margin), step.max_logits_bytes) if differentiated else (None, 0)
        targets = Targets(weight, units, batch, selection, step.margin, learned)
        scale, dtype = float(step.margin.scale), step.compute_dtype or units.dtype
        options = Options(scale, dtype, budget, targets.change_of_others(), step.interclass_threshold, smoothing > 0)
        kind = fused.FusedSoftmax if fused.covers(weight, units, selection, options) else TiledSoftmax
        softmax = kind(weight, units, selection, options)

        sums = softmax.sums()
        parts = [sums.log_sum_exp, sums.best_cosine, targets.cosines, targets.lowered]
        if sums.logits is not None:
            parts += [sums.logits, torch.full_like(sums.logits, selection.size // selection.sub_centers)]
        shards = gathered(batch.comm, torch.stack(parts)[None])
        others = shards[:, 0].logcumsumexp(0)[-1]  # logsumexp takes nine kernels.
        cosines, lowered, *totals = shards[:, 2:].sum(0).unbind()
        own = lowered * scale
        losses, classes = torch.nn.functional.softplus(gap := others - own, threshold=_LINEAR_FROM), None
        if totals:
            losses += smoothing * (own - (totals[0] + own) / (classes := totals[1]))
        count: Tensor | int
        hits, count = cosines > shards[:, 1].amax(0), max(len(units), 1)
        if batch.counts is not None:
            losses, hits = losses * batch.counts, hits & batch.counts
            count = batch.counts.sum(dtype=own.dtype).clamp_(min=1)
        accuracy = hits.sum(dtype=units.dtype) / count

        ctx.parts, ctx.count = (step, targets, softmax), count if step.reduction == "mean" else 1
        ctx.save_for_backward(weight, units, lengths, others, own, gap, classes)
        ctx.mark_non_differentiable(accuracy)
        return batch.own_entries(losses) if step.reduction == "none" else losses.sum() / ctx.count, accuracy

    @staticmethod
    @once_differentiable
    @dynamo.untraced
    def backward(ctx: Any, grad: Tensor, _accuracy: Tensor) -> tuple[Tensor | None, ...]:
        weight, units, lengths, others, own, gap, classes = ctx.saved_tensors
        step: Step
        targets: Targets
        softmax: TiledSoftmax | fused.FusedSoftmax
        step, targets, softmax = ctx.parts
        # Free the step's state, or a loop that sums its losses would keep every batch alive.
        if not compat.keeps_graph():
            del ctx.parts
        batch, (of_units, of_rows) = step.batch, ctx.needs_input_grad[2:4]
        with _without_autocast(weight):
            weights = _weights(grad, step, ctx.count)
            smoothing = None if classes is None else step.label_smoothing / classes
            grad_units, grad_rows = softmax.gradients(
                torch.logaddexp(others, own), weights, smoothing, of_units=of_units, of_rows=of_rows
            )
            shortfall = gap.sigmoid()  # This is how far the own class's probability is below its target.
            if smoothing is not None:
                shortfall += smoothing - step.label_smoothing
            grad_lowered = weights.shared(shortfall).mul_(weights.factor).neg_()
            grad_norms, grad_learned = targets.add_gradients(grad_lowered, grad_units, grad_rows)
            if grad_rows is not None:
                grad_rows = _shard_gradient(grad_rows, weight, step)
            if grad_units is not None:
                # Go back through the normalisation. Only the margin can add a gradient along the embedding's length.
                along = (grad_units * units).sum(1, keepdim=True)
                grad_units.addcmul_(units, along, value=-1).div_(lengths)
                if grad_norms is not None:
                    grad_units.addcmul_(units, grad_norms[:, None])
                grad_units = batch.own_share(grad_units)
            grad_learned = batch.comm.all_reduce_many(grad_learned) if grad_learned else []
            return None, None, grad_units, grad_rows, *grad_learned


def _weights(grad: Tensor, step: Step, count: Tensor | int) -> Weights:
    batch, scale = step.batch, float(step.margin.scale)
    if step.reduction != "none":
        return Weights(grad * (scale / count), batch.counts)
    # The objective is the mean of the ranks' weighted losses.
    each = batch.joined(grad) if batch.counts is None else batch.joined(grad).where(batch.counts, 0)
    largest = torch.cat([each.abs(), each.new_zeros(1)]).amax()
    return Weights(largest * (scale / batch.comm.world_size), each / largest.where(largest != 0, 1))


def _shard_gradient(values: Tensor, weight: Tensor, step: Step) -> Tensor:
    rows = step.selection.rows
    if step.sparse:
        rows = torch.arange(len(weight), device=weight.device) if rows is None else rows.clone()
        return compat.coalesced_gradient(weight, rows, values)
    if rows is None:
        return values
    return in_huge_pages(weight.new_empty(weight.shape)).zero_().index_copy_(0, rows, values)
