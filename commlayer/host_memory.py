"""Tells Linux how the memory of a large CPU tensor will be used. If it refuses, that only costs speed or memory."""

import ctypes
import mmap

from torch import Tensor

#: A Python that was built against old headers lacks these names.
_MADV_FREE, _MADV_HUGEPAGE = 8, 14
_LEAST_BYTES = 2**22
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def in_huge_pages(t: Tensor) -> Tensor:
    """Ask for huge pages for a new tensor, and return it. Faulting in small pages can take a fifth of a head's step."""
    if t.is_cpu and t.nbytes >= _LEAST_BYTES:
        _advise(t, _MADV_HUGEPAGE)
    return t


def discard(t: Tensor) -> None:
    """Give up a contiguous CPU tensor's values, so that the system may take its memory back if it runs short."""
    _advise(t, _MADV_FREE)


def _advise(t: Tensor, advice: int) -> None:
    """Advise on the pages that lie wholly inside the tensor. The first and the last may hold other data."""
    start, stop = t.data_ptr() + -t.data_ptr() % mmap.PAGESIZE, t.data_ptr() + t.nbytes
    _madvise(start, max(stop - stop % mmap.PAGESIZE - start, 0), advice)
