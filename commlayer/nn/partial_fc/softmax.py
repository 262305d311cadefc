"""One shard's part of the softmax, over all classes but each sample's own, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from commlayer.nn.partial_fc.centres import Selection, inverse_norms, tile_rows, tiles
from commlayer.nn.partial_fc.memory import fresh
from commlayer.nn.partial_fc.products import operand, product

#: The tiles work in powers of 2, which the CPU computes faster than those of e.
_LN_2 = math.log(2)
#: Up to this base-2 logit, which a scale of 64 keeps to, float32 holds any sum of exponentials without a shift.
_UNSHIFTED = 96


class Options(NamedTuple):
    scale: float
    #: The type of the products' inputs.
    dtype: torch.dtype
    #: How many bytes of logits may be kept for the backward pass, which computes the rest again.
    budget: float
    #: Changes the other classes' cosines, given as ``[classes, samples]``.
    change: Callable[[Tensor], Tensor] | None = None
    #: Whether label smoothing needs the logits' sum.
    smooths: bool = False


class Sums(NamedTuple):
    """For each sample, over this shard's classes but its own."""

    log_sum_exp: Tensor
    #: Zeros unless `Options.smooths`.
    logits: Tensor
    #: Before any change.
    best_cosine: Tensor


class TiledSoftmax:
    """Between the passes this keeps the first tiles' scores, up to the budget, and no others.

    A score is a centre's cosine in the unit of a base-2 logit. Where the scores fit, they lie in the memory that the
    weight's gradient will take over, tile by tile.
    """

    def __init__(self, weight: Tensor, units: Tensor, selection: Selection, options: Options) -> None:
        self._weight, self._units, self._selection, self._options = weight, units, selection, options
        self._unit = options.scale / _LN_2
        self._is_plain = selection.sub_centers == 1 and options.change is None and not options.smooths
        self._columns = operand(units, options.dtype).T
        count, self._size = selection.count, tile_rows(units, selection.sub_centers)
        self._inverses = units.new_empty(count, 1)
        # While an earlier gradient lives, taking the next one's memory already would raise the peak.
        is_due = weight.requires_grad and weight.is_leaf and weight.grad is None
        fits = is_due and weight.dtype is units.dtype and len(units) <= weight.shape[1]
        self._shares_memory = fits and count * weight.shape[1] * weight.element_size() <= options.budget
        row_bytes, budget = len(units) * units.element_size(), options.budget
        kept = count if count * row_bytes <= budget else int(budget // (self._size * row_bytes)) * self._size
        self._kept = fresh(units, kept, weight.shape[1] if self._shares_memory else len(units))

    def sums(self) -> Sums:
        total = self._units.new_full((len(self._units),), -torch.inf)
        best, logit_sums, spare = total.clone(), torch.zeros_like(total), self._spare()
        for span, tile in self._tiles():
            self._inverses[span] = inverse_norms(tile)
            room = self._tile_in(self._kept, span) if span.stop <= len(self._kept) else spare[: len(tile)]
            logits = self._scores(operand(tile, self._options.dtype), span, room)
            best = torch.maximum(best, top := logits.amax(0))
            if not self._is_plain:
                logits = self._logits(logits)
                if self._options.smooths:
                    logit_sums += self._without_own(logits, span, 0).sum(0)
                top = self._without_own(logits, span, -torch.inf).amax(0).nan_to_num_(torch.nan, neginf=0)
            if self._is_plain and self._unit <= _UNSHIFTED:
                total = torch.logaddexp2(total, torch.exp2(logits, out=spare[: len(logits)]).sum(0).log2_())
            else:
                total = torch.logaddexp2(total, _exp2(logits, top, spare).sum(0).log2_() + top)
        return Sums(total * _LN_2, logit_sums * _LN_2, best / self._unit)

    def gradients(
        self, log_total: Tensor, weights: Tensor, smoothing: Tensor, *, of_units: bool, of_rows: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Give the gradients of the unit embeddings and of the selected rows, where they are asked for.

        A logit's gradient is its sample's entry of ``weights``, times its probability less ``smoothing``. This lets go
        of what was kept, so a second backward pass computes all tiles again.
        """
        weight, dtype, kept, spare = self._weight, self._options.dtype, self._kept, self._spare()
        for_units, for_rows = torch.zeros_like(self._units) if of_units else None, None
        if of_rows:
            for_rows = kept if self._shares_memory else fresh(weight, self._selection.count, weight.shape[1])
        self._kept, self._shares_memory = kept.new_empty(0), False
        # The weights go into the small matrices, with at most 1 in a product's input.
        largest = torch.cat([weights.abs(), weights.new_zeros(1)]).amax() * self._options.scale
        shares = weights * self._options.scale / (largest := largest.where(largest != 0, 1))
        weighted = operand(self._units * shares[:, None], dtype).T.contiguous().T
        for span, tile in self._tiles():
            inverse, rounded = self._inverses[span], operand(tile, dtype)
            is_kept = span.stop <= len(kept)
            scores = self._tile_in(kept, span) if is_kept else self._scores(rounded, span, self._spare()[: len(tile)])
            slopes = self._slopes(scores, span, log_total / _LN_2, smoothing, spare)
            factors = inverse * largest
            # A cosine ignores its centre's length, so the gradient's part along the centre comes off.
            along = torch.mv(scores.mul_(slopes), shares)[:, None] * (factors * inverse / self._unit) if of_rows else 0
            # float16 has little range, so its input is scaled to where a sum over the samples just cannot overflow.
            drop = factors.amax() * (max(len(shares), 1) / 2**15) if dtype is torch.float16 else None
            slopes = operand(slopes.mul_(factors if drop is None else factors / drop), dtype)
            if for_units is not None:
                for_units += _times(product(slopes.T, rounded), drop)
            if for_rows is not None:
                straight = _times(product(slopes, weighted, for_rows[span]), drop)
                straight = straight.to(tile.dtype)
                out = for_rows[span] if for_rows.dtype is tile.dtype else straight
                for_rows[span] = torch.addcmul(straight, tile, torch.as_tensor(along), value=-1, out=out)
        return None if for_units is None else for_units.mul_(shares[:, None]), for_rows

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        return tiles(self._weight, self._selection.rows, self._units, self._selection.sub_centers)

    def _spare(self) -> Tensor:
        """Give memory that serves every tile in turn, and so stays in cache."""
        return self._units.new_empty(min(self._size, self._selection.count), len(self._units))

    def _tile_in(self, memory: Tensor, span: slice) -> Tensor:
        rows, samples = span.stop - span.start, len(self._units)
        return memory[span].flatten()[: rows * samples].view(rows, samples)

    def _scores(self, tile: Tensor, span: slice, out: Tensor) -> Tensor:
        """The own class's are so low that they count for nothing. Minus infinity would give NaN."""
        torch.mul(product(tile, self._columns, out), self._inverses[span] * self._unit, out=out)
        by_class = out.view(len(out) // self._selection.sub_centers, self._selection.sub_centers, out.shape[1])
        self._without_own(by_class, span, 4 * (_floor(out) - self._unit))
        return out

    def _without_own(self, by_class: Tensor, span: slice, value: float) -> Tensor:
        """Overwrite each sample's entries for its own class, where that is in the tile."""
        positions = self._selection.positions - span.start // self._selection.sub_centers
        inside = positions.clamp(0, len(by_class) - 1)
        index = inside.expand(1, *by_class.shape[1:])
        return by_class.scatter_(0, index, by_class.gather(0, index).masked_fill_(inside == positions, value))

    def _logits(self, scores: Tensor) -> Tensor:
        """Give the classes' base-2 logits, as a new tensor that autograd can follow."""
        count, change = self._selection.sub_centers, self._options.change
        logits = (
            scores.clone() if count == 1 else scores.view(len(scores) // count, count, scores.shape[1]).max(1).values
        )
        return logits if change is None else change((logits / self._unit).clamp(min=-2)) * self._unit

    def _slopes(self, scores: Tensor, span: slice, log2_total: Tensor, smoothing: Tensor, spare: Tensor) -> Tensor:
        """Give the loss's derivatives in a tile's scaled cosines."""
        if self._is_plain:
            return _exp2(scores, log2_total, spare)
        with torch.enable_grad():
            logits = self._logits(scores := scores.detach().requires_grad_())
        slopes = self._without_own(_exp2(logits.detach(), log2_total, spare).sub_(smoothing), span, 0)
        return torch.autograd.grad(logits, scores, slopes)[0]


def _times(t: Tensor, factor: Tensor | None) -> Tensor:
    return t if factor is None else t.to(factor.dtype).mul_(factor)


def _floor(t: Tensor) -> float:
    """Give the least exponent of a probability: -62 in float32, which is far below rounding.

    The product of two such numbers is still not subnormal, which would be slow.
    """
    return math.log2(torch.finfo(t.dtype).tiny) / 2 + 1


def _exp2(exponents: Tensor, shift: Tensor, spare: Tensor) -> Tensor:
    return torch.sub(exponents, shift, out=spare[: len(exponents)]).clamp_(min=_floor(spare)).exp2_()
