"""The memory that a step's logits and its gradient share."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from commlayer.host_memory import in_huge_pages


class Kept:
    """The memory in which a step's first tiles keep their logits for the backward pass, up to ``budget`` bytes.

    If the logits fit, it is the memory of the selected rows' future gradient, which overwrites them tile by tile.
    """

    def __init__(self, weight: Tensor, rows: int, batch: int, dtype: torch.dtype, tile: int, budget: float) -> None:
        self._weight, self._rows, self._batch, self._dtype = weight, rows, batch, dtype
        row_bytes, room = batch * dtype.itemsize, weight.shape[1] * weight.itemsize
        # Share memory only if no earlier gradient exists. Otherwise allocating the next one now would raise the peak.
        is_due = weight.requires_grad and weight.is_leaf and weight.grad is None
        self._is_shared = is_due and dtype.itemsize <= weight.itemsize and row_bytes <= room and rows * room <= budget
        kept = rows if rows * row_bytes <= budget else int(budget // (tile * row_bytes)) * tile
        shape, stored = ((rows, weight.shape[1]), weight.dtype) if self._is_shared else ((kept, batch), dtype)
        self._memory: Tensor | None = in_huge_pages(weight.new_empty(shape, dtype=stored))

    def tile(self, span: slice) -> Tensor | None:
        """Return flat memory for the logits of these rows, or None if they are not kept."""
        if self._memory is None or span.stop > len(self._memory):
            return None
        return self._memory[span].view(-1).view(self._dtype)[: (span.stop - span.start) * self._batch]

    def gradient(self) -> Tensor:
        """Return memory for the rows' gradient."""
        if self._is_shared and self._memory is not None:
            return self._memory
        return in_huge_pages(self._weight.new_empty(self._rows, self._weight.shape[1]))

    def taken(self) -> Kept:
        """Move the logits to a new object, for one backward pass. A second pass must recompute them."""
        taken, self._memory = copy.copy(self), None
        return taken
