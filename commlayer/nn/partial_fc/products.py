"""The head's matrix products, by the fastest routine that the machine has for their inputs' type."""

from __future__ import annotations

import functools
from pathlib import Path

import torch
from torch import Tensor

from commlayer import compat

#: Below this many multiplications, oneDNN's set-up costs more than it saves.
_LEAST_FOR_ONEDNN = 2**22


def operand(t: Tensor, dtype: torch.dtype) -> Tensor:
    """Round an input to ``dtype``. On a CPU without that dtype, keep the rounded values in float32, which is faster."""
    return t.to(dtype) if not t.is_cpu or compat.cpu_multiplies(dtype) else t.to(dtype).float()


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``a @ b``, either in the buffer ``out`` or in a new tensor."""
    is_large = a.is_cpu and a.dtype is torch.float32 and a.numel() * b.shape[1] >= _LEAST_FOR_ONEDNN
    if is_large and torch.backends.mkldnn.enabled and onednn_is_faster():
        return compat.onednn_product(a, b)
    return torch.mm(a, b, out=out if out is not None and out.dtype is a.dtype else None)


@functools.cache
def onednn_is_faster() -> bool:
    """Return whether this is an AMD processor with AVX-512, which ``torch.mm``'s MKL uses only on Intel's.

    Elsewhere MKL is about as fast as oneDNN, or faster. The choice is a rule, because timing the two would choose
    differently from run to run, and they round differently.
    """
    processors = Path("/proc/cpuinfo")
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_both and is_wide and processors.exists() and b"AuthenticAMD" in processors.read_bytes())
