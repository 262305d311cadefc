"""One shard's part of the softmax, a tile at a time, over all classes except each sample's own.

This form is in torch's operations, and takes every option on any device. `fused` has the kernels that replace it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from commlayer.nn.partial_fc.centres import Selection, lengths_of, tile_rows, tiles
from commlayer.nn.partial_fc.memory import Kept
from commlayer.nn.partial_fc.products import operand, product

#: The tiles use base-2 logits, since the CPU computes exp2 faster than exp.
LN_2 = math.log(2)
#: Up to this base-2 logit, float32 can sum exponentials without subtracting the maximum. A scale of 64 stays below it.
UNSHIFTED = 96


class Options(NamedTuple):
    scale: float
    #: The type of the products' inputs.
    dtype: torch.dtype
    #: How many bytes of logits may be kept for the backward pass, which recomputes the rest.
    budget: float
    #: Changes the other classes' cosines, given as ``[classes, samples]``.
    change: Callable[[Tensor], Tensor] | None
    #: Other classes' cosines above this count as 0, before `change` sees them.
    threshold: float | None
    #: Whether label smoothing needs the logits' sum.
    smooths: bool


class Sums(NamedTuple):
    """For each sample, sums over this shard's classes, leaving out the sample's own class."""

    log_sum_exp: Tensor
    #: The highest cosine, before the threshold and `Options.change`.
    best_cosine: Tensor
    #: The sum of the logits, if `Options.smooths`.
    logits: Tensor | None


class Weights(NamedTuple):
    """The samples' weights in the objective, times the margin's scale.

    Each is `factor` times the sample's share. The shares lie within 1, so they fit into a product's inputs under any
    loss scale.
    """

    factor: Tensor
    #: None if all are 1.
    shares: Tensor | None

    def shared(self, values: Tensor) -> Tensor:
        return values if self.shares is None else values * self.shares


class TiledSoftmax:
    """The forward and backward pass of one step. It keeps the first tiles' scores between them, up to the budget.

    A score is a centre's cosine, scaled to a base-2 logit. A tile's scores are ``[classes, samples]``.
    """

    def __init__(self, weight: Tensor, units: Tensor, selection: Selection, options: Options) -> None:
        self._weight, self._units, self._selection, self._options = weight, units, selection, options
        self._unit, self._size = options.scale / LN_2, tile_rows(units, selection.sub_centers)
        self._changes = options.change is not None or options.threshold is not None
        self._is_plain = selection.sub_centers == 1 and not self._changes and not options.smooths
        self._columns = operand(units, options.dtype).T
        self._kept = Kept(weight, selection.size, len(units), units.dtype, self._size, options.budget)
        #: For each tile, a column with the reciprocals of its centres' norms.
        self._inverses: list[Tensor] = []

    def sums(self) -> Sums:
        total = best = self._units.new_full((len(self._units),), -torch.inf)
        logit_sums, scratch = torch.zeros_like(total) if self._options.smooths else None, self._scratch()
        for span, tile in self._tiles():
            self._inverses.append(inverse := lengths_of(tile).reciprocal_())
            memory = self._kept.tile(span)
            out = scratch[: len(tile)] if memory is None else memory.view(len(tile), len(total))
            logits = self._scores(operand(tile, self._options.dtype), inverse, span, out)
            best = torch.maximum(best, top := logits.amax(0))
            if not self._is_plain:
                logits = self._logits(logits)
                if logit_sums is not None:
                    logit_sums += self._without_own(logits, span, 0).sum(0)
                top = self._without_own(logits, span, -torch.inf).amax(0).nan_to_num_(torch.nan, neginf=0)
            if self._is_plain and self._unit <= UNSHIFTED:
                total = torch.logaddexp2(total, torch.exp2(logits, out=scratch[: len(logits)]).sum(0).log2_())
            else:
                total = torch.logaddexp2(total, _exp2(logits, top, scratch).sum(0).log2_() + top)
        return Sums(total * LN_2, best / self._unit, None if logit_sums is None else logit_sums * LN_2)

    def gradients(
        self, log_total: Tensor, weights: Weights, smoothing: Tensor | None, *, of_units: bool, of_rows: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the unit embeddings and of the selected rows, each if it is asked for.

        A cosine's gradient is its sample's weight, times its probability minus ``smoothing``. This frees the kept
        scores, so a second backward pass recomputes all tiles.
        """
        units, dtype, kept, scratch = self._units, self._options.dtype, self._kept.taken(), self._scratch()
        grad_units, grad_rows = torch.zeros_like(units) if of_units else None, kept.gradient() if of_rows else None
        log2_total, each = log_total / LN_2, weights.shared(weights.factor.expand(len(units)))
        # The samples' weights go into the small matrices. float16 has no room for their common factor.
        factors = weights.shared(torch.ones_like(each)) if dtype is torch.float16 else each
        weighted = operand(units * factors[:, None], dtype).T.contiguous().T
        for (span, tile), inverse in zip(self._tiles(), self._inverses, strict=True):
            rounded, memory = operand(tile, dtype), kept.tile(span)
            if memory is None:
                scores = self._scores(rounded, inverse, span, self._scratch()[: len(tile)])
            else:
                scores = memory.view(len(tile), len(units))
            grad_scores = self._grad_scores(scores, span, log2_total, smoothing, scratch).mul_(inverse)
            # A cosine does not depend on its centre's length, so the gradient's part along the centre is subtracted.
            if grad_rows is not None:
                along = torch.mv(scores.mul_(grad_scores), each)[:, None].mul_(inverse)
            # float16 has a small range, so scale its input as high as possible. The first bound keeps the sum over the
            # samples from overflowing, and the second the sum over the centres, whatever their lengths.
            scale16 = None
            if dtype is torch.float16:
                scale16 = (inverse.amax() * (max(len(units), 1) / 2**15)).clamp_(min=2**-12)
                grad_scores /= scale16
            grad_scores = operand(grad_scores, dtype)
            if grad_units is not None:
                pulled = product(grad_scores.T, rounded)
                grad_units += pulled if scale16 is None else pulled.to(units.dtype).mul_(scale16)
            if grad_rows is not None:
                straight = product(grad_scores, weighted, out := grad_rows[span])
                if scale16 is not None:
                    straight = straight.to(units.dtype).mul_(scale16 * weights.factor)
                torch.addcmul(straight.to(units.dtype), tile, along, value=-1 / self._unit, out=out)
                del straight  # The next tile's product can then reuse its memory, which is still in the cache.
        return None if grad_units is None else grad_units.mul_(each[:, None]), grad_rows

    def _tiles(self) -> Iterator[tuple[slice, Tensor]]:
        return tiles(self._weight, self._selection.rows, self._size, self._units.dtype)

    def _scratch(self) -> Tensor:
        """Return a scratch buffer for one tile. All tiles reuse it, so it stays in cache."""
        return self._units.new_empty(min(self._size, self._selection.size), len(self._units))

    def _scores(self, tile: Tensor, inverse: Tensor, span: slice, out: Tensor) -> Tensor:
        """Compute a tile's scores. The own class gets a very low score that adds nothing, since -inf would give NaN."""
        torch.mul(product(tile, self._columns, out), inverse * self._unit, out=out)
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
        count, change, threshold = self._selection.sub_centers, self._options.change, self._options.threshold
        logits = scores.clone() if count == 1 else scores.unflatten(0, (len(scores) // count, count)).max(1).values
        if not self._changes:
            return logits
        cosines = (logits / self._unit).clamp(min=-2)
        if threshold is not None:
            cosines = cosines.masked_fill(cosines > threshold, 0)
        return (cosines if change is None else change(cosines)) * self._unit

    def _grad_scores(
        self, scores: Tensor, span: slice, log2_total: Tensor, smoothing: Tensor | None, scratch: Tensor
    ) -> Tensor:
        """Return the gradient of the loss with respect to a tile's scaled cosines."""
        if self._is_plain:
            return _exp2(scores, log2_total, scratch)
        with torch.enable_grad():
            logits = self._logits(scores := scores.detach().requires_grad_())
        grad_logits = _exp2(logits.detach(), log2_total, scratch)
        if smoothing is not None:
            grad_logits -= smoothing
        return torch.autograd.grad(logits, scores, self._without_own(grad_logits, span, 0))[0]


def _floor(t: Tensor) -> float:
    """Return the lowest exponent that a probability may have: -62 in float32, which is far below rounding.

    The product of two such numbers is still a normal number. Subnormal ones would be slow.
    """
    return math.log2(torch.finfo(t.dtype).tiny) / 2 + 1


def _exp2(exponents: Tensor, shift: Tensor, scratch: Tensor) -> Tensor:
    return torch.sub(exponents, shift, out=scratch[: len(exponents)]).clamp_(min=_floor(scratch)).exp2_()
