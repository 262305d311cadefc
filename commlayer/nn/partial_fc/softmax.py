"""One shard's part of the softmax, over all classes but each sample's own, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from commlayer.nn.partial_fc.centres import Selection, inverse_norms, tile_classes, tiles
from commlayer.nn.partial_fc.memory import fresh

#: The tiles work in powers of 2, which the CPU computes faster than those of e.
_LN_2 = math.log(2)


class TiledSoftmax:
    """Between the passes this keeps the first tiles' exponentials, up to ``budget`` bytes, and no others.

    Where they fit, they lie in the memory that the weight's gradient will take over, tile by tile.
    """

    def __init__(self, weight: Tensor, units: Tensor, selection: Selection, scale: float, budget: float) -> None:
        self._weight, self._units, self._selection, self._scale = weight, units, selection, scale
        count, self._size = selection.count, tile_classes(units)
        self._inverses = units.new_empty(count, 1)
        #: One for each tile that is kept.
        self._tops: list[Tensor] = []
        # While an earlier gradient lives, taking the next one's memory already would raise the peak.
        is_due = weight.requires_grad and weight.is_leaf and weight.grad is None
        fits = is_due and weight.dtype is units.dtype and len(units) <= weight.shape[1]
        self._shares_memory = fits and count * weight.shape[1] * weight.element_size() <= budget
        class_bytes = len(units) * units.element_size()
        kept = count if count * class_bytes <= budget else int(budget // (self._size * class_bytes)) * self._size
        self._kept = fresh(units, kept, weight.shape[1] if self._shares_memory else len(units))

    def log_sums(self) -> Tensor:
        """Give each sample's log-sum-exp."""
        total, spare = self._units.new_full((len(self._units),), -torch.inf), self.spare_tile(len(self._units))
        for span, tile in tiles(self._weight, self._selection.rows, self._units):
            self._inverses[span] = inverse_norms(tile)
            is_kept = span.stop <= len(self._kept)
            exponentials = self._tile_in(self._kept, span) if is_kept else spare[: len(tile)]
            top = self._exponentiate(tile, span, exponentials)
            total = torch.logaddexp2(total, exponentials.sum(0).log2_() + top)
            if is_kept:
                self._tops.append(top)
        return total * _LN_2

    def gradient_memory(self) -> Tensor:
        """Give room for the selected rows. A tile of it may be written once `grad_logits` has given that tile."""
        return self._kept if self._shares_memory else fresh(self._weight, self._selection.count, self._weight.shape[1])

    def grad_logits(self, log_total: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Give each tile of centres, their inverse norms, and those times the probabilities ``[classes, samples]``.

        This lets go of what was kept, so a second backward pass computes all tiles again.
        """
        kept, tops = self._kept, self._tops
        self._kept, self._tops, self._shares_memory = kept.new_empty(0), [], False
        log2_total, spare = log_total / _LN_2, self.spare_tile(len(self._units))
        for number, (span, tile) in enumerate(tiles(self._weight, self._selection.rows, self._units)):
            out, inverse = spare[: len(tile)], self._inverses[span]
            if number < len(tops):
                exponentials, top = self._tile_in(kept, span), tops[number]
            else:
                exponentials, top = out, self._exponentiate(tile, span, out)
            probabilities = torch.mul(exponentials, _exp2(top - log2_total), out=out).clamp_(min=2 ** _floor(out))
            yield span, tile, inverse, probabilities.mul_(inverse)

    def spare_tile(self, columns: int) -> Tensor:
        """Give memory that serves every tile in turn, and so stays in cache."""
        return self._units.new_empty(min(self._size, self._selection.count), columns)

    def _tile_in(self, memory: Tensor, span: slice) -> Tensor:
        classes, samples = span.stop - span.start, len(self._units)
        return memory[span].flatten()[: classes * samples].view(classes, samples)

    def _exponentiate(self, tile: Tensor, span: slice, out: Tensor) -> Tensor:
        """Fill ``out`` with ``2 ** (logit - top)``, and give ``top``, each sample's highest base-2 logit."""
        logits = torch.mm(tile, self._units.T, out=out).mul_(self._inverses[span] * (self._scale / _LN_2))
        positions = self._selection.positions - span.start
        inside = positions.clamp(0, len(tile) - 1)
        # The own class drops out. Minus infinity would give NaN in a tile that has no other.
        mask = (inside == positions).to(logits.dtype).mul_(torch.finfo(logits.dtype).min / 4)
        top = logits.scatter_add_(0, inside[None], mask[None]).amax(0)
        _exp2(logits.sub_(top))
        return top


def _floor(t: Tensor) -> float:
    """Give the least exponent of a probability: -62 in float32, which is far below rounding.

    The product of two such numbers is still not subnormal, which would be slow.
    """
    return math.log2(torch.finfo(t.dtype).tiny) / 2 + 1


def _exp2(exponents: Tensor) -> Tensor:
    return exponents.clamp_(min=_floor(exponents)).exp2_()
