"""One shard's part of the softmax, a tile at a time, over all classes except each sample's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from commlayer.nn.partial_fc.centres import Selection, inverse_norms, tile_rows, tiles
from commlayer.nn.partial_fc.memory import allocate
from commlayer.nn.partial_fc.products import operand, product

#: The tiles use base-2 logits, since the CPU computes exp2 faster than exp.
_LN_2 = math.log(2)
#: Up to this base-2 logit, float32 can sum exponentials without subtracting the maximum. A scale of 64 stays below it.
_UNSHIFTED = 96


class Options(NamedTuple):
    scale: float
    #: The type of the products' inputs.
    dtype: torch.dtype
    #: How many bytes of logits may be kept for the backward pass, which recomputes the rest.
    budget: float
    #: Changes the other classes' cosines, given as ``[classes, samples]``.
    change: Callable[[Tensor], Tensor] | None = None
    #: Whether label smoothing needs the logits' sum.
    smooths: bool = False


class Sums(NamedTuple):
    """For each sample, sums over this shard's classes, leaving out the sample's own class."""

    log_sum_exp: Tensor
    #: The sum of the logits, or zeros unless `Options.smooths`.
    logits: Tensor
    #: The highest cosine, before `Options.change`.
    best_cosine: Tensor


class TiledSoftmax:
    """The forward and backward pass of one step. It keeps the first tiles' scores between them, up to the budget.

    A score is a centre's cosine, scaled to a base-2 logit. If the scores fit, they are kept in the memory of the
    weight's future gradient, which overwrites them tile by tile.
    """

    def __init__(self, weight: Tensor, units: Tensor, selection: Selection, options: Options) -> None:
        self._weight, self._units, self._selection, self._options = weight, units, selection, options
        self._unit = options.scale / _LN_2
        self._is_plain = selection.sub_centers == 1 and options.change is None and not options.smooths
        self._columns = operand(units, options.dtype).T
        count, self._size = selection.count, tile_rows(units, selection.sub_centers)
        self._inverses = units.new_empty(count, 1)
        # Share memory only if no earlier gradient exists. Otherwise allocating the next one now would raise the peak.
        is_due = weight.requires_grad and weight.is_leaf and weight.grad is None
        fits = is_due and weight.dtype is units.dtype and len(units) <= weight.shape[1]
        self._shares_memory = fits and count * weight.shape[1] * weight.element_size() <= options.budget
        row_bytes, budget = len(units) * units.element_size(), options.budget
        kept = count if count * row_bytes <= budget else int(budget // (self._size * row_bytes)) * self._size
        self._kept = allocate(units, kept, weight.shape[1] if self._shares_memory else len(units))

    def sums(self) -> Sums:
        total = self._units.new_full((len(self._units),), -torch.inf)
        best, logit_sums, scratch = total.clone(), torch.zeros_like(total), self._scratch()
        for span, tile in self._tiles():
            self._inverses[span] = inverse_norms(tile)
            buffer = self._tile_in(self._kept, span) if span.stop <= len(self._kept) else scratch[: len(tile)]
            logits = self._scores(operand(tile, self._options.dtype), span, buffer)
            best = torch.maximum(best, top := logits.amax(0))
            if not self._is_plain:
                logits = self._logits(logits)
                if self._options.smooths:
                    logit_sums += self._without_own(logits, span, 0).sum(0)
                top = self._without_own(logits, span, -torch.inf).amax(0).nan_to_num_(torch.nan, neginf=0)
            if self._is_plain and self._unit <= _UNSHIFTED:
                total = torch.logaddexp2(total, torch.exp2(logits, out=scratch[: len(logits)]).sum(0).log2_())
            else:
                total = torch.logaddexp2(total, _exp2(logits, top, scratch).sum(0).log2_() + top)
        return Sums(total * _LN_2, logit_sums * _LN_2, best / self._unit)

    def gradients(
        self, log_total: Tensor, weights: Tensor, smoothing: Tensor, *, needs_grad_units: bool, needs_grad_rows: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the unit embeddings and of the selected rows, each if it is asked for.

        A logit's gradient is its sample's entry of ``weights``, times its probability minus ``smoothing``. This frees
        the kept scores, so a second backward pass recomputes all tiles.
        """
        weight, dtype, kept, scratch = self._weight, self._options.dtype, self._kept, self._scratch()
        grad_units, grad_rows = torch.zeros_like(self._units) if needs_grad_units else None, None
        if needs_grad_rows:
            grad_rows = kept if self._shares_memory else allocate(weight, self._selection.count, weight.shape[1])
        self._kept, self._shares_memory = kept.new_empty(0), False
        # Fold the samples' weights into the small matrices, normalised so that a product's inputs stay within 1.
        largest = torch.cat([weights.abs(), weights.new_zeros(1)]).amax() * self._options.scale
        shares = weights * self._options.scale / (largest := largest.where(largest != 0, 1))
        weighted = operand(self._units * shares[:, None], dtype).T.contiguous().T
        for span, tile in self._tiles():
            inverse, rounded = self._inverses[span], operand(tile, dtype)
            is_kept = span.stop <= len(kept)
            scores = self._tile_in(kept, span) if is_kept else self._scores(rounded, span, self._scratch()[: len(tile)])
            grad_scores = self._grad_scores(scores, span, log_total / _LN_2, smoothing, scratch)
            factors = inverse * largest
            # A cosine does not depend on its centre's length, so subtract the gradient's component along the centre.
            along = (
                torch.mv(scores.mul_(grad_scores), shares)[:, None] * (factors * inverse / self._unit)
                if needs_grad_rows
                else 0
            )
            # float16 has a small range, so scale its input as high as possible. The first bound keeps the sum over the
            # samples from overflowing, and the second the sum over the centres, whatever their lengths.
            scale16 = None
            if dtype is torch.float16:
                scale16 = torch.maximum(factors.amax() * (max(len(shares), 1) / 2**15), largest / 2**12)
            grad_scores = operand(grad_scores.mul_(factors if scale16 is None else factors / scale16), dtype)
            if grad_units is not None:
                grad_units += _times(product(grad_scores.T, rounded), scale16)
            if grad_rows is not None:
                straight = _times(product(grad_scores, weighted, grad_rows[span]), scale16)
                straight = straight.to(tile.dtype)
                out = grad_rows[span] if grad_rows.dtype is tile.dtype else straight
                grad_rows[span] = torch.addcmul(straight, tile, torch.as_tensor(along), value=-1, out=out)
        return None if grad_units is None else grad_units.mul_(shares[:, None]), grad_rows

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        return tiles(self._weight, self._selection.rows, self._units, self._selection.sub_centers)

    def _scratch(self) -> Tensor:
        """Return a scratch buffer for one tile. All tiles reuse it, so it stays in cache."""
        return self._units.new_empty(min(self._size, self._selection.count), len(self._units))

    def _tile_in(self, memory: Tensor, span: slice) -> Tensor:
        rows, samples = span.stop - span.start, len(self._units)
        return memory[span].flatten()[: rows * samples].view(rows, samples)

    def _scores(self, tile: Tensor, span: slice, out: Tensor) -> Tensor:
        """Compute a tile's scores. The own class gets a very low score that adds nothing, since -inf would give NaN."""
        torch.mul(product(tile, self._columns, out), self._inverses[span] * self._unit, out=out)
        by_class = out.view(len(out) // self._selection.sub_centers, self._selection.sub_centers, out.shape[1])
        self._without_own(by_class, span, 4 * (_floor(out) - self._unit))
        return out

    def _without_own(self, by_class: Tensor, span: slice, value: float) -> Tensor:
        """Overwrite each sample's entries for its own class, if that class is in the tile."""
        positions = self._selection.positions - span.start // self._selection.sub_centers
        inside = positions.clamp(0, len(by_class) - 1)
        index = inside.expand(1, *by_class.shape[1:])
        return by_class.scatter_(0, index, by_class.gather(0, index).masked_fill_(inside == positions, value))

    def _logits(self, scores: Tensor) -> Tensor:
        """Return the classes' base-2 logits, as a new tensor that autograd can differentiate."""
        count, change = self._selection.sub_centers, self._options.change
        logits = (
            scores.clone() if count == 1 else scores.view(len(scores) // count, count, scores.shape[1]).max(1).values
        )
        return logits if change is None else change((logits / self._unit).clamp(min=-2)) * self._unit

    def _grad_scores(
        self, scores: Tensor, span: slice, log2_total: Tensor, smoothing: Tensor, scratch: Tensor
    ) -> Tensor:
        """Return the gradient of the loss with respect to a tile's scaled cosines."""
        if self._is_plain:
            return _exp2(scores, log2_total, scratch)
        with torch.enable_grad():
            logits = self._logits(scores := scores.detach().requires_grad_())
        grad_scores = self._without_own(_exp2(logits.detach(), log2_total, scratch).sub_(smoothing), span, 0)
        return torch.autograd.grad(logits, scores, grad_scores)[0]


def _times(t: Tensor, factor: Tensor | None) -> Tensor:
    return t if factor is None else t.to(factor.dtype).mul_(factor)


def _floor(t: Tensor) -> float:
    """Return the lowest exponent that a probability may have: -62 in float32, which is far below rounding.

    The product of two such numbers is still a normal number. Subnormal ones would be slow.
    """
    return math.log2(torch.finfo(t.dtype).tiny) / 2 + 1


def _exp2(exponents: Tensor, shift: Tensor, scratch: Tensor) -> Tensor:
    return torch.sub(exponents, shift, out=scratch[: len(exponents)]).clamp_(min=_floor(scratch)).exp2_()
