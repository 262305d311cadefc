"""Allocates the large tensors that each step needs."""

from __future__ import annotations

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

_LEAST_BYTES = 2**22


def allocate(like: Tensor, rows: int, columns: int) -> Tensor:
    """Like ``new_empty``, but in huge pages if Linux has them. Faulting in small pages can take a fifth of a step."""
    t = like.new_empty(rows, columns)
    if t.is_cpu and t.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -t.data_ptr() % mmap.PAGESIZE
        _madvise()(t.data_ptr() + skipped, t.nbytes - skipped, mmap.MADV_HUGEPAGE)  # A failure only costs speed.
    return t


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
