"""Allocates the large tensors that each step needs."""

from __future__ import annotations

import copy
import ctypes
import functools
import mmap
from typing import Any

import torch
from torch import Tensor

_LEAST_BYTES = 2**22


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
        shape = (rows, weight.shape[1], weight.dtype) if self._is_shared else (kept, batch, dtype)
        self._memory: Tensor | None = allocate(weight, *shape)

    def tile(self, span: slice) -> Tensor | None:
        """Return flat memory for the logits of these rows, or None if they are not kept."""
        if self._memory is None or span.stop > len(self._memory):
            return None
        return self._memory[span].view(-1).view(self._dtype)[: (span.stop - span.start) * self._batch]

    def gradient(self) -> Tensor:
        """Return memory for the rows' gradient."""
        if self._is_shared and self._memory is not None:
            return self._memory
        return allocate(self._weight, self._rows, self._weight.shape[1])

    def taken(self) -> Kept:
        """Move the logits to a new object, for one backward pass. A second pass must recompute them."""
        taken, self._memory = copy.copy(self), None
        return taken


def allocate(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """Like ``new_empty``, but in huge pages if Linux has them. Faulting in small pages can take a fifth of a step."""
    t = like.new_empty(rows, columns, dtype=dtype)
    if t.is_cpu and t.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -t.data_ptr() % mmap.PAGESIZE
        _madvise()(t.data_ptr() + skipped, t.nbytes - skipped, mmap.MADV_HUGEPAGE)  # A failure only costs speed.
    return t


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
