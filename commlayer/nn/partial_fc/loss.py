"""The margin softmax over all shards, as one autograd function that works in tiles of classes.

A sample's own class is masked out of the tiles and handled apart, so the margin meets only those few cosines. The loss
is then ``softplus(others - own)``, where ``others`` is the log-sum-exp of the other classes' logits. That stays exact
however small or large it is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from commlayer.nn.margins import Margin
from commlayer.nn.partial_fc.batch import GlobalBatch
from commlayer.nn.partial_fc.centres import Selection, inverse_norms, tiles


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
            selection, scale = step.selection, step.margin.scale
            units = step.batch.embeddings * inverse_norms(step.batch.embeddings)
            others, own = units.new_full((len(units),), -torch.inf), units.new_zeros(len(units))
            inverses, kept = units.new_empty(selection.count, 1), []
            room = step.max_logits_bytes if differentiated else 0
            for span, tile in tiles(weight, selection.rows, units):
                inverses[span] = inverse = inverse_norms(tile)
                logits = _logits(tile, inverse * scale, units, selection.positions - span.start)
                top = logits.amax(0)
                others = torch.logaddexp(others, _exp(logits - top).sum(0).log_() + top)
                if (room := room - logits.nbytes) >= 0:
                    kept.append(logits)

            centres = weight.index_select(0, selection.own_rows).to(units.dtype)
            cosines = (units.index_select(0, selection.owners) * centres * inverse_norms(centres)).sum(1)
            lowered, slopes = _with_slopes(step.margin, cosines) if differentiated else (step.margin(cosines), None)
            own.index_copy_(0, selection.owners, lowered * scale)

            shards = step.batch.comm.all_gather(torch.stack([others, own])[None])
            others, own = shards[:, 0].logsumexp(0), shards[:, 1].sum(0)
            ctx.step = step
            ctx.save_for_backward(weight, units, inverses, slopes, others, own, *kept)
            return torch.logaddexp(others - own, torch.zeros_like(own)).sum() / max(len(units), 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        step: Step = ctx.step
        with torch.autocast(step.batch.comm.device.type, enabled=False):
            weight, units, inverses, slopes, others, own, *kept = ctx.saved_tensors
            selection, scale = step.selection, step.margin.scale
            factor, log_total = grad * scale / max(len(units), 1), torch.logaddexp(others, own)
            scaled_units = units * factor
            for_units = torch.zeros_like(units) if ctx.needs_input_grad[0] else None
            for_rows = weight.new_empty(selection.count, weight.shape[1]) if ctx.needs_input_grad[1] else None

            for number, (span, tile) in enumerate(tiles(weight, selection.rows, units)):
                inverse = inverses[span]
                if number < len(kept):
                    pulls = kept[number] - log_total
                else:
                    pulls = _logits(tile, inverse * scale, units, selection.positions - span.start).sub_(log_total)
                _exp(pulls).mul_(inverse)
                if for_units is not None:
                    for_units.addmm_(pulls.T, tile)
                if for_rows is not None:
                    _across(pulls @ scaled_units, tile, inverse, out=for_rows[span])

            owners = selection.owners
            centres = weight.index_select(0, selection.own_rows).to(units.dtype)
            inverse = inverse_norms(centres)
            pulls = -(torch.sigmoid(others - own).index_select(0, owners) * slopes)[:, None] * inverse
            if for_rows is not None:
                change = _across(pulls * scaled_units.index_select(0, owners), centres, inverse)
                for_rows.index_add_(0, selection.positions.index_select(0, owners), change.to(weight.dtype))
                for_rows = _shard_gradient(for_rows, weight, step)
            if for_units is not None:
                for_units = _own_gradient(for_units.index_add_(0, owners, pulls * centres).mul_(factor), step.batch)
            return for_units, for_rows, None, None


def _logits(tile: Tensor, factors: Tensor, units: Tensor, positions: Tensor) -> Tensor:
    """Give ``[classes, samples]``, with each sample's own class, where it is in the tile, out of the running."""
    logits = (tile @ units.T).mul_(factors)
    inside = positions.clamp(0, len(tile) - 1)
    # Not minus infinity, which gives NaN when a tile has no other class.
    mask = (inside == positions).to(logits.dtype).mul_(torch.finfo(logits.dtype).min / 4)
    return logits.scatter_add_(0, inside[None], mask[None])


def _exp(exponents: Tensor) -> Tensor:
    """In place. The floor is 1e-19 in float32, far below rounding, and keeps out subnormal numbers, which are slow."""
    return exponents.clamp_(min=math.log(torch.finfo(exponents.dtype).tiny) / 2).exp_()


def _with_slopes(margin: Margin, cosines: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        lowered = margin(cosines.requires_grad_())
        return lowered.detach(), torch.autograd.grad(lowered.sum(), cosines)[0]


def _across(gradient: Tensor, vectors: Tensor, inverse: Tensor, out: Tensor | None = None) -> Tensor:
    """Take from each row of ``gradient`` its part along the vector, whose length does not matter to a cosine."""
    along = (gradient * vectors).sum(1, keepdim=True).mul_(inverse).mul_(inverse)
    return torch.addcmul(gradient, vectors, along, value=-1, out=gradient if out is None else out)


def _shard_gradient(values: Tensor, weight: Tensor, step: Step) -> Tensor:
    rows = step.selection.rows
    if step.sparse:
        rows = torch.arange(len(weight), device=weight.device) if rows is None else rows
        return torch.sparse_coo_tensor(rows[None].clone(), values, weight.shape, check_invariants=False)
    return values if rows is None else torch.zeros_like(weight).index_copy_(0, rows, values)


def _own_gradient(for_units: Tensor, batch: GlobalBatch) -> Tensor:
    inverse = inverse_norms(batch.embeddings)
    return batch.own_share(_across(for_units.mul_(inverse * batch.comm.world_size), batch.embeddings, inverse))
