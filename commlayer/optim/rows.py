"""Iterates over the rows of a parameter that have a gradient, a tile at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from commlayer import compat

#: The elements in a tile. On the CPU, those of the parameter, its gradient and its state should all stay in cache.
_CPU_TILE, _DEVICE_TILE = 2**16, 2**25


def summed(gradient: Tensor) -> Tensor:
    """Like ``coalesce()``, but with no copy if the rows are already sorted. Autograd drops the coalesced flag."""
    if not gradient.is_coalesced() and gradient.sparse_dim() == 1:
        rows = compat.sparse_indices(gradient)[0]
        if (rows[1:] > rows[:-1]).all():
            return compat.as_coalesced(gradient)
    return gradient.coalesce()


def gains_from_tiles(parameter: Tensor) -> bool:
    """Return whether to tile a dense parameter. On the CPU, torch's optimizers make several passes and temporaries."""
    is_plain = type(parameter) in (Tensor, torch.nn.Parameter) and parameter.is_floating_point()
    return is_plain and parameter.is_cpu and parameter.numel() > 16 * _CPU_TILE * torch.get_num_threads()


def tiles(gradient: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield a tile of the gradient, and the same rows of ``tensors``. The caller's writes to those rows are kept."""
    elements = _CPU_TILE * torch.get_num_threads() if gradient.is_cpu else _DEVICE_TILE
    step = max(elements // max(gradient.shape[1:].numel(), 1), 1)
    if not gradient.is_sparse:
        for piece, *pieces in zip(*(t.split(step) for t in (gradient, *tensors)), strict=True):
            yield piece, pieces
        return
    gradient = summed(gradient)
    for rows, piece in zip(gradient.indices()[0].split(step), gradient.values().split(step), strict=True):
        pieces = [t.index_select(0, rows) for t in tensors]
        yield piece, pieces
        for t, changed in zip(tensors, pieces, strict=True):
            t.index_copy_(0, rows, changed)
