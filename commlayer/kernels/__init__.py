"""Triton kernels that do in one pass what would take torch several. Triton comes with torch's CUDA builds."""

from __future__ import annotations

import functools
import logging
import pkgutil
from typing import Any

import torch
from torch import Tensor

from commlayer.errors import first_line

#: The elements that one of an elementwise kernel's programs works on.
BLOCK = 1024

_unavailable: set[str] = set()


def run(name: str, programs: int, t: Tensor, *arguments: Any, **options: Any) -> None:
    """Launch a kernel, named as ``module.function``, on ``t``'s GPU."""
    if t.device.index == torch.cuda.current_device():
        _kernel(name)[(programs,)](t, *arguments, **options)
    else:
        with torch.cuda.device(t.device):
            run(name, programs, t, *arguments, **options)


def launch(name: str, elements: int, t: Tensor, *arguments: Any) -> bool:
    """Launch an elementwise kernel. Return False if the caller must do the work with torch."""
    if not t.is_cuda or name in _unavailable:
        return False
    try:
        run(name, -(-elements // BLOCK), t, *arguments, BLOCK)
    except Exception as error:  # Triton is missing, or cannot compile, as on a host without a C compiler.
        _unavailable.add(name)
        logging.getLogger("commlayer").warning(
            f"Triton cannot run the kernel {name} ({first_line(error)}), so torch's slower operations replace it."
        )
        return False
    return True


@functools.cache
def _kernel(name: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{name.replace('.', ':')}")
